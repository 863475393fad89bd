"""Less usual training loops under maingrad.auto, against plain PyTorch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from placed import STAGES
from ranks import on_ranks
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

from maingrad import Strategy, auto
from maingrad.auto import ProcessMesh, Replicate, Shard

ROWS = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


def both():
    return ProcessMesh([0, 1], ["dp"])


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(2)))


def decorated(model, make=torch.optim.SGD, **options):
    model = auto.shard_layer(model, both())
    return auto.decorate(model, make(model.parameters(), lr=0.1), "fp32", **options)


def by_rows(x):
    return auto.shard_tensor(x, both(), [Shard(0)])


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def wanted_gradients():
    model = blocks()
    model(ROWS).sum().backward()
    return gradients(model)


def fail_half_way(model):
    def fail(_):
        raise MemoryError

    hook = model[0].register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
    loss = model(by_rows(ROWS)).sum()
    hook.remove()
    with pytest.raises(MemoryError):
        loss.backward()


@on_ranks(2)
def test_zero_grad_drops_what_a_failed_backward_left():
    for zero, by_model in itertools.product((0, 3), (False, True)):
        model, optimizer = decorated(blocks(), zero=zero)
        fail_half_way(model)
        (model if by_model else optimizer).zero_grad()
        model(by_rows(ROWS)).sum().backward()
        assert_close(auto.full_gradients(model), wanted_gradients())


@on_ranks(2)
def test_a_backward_right_after_a_failed_one_sets_grad():
    model, _ = decorated(blocks())
    loss = model(by_rows(ROWS)).sum()
    fail_half_way(model)
    loss.backward()
    assert_close(auto.unshard_dtensor(model[0][0].weight.grad), wanted_gradients()["0.0.weight"])


@on_ranks(2)
def test_a_forward_runs_under_any_saved_tensors_hooks():
    model, _ = decorated(blocks())
    with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        loss = model(by_rows(ROWS)).sum()
    loss.backward()
    assert_close(auto.full_gradients(model), wanted_gradients())


class Probing(nn.Module):
    """It differentiates its blocks within its forward, as adversarial training does."""

    def __init__(self):
        super().__init__()
        self.blocks = blocks()

    def forward(self, x):
        (direction,) = torch.autograd.grad(self.blocks(x := x.detach().requires_grad_()).square().sum(), x)
        return self.blocks(x.detach() + direction / 10)


@on_ranks(2)
def test_a_static_step_may_differentiate_within_its_forward():
    reference = Probing()
    F.mse_loss(reference(ROWS), ROWS).backward()
    for zero in (0, 3):
        model, optimizer = decorated(Probing(), zero=zero)
        auto.shard_optimizer(optimizer, gradient_accumulation_steps=2)
        auto.to_static(model, None, F.mse_loss, optimizer, Strategy(compile=False))(*[by_rows(ROWS)] * 2)
        assert_close(auto.full_gradients(model), gradients(reference))


@on_ranks(2)
def test_gradients_outlast_clipped_offloaded_and_skipped_steps():
    for make, stage, offload in zip(
        (torch.optim.AdamW, torch.optim.SGD) * 2, STAGES, (True, True, False, False), strict=True
    ):
        model, optimizer = decorated(blocks(), make, max_grad_norm=0.01, offload=offload)
        auto.shard_optimizer(optimizer, stage and stage("dp"), 2)
        scaler = auto.shard_scaler(torch.amp.GradScaler("cpu", 64.0))
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            for half in ROWS.chunk(2):
                scaler.scale(model(by_rows(half)).sum()).backward()
            scaler.scale(model[1][1].bias.sum() * factor).backward()
            wanted = {name: value / scaler.get_scale() for name, value in auto.full_gradients(model).items()}
            assert scaler.step(optimizer).skipped == (factor != 1)
            scaler.update()
            assert_close(auto.full_gradients(model), wanted)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="DTensor has no rule for mm with out=")
@on_ranks(2)
def test_a_split_product_fills_its_out_argument():
    x = auto.shard_tensor(torch.ones(2, 4, dtype=torch.bfloat16), both(), [Replicate()])
    weight = auto.shard_tensor(torch.ones(4, 2, dtype=torch.bfloat16), both(), [Shard(1)])
    out = auto.shard_tensor(torch.zeros(2, 2, dtype=torch.bfloat16), both(), [Shard(1)])
    torch.mm(x, weight, out=out)
    assert auto.unshard_dtensor(out).tolist() == [[4, 4], [4, 4]]


@on_ranks(2)
def test_the_users_own_compile_warns_and_runs_the_layer_eagerly():
    model, _ = decorated(blocks())
    with pytest.warns(UserWarning, match="only to_static"):
        torch.compile(model, backend="eager")(by_rows(ROWS)).sum().backward()
    assert_close(auto.full_gradients(model), wanted_gradients())
