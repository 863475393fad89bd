"""The optimizers and rate schedules that the arguments describe."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
from runs import text_loss, tiny_config, tiny_run, train
from transformers import AutoModelForCausalLM

from maingrad import TrainingArguments
from maingrad.train.optimizer import Schedule, build_optimizers


@pytest.fixture
def arguments(tmp_path):
    return tiny_run(tmp_path)


def test_norms_and_biases_get_no_decay():
    model = AutoModelForCausalLM.from_config(tiny_config("cohere", use_qk_norm=True, attention_bias=True))
    (optimizer,) = build_optimizers(model, TrainingArguments(weight_decay=0.1), 1.0)
    decay = {id(p): group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0 if "norm" in name or "bias" in name else 0.1), name


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(arguments):
    changes = {"global_batch_size": 7, "learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    train(replace(arguments, optim="muon", max_steps=1, max_grad_norm=0, **changes))
    model = AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    text_loss(model, range(7)).backward()
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            torch.optim.Muon([parameter], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
        else:
            torch.optim.AdamW([parameter], 0.01, eps=1e-4, weight_decay=0.1 * ("norm" not in name)).step()
        error = (exported.get_parameter(name) - parameter).norm() / (parameter - before[name]).norm()
        # Muon orthogonalises in bf16, which magnifies the last bits of the gradient.
        assert error < (0.05 if "_proj" in name else 1e-3), name


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def our_rates(**options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    return rates(Schedule([optimizer], TrainingArguments(**options), lambda: 24).schedulers[0], 24)


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("linear", {}, {}),
        ("cosine", {}, {}),
        ("constant_with_warmup", {}, {}),
        ("inverse_sqrt", {}, {}),
        ("cosine_with_min_lr", {"min_learning_rate": 0.5}, {"min_lr": 0.5}),
        ("polynomial", {"power": 2, "min_learning_rate": 0.1}, {"power": 2, "lr_end": 0.1}),
        ("cosine_with_restarts", {"num_cycles": 2}, {"num_cycles": 2}),
        ("warmup_stable_decay", {}, {"num_decay_steps": 4, "decay_type": "linear"}),
    ],
)
def test_the_schedules_are_hugging_faces(kind, ours, theirs):
    scheduler = transformers.get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], lr=2.0), 4, 24, theirs)
    assert our_rates(lr_scheduler_type=kind, warmup_ratio=0.15, **ours) == pytest.approx(rates(scheduler, 24))


def test_a_logarithmic_warm_up_and_a_decay_that_ends_early():
    seen = our_rates(warmup_steps=4, warmup_type="log", decay_steps=6, min_learning_rate=1)
    assert seen == pytest.approx([0, 1, math.log2(3), 2, 2, 1.5] + [1] * 18)
