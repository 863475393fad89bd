"""A user's mistake gets a MaingradError that names its cause."""

import subprocess
import sys

import pytest
import torch
import zoo
from reference import REGRESSION, Case
from torch import nn

from maingrad import Engine, MaingradError, Strategy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bfloat16"}, "precision must be auto or bf16 or"),
        ({"zero": 4}, "zero must be one of"),
        ({"zero": True}, "zero must be a whole number"),
        ({"tp": 0}, "tp must be a whole number"),
        ({"recompute": 1.5}, "fraction"),
        ({"bucket_mb": 0}, "positive"),
        ({"zero_group": 2}, "needs zero 1, 2 or 3"),
        ({"offload_weights": True, "zero": 3}, "needs zero=3 and offload"),
        ({"initial_loss_scale": 2}, "needs precision=fp16"),
        ({"precision": "fp16", "initial_loss_scale": 1000}, "power of two"),
    ],
)
def test_strategy(options, message):
    with pytest.raises(MaingradError, match=message):
        Strategy(**options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def sharing_memory(model):
    model[2][0].weight.data = model[1][0].weight.data
    return {}


STARTS = {
    "no module matches 'Dense'": lambda model: {"strategy": Strategy(keep_fp32=["Dense"])},
    "does not divide": lambda model: {"strategy": Strategy(zero=1, zero_group=2)},
    "needs a multiple of 2 ranks": lambda model: {"strategy": Strategy(tp=2)},
    "must be a maingrad.Strategy": lambda model: {"strategy": {"zero": 1}},
    "max_grad_norm must be": lambda model: {"max_grad_norm": 0},
    "no parameter of the model": lambda model: {"optimizer": sgd(zoo.mlp().parameters())},
    "LBFGS cannot be used": lambda model: {"optimizer": torch.optim.LBFGS(model.parameters())},
    "optimizers twice": lambda model: {"optimizer": [sgd(model.parameters()), sgd(model.parameters())]},
    "must be a torch.optim.Optimizer": lambda model: {"optimizer": torch.optim.SGD},
    "was not given": lambda model: {"scheduler": torch.optim.lr_scheduler.StepLR(sgd(model.parameters()), 1)},
    "nothing to train": lambda model: {"optimizer": sgd(model.requires_grad_(False).parameters())},
    "on the same memory": sharing_memory,
    "device must be": lambda model: {"device": "tpu"},
}


@pytest.mark.parametrize("message", STARTS)
def test_a_refused_start_leaves_the_model_as_it_was(message):
    model = zoo.mlp()
    arguments = {
        "optimizer": sgd(model.parameters()),
        "device": "cpu",
        "strategy": Strategy(precision="bf16"),
    }
    with pytest.raises(MaingradError, match=message):
        Engine(model, **arguments | STARTS[message](model))
    assert model[0].weight.dtype == torch.float32 and "forward" not in vars(model)


IDS = torch.ones(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ({"input_ids": IDS, "labels": IDS}, r"pass \[batch\]"),
        ((IDS, IDS), r"pass \[batch\]"),
        ([{"input_ids": IDS}], 'no "labels"'),
        ([{"input_ids": IDS, "labels": IDS[:, 1:]}], "do not fit logits"),
        ([{"input_ids": IDS, "labels": IDS * 101}], "a label is 101"),
        ([{"input_ids": IDS, "labels": -IDS}], "a label is -1"),
        ([{"input_ids": IDS, "labels": IDS[:, 0]}], "loss_fn"),
    ],
)
def test_batches(batches, message):
    with pytest.raises(MaingradError, match=message):
        Case().engine().train_step(batches)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda output, labels: output.mean(), r"must return \(loss_sum, count\)"),
        (lambda output, labels: (output, 1), "one element"),
        (lambda output, labels: (output.sum(), -1), "count must be"),
        (lambda output, labels: (output.sum().detach(), 1), "no gradient"),
    ],
)
def test_losses(loss_fn, message):
    with pytest.raises(MaingradError, match=message):
        REGRESSION.engine(loss_fn=loss_fn).train_step(zoo.vector_batches(0))


CHANGES = {
    "build the Engine with it trainable": lambda model, optimizer: model.requires_grad_(True),
    "was replaced": lambda model, optimizer: setattr(model[4], "weight", nn.Parameter(torch.ones(3, 12))),
    "became torch.float32": lambda model, optimizer: model.float(),
    "groups changed": lambda model, optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}),
    r"call engine\.step": lambda model, optimizer: optimizer.step(),
    "anew for each Engine": lambda model, optimizer: Engine(model, optimizer, device="cpu"),
    "passed to a later": lambda model, optimizer: Engine(
        model, sgd(model[1:].requires_grad_().parameters()), device="cpu"
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_changes_after_the_start(message):
    model = zoo.mlp()
    with pytest.warns(UserWarning, match=r"0\.weight and 1 more parameters are in no optimizer"):
        optimizer = sgd(model[1:].parameters())
        engine = Engine(model, optimizer, Strategy(precision="bf16"), loss_fn=zoo.squared_error, device="cpu")
    with pytest.raises(MaingradError, match=message):
        CHANGES[message](model, optimizer)
        engine.train_step(zoo.vector_batches(0))


def test_the_core_works_without_transformers():
    program = """
import sys
sys.modules["transformers"] = None
import torch, maingrad
model = torch.nn.Linear(2, 2)
engine = maingrad.Engine(model, torch.optim.AdamW(model.parameters()), loss_fn=lambda y, _: (y.sum(), 1))
assert engine.train_step([(torch.ones(2), None)]).count == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
