"""Runs single ranks of a large job on torch's fake process group, and compares their peak with the plan.

    python benchmarks/planned_memory.py                   Llama-3-8B on 8, and 70B on 64 and on 1,024
    python benchmarks/planned_memory.py --job 70b:256 --choices 3 --pp 8 --pp_schedule 1f1b
    python benchmarks/planned_memory.py --job tiny:8 --device cpu --max_length 32

It needs one GPU. It takes the plan's first choices, and its first choices with --pp stages. One rank of each
stage runs in a process of its own, and the exit status is 1 if the highest peak of a layout is more than 10%
from its estimate.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig

from maingrad import Engine, TrainingArguments
from maingrad.comm.group import Group, Work
from maingrad.comm.same_batches import SameBatches
from maingrad.planner.command import plan
from maingrad.planner.estimate import as_flags
from maingrad.runtime.pipeline_runner import Pipeline
from maingrad.train.model import load_model
from maingrad.train.optimizer import build_optimizers

TOLERANCE = 0.1
LLAMA_3 = {"num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "tiny": (256, 64, 128, 8, 8),
    "8b": (128256, 4096, 14336, 32, 32),
    "70b": (128256, 8192, 28672, 80, 64),
}


class Zeros:
    """Drawing 70 billion initial values would take longer than all the rest."""

    def read(self, name, index):
        return torch.zeros(())


class Neighbours:
    """Writes the notes of the other pipeline stages, which the fake group does not deliver.

    A Llama's blocks are all alike, so what the first stage hands on is a pattern for every other hand-over.
    """

    def __init__(self, pattern):
        self.pattern, self._transfer = pattern, Pipeline._transfer

    def transfer(self, pipeline, transfer, train):
        send, micro_batch, source, target = transfer
        if not send:
            # Going backward, the note has a bit for each gradient that there is.
            note = self._handover(pipeline._stages, target) if source < target else -1
            pipeline._p2p.expect_note = lambda peer: lambda: (note, {})
        elif self.pattern is None:
            flight = pipeline._flights[micro_batch, source]
            self.pattern = flight.handover, flight.handed_forms
        self._transfer(pipeline, transfer, train)

    def _handover(self, stages, chunk):
        handover, forms = self.pattern
        first, (_, effects) = stages.cuts[chunk - 1], handover.calls[0]
        return replace(handover, calls=[(block, effects) for block in range(first)], block=first), forms


def peak(arguments, layout, stage, pattern):
    """Of the first rank of this pipeline stage, and the pattern for the stages after it."""
    run, neighbours = layout.run, Neighbours(pattern)
    rank = stage * run.mesh.size // run.mesh.pp
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=run.mesh.size)
    model, _ = load_model(arguments)
    # The fake group receives nothing, so every rank is taken to say what this one does.
    with (
        patch.object(Group, "fold", lambda group, value, combine: value),
        patch.object(Group, "exchange", lambda group, value: [value] * group.size),
        patch.object(Group, "maximum", lambda group, values: values),
        patch.object(Group, "receive", lambda group, tensor, peer: Work([], tensor.zero_)),
        patch.object(SameBatches, "counts", lambda same, digests: (len(digests),) * 2),
        patch.object(Pipeline, "_transfer", lambda *arguments: neighbours.transfer(*arguments)),
        patch("maingrad.engine.open_weights", lambda *_: Zeros()),
    ):
        optimizers = build_optimizers(model, arguments, 0.0)
        engine = Engine(model, optimizers, layout.strategy, device=arguments.device)
        ids = torch.randint(model.config.vocab_size, (run.rows, run.length))
        # Only a pipeline keeps several micro-batches at once.
        count = run.micro_batches if run.mesh.pp > 1 else min(run.micro_batches, 2)
        batches = [{"input_ids": ids, "labels": ids}] * count
        engine.train_step(batches)  # compiles, and tries kernels with memory of their own
        if cuda := engine.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        engine.train_step(batches)
    return torch.cuda.max_memory_allocated() if cuda else 0, neighbours.pattern


def peaks(arguments, layout):
    found, pattern = [], None
    for stage in range(layout.run.mesh.pp):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured, pattern = pool.submit(peak, arguments, layout, stage, pattern).result()
        found.append(measured)
    return found


def choices(arguments, ranks, flags):
    fixed = {"precision": "bf16"}
    if flags.device == "cuda":
        fixed["memory_gb"] = torch.cuda.get_device_properties(0).total_memory / 2**30
    staged = {"pp": flags.pp} | ({"pp_schedule": flags.pp_schedule} if flags.pp_schedule else {})
    found = [
        one for more in ({}, staged) for one in plan(arguments, fixed | more, ranks, flags.choices).layouts
    ]
    return {as_flags(one.settings): one for one in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--job", nargs="+", default=["8b:8", "70b:64", "70b:1024"], metavar="MODEL:RANKS")
    parser.add_argument("--choices", type=int, default=1)
    parser.add_argument("--pp", type=int, default=4)
    parser.add_argument("--pp_schedule", help="of the layouts with --pp stages (default: the plan's choice)")
    parser.add_argument("--max_length", type=int, default=4096)
    parser.add_argument("--device", default="cuda", help="cpu runs the steps, and has no peak to compare")
    flags, worst = parser.parse_args(), 0.0
    for job in flags.job:
        name, ranks = job.split(":")
        with tempfile.TemporaryDirectory() as folder:
            LlamaConfig(**LLAMA_3, **dict(zip(SIZES, MODELS[name], strict=True))).save_pretrained(folder)
            arguments = TrainingArguments(
                model_name_or_path=folder, max_length=flags.max_length, device=flags.device
            )
            for options, layout in choices(arguments, int(ranks), flags).items():
                line = f"{job}  {options}: planned {layout.memory.total / 2**30:.3g} GiB"
                if any(measured := peaks(arguments, layout)):
                    error = layout.memory.total / max(measured) - 1
                    worst = max(worst, abs(error))
                    stages = ", ".join(f"{one / 2**30:.3g}" for one in measured)
                    line += f", measured by stage {stages} GiB ({error:+.1%})"
                print(line, flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
