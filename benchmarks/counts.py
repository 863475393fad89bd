"""What one step does, counted on the simulated GPU: maingrad beside its compiled peers. Nothing is timed.

    python benchmarks/counts.py                  # A, B, C, and G for dropout: 10 to 15 seconds a row
    python benchmarks/counts.py A --cases packed --contenders maingrad --kernels

The cases are plain and packed rows on one GPU, and plain rows on one rank of 8, under dp or a stage of ZeRO.

Each step runs at its real shapes and depth, on a device that skips the arithmetic of large tensors (see
tests/support/simcuda/hollow.py). The figures are those of one step after the graphs are captured.

Host waits      calls that block the host until the device has caught up, in a loop that reads each step's
                loss, and in one that never does. After a wait on an event, the kernels that are still queued.
Launches        what the host starts: each call of a kernel or a copy is one, and so is a graph's replay.
Kernels         the same, with a replay counted as the kernels within it. A library's call (a GEMM, attention,
                a collective, an op over a list of tensors) counts as one, however many it takes.
Inductor        the kernels that it generates for sm_90, and the bytes that they read and write, from their
                index expressions and buffers. Caches are not modelled, so a slice that is read at two indexes
                may count twice. GEMMs and attention are not in it.
Gradients       bytes that all other kernels read and write on the FP32 gradients, from each call's arguments.
                A Triton kernel is taken to read them, and to write them if it does so in the interpreter.
                Not given where gradients are sharded.
Wire            bytes that a rank sends, if each collective is a ring.
"""

import argparse
import gc
import sys
import warnings
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

# Before anything asks torch whether there is a GPU.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from simcuda import hollow, syncs

# isort: split
from contenders import CONTENDERS
from results import OURS
from workloads import WORKLOADS

CASES = {"plain": None, "packed": None, "dp": 0, "zero1": 1, "zero2": 2, "zero3": 3}
"""With the stage of ZeRO, on `RANKS` ranks."""
RANKS = 8
COLUMNS = (
    "Simulated, one step | Contender | Host waits, loss read | Loss unread | Launches | Kernels | "
    "Inductor's kernels | Inductor, GB | Gradients, GB | Wire, GB"
)


def count(workload, name):
    """The counts of a step, its waits with the loss read and unread, and the lines that maingrad printed."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workload.ranks)
    with torch.device("cuda"):
        model = workload.model()
    batches = workload.batches(0, 0)
    marking = register_optimizer_step_pre_hook(lambda *_: hollow.mark_gradients(model.parameters()))
    with marking, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = CONTENDERS[name](workload, model)

        def counted(*, read):
            syncs.clear()
            with hollow.counting() as counts:
                result = step(batches)
                if read:
                    _ = result.loss
            return counts, syncs.copy()

        counted(read=True)  # compiles and captures
        if name in OURS and workload.strategy.get("zero", 0) < 2:
            step.engine.accumulate([batch | {"labels": batch["input_ids"]} for batch in batches[:1]])
            hollow.mark_gradients(model.parameters())
            _ = step.engine.step().loss
        counted(read=True)
        read = counted(read=True)
        counted(read=False)
        unread = counted(read=False)
    dist.destroy_process_group()
    lines = {str(warning.message) for warning in caught if str(warning.message).startswith("maingrad")}
    return read, unread, sorted(lines)


def on_gradients(counts):
    by_kernel = Counter()
    for (storage, kernel), moved in counts.touched.items():
        by_kernel[kernel] += moved * (storage in hollow.state.gradients)
    return +by_kernel


def report(title, workload, name, *, kernels):
    read, unread, lines = count(workload, name)
    counts = read[0]
    sharded = workload.strategy.get("zero", 0) >= 2 or name == "fsdp2"
    cells = (
        *(
            f"{waits.total()}" + (f" ({min(c.queued)} queued)" if c.queued else "")
            for c, waits in (read, unread)
        ),
        f"{counts.launches:,}",
        f"{counts.kernels.total():,}",
        f"{sum(counts.kernels[kernel] for kernel in counts.inductor):,}",
        f"{counts.inductor.total() / 1e9:.1f}",
        "" if sharded else f"{on_gradients(counts).total() / 1e9:.1f}",
        f"{counts.wire.total() / 1e9:.2f}",
    )
    print(f"| {title} | {name} | {' | '.join(cells)} |", flush=True)
    if kernels:
        moved = (
            counts.inductor + on_gradients(counts) + Counter({f"nccl {k}": v for k, v in counts.wire.items()})
        )
        for kernel in sorted(counts.kernels, key=lambda kernel: (-moved[kernel], -counts.kernels[kernel])):
            gigabytes = f"{moved[kernel] / 1e9:.2f} GB" if moved[kernel] else ""
            print(f"    {counts.kernels[kernel]:6} x {gigabytes:>10}  {kernel}")
        for place, times in read[1].items():
            print(f"    {times:6} x {'wait':>10}  {place}")
    return [f"{title}: {line}" for line in lines]


def rows(key, case, contenders):
    workload, zero = WORKLOADS[key], CASES[case]
    if zero is None:
        return [(f"{key}, {case}", replace(workload, packed=case == "packed"), name) for name in contenders]
    workload = replace(workload, ranks=RANKS, strategy=workload.strategy | {"zero": zero})
    # FSDP2 is the one peer here that shards. It keeps weights and gradients whole but against ZeRO-3.
    names = dict.fromkeys(name if name in OURS else "fsdp2" for name in contenders)
    return [(f"{key}, {case} on {RANKS} ranks", workload, name) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list("ABCG"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=("plain", "packed", "dp", "zero3"))
    contenders = sorted(CONTENDERS.keys() - {"autocast-graphs", "ddp"})  # these need CUDA's own C++
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=("maingrad", "autocast"))
    parser.add_argument(
        "--kernels", action="store_true", help="list each kernel with its bytes, and each wait"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {key for key in WORKLOADS if WORKLOADS[key].device == "cuda"}:
        parser.error(f"{unknown.pop()} is no workload for a GPU")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    notes = []
    for key, case in product(arguments.workloads, arguments.cases):
        for row in rows(key, case, arguments.contenders):
            notes += report(*row, kernels=arguments.kernels)
            torch._dynamo.reset()
            gc.collect()
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
