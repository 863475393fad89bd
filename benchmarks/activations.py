"""The activation bytes on the device at a long context, with recomputation and offload, beside the plan's.

    python benchmarks/activations.py                 # Llama-3.2-1B's shape, on 32,768 tokens
    python benchmarks/activations.py --length 8192 --cases recompute offload

Without a GPU it runs on the simulated one that skips large arithmetic (tests/support/simcuda/hollow.py).
That allocates what Inductor's code and the kernels' results do, but no library's workspace, and has no times.

Kept    what the device holds when the last block's forward has ended, beyond what it holds between steps
Peak    the same at the step's peak
Host    the pinned memory that holds activations
"""

import argparse
import gc
import sys
import time
import warnings
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    import_module("simcuda.hollow")

from contenders import Ours
from workloads import WORKLOADS

from maingrad.optim.groups import memberships
from maingrad.planner.estimate import Estimator, Workload
from maingrad.planner.hardware import GIB, Hardware
from maingrad.transforms import offload
from maingrad.transforms.precision import Precision

CASES = {
    "nothing": {},
    "recompute": {"recompute": True},
    "mlp": {"recompute_modules": ["*.mlp"]},
    "offload": {"offload_activations": True},
    "both": {"offload_activations": True, "recompute": True},
}


def planned(workload, strategy):
    with torch.device("meta"):
        model = workload.model()
    groups = memberships([torch.optim.AdamW(model.parameters())], dict(model.named_parameters()))
    sizes = Workload(1, workload.length, workload.rows * workload.micro_batches)
    estimator = Estimator(model, groups, Precision.of(strategy, torch.device("cuda")), sizes, Hardware())
    return estimator.estimate(strategy, workload.rows)


def measure(workload, case):
    """Of the second step: the first compiles, and pins the host's memory."""
    with torch.device("cuda"):
        model = workload.model()
    kept, batches = [], workload.batches(0, 0)
    # The hook also turns CUDA graphs off, whose memory the allocator's figures would leave out.
    model.model.norm.register_forward_pre_hook(lambda *_: kept.append(torch.cuda.memory_allocated()))
    with patch.object(offload, "host_zeros", wraps=offload.host_zeros) as pin, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "maingrad runs without CUDA graphs")
        step = Ours(workload, model, **CASES[case])
        _ = step(batches).loss
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        resting, start = torch.cuda.memory_allocated(), time.perf_counter()
        loss = step(batches).loss
        torch.cuda.synchronize()
    seconds, plan = time.perf_counter() - start, planned(workload, step.engine.strategy)
    return {
        "kept": kept[-1] - resting,
        "peak": torch.cuda.max_memory_allocated() - resting,
        "host": pin.call_count * offload.PAGE,
        "planned peak": plan.memory.activations + plan.memory.buffers,
        "planned host": plan.memory.host,
        "seconds": seconds,
        "planned seconds": plan.seconds,
        "loss": loss,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--length", type=int, default=WORKLOADS["L"].length)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    workload, simulated = replace(WORKLOADS["L"], length=arguments.length), "simcuda" in sys.modules
    sizes = ("kept", "peak", "planned peak", "host", "planned host")
    others = () if simulated else ("seconds", "planned seconds", "loss")
    print(f"{workload}, on one {torch.cuda.get_device_name()}\n")
    titles = [f"{name.capitalize()}, GiB" for name in sizes] + [name.capitalize() for name in others]
    print(f"| {'Simulated' * simulated} | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|")
    for case in arguments.cases:
        found = measure(workload, case)
        cells = [f"{found[name] / GIB:.2f}" for name in sizes] + [f"{found[name]:.4g}" for name in others]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
        torch._dynamo.reset()
        gc.collect()


if __name__ == "__main__":
    main()
