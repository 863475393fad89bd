"""A LoRA checkpoint that names its base, beside one of the same model that must hold every weight.

    python benchmarks/lora_checkpoint.py [--model NAME] [--repeats 5] [--folder DIR]

One process, in bf16, after one step. They take turns, and a time after the first save is the median.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import maingrad


def engine_for(name, *, named):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.name_or_path = name if named else ""
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    engine = maingrad.Engine(model, optimizer, maingrad.Strategy(precision="bf16", compile=False))
    ids = torch.arange(8)[None]
    engine.train_step([{"input_ids": ids, "labels": ids}])
    return engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure")
    flags = parser.parse_args()
    engines = {kind: engine_for(flags.model, named=kind == "named") for kind in ("named", "whole")}
    figures = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(dir=flags.folder) as root:
        for turn in range(1 + flags.repeats):
            for kind, engine in engines.items():
                folder = Path(root, kind)
                for row, call in (("save" if turn else "first save", engine.save), ("load", engine.load)):
                    start = time.perf_counter()
                    call(folder)
                    figures[f"{row}, s"][kind].append(time.perf_counter() - start)
                figures["size, MB"][kind] = [sum(path.stat().st_size for path in folder.iterdir()) / 1e6]
    print(f"{'':14}{'named':>9}{'whole':>9}{'ratio':>9}")
    for row, by_kind in figures.items():
        named, whole = map(statistics.median, by_kind.values())
        print(f"{row:14}{named:9.2f}{whole:9.2f}{named / whole:9.2f}")


if __name__ == "__main__":
    main()
