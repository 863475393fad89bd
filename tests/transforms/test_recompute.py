"""recompute_modules runs the chosen modules again, and changes nothing else."""

from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import composition
import pytest
import torch
import zoo
from reference import REGRESSION, Case, assert_close, plain_gradients, record, record_all
from spawns import each, on
from splitting import if_peft, padded_and_packed, small, with_lora
from torch import nn

from maingrad.transforms import recompute

GPT2 = Case(model=partial(small, "gpt2", resid_pdrop=0.1, attn_pdrop=0.1), batches=padded_and_packed, steps=1)
LLAMA = replace(GPT2, model=partial(small, attention_dropout=0.1))
BOTH = ["*Attention", "*.mlp"]


def with_and_without(case):
    return record(case), record(case.using(recompute_modules=()))


spawn = partial(on, run_all=partial(record_all, run=with_and_without), timeout=600)


@each(
    spawn(
        1,
        GPT2.using(recompute_modules=BOTH, precision="bf16", amp_level="O1"),
        LLAMA.using(recompute_modules=["*Norm", "*.up_proj"], recompute=0.5),
        *if_peft([replace(GPT2, model=partial(with_lora, dropout=0.1)).using(recompute_modules=["*.mlp"])]),
    ),
    spawn(
        2,
        GPT2.using(recompute_modules=BOTH, zero=3),
        GPT2.using(recompute_modules=BOTH, tp=2),
        GPT2.using(recompute_modules=BOTH, tp=2, sequence_parallel=True),
        LLAMA.using(recompute_modules=["*.act_fn", "*Norm"], tp=2, sequence_parallel=True),
        LLAMA.using(recompute_modules=BOTH, cp=2),
        LLAMA.using(recompute_modules=BOTH, pp=2, pp_schedule="zero_bubble"),
    ),
)
def test_the_gradients_have_the_same_bits_with_dropout(scenario):
    for (ours,), (plain,) in scenario.result():
        assert ours.result == plain.result
        assert_close(ours.gradients, plain.gradients, 0)


COMPILED = Case({"compile": True, "recompute_modules": BOTH}, small, padded_and_packed, steps=1)


SPLITS = [
    {"zero": 3},
    {"tp": 2},
    {"cp": 2},
    {"tp": 2, "sequence_parallel": True, "offload_activations": True},
]


def without_inductor(cases):
    """Its code takes minutes to build for each layout."""
    backend = torch._dynamo.lookup_backend("aot_eager")
    torch._dynamo.lookup_backend = lambda _: backend
    return record_all(cases)


@pytest.mark.slow
@each(
    on(1, COMPILED), on(2, *(COMPILED.using(**one) for one in SPLITS), run_all=without_inductor, timeout=900)
)
def test_compiled_blocks_match_plain_pytorch(scenario):
    scenario.check()


def recomputed_and_kept(case):
    """Both compile the same graphs, whose masks need not be those of whole blocks."""
    with patch.object(recompute, "checkpoint", lambda forward, *inputs, **_: forward(*inputs)):
        kept = record(case)
    return record(case), kept


RANDOM = replace(GPT2, batches=partial(zoo.token_batches, lengths=(10,))).using(**COMPILED.strategy)
compiling = partial(on, run_all=partial(record_all, run=recomputed_and_kept), timeout=1200)


@pytest.mark.slow
@each(compiling(1, RANDOM), compiling(2, RANDOM.using(tp=2)))
def test_compiled_dropout_draws_its_masks_again(scenario):
    for (ours,), (kept,) in scenario.result():
        assert ours.result == kept.result == scenario.result()[0][0][0].result
        assert_close(ours.gradients, kept.gradients, 0)


def test_only_the_chosen_modules_within_the_blocks_run_twice():
    engine, calls = LLAMA.using(recompute_modules=["*.1.mlp", "*.0.self_attn"]).engine(), Counter()
    for name, module in engine.model.named_modules():
        if name.endswith(("up_proj", "q_proj")):
            module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
    engine.accumulate(zoo.token_batches(0, lengths=(9,)))
    twice = ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"]
    assert [name for name, count in calls.items() if count == 2] == twice
    assert "recompute_modules" in engine.describe()["layout"]


def test_all_blocks_share_their_compiled_graphs(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: lambda graph, _: graphs.append(1) or graph)
    torch._dynamo.reset()
    case = replace(COMPILED, model=partial(small, num_hidden_layers=10)).using(recompute_modules=["*.mlp"])
    case.engine().accumulate(zoo.token_batches(0, lengths=(9,)))
    assert len(graphs) == 3  # up to the MLP, the MLP, and the sum after it


class SelfAttention(nn.Module):
    """Its attention takes another path when its three inputs are one tensor."""

    def __init__(self):
        super().__init__()
        self.attention, self.act = nn.MultiheadAttention(64, 2), nn.ReLU(inplace=True)
        self.unused = nn.ModuleList([nn.Identity()])

    def forward(self, x):
        return self.act(x + self.attention(x, key=x, value=x)[0])


def attending():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), SelfAttention(), SelfAttention(), nn.Linear(64, 3))


def test_a_tensor_that_is_passed_twice_comes_back_from_the_host_as_one():
    case = replace(REGRESSION, model=attending).using(recompute_modules=["*.attention"])
    engine = case.using(offload_activations=True).engine()
    engine.accumulate(case.batches(0))
    expected = plain_gradients(attending(), case.batches(0), zoo.squared_error)[0]
    assert_close(engine.full_gradients(), expected, 1e-5)


class Scaled(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask.scale).tanh()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.mask = nn.ModuleList([Scaled(6, 64), Scaled(64, 3)]), torch.ones(1)
        self.mask.scale = 2

    def forward(self, x):
        return self.layers[1](self.layers[0](x, self.mask), mask=self.mask)


def test_under_offload_the_second_run_gets_the_very_mask_of_the_first():
    case = replace(REGRESSION, model=Masked).using(recompute=True, offload_activations=True)
    engine = case.engine()
    engine.accumulate(case.batches(0))
    expected = plain_gradients(Masked(), case.batches(0), zoo.squared_error)[0]
    assert_close(engine.full_gradients(), expected, 1e-5)


@pytest.mark.parametrize(
    ("model", "pattern", "settings", "words"),
    [
        (small, "*.ffn", {}, "no module matches '*.ffn'"),
        (small, "lm_head", {}, "'lm_head' matches no module within the model's blocks"),
        (small, "*.mlp", {"recompute": True}, "would have no effect"),
        (small, "*.down_proj", {"tp": 2}, "together with the rest of model.layers.0.mlp"),
        (attending, "*.act", {}, "cannot run 1.act again by itself"),
        (attending, "*.unused", {}, "cannot run 1.unused again by itself"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(model, pattern, settings, words):
    assert words in composition.refusal(model(), zoo.adamw, {"recompute_modules": [pattern]} | settings, 2)
