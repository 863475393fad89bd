"""The deferred head: the whole logits exist only where the model needs them."""

import weakref

import pytest
import torch
import zoo
from reference import Case, check
from torch import nn

from maingrad import MaingradError
from maingrad.kernels import head as head_kernel
from maingrad.loss.head import DeferredLogits, DeferringHead
from maingrad.transforms.fuse import FusedLinear


@pytest.fixture
def logits():
    """The deferred logits of a linear layer, and the plain ones."""
    torch.manual_seed(0)
    layer, hidden = nn.Linear(4, 7), torch.randn(2, 3, 4)
    plain = layer(hidden)
    DeferringHead(FusedLinear(layer, None, transposed=False, emulate=False), None).deferring = lambda: True
    return layer(hidden), plain


@pytest.mark.parametrize(
    "change",
    [lambda z: z.float().contiguous(), lambda z: 0.5 * z / 4, lambda z: torch.tanh(z / 3) * 3],
    ids=["casts", "scaling", "soft cap"],
)
def test_scaling_and_capping_are_folded_without_computing_the_logits(change, logits):
    deferred, plain = change(logits[0]), logits[1]
    assert isinstance(deferred, DeferredLogits) and deferred.shape == plain.shape
    assert not deferred.call.materialized
    scale, cap = deferred.transform
    torch.testing.assert_close(plain * scale if cap is None else cap * (plain * scale).tanh(), change(plain))


@pytest.mark.parametrize(
    "change",
    [lambda z: z + 1, lambda z: z * 0, lambda z: z.tanh().tanh(), lambda z: (z * 2)[:, -1]],
    ids=["a shift", "a factor of zero", "a second cap", "a slice"],
)
def test_any_other_use_computes_the_logits(change, logits):
    deferred, plain = logits
    torch.testing.assert_close(change(deferred), change(plain))
    assert deferred.call.materialized


def test_an_autograd_function_on_deferred_logits_is_refused(logits):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(MaingradError, match="give the Engine a loss_fn"):
        Identity.apply(logits[0]).sum().backward()


@pytest.mark.parametrize("family", ["llama", "granite", "cohere", "gemma2"])
def test_the_whole_logits_never_exist(family, monkeypatch):
    rows, chunks, product = [], [], head_kernel.product

    def watched(left, right, *bias, emulate):
        result = product(left, right, *bias, emulate=emulate)
        rows.append(len(left))
        if result.shape[1] == zoo.VOCABULARY:
            assert all(chunk() is None for chunk in chunks)
            chunks.append(weakref.ref(result))
        return result

    monkeypatch.setattr(head_kernel, "product", watched)
    engine = Case(model=lambda: zoo.causal_lm(family)).engine()
    engine.accumulate(zoo.token_batches(0, lengths=(200,), rows=3))
    assert sum(rows) == 2 * 600 and max(rows) < 600


def test_logits_that_the_model_changes_take_the_plain_path():
    def biased():
        def ban(module, inputs, logits):
            logits[..., 0] = -5

        model = zoo.causal_lm("granite")
        model.lm_head.register_forward_hook(ban)
        return model

    check(1, Case(model=biased))
