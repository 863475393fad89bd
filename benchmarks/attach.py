"""A step of transformers' and TRL's trainers under `maingrad.attach`, beside the stock trainer's.

    python benchmarks/attach.py --layers 8
    torchrun --nproc-per-node 2 benchmarks/attach.py --zero 2

Both have the same arguments, with TRL's defaults: bf16 and activation checkpointing. They take turns.
"""

import argparse
import math
import os
import random
import statistics
import tempfile
import time
from itertools import chain

import datasets
import torch
import transformers
import trl

import maingrad

KINDS = ("Trainer", "SFT", "DPO", "GRPO")
WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "where", "we", "met", "in", "spring")


class Clock(transformers.TrainerCallback):
    def __init__(self, now):
        self.now, self.seconds = now, []

    def on_step_begin(self, *_, **__):
        self.start = self.now()

    def on_step_end(self, args, state, control, **_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if state.global_step > 1:  # the first compiles, and allocates the optimizer's state
            self.seconds.append(self.now() - self.start)


def records(kind, tokenizer, length):
    draw = random.Random(0)

    def text(words):
        return "".join(f" {word}" for word in draw.choices(WORDS, k=words))

    def record():
        if kind == "Trainer":
            ids = tokenizer(text(length))["input_ids"]
            return {"input_ids": ids, "labels": ids}
        answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
        return {"prompt": text(length // 2)} | {name: text(length // 2 - 1) for name in answers}

    return datasets.Dataset.from_list([record() for _ in range(256)])


def build(kind, flags, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/model")
    options = {"output_dir": f"{folder}/out", "use_cpu": not torch.cuda.is_available(), "report_to": "none"}
    options |= {"per_device_train_batch_size": flags.rows, "gradient_accumulation_steps": 2}
    options |= {"max_steps": 1 + flags.steps, "learning_rate": 1e-6, "logging_steps": 1}
    options |= {"bf16": not flags.fp32, "save_strategy": "no", "disable_tqdm": True, "log_level": "error"}
    parts = {"train_dataset": records(kind, tokenizer, flags.length), "processing_class": tokenizer}
    if kind == "GRPO":
        options |= {"num_generations": flags.rows, "max_completion_length": flags.generated}
        options |= {"generation_kwargs": {"min_new_tokens": flags.generated}}
        parts["reward_funcs"] = [lambda completions, **_: [len(text) for text in completions]]
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
    if kind == "Trainer":
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), **parts)
    else:
        args = getattr(trl, f"{kind}Config")(**options)
        trainer = getattr(trl, f"{kind}Trainer")(model=model, args=args, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock(time.process_time if flags.cpu_time else time.perf_counter))
    return trainer, clock


def row(kind, flags, folder):
    contenders = build(kind, flags, folder), build(kind, flags, folder)
    maingrad.attach(contenders[1][0], maingrad.Strategy(zero=flags.zero))
    # GRPO's loss is near zero, and its samples part ways in 16 bits.
    key, tolerance, values = *(("entropy", 0.15) if kind == "GRPO" else ("loss", 0.03)), []
    for _ in range(flags.turns):
        for trainer, _ in contenders:
            transformers.set_seed(0)
            trainer.train()
            values.append(statistics.mean(entry[key] for entry in trainer.state.log_history if key in entry))
    stock, ours = (statistics.median(clock.seconds) for _, clock in contenders)
    speed = f"{stock / ours:.2f}" if math.isclose(*values[-2:], rel_tol=tolerance) else f"wrong {key}"
    return f"| {kind} | {stock:.2f} | {ours:.2f} | {speed} | {key} {values[-2]:.3f}, {values[-1]:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only this many of its blocks")
    parser.add_argument("--trainers", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--generated", type=int, default=16, help="tokens in each of GRPO's completions")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--cpu_time", action="store_true", help="the process's time, for a busy machine")
    flags = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        changes = {"num_hidden_layers": flags.layers} if flags.layers else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, **changes)
        model.save_pretrained(f"{folder}/model", is_main_process=True)
        transformers.AutoTokenizer.from_pretrained(flags.model).save_pretrained(f"{folder}/model")
        del model
        heading = (
            "| Trainer | Stock, s | Attached, s | Speed to stock | Stock, attached |\n" + "|---" * 5 + "|"
        )
        for line in chain([heading], (row(kind, flags, folder) for kind in flags.trainers)):
            if os.environ.get("RANK", "0") == "0":
                print(line, flush=True)


if __name__ == "__main__":
    main()
