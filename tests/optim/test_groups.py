"""Which group trains each parameter, and the optimizers and schedulers that are refused."""

import pytest
import torch
from torch import nn, optim

from maingrad import MaingradError
from maingrad.optim.groups import Membership, check_schedulers, memberships


@pytest.fixture
def named():
    return {name: nn.Parameter(torch.ones(2, 2)) for name in "abc"}


def test_groups_are_numbered_across_optimizers(named):
    a, b, c = named.values()
    optimizers = [optim.AdamW([{"params": [b]}, {"params": [a]}]), optim.Adafactor([c])]
    assert memberships(optimizers, named) == {
        "b": Membership(0, indivisible=False, fused=True),
        "a": Membership(1, indivisible=False, fused=True),
        "c": Membership(2, indivisible=True, fused=False),
    }


def test_a_parameter_in_no_optimizer_is_frozen_with_a_warning(named):
    with pytest.warns(UserWarning, match="b and 1 more parameters are in no optimizer"):
        assert list(memberships([optim.SGD([named["a"]])], named)) == ["a"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda own: [optim.LBFGS(own)], "LBFGS cannot be used"),
        (lambda own: [optim.SparseAdam(own)], "master gradients are dense"),
        (lambda own: [optim.SGD(own, differentiable=True)], "differentiable=True"),
        (lambda own: [optim.SGD([nn.Parameter(torch.ones(3))])], r"shape \[3\] that is no parameter"),
        (lambda own: [optim.SGD(own), optim.SGD(own[1:])], "b is given to the optimizers twice"),
        (lambda own: [optim.SGD([one.requires_grad_(False) for one in own])], "nothing to train"),
    ],
)
def test_an_optimizer_is_refused_with_its_cause(named, make, message):
    with pytest.raises(MaingradError, match=message):
        memberships(make(list(named.values())), named)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.lr_scheduler.ReduceLROnPlateau, "needs a metric"),
        (lambda optimizer: "cosine", r"step\(\) method, which str lacks"),
        (lambda optimizer: optim.lr_scheduler.StepLR(optim.SGD([torch.ones(1)]), 1), "was not given"),
    ],
)
def test_a_scheduler_is_refused_with_its_cause(named, make, message):
    optimizer = optim.SGD(named.values())
    with pytest.raises(MaingradError, match=message):
        check_schedulers([make(optimizer)], [optimizer])
