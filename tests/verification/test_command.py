"""`maingrad verify` on the command line."""

import io
import json
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from unittest.mock import patch

import families
import pytest
import torch
from runs import tiny_run
from spawns import each, on

from maingrad.cli import main
from maingrad.optim.stepper import Stepper
from maingrad.verification.plain import Plain


@pytest.fixture
def given(tmp_path):
    return tiny_run(tmp_path, "qwen3", head_dim=8, num_hidden_layers=3)


@pytest.fixture
def flags(given):
    return ["verify", "--model", given.model_name_or_path, "--device", "cpu", "--steps", "2", "--json"]


def test_a_cut_down_pretrained_model_with_lora_passes_on_the_users_data(given, flags, capsys):
    data = ["--data", given.data[0], "--data_cache_dir", given.data_cache_dir]
    assert main([*flags, *data, "--layers", "2", "--lora_rank", "2", "--precision", "bf16"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and "pretrained, cut down to 2" in report["summary"]["model"]
    assert len(report["fused"]) == 2 * 7 * 2 and all("lora" in name for name in report["fused"])


def verify_with_ep(precisions):
    found = []
    with tempfile.TemporaryDirectory() as folder, patch("maingrad.comm.world.leave"):
        families.config("qwen3_moe", num_hidden_layers=2).save_pretrained(folder)
        for precision in precisions:
            flags = f"--from_scratch --device cpu --steps 2 --max_length 16 --json --precision {precision}"
            with redirect_stdout(io.StringIO()) as printed:
                found.append(
                    (main(["verify", "--model", folder, "--ep", "2", *flags.split()]), printed.getvalue())
                )
    return found


@each(on(2, "fp32", "bf16", run_all=verify_with_ep), name=str)
def test_ep_passes_and_in_16_bits_has_the_bound_of_tp(scenario):
    (status, printed), (other, _) = scenario.result()
    report = json.loads(printed)
    assert (status, other, report["passed"]) == (0, 0, True) and "ep 2" in report["summary"]["layout"]
    checks = {check["name"]: check for check in report["checks"]}
    bound = 1e-5 if scenario.case == "fp32" else 1.5 * checks["one process"]["error"]
    assert checks["gradients"]["bound"] == bound


def test_an_error_that_is_not_finite_fails_and_is_null_in_json(flags, capsys):
    with patch.object(Stepper, "_sum_of_squares", lambda _: torch.tensor(torch.nan).double()):
        assert main([*flags, "--precision", "fp32"]) == 1
    checks = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["checks"]
    failed = {check["name"]: check["error"] for check in checks if not check["passed"]}
    assert failed["clipping norm"] is None


def test_an_update_that_moves_no_weight_is_pointed_out(flags, capsys):
    assert main([*flags, "--layers", "1", "--learning_rate", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["notes"][0].startswith("No weight moved")


def test_muon_is_verified_on_experts_and_a_cut_without_them_is_refused(tmp_path, capsys):
    families.config("deepseek_v3", first_k_dense_replace=1).save_pretrained(tmp_path)
    words = ["verify", "--model", str(tmp_path), "--device", "cpu", "--optim", "muon", "--layers"]
    assert main([*words, "2"]) == 0
    assert main([*words, "1"]) != 0 and "give --layers 2 or more" in capsys.readouterr().err


def test_running_out_of_memory_suggests_fewer_layers(flags, capsys):
    with patch.object(Plain, "run", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)):
        assert main(flags) == 2
    assert re.search("ran out of memory.*--layers", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--layers 4", "num_hidden_layers=3"),
        ("--layers 0", "at least 1"),
        ("--max_length 33", "context of 32"),
        ("--tp 2", "multiple of 2"),
        ("--tokenizer other", "needs --data"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, capsys, more, message):
    assert main([*flags, *more.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_check_on_launched_ranks_is_status_1_and_no_crash(tmp_path):
    # At this rate the second step's activations overflow in fp16 at any loss scale, though not in fp32.
    flags = "--nproc 2 --device cpu --precision fp16 --layers 1 --max_length 8 --steps 2 --learning_rate 100"
    command = [sys.executable, "-m", "maingrad", "verify", *flags.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False), done.stderr
    assert "error" not in done.stderr
