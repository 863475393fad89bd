"""Tokens a second of maingrad and its peers, each in its own process, on the same model and data.

    python benchmarks/throughput.py               # A B C D Q G on a GPU; the CPU's workloads without one
    python benchmarks/throughput.py A B --profile traces

A contender whose losses are not finite, or part from the others', gets no speed.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import CONTENDERS
from launch import on_ranks
from results import OURS, faults, table
from torch.autograd import DeviceType
from torch.multiprocessing.spawn import ProcessException
from workloads import WORKLOADS

WARM_UP = 2


def timed(device, function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    if device == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def measure(workload, name, steps, trace=None):
    # A GPU draws the weights much faster. Each contender then starts as a user does, from the host.
    with torch.device(workload.device):
        model = workload.model()
    model.cpu()
    torch.cuda.empty_cache()
    flops = workload.flops_per_token(model)
    step, setting_up = timed(workload.device, CONTENDERS[name], workload, model)
    losses, seconds = [], []
    for number in range(WARM_UP + steps):
        if number == WARM_UP and workload.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        batches = workload.batches(number, dist.get_rank())
        dist.barrier()
        loss, took = timed(workload.device, lambda batches: step(batches).loss, batches)
        losses.append(loss)
        seconds.append(took)
    # Reserved memory, because allocated memory leaves out the pool of a CUDA graph.
    peak = torch.cuda.max_memory_reserved() if workload.device == "cuda" else None
    return {
        "workload": str(workload),
        "precision": workload.strategy["precision"],
        "tokens": workload.rows * workload.length * workload.micro_batches * workload.ranks,
        "flops": flops,
        "losses": losses,
        "first": setting_up + seconds[0],
        "seconds": seconds[WARM_UP:],
        "peak": peak,
        "kernels": profile(workload, step, batches, trace) if trace else None,
    }


def profile(workload, step, batches, trace):
    """Writes the trace of a step. Returns each kernel's milliseconds, calls and name, the longest first."""
    with torch.profiler.profile() as profiler:
        timed(workload.device, step, batches)
    if dist.get_rank() == 0:
        profiler.export_chrome_trace(trace)
    events = profiler.key_averages()
    kernels = [(e.self_device_time_total, e) for e in events if e.device_type == DeviceType.CUDA]
    kernels = kernels or [(event.self_cpu_time_total, event) for event in events]
    return sorted(([took / 1000, event.count, event.key[:120]] for took, event in kernels), reverse=True)


def sustained_gemm(workload, size=None):
    """FLOP/s of one rank's large matrix products, once the device has had time to throttle."""
    dtype = torch.bfloat16 if workload.strategy["precision"] == "bf16" and not workload.env else torch.float32
    size, repeats = (size or 8192, 500) if workload.device == "cuda" else (size or 1024, 50)
    matrix, out = torch.randn(2, size, size, device=workload.device).to(dtype)
    runs = [
        timed(workload.device, lambda: [torch.mm(matrix, matrix, out=out) for _ in range(repeats)])
        for _ in range(4)
    ]
    return 2 * size**3 * repeats / runs[-1][1]


def compare(key, workload, arguments):
    def run(function, *rest):
        with tempfile.TemporaryDirectory() as cache:  # so that the first step pays for compiling
            env = workload.env | {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
            return on_ranks(workload.ranks, workload.device, function, workload, *rest, env=env)[0]

    results, notes = {}, {}
    for _ in range(arguments.rounds):  # in turn, so that a machine that slows down slows all
        for name in ("maingrad", *workload.peers):
            trace = arguments.profile and str(arguments.profile / f"{key}-{name}.json")
            try:
                result = run(measure, name, arguments.steps, trace)
            except ProcessException as error:
                notes[name] = "failed: " + str(error).strip().splitlines()[-1][:100]
                continue
            result["seconds"] += results.get(name, {}).get("seconds", [])
            results[name] = result
            for milliseconds, calls, kernel in (result["kernels"] or [])[:20]:
                print(f"{key}, {name}: {milliseconds:9.2f} ms {calls:6} x {kernel}")

    results = {name: result for name, result in results.items() if name not in notes}
    gemm = run(sustained_gemm)
    print(f"\n{key}: {workload}; sustained GEMM {gemm / 1e12:.3g} TFLOP/s a rank\n")
    print(table(results, notes, gemm * workload.ranks), flush=True)
    return (faults(results) | notes).keys().isdisjoint(OURS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=" ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=6, help=f"timed steps, after {WARM_UP} that are not")
    parser.add_argument("--rounds", type=int, default=1, help="how often each contender is started")
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, help="instead of the workload's own")
    parser.add_argument(
        "--profile", type=Path, help="a folder for a trace of one more step of each contender"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}: choose from {' '.join(WORKLOADS)}")
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    right = True
    for key in arguments.workloads or [
        key for key, workload in WORKLOADS.items() if workload.device == device
    ]:
        workload = WORKLOADS[key]
        if workload.device == "cuda" != device:
            parser.error(f"workload {key} needs a GPU")
        peers = workload.peers if arguments.peers is None else tuple(arguments.peers)
        right &= compare(key, replace(workload, peers=peers), arguments)
    raise SystemExit(not right)


if __name__ == "__main__":
    main()
