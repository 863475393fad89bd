"""No step clears the gradients: the first write overwrites them, and what none wrote still reads as zero."""

from dataclasses import replace

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import Case, assert_close, plain_gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Cleared(TorchDispatchMode):
    """Counts the elements of the engine's gradients that are set to zero, or read by a GEMM."""

    def __init__(self, engine):
        super().__init__()
        self._places = {bucket.grad.untyped_storage().data_ptr() for bucket in engine._store.buckets}
        self.zeroed = self.read = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        packet = function.overloadpacket
        if packet in (aten.zero_, aten.fill_, aten._foreach_zero_):
            self.zeroed += self._size(args[0] if isinstance(args[0], list) else args[:1])
        elif packet is aten.addmm_ and (kwargs or {}).get("beta", 1):
            self.read += self._size(args[:1])
        return function(*args, **(kwargs or {}))

    def _size(self, tensors):
        return sum(t.numel() for t in tensors if t.untyped_storage().data_ptr() in self._places)


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_of_one_micro_batch_clears_only_an_embedding_that_no_gemm_writes(tied):
    engine = Case({"precision": "bf16"}, lambda: zoo.causal_lm(tie_word_embeddings=tied)).engine()
    engine.train_step(zoo.token_batches(0)[:1])
    with Cleared(engine) as seen:
        engine.train_step(zoo.token_batches(1)[:1])
    assert (seen.zeroed, seen.read) == (0 if tied else zoo.VOCABULARY * 32, 0)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.narrow = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return (self.wide if len(x) > 3 else self.narrow)(x)


BRANCHES = Case(model=Branches, loss_fn=zoo.squared_error, max_grad_norm=None)


def _after_a_step_that_was_not_finite(zero):
    engine = BRANCHES.using(zero=zero).engine()
    assert engine.train_step([(x, y * torch.nan) for x, y in zoo.vector_batches(0)]).skipped
    batches = zoo.vector_batches(1, sizes=(4,))[engine.dp_rank :: engine.dp_size]
    return engine.train_step(batches).grad_norm


def _at_each_stage():
    return [_after_a_step_that_was_not_finite(zero) for zero in range(4)]


def test_a_parameter_or_a_rank_that_writes_nothing_adds_nothing_of_the_step_before():
    gradients = plain_gradients(Branches(), zoo.vector_batches(1, sizes=(4,)), zoo.squared_error)[0]
    norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())
    for norms in run_ranks(2, _at_each_stage):
        assert norms == pytest.approx([norm] * 4, rel=1e-6)


def test_main_grad_is_zero_after_a_step_and_keeps_what_is_added_to_it():
    engine = replace(BRANCHES, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0)).engine()
    kept = engine.model.wide.weight.main_grad.view(-1)
    engine.train_step(zoo.vector_batches(0))
    assert not engine.model.narrow.weight.main_grad.any() and not kept.any()
    kept += 4
    batches = zoo.vector_batches(1, sizes=(4,))
    engine.accumulate(batches)
    expected = plain_gradients(Branches(), batches, zoo.squared_error)[0]
    expected["wide.weight"] += 4 / 4
    assert_close(engine.full_gradients(), expected, 1e-6)
