"""The fused AdamW against torch's own, on the same gradients."""

import warnings

import pytest
import torch
from torch import nn

from maingrad import Engine, Strategy
from maingrad.optim.adamw import FusedAdamW


class Sum(nn.Module):
    """The gradient of each parameter is its input. One with no input is unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(size) for size in (70, 3, 129))

    def forward(self, inputs):
        return sum((self.weights[at] * value).sum() for at, value in inputs.items())


class Pair:
    """An engine and plain PyTorch, side by side."""

    def __init__(self, kind=torch.optim.AdamW, offload=False, **settings):
        self.models = Sum(), Sum()
        self.optimizers = [
            kind([{"params": [first, last]}, {"params": [middle], "lr": 0.3}], lr=0.1, **settings)
            for first, middle, last in (model.weights for model in self.models)
        ]
        strategy = Strategy(precision="fp32", offload=offload)
        self.engine = Engine(self.models[0], self.optimizers[0], strategy, device="cpu")

    def step(self, used=(0, 1, 2)):
        inputs = {at: torch.randn_like(self.models[1].weights[at]) for at in used}
        self.engine.backward(self.models[0](inputs), 1)
        self.engine.step()
        self.optimizers[1].zero_grad()
        self.models[1](inputs).backward()
        self.optimizers[1].step()
        expected = dict(self.models[1].named_parameters())
        torch.testing.assert_close(self.engine.full_parameters(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("offload", [False, True])
def test_groups_keep_their_own_hyperparameters(offload):
    pair = Pair(offload=offload, betas=(0.8, 0.9), weight_decay=0.2)
    for _ in range(3):
        pair.step()
    assert FusedAdamW.fits(pair.optimizers[0])


def test_an_unused_parameter_keeps_its_value_and_its_step_count():
    pair = Pair(weight_decay=0.2)
    for used in [(0, 1, 2), (0, 1), (0, 1, 2)]:
        pair.step(used)
    state = pair.optimizers[0].state_dict()["state"]
    assert [float(state[at]["step"]) for at in range(3)] == [3, 2, 3]  # in the groups' order


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.Adam, {"weight_decay": 0.2}),
    ],
)
def test_settings_that_the_kernel_lacks_take_torchs_own_step(kind, settings):
    pair = Pair(kind, **settings)
    for _ in range(3):
        pair.step()
    assert not FusedAdamW.fits(pair.optimizers[0])


def test_a_step_hook_that_is_added_later_runs_and_the_moments_carry_over():
    pair, calls = Pair(), []
    pair.step()
    pair.optimizers[0].register_step_post_hook(lambda *_: calls.append(1))
    pair.step()
    pair.step()
    assert len(calls) == 2


def test_a_scheduler_that_is_built_after_the_engine_does_not_warn():
    pair = Pair()
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in pair.optimizers]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            pair.step()
            for scheduler in schedulers:
                scheduler.step()
