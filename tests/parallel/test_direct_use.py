"""Code that reads a split or sharded weight itself gets the right result or an error."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from pretrained import TOKENS, trained
from ranks import close_groups, on_ranks

from maingrad import Engine, MaingradError, Strategy


class Product(torch.autograd.Function):
    """As fused losses do it."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.t()

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight = ctx.saved_tensors
        return upstream @ weight, upstream.flatten(0, 1).t() @ hidden.flatten(0, 1)


READS = {
    "linear": lambda model, hidden: F.linear(hidden, model.lm_head.weight),
    "function": lambda model, hidden: Product.apply(hidden, model.lm_head.weight),
    "data": lambda model, hidden: hidden @ model.model.embed_tokens.weight.data.t(),
    "a block's": lambda model, hidden: hidden @ model.model.layers[0].mlp.up_proj.weight.t(),
}


def reading(read):
    """A model whose own forward reads the weight."""
    model = trained("llama")
    model.forward = partial(_forward, model, read)
    return model


def _forward(model, read, input_ids, **_):
    return read(model, model.model(input_ids).last_hidden_state).logsumexp(-1).sum()


def engine_of(model, **layout):
    return Engine(model, zoo.adamw(model), Strategy(precision="fp32", **layout))


@on_ranks(2)
def test_within_a_forward_zero_3_gives_the_whole_weight_and_tp_refuses():
    for read in READS.values():
        plain, engine = reading(read), engine_of(reading(read), zero=3)
        (expected := plain(TOKENS)).backward()
        with torch.no_grad():
            torch.testing.assert_close(engine.model(TOKENS), expected)
        engine.backward(engine.model(TOKENS), 1)
        gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
        torch.testing.assert_close(engine.full_gradients(), gradients, rtol=1e-4, atol=1e-4)
        close_groups()

    model = engine_of(trained("llama"), tp=2).model
    for read in READS.values():
        hook = model.model.norm.register_forward_hook(lambda _, __, hidden, read=read: read(model, hidden))
        for gradients in (True, False):
            with torch.set_grad_enabled(gradients), pytest.raises(MaingradError, match=r"weight directly"):
                model(TOKENS)
        hook.remove()


@on_ranks(2)
def test_outside_a_forward_the_values_are_refused_and_all_else_works():
    hidden = torch.ones(1, 2, 32)
    for layout in ({"zero": 3}, {"tp": 2, "recompute": True}):
        engine = engine_of(model := trained("llama"), **layout)
        for _ in range(2):  # before the first step, and after it
            for read in READS.values():
                for gradients in (True, False):
                    with (
                        torch.set_grad_enabled(gradients),
                        pytest.raises(MaingradError, match="full_parameters"),
                    ):
                        read(model, hidden)
            engine.train_step([{"input_ids": TOKENS, "labels": TOKENS}])

    weight, before = model.lm_head.weight, engine.full_parameters()["model.embed_tokens.weight"]
    shard = next(model.parameters())
    assert (weight.shape, weight.dtype, weight.device) == (shard.shape, shard.dtype, shard.device)
    assert weight is model.model.embed_tokens.weight and weight.main_grad is shard.main_grad
    weight.data.mul_(0.5)
    torch.testing.assert_close(engine.full_parameters()["model.embed_tokens.weight"], before / 2)
    torch.testing.assert_close(model.lm_head(hidden), hidden @ before.t() / 2)
    engine.backward(model.lm_head(model.model(TOKENS).last_hidden_state).sum(), 1)
    assert not weight.requires_grad_(False).requires_grad and not shard.requires_grad
    assert torch.equal(copy.deepcopy(weight), shard)

    whole = engine_of(model).model  # the guards go with their engine
    torch.testing.assert_close(whole.lm_head.weight.data, before / 2)


@on_ranks(2)
def test_a_part_of_a_block_can_be_called_by_itself():
    hidden, plain = torch.randn(1, 2, 32, generator=torch.Generator().manual_seed(0)), trained("llama")
    engine = engine_of(model := trained("llama"), tp=2, recompute=True)
    (expected := plain.model.layers[1].mlp(hidden)).sum().backward()
    found = model.model.layers[1].mlp(hidden)
    torch.testing.assert_close(found, expected)
    engine.backward(found.sum(), 1)
    name = "model.layers.1.mlp.up_proj.weight"
    torch.testing.assert_close(engine.full_gradients()[name], plain.get_parameter(name).grad)
    with pytest.raises(MaingradError, match="weight directly"):
        model.model.layers[1].mlp.up_proj.weight.sum()
    with pytest.raises(RuntimeError, match="meta"):
        torch.tensor(model.lm_head.weight).sum().item()


@on_ranks(2)
def test_a_split_weight_still_serves_as_a_template_or_a_key_and_can_be_tied_again():
    engine = engine_of(model := trained("llama"), tp=2)
    weight, shard, other = model.lm_head.weight, next(model.parameters()), torch.ones(2, dtype=torch.float64)
    for made in (weight.new_ones(2), other.to(weight), other.type_as(weight)):
        torch.testing.assert_close(made, torch.ones(2))
    assert torch.zeros_like(weight).shape == shard.shape
    assert weight in set(model.parameters()) and shard in {weight}
    model.tie_weights()
    assert not engine.train_step([{"input_ids": TOKENS, "labels": TOKENS}]).skipped
    for read in (lambda w: w.to(other), lambda w: w.type_as(other), torch.Tensor.data_ptr, lambda w: w == 0):
        with pytest.raises(MaingradError, match="weight directly"):
            read(model.lm_head.weight)
