"""`maingrad verify` checks DPO, KTO and distillation against plain PyTorch."""

import io
import json
from contextlib import redirect_stdout
from typing import get_args
from unittest.mock import patch

import pytest
from objectives import objective_run
from ranks import close_groups, run_ranks

from maingrad.cli import main
from maingrad.train import objectives, preferences
from maingrad.train.objective_options import PairLoss
from maingrad.train.reference import Reference

FROZEN = {"dpo": "--ref_model", "kto": "--ref_model", "distill": "--teacher_model"}
BALANCED = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1}


def flags_for(folder, objective, *, data=True, other=True, **model):
    given = objective_run(folder, objective, **model)
    flags = f"--objective {objective} --model {given.model_name_or_path} --device cpu --steps 2 --json"
    flags += (
        f" --data {given.data[0]} --data_cache_dir {given.data_cache_dir}" if data else " --max_length 12"
    )
    return flags + f" {FROZEN[objective]} {folder / 'other'}" * other


def failed_checks(flags):
    with redirect_stdout(io.StringIO()) as printed, patch("maingrad.comm.world.leave"):
        status = main(["verify", *flags.split()])
    close_groups()
    checks = json.loads(printed.getvalue())["checks"]
    failed = {check["name"] for check in checks if not check["passed"]}
    assert status == bool(failed) and {"loss", "gradients", "evaluation"} <= {one["name"] for one in checks}
    return failed


@pytest.mark.parametrize(
    ("objective", "more", "how"),
    [
        ("dpo", f"--loss_type {' '.join(get_args(PairLoss))} --label_smoothing 0.1 --ld_alpha 0.5", {}),
        ("kto", "--lora_rank 2 --undesirable_weight 2 --precision bf16", {"data": False, "other": False}),
        ("distill", "--beta 0.3 --temperature 2 --packing", {}),
        pytest.param("dpo", "", {"family": "mixtral", "config": BALANCED}, marks=pytest.mark.slow),
    ],
    ids=["dpo", "kto", "distill", "balanced experts"],
)
def test_each_objective_passes(tmp_path, objective, more, how):
    assert failed_checks(f"{flags_for(tmp_path, objective, **how)} {more}") == set()


@pytest.mark.parametrize("objective", FROZEN)
def test_a_fault_in_the_frozen_side_is_found(tmp_path, monkeypatch, objective):
    usual, distillation = Reference.log_probs, objectives.Distillation
    if objective == "dpo":
        monkeypatch.setattr(Reference, "log_probs", lambda *args: [1.01 * one for one in usual(*args)])
    monkeypatch.setattr(preferences.PreferenceLoss, "_kl", lambda *_: 0.0)
    monkeypatch.setattr(objectives, "Distillation", lambda beta, _: distillation(beta, 1.01))
    # Where the CPU has bf16 instructions that is the default, and its rounding hides a fault of 1%.
    assert {"loss", "gradients"} <= failed_checks(f"{flags_for(tmp_path, objective)} --precision fp32")


def verify_each(commands):
    return [failed_checks(flags) for flags in commands]


@pytest.mark.slow
def test_each_objective_passes_on_a_layout(tmp_path):
    layouts = ["--tp 2 --zero 3", "--pp 2 --precision bf16", "--cp 2 --tp 2 --precision fp16"]
    commands = [f"{flags_for(tmp_path / name, name)} {layout}" for name in FROZEN for layout in layouts]
    assert run_ranks(4, verify_each, commands, timeout=400)[0] == [set()] * len(commands)
