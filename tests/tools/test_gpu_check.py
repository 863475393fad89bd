"""scripts/gpu_check.py: its deadlines, peers that die, and its tables. The jobs here need no torch."""

import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from paths import ROOT

SCRIPT = ROOT / "scripts" / "gpu_check.py"
sys.path.append(str(SCRIPT.parent))

import gpu_check  # noqa: E402
import gpu_check_table as tables  # noqa: E402
import gpu_check_wheels as wheels  # noqa: E402
from gpu_check_workers import Job, Workers  # noqa: E402

JOBS = """
import os, subprocess, sys, time

def answer(value):
    return value

def die():
    print("last words")
    os.kill(os.getpid(), 9)

def run_out():
    raise MemoryError("no room")

def hang(report):
    report(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)
"""
SETTING = dict.fromkeys(["commit", "code", "gpu", "host", "python", "torch", "cuda", "triton"], "?")
SETTING |= {"transformers": "?", "simulated": False}


@pytest.fixture
def workers(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    with Workers(os.environ | {"PYTHONPATH": str(tmp_path)}, tmp_path, margin=0) as workers:
        yield workers


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_the_jobs_after_a_peer_that_dies_hangs_or_runs_out_of_memory_still_run(workers):
    jobs = [Job("dies", "jobs:die"), Job("hangs", "jobs:hang", limit=0.5), Job("full", "jobs:run_out")]
    results = {}
    jobs.append(Job("last", "jobs:answer", (7,)))
    workers.run(jobs, time.monotonic() + 120, lambda job, result: results.update({job.name: result}))
    assert {name: (result["status"], result.get("note")) for name, result in results.items()} == {
        "dies": ("failed", "it was killed by SIGKILL, perhaps for lack of memory"),
        "hangs": ("failed", "it had said nothing for 0.5 s"),
        "full": ("failed", "MemoryError: no room"),
        "last": ("done", None),
    }
    assert "last words" in results["dies"]["output"] and results["last"]["value"] == 7
    assert "in hang" in results["hangs"]["output"]


def test_a_hang_of_any_job_is_noticed_before_the_deadline(tmp_path):
    for part, minutes in gpu_check.MINUTES.items():
        assert all(job.limit < 30 * minutes for job in gpu_check.jobs_of(part, minutes, tmp_path, toy=False))


def test_a_deadline_ends_a_job_with_its_children_and_a_later_run_takes_up_what_was_cut(
    workers, tmp_path, monkeypatch
):
    path, ahead, clock = tmp_path / "results.json", [], time.monotonic

    def line(data, part, name):
        """The deadline passes once the job that hangs has a child."""
        assert json.loads(path.read_text()) == data
        if data["parts"][part][name]["status"] == "running":
            ahead.append(1000)

    monkeypatch.setattr(tables, "line", line)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(ahead))
    jobs = [Job("first", "jobs:answer", (1,)), Job("hangs", "jobs:hang"), Job("last", "jobs:answer", (2,))]
    gpu_check.Record(path, SETTING).run(workers, "profiles", jobs, clock() + 120)
    results = tables.load(path)["parts"]["profiles"]
    assert [result["status"] for result in results.values()] == ["done", "not run", "not run"]
    assert "Not run in profiles: hangs, last." in tables.markdown(tables.load(path))
    patience = clock() + 10
    while is_alive(results["hangs"]["value"]):
        assert clock() < patience

    again = [Job(job.name, "jobs:answer", (3,)) for job in jobs]
    gpu_check.Record(path, SETTING).run(workers, "profiles", again, time.monotonic() + 120)
    assert [result["value"] for result in tables.load(path)["parts"]["profiles"].values()] == [1, 3, 3]
    with pytest.raises(SystemExit, match="has results of another gpu"):
        gpu_check.Record(path, SETTING | {"gpu": "another"})


def measured(seconds, losses=(9.0, 8.0), peak=2**30, first=20.0):
    value = {"workload": "a model", "precision": "bf16", "tokens": 1000, "flops": 1e9, "warnings": []}
    value |= {"losses": list(losses), "seconds": [seconds, seconds, 99], "peak": peak, "first": first}
    return {"status": "done", "took": 1, "value": value}


def speed_results(**setting):
    speed = {
        "A:maingrad": measured(0.5, first=31),
        "A:fsdp2": measured(0.6, peak=2**31),
        "A:autocast": measured(0.8),
        "A:autocast-graphs": measured(0.1, losses=(9.0, float("nan"))),
        "A:plain-bf16": measured(0.4, losses=(9.0, 8.5)),
        "B:maingrad": measured(0.25, losses=(9.0, 8.1)),
        "B:autocast": measured(1),
        "B:fsdp2": {"status": "failed", "took": 1, "note": "OutOfMemoryError"},
        "C:maingrad": {"status": "not run"},
        "gemm": {"status": "done", "took": 1, "value": 4e12},
    }
    return {"date": "2026-01-01", "setting": SETTING | setting, "parts": {"speed": speed}}


def test_the_table_has_ratios_to_the_best_right_peer_and_no_speed_for_wrong_losses(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(speed_results()))
    command = [sys.executable, "-S", SCRIPT, "--table", tmp_path / "results.json"]  # -S: with no packages
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in (
        "| maingrad | 2,000 | 1.20 | 50% | 1.0 | 31.0 | 8.0000 |",
        "| autocast-graphs | wrong losses: 9.0000, nan |",
        "| maingrad | wrong losses: 9.0000, 8.1000 |",
        "| fsdp2 | failed: OutOfMemoryError |",
        "1.12 x the best exact peer's (fsdp2) | 1.2 | met, without autocast-graphs |",
        "| A: faster than plain bf16 | 0.8 | **missed** |",
        "| A: peak memory of maingrad at most 0.9 x FSDP2's | 0.5 | met |",
        "| A: first step within 30 s | 31 | **missed** |",
        "1.5 x the best exact peer's (autocast) |  | not measured |",
        "Not run in speed: C:maingrad.",
    ):
        assert expected in text
    assert "4,000" not in text and "10,000" not in text
    assert tables.failures(speed_results()) == ["B:maingrad has wrong losses: 9.0000, 8.1000"]


@pytest.mark.parametrize(("seconds", "verdict"), [(0.5, "1.4 | met"), (0.56, "1.25 | **missed**")])
def test_the_experts_are_held_to_1_3_times_the_best_peer_with_fp32_gradients(seconds, verdict):
    times = {"maingrad": seconds, "fsdp2": 0.7, "autocast": 2, "plain-bf16": 0.1}
    jobs = {f"M:{name}": measured(took) for name, took in times.items()}
    assert list(jobs) == [job.name for job in gpu_check.jobs_of("experts", 1, None, toy=False)]
    text = tables.markdown(speed_results() | {"parts": {"experts": jobs}})
    assert f"| M: speed of at least 1.3 x the best exact peer's (fsdp2) | {verdict} |" in text


def test_a_rehearsal_makes_no_speed_table():
    text = tables.markdown(speed_results(simulated=True))
    assert "**Simulated**" in text and "Tokens/s" not in text and "Verdict" not in text


def test_only_missing_packages_are_unpacked_and_the_checkout_gets_its_version(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "PACKAGES", ["pytest", "not-installed"])
    with pytest.raises(SystemExit, match=r"not-installed is not installed.*--gather-wheels"):
        wheels.install_missing(tmp_path, tmp_path / "target")
    for name in ("pytest", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    wheels.install_missing(tmp_path, tmp_path / "target")
    assert [path.name for path in (tmp_path / "target").glob("*.py")] == ["not_installed.py"]
    code = "from importlib.metadata import version; print(version('maingrad'))"
    found = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path / "target", capture_output=True)
    assert f'version = "{found.stdout.decode().strip()}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.slow
def test_the_whole_rehearsal_passes(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "--rehearse", "--output", tmp_path / "all.json"], check=True)
    parts = tables.load(tmp_path / "all.json")["parts"]
    assert list(parts) == list(gpu_check.MINUTES)
    assert {result["status"] for jobs in parts.values() for result in jobs.values()} == {"done"}
