#!/usr/bin/env python3
"""Checks and times maingrad on a GPU: offline, from a checkout, within deadlines.

See docs/reference/gpu-check.md.

scripts/gpu_check.py --gather-wheels      # beforehand, where there is a network
scripts/gpu_check.py                      # all parts
scripts/gpu_check.py correctness speed    # these two take at most 14 minutes
scripts/gpu_check.py --table build/gpu-check/results.json
scripts/gpu_check.py --rehearse           # at toy sizes, on the simulated device
"""

import argparse
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

import gpu_check_table as tables
import gpu_check_wheels as wheels
from gpu_check_workers import Job, Workers

ROOT = Path(__file__).resolve().parents[1]
MINUTES = {"correctness": 6, "speed": 8, "experts": 5, "offload": 8, "activations": 5, "profiles": 8}
TASKS = "gpu_check_tasks"
# Of its part's time, so that a peer or a test that hangs leaves some for the others.
LONGEST_RUN = 0.45

# The files of GPU tests that tell most, in order. The others follow.
FIRST_TESTS = ("kernels", "cuda_graphs", "nccl", "tuned_path", "masks", "gpu_speed", "verify", "resume")
# maingrad against the peer that is likely to be fastest, then what each target needs, then the rest.
RUNS = """
    A:maingrad A:fsdp2 B:maingrad B:autocast C:maingrad C:autocast-graphs gemm
    A:plain-bf16 B:plain-bf16 C:plain-bf16 B:fsdp2 trainer A:maingrad-compact B:maingrad-compact
    A:autocast B:autocast-graphs C:autocast C:fsdp2 A:autocast-graphs Q:maingrad Q:fsdp2 G:maingrad G:autocast
"""
EXPERTS = "M:maingrad M:fsdp2 M:autocast M:plain-bf16"
OFFLOADED = "D:maingrad D:fsdp2"
ACTIVATIONS = "offload nothing recompute both mlp"
PROFILED = "A:maingrad B:maingrad C:maingrad A:fsdp2 B:autocast C:autocast"


def files_of_gpu_tests():
    def rank(path):
        name = path.stem.removeprefix("test_")
        return (FIRST_TESTS.index(name) if name in FIRST_TESTS else len(FIRST_TESTS)), path

    found = (path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", path.read_text()))
    return [str(path.relative_to(ROOT)) for path in sorted(found, key=rank)]


def jobs_of(part, minutes, folder, *, toy):
    def job(name, task, *arguments):
        return Job(name, f"{TASKS}:{task}", arguments, 60 * minutes * LONGEST_RUN)

    def run(name, steps, trace=None):
        if ":" not in name:
            return job(name, name, toy)
        return job(name, "measure", *name.split(":"), steps, trace, toy)

    if part == "correctness":
        jobs = [
            job("maingrad train", "train", toy),
            *(job(path, "tests", path) for path in files_of_gpu_tests()),
        ]
        return [job("real shapes", "real_shapes"), *jobs] if toy else jobs
    if part == "activations":
        return [job(case, "activations", case, toy) for case in ACTIVATIONS.split()]
    if part == "profiles":
        return [run(name, 1, str(folder / f"{name.replace(':', '-')}.json.gz")) for name in PROFILED.split()]
    names, steps = {"speed": (RUNS, 6), "experts": (EXPERTS, 6), "offload": (OFFLOADED, 3)}[part]
    return [run(name, steps) for name in names.split()]


def checkout():
    """The commit, where there is one, and a digest of the code as it is now."""

    def git(*arguments):
        try:
            return subprocess.run(
                ["git", *arguments], cwd=ROOT, capture_output=True, text=True
            ).stdout.strip()
        except FileNotFoundError:
            return ""

    code = sorted(path for folder in ("src", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    commit = git("rev-parse", "--short", "HEAD") + (" with changes" if git("status", "--porcelain") else "")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in code)).hexdigest()[:12]
    return {"commit": commit or "unknown", "code": digest}


class Record:
    """The JSON file. A later command goes on with it, and runs only what has not run."""

    def __init__(self, path, setting):
        self._path = path
        self.data = {"date": f"{datetime.now(timezone.utc):%Y-%m-%d}", "setting": setting, "parts": {}}
        if path.exists():
            self.data = tables.load(path)
            if changed := [key for key in setting if setting[key] != self.data["setting"].get(key)]:
                raise SystemExit(
                    f"{path} has results of another {changed[0]}: delete it, or name another --output"
                )
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self):
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self.data, indent=1))
        draft.replace(self._path)

    def run(self, workers, part, jobs, deadline, width=1):
        results = self.data["parts"].setdefault(part, {})
        for job in jobs:
            results.setdefault(job.name, {"status": "not run"})
        self.write()

        def heard(job, result):
            results[job.name] = result
            self.write()
            if news := tables.line(self.data, part, job.name):
                print(news, flush=True)

        workers.run([job for job in jobs if results[job.name]["status"] == "not run"], deadline, heard, width)


def environment(packages, *, rehearse):
    paths = [ROOT / "src", packages, ROOT / "scripts", ROOT / "benchmarks"]
    paths += [ROOT / "tests" / "support" / "simcuda" / "startup"] * rehearse
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}


def check(arguments, workers):
    start, heard = time.monotonic(), []
    workers.run([Job("machine", f"{TASKS}:machine")], start + 300, lambda _, result: heard.append(result))
    if heard[-1]["status"] != "done":
        raise SystemExit(f"{heard[-1].get('output', '')}\ngpu_check cannot start: {heard[-1]['note']}")
    record = Record(arguments.output, heard[-1]["value"] | checkout())
    print(tables.heading(record.data), flush=True)
    parts = [part for part in MINUTES if part in arguments.parts or not arguments.parts]
    for part in parts:
        minutes = arguments.minutes or (60 if arguments.rehearse else MINUTES[part])
        jobs = jobs_of(part, minutes, arguments.output.resolve().parent, toy=arguments.rehearse)
        # Tests share the GPU. What is timed has it alone.
        width = min(4, max(1, len(os.sched_getaffinity(0)) // 4)) if part == "correctness" else 1
        print(f"\n{part}: at most {minutes:g} minutes", flush=True)
        record.run(workers, part, jobs, start + 60 * minutes, width)
        start = time.monotonic()
    print(f"\n{tables.markdown(record.data)}\n\nThe results are in {arguments.output}")
    return 1 if tables.failures(record.data) else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=" ".join(MINUTES))
    parser.add_argument("--output", type=Path, help="the JSON file; traces go beside it")
    parser.add_argument("--minutes", type=float, help="for each part, in place of its own deadline")
    parser.add_argument("--wheels", type=Path, default=ROOT / "build" / "wheels", help="the folder of wheels")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--rehearse", action="store_true", help="at toy sizes, on the simulated device")
    modes.add_argument("--table", type=Path, metavar="FILE", help="print a JSON file's tables, as Markdown")
    modes.add_argument(
        "--gather-wheels", nargs="?", const="3.12", metavar="PYTHON", help="for this version (default: 3.12)"
    )
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in MINUTES]:
        parser.error(f"no part {unknown[0]}: choose from {' '.join(MINUTES)}")
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error(f"--minutes must be positive, not {arguments.minutes:g}")
    if (arguments.table or arguments.gather_wheels) and (
        arguments.parts or arguments.output or arguments.minutes
    ):
        parser.error("parts, --output and --minutes are for a run, not for --table or --gather-wheels")
    if arguments.table:
        return print(tables.markdown(tables.load(arguments.table)))
    if arguments.gather_wheels:
        return wheels.gather(arguments.wheels, arguments.gather_wheels)

    name = "rehearsal" if arguments.rehearse else "results"
    arguments.output = arguments.output or ROOT / "build" / "gpu-check" / f"{name}.json"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as packages:
        wheels.install_missing(arguments.wheels, Path(packages))
        with Workers(environment(packages, rehearse=arguments.rehearse), ROOT, f"{TASKS}:preload") as workers:
            return check(arguments, workers)


if __name__ == "__main__":
    sys.exit(main())
