"""Bytes per parameter on each rank with bf16 AdamW: kept between steps, and at the peak of a step.

    python benchmarks/memory.py --ranks 4

On a CPU it reads the resident memory of each process from Linux, so nothing that the engine holds can hide.
"""

import argparse
import ctypes
import gc
import math
import re
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import CONTENDERS
from launch import on_ranks
from workloads import ON_A_CPU, llama

import maingrad

# Every tensor but the smallest then has pages of its own, which go back to the system when it is freed.
PLAIN_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536", "MIMALLOC_PURGE_DELAY": "0"}


def usage(device):
    """Bytes now, and at most since the last call."""
    gc.collect()
    if device == "cuda":
        figures = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return figures
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return tuple(1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ("VmRSS", "VmHWM"))


def measure(workload, name):
    def start(workload):
        if name != "maingrad":
            model = workload.model()
        else:
            with maingrad.empty_weights():
                model = workload.model()
        return sum(parameter.numel() for parameter in model.parameters()), CONTENDERS[name](workload, model)

    def train(step, number):
        assert math.isfinite(step(workload.batches(number, dist.get_rank())).loss)

    # A model of one layer loads the libraries and fills their caches.
    train(start(replace(workload, config=workload.config | {"num_hidden_layers": 1}))[1], 0)
    base = usage(workload.device)[0]
    parameters, step = start(workload)
    loading = usage(workload.device)[1]
    train(step, 0)
    usage(workload.device)
    train(step, 1)
    return [(figure - base) / parameters for figure in (*usage(workload.device), loading)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    arguments = parser.parse_args()
    d = arguments.ranks
    config = llama(512, 1408, 24, 8, 4, 4096)
    workload = replace(ON_A_CPU, config=config, rows=1, length=32, ranks=d, device=arguments.device)
    print(f"| {d} ranks | Formula | Kept | Peak of a step | Peak of loading |\n" + "|---" * 5 + "|")
    formulas = {0: 18, 1: 6 + 12 / d, 2: 2 + 16 / d, 3: 18 / d}
    rows = [(f"zero {stage}", "maingrad", {"zero": stage}, f"{size:.2f}") for stage, size in formulas.items()]
    rows.insert(1, ("zero 0, compact masters", "maingrad", {"compact_masters": True}, "16.125"))
    for title, name, options, formula in [*rows, ("FSDP2", "fsdp2", {"zero": 3}, "")]:
        job = replace(workload, strategy={"precision": "bf16", "compile": False} | options)
        ranks = on_ranks(d, job.device, measure, job, name, env=PLAIN_MALLOC)
        worst = " | ".join(f"{max(figures):.2f}" for figures in zip(*ranks, strict=True))
        print(f"| {title} | {formula} | {worst} |", flush=True)


if __name__ == "__main__":
    main()
