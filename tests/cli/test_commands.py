import io
import json
import logging
import os
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from maingrad import Strategy
from maingrad.cli import launch, main, train
from maingrad.cli.flags import Parser, from_flags
from maingrad.cli.launch import rank_environment
from maingrad.train.arguments import TrainingArguments
from maingrad.train.progress import Display

MAINGRAD = [sys.executable, "-m", "maingrad"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def parse(line, options=Strategy):
    parser = Parser()
    train.add_flags(parser)
    return from_flags(options, parser.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--offload --zero 2", {"offload": True, "zero": 2}),
        ("--offload True --overlap=false", {"offload": True, "overlap": False}),
        ("--no_overlap", {"overlap": False}),
        ("--no-overlap --bucket-mb=0.5", {"overlap": False, "bucket_mb": 0.5}),
        ("--recompute --compile", {"recompute": True, "compile": True}),
        ("--recompute 0.5 --compile false", {"recompute": 0.5, "compile": False}),
        ("--compile auto --amp-level O1", {"amp_level": "O1"}),
        ("--keep-fp32 a-b *.c --keep_fp32 d", {"keep_fp32": ("a-b", "*.c", "d")}),
        ("--pp 2 --pp_schedule zero_bubble", {"pp": 2, "pp_schedule": "zero_bubble"}),
    ],
)
def test_strategy_flags(line, expected):
    assert parse(line) == Strategy(**expected)


def test_training_flags_keep_their_values_as_written():
    arguments = parse("--model my-model --output-dir=a-b=c --learning-rate 3e-4", TrainingArguments)
    assert arguments == TrainingArguments(
        model_name_or_path="my-model", output_dir="a-b=c", learning_rate=3e-4
    )


def test_a_home_folder_that_the_shell_left_is_expanded():
    arguments = parse("--output_dir=~/out --data=~/a.txt", TrainingArguments)
    assert (arguments.output_dir, *arguments.data) == (f"{Path.home()}/out", f"{Path.home()}/a.txt")


def test_help_lists_every_field_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *MAINGRAD[1:], "train", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    for option in (*fields(Strategy), *fields(TrainingArguments)):
        assert f"--{option.name} " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "maingrad.strategy" in imported
    assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("trian", "invalid choice"),
        ("train --learning_rat 1", "unknown flag --learning_rat (did you mean --learning_rate?)"),
        ("train --prec bf16", "unknown flag --prec"),
        ("train notes.txt", "unexpected argument 'notes.txt'"),
        ("train --precision fp8", "must be auto or bf16 or fp16 or fp32, not 'fp8'"),
        ("train --max_steps 1.5", "must be a whole number"),
        ("train --max_steps 0", "max_steps must be at least 1"),
        ("train --learning_rate nan", "learning_rate must be zero or a positive number"),
        ("train --max_steps 1 --num_train_epochs 1", "give only one"),
        ("train --zero 4", "zero must be one of 0, 1, 2, 3"),
        ("train --nproc 0", "nproc must be"),
        ("train --tp 2 --device cpu", "needs a multiple of 2 ranks"),
        ("train --nproc 2 --data absent%s.txt", "data file absent%s.txt does not exist"),
        ("train --data empty.txt --device cpu", "data file empty.txt is empty"),
        ("train --nproc 2 --output_dir work", "output_dir work already holds other work (thesis.txt)"),
        ("train --output_dir empty.txt/out", "empty.txt is not a folder"),
        ("train --device cuda", "GPU"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(tmp_path, monkeypatch, capfd, line, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(torch.cuda.device_count() + 1))
    Path("work").mkdir()
    Path("work/thesis.txt").write_text("mine")
    Path("empty.txt").touch()
    assert main(line.split()) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("maingrad: error: ") and cause in err
    assert sorted(map(str, Path().rglob("*"))) == ["empty.txt", "work", "work/thesis.txt"]
    assert Path("work/thesis.txt").read_text() == "mine"


def test_ranks_share_the_cores_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [rank_environment(n)["OMP_NUM_THREADS"] for n in (2, 3, 16)] == ["4", "2", "1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert rank_environment(2)["OMP_NUM_THREADS"] == "3"


def listening_addresses(pid):
    """For a process and each of its children, the addresses of its listening TCP sockets, in hex."""
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    listening = {f"socket:[{row[9]}]": row[1].partition(":")[0] for row in rows if row[3] == "0A"}
    family = [pid, *children(pid)]
    files = [[fd.resolve().name for fd in Path(f"/proc/{one}/fd").iterdir()] for one in family]
    return [{listening[name] for name in names if name in listening} for names in files]


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def disturbed(flags, action):
    """Starts two ranks, and calls `action(launcher's id)` once they train. Gives status and output."""
    command = [*MAINGRAD, "train", "--nproc", "2", "--device", "cpu", "--max_length", "32", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            output = ""
            for line in process.stdout:
                output += line
                if re.match(r"step +12/", line):
                    action(process.pid)
        except BaseException:
            process.terminate()
            raise
    return process.returncode, output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_local_ranks_train_over_loopback_until_ctrl_c_and_one_goes_on(tmp_path):
    out, addresses = tmp_path / "$$ ${local_rank} [b]", []
    flags = ["--precision", "bf16", "--warmup_steps", "0", "--resume_from_checkpoint", "auto"]
    flags += ["--output_dir", str(out)]

    def look_and_interrupt(pid):
        addresses.extend(listening_addresses(pid))
        os.kill(pid, signal.SIGINT)

    status, output = disturbed([*flags, "--max_steps", "9999"], look_and_interrupt)
    assert status == 130, output
    # 127.0.0.1, for the launcher's store and for each rank's gloo.
    assert addresses == [{"0100007F"}] * 3, output
    for row in ("weights", "accumulation", "reduction", "optimizer state"):
        assert len(re.findall(rf"^{row} +(bf16|fp32)", output, re.MULTILINE)) == 1, output
    steps = list(map(int, re.findall(r"^step +(\d+)/", output, re.MULTILINE)))
    assert steps == list(range(1, len(steps) + 1))
    assert f"Stopped by SIGINT after step {steps[-1]}, which is in {out}/checkpoint-{steps[-1]}." in output

    assert (
        main(["train", "--device", "cpu", "--max_length", "32", "--max_steps", str(steps[-1] + 2), *flags])
        == 0
    )
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [*steps, steps[-1] + 1, steps[-1] + 2]
    for name in ("loss", "grad_norm", "learning_rate", "num_tokens", "tokens_per_second", "mfu"):
        assert all(record[name] > 0 for record in records)
    ids = AutoTokenizer.from_pretrained(out)("the value of the object", return_tensors="pt")["input_ids"]
    loss = AutoModelForCausalLM.from_pretrained(out)(ids, labels=ids).loss
    assert max(loss, records[-1]["loss"]) < records[0]["loss"] - 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_that_is_killed_ends_the_job_and_is_named(tmp_path, monkeypatch):
    ranks = []
    # On the way: the ranks import what is installed, whatever lies in the user's folder.
    monkeypatch.chdir(tmp_path)
    Path("transformers.py").write_text("raise ImportError")

    def kill_the_second(pid):
        ranks.extend(children(pid))
        os.kill(ranks[1], signal.SIGKILL)

    status, output = disturbed(["--max_steps", "9999", "--output_dir", "out"], kill_the_second)
    assert status == 1 and "Traceback" not in output, output
    assert re.fullmatch(
        r"maingrad: error: rank 1 was killed by SIGKILL in step \d+.*", output.splitlines()[-1]
    )
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)


def test_preview_shows_the_samples_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.json").write_text('[{"instruction": "Who [b]are[/b] you?", "output": "{{name}}"}]')
    assert main(["train", "--data", "a.json", "--preview", "--nproc", "2"]) == 0
    out = capsys.readouterr().out
    assert "Who [b]are[/b] you?" in out and "{{name}}" in out and "0 truncated" in out
    assert os.listdir() == ["a.json"]


def test_preview_on_an_ascii_terminal_shows_escapes(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("café", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["train", "--data", str(tmp_path / "a.txt"), "--preview"]) == 0
    assert rb"af\xe9" in written.getvalue()


@pytest.mark.parametrize("config", ['{"a\\u001b[2J": 1}', '{"save_safetensors": true}'])
def test_escape_codes_in_names_and_config_keys_are_shown_as_text(tmp_path, monkeypatch, capsys, config):
    monkeypatch.chdir(tmp_path)
    Path("a\x1b[2J.json").write_text(config)
    main(["train", "--config", "a\x1b[2J.json", "--data", "b\x1b[2J.txt"])
    Display().table({"data": "c\x1b[2J.txt"})
    shown = "".join(capsys.readouterr())
    assert r"a\x1b[2J" in shown and r"c\x1b[2J" in shown and "\x1b" not in shown


@pytest.mark.slow
def test_a_mistake_that_two_ranks_meet_is_printed_once(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    command = [*MAINGRAD, "train", "--nproc", "2", "--device", "cpu", "--data", "a.jsonl"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"maingrad: error: a\.jsonl, line 2: not valid JSON .*\n", result.stderr)
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_under_torchrun_a_bad_flag_is_printed_once(tmp_path):
    # Such a rank needs no rendezvous, so it gets torchrun's variables and its SIGTERM from here.
    def start(rank):
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        command = [*MAINGRAD, "train", "--nproc", "3"]
        return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)

    second, first = start(1), start(0)
    assert "a launcher has started 2" in first.communicate(timeout=60)[1]
    assert (first.returncode, second.poll()) == (2, None)
    second.terminate()
    assert second.communicate(timeout=60)[1] == ""


def test_the_launcher_restores_signal_handlers_and_the_log_level(monkeypatch):
    def settings():
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
        return [signal.getsignal(number) for number in numbers], logger.level

    monkeypatch.setattr(launch, "_RANK", "pass")
    before = settings()
    assert launch.on_ranks(pytest.fail, 2, []) == 0
    assert settings() == before
