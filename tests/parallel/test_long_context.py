"""Under cp no mask is length x length, and cp need not divide the heads."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import families
import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import assert_matches, assert_ranks_match, record
from spawns import run_each
from splitting import force_varlen, lm, padded_and_packed
from torch.utils._python_dispatch import TorchDispatchMode

from maingrad.comm.autograd import Cut
from maingrad.parallel.context import slices
from maingrad.parallel.context.attention import dealt_runs

pytestmark = pytest.mark.xdist_group("long context")

THREE_HEADS = {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 8}
LENGTH = 301


def with_a_hole(step):
    (batch,) = zoo.token_batches(step, lengths=(11,))
    return [batch | {"attention_mask": (torch.arange(11) != torch.tensor([[11], [4]])).long()}]


def every_mask(step):
    return [*padded_and_packed(step), *with_a_hole(step), *zoo.token_batches(step, lengths=(14, 2))]


def masked(family, **changes):
    return replace(lm(family, **changes), batches=every_mask)


def named(family, **changes):
    return replace(masked("llama"), model=partial(families.build, family, **changes))


TWO_RANKS = {
    "windows": masked("gemma3_text"),
    "eager attention with soft-capping": masked("gemma2").using(recompute=True),
    "chunks": named("llama4_text"),
    "sinks": named("gpt_oss"),
    **({} if families.OLDER else {"an attention that is gathered": named("doge")}),
    "three heads": masked("llama", **THREE_HEADS),
    "three heads with a window, in bf16": masked("mistral", **THREE_HEADS).using(precision="bf16"),
    "three heads with sinks": named("gpt_oss", **THREE_HEADS).using(zero=3, recompute=True),
}
TWO_RANKS = {name: case.using(cp=2) for name, case in TWO_RANKS.items()}
MORE_RANKS = {
    3: masked("qwen3").using(cp=3),
    4: masked("llama", num_attention_heads=2).using(tp=2, sequence_parallel=True, cp=2),
}
VARLEN = masked("mistral", **THREE_HEADS).using(cp=2)


def _in_tiles(case, tile=4, varlen=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "TILE", tile)
        calls = force_varlen(patch) if varlen else []
        return record(case), len(calls)


class Squares(TorchDispatchMode):
    """Counts the tensors that have two dimensions of about half the length or more. No layer is as wide."""

    found = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.found += torch.is_tensor(result) and sum(size > 0.45 * LENGTH for size in result.shape) > 1
        return result


def multimodal():
    text = lm("gemma3_text").model().config.to_dict()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def _squares(case, tile):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "TILE", tile)
        engine = case.using(cp=2).engine()
    ids = torch.arange(LENGTH)[None] % 50
    with Squares() as squares:
        for more in ({}, {"position_ids": ids}):
            engine.accumulate([{"input_ids": ids, "labels": ids} | more])
    return squares.found


LONG = {
    "a window": lm("mistral"),
    "three heads": lm("mistral", **THREE_HEADS),
    "eager attention with sinks": named("gpt_oss"),
    "chunks": named("llama4_text"),
}


@pytest.fixture(scope="module")
def on_two_ranks():
    scenarios = {name: partial(_in_tiles, case) for name, case in TWO_RANKS.items()}
    scenarios |= {("squares", name): partial(_squares, case, 64) for name, case in LONG.items()}
    scenarios["squares of one tile"] = partial(_squares, LONG["a window"], LENGTH)
    scenarios["squares", "multimodal"] = partial(_squares, replace(lm(), model=multimodal), 64)
    return run_each(2, scenarios | {"varlen": partial(_in_tiles, VARLEN, varlen=True)})


@pytest.mark.parametrize("name", TWO_RANKS)
def test_masks_in_tiles_match_the_reference(name, on_two_ranks):
    assert_ranks_match(TWO_RANKS[name], [records for records, _ in on_two_ranks[name]])


@pytest.mark.parametrize("world", MORE_RANKS)
def test_cp_need_not_divide_the_heads(world):
    case = MORE_RANKS[world]
    assert_ranks_match(case, [records for records, _ in run_ranks(world, _in_tiles, case)])


def test_gathered_keys_take_the_variable_length_route(on_two_ranks):
    records, calls = on_two_ranks["varlen"][1]
    assert calls
    assert_matches(VARLEN, records)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["windows", "sinks", "three heads"])
@pytest.mark.slow
def test_on_a_gpu_in_bf16(name):
    case = replace(TWO_RANKS[name], device="cuda").using(precision="bf16")
    assert_ranks_match(case, [records for records, _ in run_ranks(2, _in_tiles, case)])


@pytest.mark.parametrize("name", [*LONG, "multimodal"])
def test_no_tensor_is_length_x_length(name, on_two_ranks):
    assert on_two_ranks["squares", name] == [0, 0]
    assert all(on_two_ranks["squares of one tile"])


def runs_by_rank(ranks, length):
    groups = (SimpleNamespace(rank=rank, size=ranks) for rank in range(ranks))
    return [dealt_runs(Cut.evenly(group, -2, length)) for group in groups]


def test_every_query_is_answered_once():
    generator = random.Random(0)
    for _ in range(200):
        ranks, length = generator.randint(2, 9), generator.randint(1, 500)
        runs = (run for own in runs_by_rank(ranks, length) for run in own)
        assert sorted(at for start, count in runs for at in range(start, start + count)) == list(
            range(length)
        )


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
def test_all_ranks_have_the_same_causal_work(ranks):
    works = {
        sum(at + 1 for start, count in own for at in range(start, start + count))
        for own in runs_by_rank(ranks, 6 * ranks**2)
    }
    assert len(works) == 1
