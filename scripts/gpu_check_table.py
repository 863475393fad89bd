"""From the GPU check's JSON file to a line for each result, and to the manual's Markdown tables."""

import json
import math
import statistics
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))
from results import EXACT_PEERS, OURS, best_peer, faults, speeds, table

LEADS = {"A": 1.12, "B": 1.5, "C": 1.6, "D": 1.3, "M": 1.3}
"""The aims for maingrad's speed, over the fastest exact peer's."""
TIMED = ("speed", "experts", "offload")
PEAK, FIRST_STEP, TRAINER = 0.9, 30, 1.03


def load(path):
    try:
        data = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not (isinstance(data, dict) and {"date", "setting", "parts"} <= data.keys()):
        raise SystemExit(f"{path} holds no results of gpu_check.py")
    for jobs in data["parts"].values():
        for result in jobs.values():
            if result["status"] == "running":
                result |= {"status": "not run", "note": "the check was stopped"}
    return data


def heading(data):
    return (
        "{date}, commit {commit} (code {code}), on one {gpu} with {host}; Python {python}, torch {torch}, "
        "CUDA {cuda}, Triton {triton}, transformers {transformers}."
    ).format(date=data["date"], **data["setting"])


def _state(result):
    return ": ".join(filter(None, [result["status"], result.get("note")]))


def _value(data, name):
    result = data["parts"].get("speed", {}).get(name, {})
    return result["value"] if result.get("status") == "done" else None


def _workloads(data):
    """For each workload: the contenders' measurements, and why the others have none."""
    found = {}
    for part in TIMED:
        for name, result in data["parts"].get(part, {}).items():
            if ":" in name:
                key, contender = name.split(":")
                results, notes = found.setdefault(key, ({}, {}))
                if result["status"] == "done":
                    results[contender] = result["value"]
                else:
                    notes[contender] = _state(result)
    return dict(sorted(found.items()))


def _activations(data):
    jobs = data["parts"].get("activations", {})
    return {case: result["value"] for case, result in jobs.items() if result["status"] == "done"}


def _check(name, result):
    """How a check of correctness has come out so far."""
    value = result.get("value")
    if name.startswith("tests/") and value:
        counts = Counter(outcome.partition(":")[0] for outcome in value.values())
        summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        return summary + ("" if result["status"] in ("done", "running") else f" ({result['note']})")
    if result["status"] != "done":
        return _state(result)
    if name == "maingrad train":
        losses = f"loss {value['losses'][-1]:.4f}, and {value['cpu_losses'][-1]:.4f} on the CPU"
        return f"failed: {'; '.join(value['problems'])}" if value["problems"] else f"passed: {losses}"
    return "passed" if value else "no tests"


def _failed_tests(name, result):
    outcomes = (name.startswith("tests/") and result.get("value")) or {}
    return [
        f"{name}::{test} {outcome.splitlines()[0]}"
        for test, outcome in outcomes.items()
        if outcome.startswith("failed")
    ]


def line(data, part, name):
    """The news of one job, if it is worth a line."""
    result = data["parts"][part][name]
    value, start = result.get("value"), f"  {result['took']:5.0f} s  {name}"
    if result["status"] == "running":
        ended = [item for item in (value or {}).items() if item[1] != "not run"]
        return f"{start}::{ended[-1][0]} {ended[-1][1].splitlines()[0]}" if ended else None
    if part == "correctness" or result["status"] != "done":
        return f"{start}: {_check(name, result)}"
    if part == "activations":
        return f"{start}: a peak of {value['peak'] / 2**30:.3g} GiB, and {value['seconds']:.3g} s a step"
    if name == "gemm":
        return f"{start}: {value / 1e12:.3g} TFLOP/s"
    if name == "trainer":
        return f"{start}: {value['trainer'] / value['engine']:.3f} of the bare engine's time"
    if part == "profiles":
        return "\n".join(
            [start, *(f"{ms:19.2f} ms {n:6} x {kernel}" for ms, n, kernel in value["kernels"][:10])]
        )
    key, contender = name.split(":")
    results = _workloads(data)[key][0]
    right, lines = speeds(results), [f"{start}: {faults(results).get(contender, 'its losses are right')}"]
    lines += [
        f"{'':11}{key}: " + ", ".join(f"{one} {speed:,.0f}" for one, speed in right.items()) + " tokens/s"
    ]
    return "\n".join(lines[: 1 + bool(right)] + [f"{'':11}{warning}" for warning in value["warnings"]])


def failures(data):
    """maingrad's own. In a rehearsal, whatever did not run to its end is one too."""
    found, rehearsal = [], data["setting"]["simulated"]
    for jobs in data["parts"].values():
        for name, result in jobs.items():
            ours = ":" not in name or name.split(":")[1] in OURS
            if result["status"] != "done" and (rehearsal or (ours and result["status"] == "failed")):
                found.append(f"{name} {_state(result)}")
            found += _failed_tests(name, result)
            if name == "maingrad train" and result["status"] == "done":
                found += [f"{name}: {problem}" for problem in result["value"]["problems"]]
    losses = [value["loss"] for value in _activations(data).values()]
    if not all(math.isclose(loss, losses[0], rel_tol=5e-3) for loss in losses):
        found.append(f"the losses differ with recomputation and offload: {losses}")
    for key, (results, _) in _workloads(data).items():
        wrong = {name: fault for name, fault in faults(results).items() if fault.startswith("wrong")}
        found += [f"{key}:{name} has {fault}" for name, fault in wrong.items() if rehearsal or name in OURS]
    return found


def targets(data):
    """Rows of the target, the figure, and the verdict."""

    def row(title, figure, meets, caveat=""):
        if figure is None:
            return title, "", "not measured"
        return title, f"{figure:.4g}", ("met" + caveat if meets(figure) else "**missed**")

    def ratio(values, ours, peer):
        return values[ours] / values[peer] if ours in values and peer in values else None

    workloads = _workloads(data)
    for key, lead in LEADS.items():
        results, notes = workloads.get(key, ({}, {}))
        right = speeds(results)
        peer, absent = best_peer(right), [name for name in EXACT_PEERS if name in notes | faults(results)]
        yield row(
            f"{key}: speed of at least {lead} x the best exact peer's" + (f" ({peer})" if peer else ""),
            ratio(right, "maingrad", peer),
            lambda figure, lead=lead: figure >= lead,
            f", without {' and '.join(absent)}" if absent else "",
        )
        if key in ("D", "M"):
            continue
        yield row(f"{key}: faster than plain bf16", ratio(right, "maingrad", "plain-bf16"), lambda x: x > 1)
        peaks = {name: results[name]["peak"] for name in right}
        for ours in OURS if key != "C" else ():
            title = f"{key}: peak memory of {ours} at most {PEAK} x FSDP2's"
            yield row(title, ratio(peaks, ours, "fsdp2"), lambda figure: figure <= PEAK)
        first = results["maingrad"]["first"] if "maingrad" in right else None
        yield row(f"{key}: first step within {FIRST_STEP} s", first, lambda figure: figure <= FIRST_STEP)
    cost = ratio(_value(data, "trainer") or {}, "trainer", "engine")
    yield row(f"`maingrad train` within {TRAINER} x the bare engine's time", cost, lambda x: x <= TRAINER)


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |" for cells in lines)


def speed_tables(data):
    gemm, sections = _value(data, "gemm"), []
    if gemm:
        sections.append(f"The sustained bf16 GEMM rate is {gemm / 1e12:.0f} TFLOP/s.")
    for key, (results, notes) in _workloads(data).items():
        if results:
            steps = statistics.mode(len(result["seconds"]) for result in results.values())
            sections.append(
                f"**{key}**: {next(iter(results.values()))['workload']}; the median of {steps} steps."
            )
            sections.append(table(results, notes, gemm))
            sections += [f"{name}: {text}" for name, result in results.items() for text in result["warnings"]]
    return [*sections, _table(("Target", "Measured", "Verdict"), targets(data))]


def markdown(data):
    sections, parts = [heading(data)], data["parts"]
    if "correctness" in parts:
        rows = [(f"`{name}`", _check(name, result)) for name, result in parts["correctness"].items()]
        sections.append(_table(("Check", "Result"), rows))
    if data["setting"]["simulated"]:
        done = sum(result["status"] == "done" for jobs in parts.values() for result in jobs.values())
        sections.append(
            f"**Simulated**: {done} jobs of a rehearsal ran to their end. They say nothing of speed."
        )
    elif parts.keys() & TIMED:
        sections += speed_tables(data)
    if (cases := _activations(data)) and not data["setting"]["simulated"]:
        sizes = ("kept", "peak", "planned peak", "host")
        rows = [
            (case, *(f"{value[size] / 2**30:.2f}" for size in sizes), f"{value['seconds']:.3g}")
            for case, value in cases.items()
        ]
        sections.append(_table(("Activations", *(f"{size}, GiB" for size in sizes), "step, s"), rows))
    for part, jobs in parts.items():
        if left := [name for name, result in jobs.items() if result["status"] == "not run"]:
            sections.append(f"Not run in {part}: {', '.join(left)}.")
    if failed := failures(data):
        sections.append("Failures:\n\n" + "\n".join(f"- {failure}" for failure in failed))
    return "\n\n".join(sections)
