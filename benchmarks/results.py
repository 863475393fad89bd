"""From the contenders' measurements of one workload to their rows of a table. It imports no torch."""

import math
import statistics

OURS = ("maingrad", "maingrad-compact")
# The first of these that has finite losses is the yardstick for all.
EXACT_PEERS = ("autocast", "ddp", "fsdp2", "maingrad-fp32", "autocast-graphs")
WITHOUT_FP32_GRADIENTS = ("plain-bf16",)
COLUMNS = ("Tokens/s", "To the best exact peer", "Of the GEMM rate", "Peak GiB", "First step, s", "Last loss")


def _speed(result):
    return result["tokens"] / statistics.median(result["seconds"])


def faults(results):
    """For each contender that is not ranked, why not."""
    finite = [name for name, result in results.items() if all(map(math.isfinite, result["losses"]))]
    yardstick = next((results[name]["losses"] for name in EXACT_PEERS if name in finite), None)
    found = {}
    for name, result in results.items():
        losses = ", ".join(f"{loss:.4f}" for loss in result["losses"])
        # Without masters the weights move differently, so only the first loss can agree.
        compared = result["losses"][: 1 if name in WITHOUT_FP32_GRADIENTS else None]
        if name not in finite:
            found[name] = f"wrong losses: {losses}"
        elif yardstick is None:
            found[name] = (
                f"unchecked, for lack of an exact peer: {_speed(result):,.0f} tokens/s, losses {losses}"
            )
        elif not all(
            math.isclose(loss, expected, rel_tol=1e-4 if result["precision"] == "fp32" else 5e-3)
            for loss, expected in zip(compared, yardstick, strict=False)
        ):
            found[name] = f"wrong losses: {losses}"
    return found


def speeds(results):
    """Tokens a second, of the contenders whose losses are right."""
    wrong = faults(results)
    return {name: _speed(result) for name, result in results.items() if name not in wrong}


def best_peer(speeds):
    return max((name for name in EXACT_PEERS if name in speeds), key=speeds.get, default=None)


def table(results, notes, gemm):
    """Markdown. `notes` are about contenders without a result; `gemm` is the FLOP/s of all ranks, or None."""
    right = speeds(results)
    lines = [f"| | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"]
    for name, speed in right.items():
        result = results[name]
        cells = (
            f"{speed:,.0f}",
            f"{speed / right[best_peer(right)]:.2f}",
            f"{speed * result['flops'] / gemm:.0%}" if gemm else "",
            "" if result["peak"] is None else f"{result['peak'] / 2**30:.1f}",
            f"{result['first']:.1f}",
            f"{result['losses'][-1]:.4f}",
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    for name, note in (faults(results) | notes).items():
        lines.append(f"| {name} | {note.replace('|', '/')} |{' |' * (len(COLUMNS) - 1)}")
    return "\n".join(lines)
