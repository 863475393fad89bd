"""Tokens a second of maingrad and its peers, each in its own process, on the same model and data.

    python benchmarks/throughput.py               # A B C D Q G on a GPU; the CPU's workloads without one
    python benchmarks/throughput.py A B --profile traces

A contender whose losses are not finite, or part from the others', gets no speed.
"""

import argparse
import math
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import CONTENDERS, OURS, WITHOUT_FP32_GRADIENTS
from launch import on_ranks
from torch.multiprocessing.spawn import ProcessException
from workloads import WORKLOADS

WARM_UP = 2


def timed(device, function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    if device == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def measure(workload, name, steps, trace):
    model = workload.model()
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
    if trace:
        with torch.profiler.profile() as profile:
            timed(workload.device, step, batches)
        if dist.get_rank() == 0:
            profile.export_chrome_trace(trace)
            print(profile.key_averages().table(sort_by=f"self_{workload.device}_time_total", row_limit=20))
    first = setting_up + seconds[0]
    return {"losses": losses, "first": first, "seconds": seconds[WARM_UP:], "peak": peak, "flops": flops}


def sustained_gemm(workload):
    """FLOP/s of one rank's large matrix products, once the device has had time to throttle."""
    dtype = torch.bfloat16 if workload.strategy["precision"] == "bf16" and not workload.env else torch.float32
    size, repeats = (8192, 500) if workload.device == "cuda" else (1024, 50)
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

    exact = [name for name in results if name not in OURS | WITHOUT_FP32_GRADIENTS]
    tolerance = 1e-4 if workload.strategy["precision"] == "fp32" else 5e-3
    finite = (results[name]["losses"] for name in exact if all(map(math.isfinite, results[name]["losses"])))
    expected = next(finite, None)
    for name, result in list(results.items()):
        if expected is None:
            notes[name] = f"no exact peer to check these losses against: {result['losses']}"
            continue
        # Without masters the weights move differently, so only the first loss can agree.
        pairs = list(zip(result["losses"], expected, strict=True))[
            : 1 if name in WITHOUT_FP32_GRADIENTS else None
        ]
        if not all(map(math.isfinite, result["losses"])) or not all(
            math.isclose(*p, rel_tol=tolerance) for p in pairs
        ):
            notes[name] = f"wrong losses: {result['losses']}"
    report(
        key, workload, {n: r for n, r in results.items() if n not in notes}, notes, exact, run(sustained_gemm)
    )
    return OURS.isdisjoint(notes)


def report(key, workload, results, notes, exact, gemm):
    tokens = workload.rows * workload.length * workload.micro_batches * workload.ranks
    speeds = {name: tokens / statistics.median(result["seconds"]) for name, result in results.items()}
    best = max((speeds[name] for name in exact if name in speeds), default=math.nan)
    print(
        f"\n{key}: {workload.title}, {workload.micro_batches} x {workload.rows} x {workload.length} tokens "
        f"on {workload.ranks} rank(s), {workload.strategy}; sustained GEMM {gemm / 1e12:.3g} TFLOP/s a rank\n"
    )
    print("| | Tokens/s | To the best exact peer | Of the GEMM rate | Peak GiB | First step, s | Last loss |")
    print("|---" * 7 + "|")
    for name, result in results.items():
        share = speeds[name] * result["flops"] / (gemm * workload.ranks)
        peak = "" if result["peak"] is None else f"{result['peak'] / 2**30:.1f}"
        cells = (
            f"{speeds[name]:,.0f}",
            f"{speeds[name] / best:.2f}",
            f"{share:.0%}",
            peak,
            f"{result['first']:.1f}",
        )
        print(f"| {name} | {' | '.join(cells)} | {result['losses'][-1]:.4f} |")
    for name, note in notes.items():
        print(f"| {name} | {note} |", flush=True)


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
