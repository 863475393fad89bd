"""Masks that are decided on the host give what transformers' own give."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Case, assert_close, check, errors, plain_gradients
from splitting import force_varlen

from maingrad.kernels import attention

MODELS = {
    "llama": zoo.causal_lm,
    "mistral": partial(zoo.causal_lm, "mistral", sliding_window=3),
    "gemma3": partial(
        zoo.causal_lm,
        "gemma3_text",
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_hidden_layers=4,
    ),
    "gpt2": partial(zoo.causal_lm, "gpt2"),
}


def batches(step):
    plain, packed, right, left, trained_padding = zoo.token_batches(step, lengths=(8,) * 5)
    packed["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]])
    mask = (torch.arange(8) < torch.tensor([[5], [8]])).long()
    right["attention_mask"], right["labels"] = mask, right["labels"].masked_fill(mask == 0, -100)
    left["attention_mask"] = mask.flip(1)
    left["labels"][0, :4] = -100
    trained_padding["attention_mask"] = mask
    trained_padding["labels"][0, 5:] = torch.tensor([7, 7, -100])
    return [plain, packed, right, left, trained_padding]


@pytest.mark.parametrize("family", MODELS)
def test_plain_packed_and_padded_batches(family):
    check(1, Case({"recompute": True}, MODELS[family], batches, steps=1))


@pytest.mark.parametrize("family", MODELS)
def test_the_variable_length_route(family, monkeypatch):
    calls = force_varlen(monkeypatch)
    check(1, Case({}, MODELS[family], batches, steps=1))
    assert calls


def test_generation_still_works_after_training():
    case = Case()
    engine, plain = case.engine(), case.model().eval()
    engine.accumulate(batches(0))
    ids, mask = torch.tensor([[3, 4, 5], [6, 7, 8]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    generated = [
        model.generate(ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0)
        for model in (engine.model.eval(), plain)
    ]
    assert torch.equal(*generated)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=90), st.none() | st.integers(1, 5))
def test_dense_mask_is_block_diagonal(lengths, window):
    positions = torch.cat([torch.arange(length) for length in lengths]).expand(2, -1)
    blocks = [torch.ones(length, length).tril().triu(1 - (window or length)) for length in lengths]
    documents = attention.Documents(attention.document_bounds(positions), window)
    mask = attention.dense_mask(documents, *positions.shape)
    assert torch.equal(mask, torch.block_diag(*blocks).bool().expand_as(mask))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 5])
def test_variable_length_kernel(window):
    torch.manual_seed(0)
    narrow = [torch.randn(2, heads, 16, 64, device="cuda").bfloat16().requires_grad_() for heads in (4, 2, 2)]
    wide = [part.detach().float().requires_grad_() for part in narrow]
    positions = torch.cat([torch.arange(7), torch.arange(9)]).expand(2, -1)
    documents = attention.Documents(attention.document_bounds(positions).cuda(), window)
    exact = F.scaled_dot_product_attention(*wide, attention.dense_mask(documents, 2, 16), enable_gqa=True)
    found = attention.varlen_attention(*narrow, documents, None).transpose(1, 2)
    assert (found - exact).norm() / exact.norm() < 2**-7
    upstream = torch.randn_like(found)
    found.backward(upstream)
    exact.backward(upstream.float())
    for ours, theirs in zip(narrow, wide, strict=True):
        assert (ours.grad - theirs.grad).norm() / theirs.grad.norm() < 2**-6


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:maingrad runs without")
def test_packed_rows_are_captured():
    def packed(step):
        # Expanded, as users make them: the rows share their memory.
        positions = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4]).expand(2, -1)
        return [batch | {"position_ids": positions} for batch in zoo.token_batches(step, lengths=(8,) * 4)]

    torch._dynamo.reset()
    engine = Case({"precision": "bf16", "compile": True}, device="cuda").engine()
    engine.accumulate(packed(0))
    assert engine._runner.graphs._graphs
    exact = plain_gradients(zoo.causal_lm(), packed(0))[0]
    on_the_host = Case({"precision": "bf16"}).engine()
    on_the_host.accumulate(packed(0))
    bound = 1.5 * max(errors(on_the_host.full_gradients(), exact).values())
    assert_close(engine.full_gradients(), exact, bound)
