"""What ``reproducible=True`` adds to a step, at each ZeRO stage.

    python benchmarks/reproducible.py                                  # two CPU ranks of one thread each
    python benchmarks/reproducible.py --device cuda --ranks 8 --workload A --compile

Two engines train the same model on the same batches, one with the option and one without. Their steps
alternate, so that a busy machine slows both. The run fails if their losses part, or if the weights with the
option are not the same at every stage.
"""

import argparse
import gc
import math
import statistics
import time
from dataclasses import replace

import torch
import torch.distributed as dist
from launch import on_ranks
from workloads import ON_A_CPU, WORKLOADS

import maingrad
from maingrad.state.whole import weights_hash

WARM_UP = 2


def timed(engine, batches):
    """The loss, the step's seconds, and all ranks' seconds of CPU time."""
    dist.barrier()
    start = torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)
    loss = engine.train_step(batches).loss
    engine._store.weights.await_all()
    if engine.device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
    seconds = torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64) - start
    dist.all_reduce(seconds)
    return loss, seconds[0].item() / engine.world_size, seconds[1].item()


def compare(workload, zero, options):
    if workload.device == "cpu":
        torch.set_num_threads(1)  # as the option does
    engines = []
    for reproducible in (False, True):
        model = workload.model()
        settings = workload.strategy | {"zero": zero, "compile": options.compile}
        strategy = maingrad.Strategy(**settings, reproducible=reproducible)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        engines.append(maingrad.Engine(model, optimizer, strategy, max_grad_norm=1.0, device=workload.device))
    pairs = []
    for step in range(WARM_UP + options.steps):
        batches = [one | {"labels": one["input_ids"]} for one in workload.batches(step, dist.get_rank())]
        gc.collect()
        order = -1 if step % 2 else 1
        off, on = [timed(engine, batches) for engine in engines[::order]][::order]
        assert math.isclose(off[0], on[0], rel_tol=5e-3), f"the losses part: {off[0]} and {on[0]}"
        pairs.append((off[1], on[1], on[1] / off[1], on[2] / off[2]))
    medians = [statistics.median(column) for column in zip(*pairs[WARM_UP:], strict=True)]
    return medians, weights_hash(engines[1]._store)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, help="default: a Llama of 30M parameters")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro_batches", type=int, default=4, help="for each rank and step")
    parser.add_argument("--zero", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--compile", action="store_true", help="in both engines")
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in ("device", "ranks", "micro_batches")}
    workload = replace(WORKLOADS.get(options.workload, ON_A_CPU), **sizes)
    print(f"{workload}\n\n| `zero` | Off, s | On, s | Step time | CPU time |\n" + "|---" * 5 + "|")
    hashes = set()
    for zero in options.zero:
        (off, on, wall, cpu), found = on_ranks(
            options.ranks, options.device, compare, workload, zero, options
        )[0]
        print(f"| {zero} | {off:.2f} | {on:.2f} | {wall - 1:+.1%} | {cpu - 1:+.1%} |", flush=True)
        hashes.add(found)
    assert len(hashes) == 1, f"the stages' weights differ: {hashes}"


if __name__ == "__main__":
    main()
