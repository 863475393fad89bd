"""Checkpoints, exports and the Trainer on NCCL ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from ranks import run_ranks
from resuming import (
    LM,
    LM_16,
    assert_resumed,
    assert_same,
    build,
    frozen_lm,
    relay,
    resume,
    state,
    train,
)
from runs import FP32, column, tiny_run
from runs import train as run_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("host_kernels")]


def short(case, **changes):
    batches = partial(case.batches, lengths=(9, 5))
    return replace(case, device="cuda:0", batches=batches, **changes)


@pytest.mark.parametrize(
    ("wait", "layout"),
    [(True, {"zero": 2, "offload": True}), (False, {"zero": 3})],
    ids=["waits", "does not wait"],
)
def test_ranks_resume_bit_for_bit_from_a_save(wait, layout, tmp_path):
    for pairs in run_ranks(
        2, resume, short(LM_16).using(**layout), tmp_path / "saved", wait=wait, timeout=400
    ):
        assert_resumed(pairs)


def _relay_and_export(legs, folder):
    seen, engine = relay(legs, folder, 0), build(legs[0], scramble=True)
    engine.load(folder / str(len(legs) - 1))
    engine.export(folder / "exported")
    return seen


def test_each_layout_resumes_from_another_with_the_cpus_losses_and_exports_its_weights(tmp_path):
    case = short(LM, model=partial(frozen_lm, attention_dropout=0.0))
    legs = [case.using(**layout) for layout in ({"zero": 3}, {"tp": 2}, {"pp": 2, "offload": True})]
    _, loaded, losses, saved = zip(
        *run_ranks(2, _relay_and_export, legs, tmp_path, timeout=400)[0], strict=True
    )
    for before, after in zip(saved, loaded[1:], strict=False):
        assert_same(after, before)
    on_the_cpu = build(replace(case, device="cpu"))
    assert losses == pytest.approx([result.loss for result in train(on_the_cpu, case, range(3))], rel=1e-4)
    on_the_cpu.load(tmp_path / "2")
    assert_same(state(on_the_cpu), saved[-1])
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    for name, weight in exported.named_parameters():
        assert torch.equal(weight, saved[-1][f"parameter {name}"]), name


def _stop_and_resume(arguments):
    run_trainer(replace(arguments, max_steps=2), replace(FP32, zero=3))
    run_trainer(replace(arguments, resume_from_checkpoint="auto"), replace(FP32, pp=2))


@pytest.fixture
def arguments(tmp_path):
    options = {"max_steps": 4, "global_batch_size": 2, "lr_scheduler_type": "constant", "warmup_steps": 0}
    return replace(tiny_run(tmp_path), **options, eval_fraction=0.3, save_steps=2, learning_rate=0.01)


def test_the_trainer_stops_and_resumes_on_another_layout_with_the_cpus_losses(arguments, tmp_path):
    run_trainer(arguments)
    run_ranks(
        2, _stop_and_resume, replace(arguments, device="cuda", output_dir=tmp_path / "gpu"), timeout=400
    )
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "gpu", name) == pytest.approx(column(arguments.output_dir, name), rel=1e-4)
    assert column(tmp_path / "gpu", "eval_loss")[-1] == pytest.approx(
        column(arguments.output_dir, "eval_loss")[-1], rel=1e-4
    )
