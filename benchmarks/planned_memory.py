"""Runs one rank of a large job on torch's fake process group, and compares its peak memory with the plan.

    python benchmarks/planned_memory.py                   Llama-3-8B on 8, and 70B on 64 and on 1,024
    python benchmarks/planned_memory.py --job 70b:256 --choices 3

It needs one GPU. Each of the plan's first choices runs in a process of its own, and the exit status is 1 if a
peak is more than 10% from its estimate. The fake group moves no data, so the stages of a pipeline cannot tell
each other their shapes: the search is kept to pp=1.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig

from maingrad import Engine, TrainingArguments
from maingrad.comm.group import Group
from maingrad.planner.command import plan
from maingrad.planner.estimate import as_flags
from maingrad.train.model import load_model
from maingrad.train.optimizer import build_optimizers

TOLERANCE = 0.1
LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"tiny": (64, 128, 2, 8), "8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}


class Zeros:
    """Drawing 70 billion initial values would take longer than all the rest."""

    def read(self, name, index):
        return torch.zeros(())


def peak(arguments, layout, world_size):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    model, _ = load_model(arguments)
    # The fake group receives nothing, so every rank is taken to say what this one does.
    with (
        patch.object(Group, "exchange", lambda group, value: [value] * group.size),
        patch.object(Group, "maximum", lambda group, values: values),
        patch("maingrad.engine.open_weights", lambda *_: Zeros()),
    ):
        optimizers = build_optimizers(model, arguments, 0.0)
        engine = Engine(model, optimizers, layout.strategy, device=arguments.device)
        ids = torch.randint(model.config.vocab_size, (layout.run.rows, layout.run.length))
        batches = [{"input_ids": ids, "labels": ids}] * min(layout.run.micro_batches, 2)
        engine.train_step(batches)  # compiles, and tries kernels with memory of their own
        if engine.device.type != "cuda":
            engine.train_step(batches)
            return None
        torch.cuda.reset_peak_memory_stats()
        engine.train_step(batches)
    return torch.cuda.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--job", nargs="+", default=["8b:8", "70b:64", "70b:1024"], metavar="MODEL:RANKS")
    parser.add_argument("--choices", type=int, default=1)
    parser.add_argument("--max_length", type=int, default=4096)
    parser.add_argument("--device", default="cuda", help="cpu runs the steps, and has no peak to compare")
    flags = parser.parse_args()
    fixed, worst = {"pp": 1, "precision": "bf16"}, 0.0
    if flags.device == "cuda":
        fixed["memory_gb"] = torch.cuda.get_device_properties(0).total_memory / 2**30
    for job in flags.job:
        name, ranks = job.split(":")
        with tempfile.TemporaryDirectory() as folder:
            LlamaConfig(**LLAMA_3, **dict(zip(SIZES, MODELS[name], strict=True))).save_pretrained(folder)
            arguments = TrainingArguments(
                model_name_or_path=folder, max_length=flags.max_length, device=flags.device
            )
            for layout in plan(arguments, fixed, int(ranks), flags.choices).layouts:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    measured = pool.submit(peak, arguments, layout, int(ranks)).result()
                line = f"{job}  {as_flags(layout.settings)}: planned {layout.memory.total / 2**30:.2f} GiB"
                if measured is not None:
                    error = layout.memory.total / measured - 1
                    worst = max(worst, abs(error))
                    line += f", measured {measured / 2**30:.2f} GiB ({error:+.1%})"
                print(line, flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
