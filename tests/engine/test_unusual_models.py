"""Models that do more in their forward than compute."""

import pickle
from dataclasses import replace

import pytest
import torch
import zoo
from ranks import on_ranks, run_ranks
from reference import REGRESSION, Case, assert_close, plain_gradients
from spawns import each, on
from torch import nn

from maingrad import MaingradError


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), layer(), nn.Linear(4, 3))


class Implicit(nn.Linear):
    """Differentiates itself within the backward, as an equilibrium layer does."""

    def __init__(self):
        super().__init__(4, 4)
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        probe = x.detach().requires_grad_()
        response, result = self.inner(probe), self.inner(super().forward(x))
        result.register_hook(lambda gradient: gradient + torch.autograd.grad(response, probe, gradient)[0])
        return result


def implicit():
    return around(Implicit)


class Forces(nn.Module):
    """Differentiates its blocks within the forward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Sequential(nn.Conv1d(6, 4, 1), nn.Tanh()), nn.Conv1d(4, 1, 1))

    def forward(self, x):
        x = x[..., None].clone().requires_grad_()
        return torch.autograd.grad(self.layers(x).square().sum(), x, create_graph=True)[0][:, :3, 0]


@each(
    on(2, *(replace(REGRESSION, model=one).using(zero=zero) for one in (implicit, Forces) for zero in (0, 3)))
)
def test_autograd_within_a_pass(scenario):
    scenario.check()


def spectral():
    return around(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))


def test_recomputation_reads_the_buffers_that_the_first_forward_read():
    case = replace(REGRESSION, model=spectral)
    engine, plain = case.using(recompute=True).engine(), spectral()
    for model in (engine.model, plain):
        model[1].parametrizations.weight[0]._v.fill_(0.5)  # far from converged
    engine.accumulate(case.batches(0))
    assert_close(engine.full_gradients(), plain_gradients(plain, case.batches(0), case.loss_fn)[0], 1e-5)


class Bounded(nn.Linear):
    def __init__(self, rebinds):
        super().__init__(4, 4)
        self.rebinds = rebinds

    def forward(self, x):
        if self.rebinds:
            self.weight.data = self.weight.data.clamp(-0.3, 0.3)
        else:
            self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


@on_ranks(2)
def test_a_forward_that_changes_its_weights():
    for rebinds, zero in ((True, 1), (False, 3), (True, 3)):
        case = replace(REGRESSION, model=lambda r=rebinds: around(lambda: Bounded(r)), max_grad_norm=None)
        engine, plain = case.using(zero=zero).engine(), case.model()
        if rebinds and zero == 3:
            with pytest.raises(MaingradError, match=r"1\.weight\.data was replaced"):
                engine.train_step(case.share(engine, 0))
            with pytest.raises(MaingradError):
                engine.step()
            continue
        optimizer = zoo.adamw(plain)
        for step in range(3):
            engine.train_step(case.share(engine, step))
            plain_gradients(plain, case.batches(step), case.loss_fn)
            optimizer.step()
        assert_close(engine.full_parameters(), {n: p.detach() for n, p in plain.named_parameters()}, 1e-5)


@on_ranks(2)
def test_zero_grad_on_a_rank_without_batches_and_a_failure_among_several_ranks():
    for zero in (2, 3):
        engine = REGRESSION.using(zero=zero).engine()
        engine.accumulate([] if engine.rank else zoo.vector_batches(0))
        engine.model.zero_grad()
        engine.accumulate(REGRESSION.share(engine, 1))
        expected = plain_gradients(zoo.mlp(), zoo.vector_batches(1), zoo.squared_error)[0]
        assert_close(engine.full_gradients(), expected, 1e-5)
    engine = REGRESSION.engine()
    with pytest.raises(RuntimeError):
        engine.accumulate([(torch.ones(2, 5), torch.ones(2, 3))])
    with pytest.raises(MaingradError, match="may have gone on without it"):
        engine.step()


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(reversed(zoo.mlp()))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x)
        return x


def _gather_order():
    case = replace(REGRESSION, model=Backwards).using(zero=1, bucket_mb=1e-5)
    engine, order = case.engine(), []
    engine.train_step(case.share(engine, 0))
    comms, gather = engine._store.comms, engine._store.comms.gather
    comms.gather = lambda bucket: (order.append(bucket.layout.like.block), gather(bucket))
    engine.train_step(case.share(engine, 1)[: engine.rank])
    return order


def test_weights_are_gathered_in_the_order_of_their_use():
    first, second = run_ranks(2, _gather_order)
    assert first == second == sorted(first, reverse=True) and set(first) == set(range(5))


def test_a_swapped_layer_is_noticed():
    engine = REGRESSION.engine()
    engine.model[1][2] = nn.ReLU()
    engine.train_step(zoo.vector_batches(0))
    engine.model[4] = nn.Linear(12, 3)
    with pytest.raises(MaingradError, match=r"4\.weight was replaced"):
        engine.train_step(zoo.vector_batches(0))


def _logits(pickled, ids):
    return pickle.loads(pickled)(input_ids=ids).logits.detach()


def test_a_pickle_runs_in_another_process_and_holds_no_gradients():
    engine, batch = Case().engine(), zoo.token_batches(0)[0]
    engine.train_step([batch])
    pickled = pickle.dumps(engine.model)
    assert b"main_grad" not in pickled
    logits = run_ranks(1, _logits, pickled, batch["input_ids"])[0]
    assert torch.allclose(logits, engine.model(input_ids=batch["input_ids"]).logits, atol=1e-5)
