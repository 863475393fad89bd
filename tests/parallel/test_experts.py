"""Expert parallel gives what plain PyTorch gives, with every other option."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from mixtures import NAMED, moe
from spawns import each, on
from splitting import padded_and_packed

EP = moe().using(ep=2)
SHARED = moe("deepseek_v3").using(ep=2)


@each(on(1, *map(moe, NAMED), moe("llama4_text")))
def test_the_grouped_forward_on_one_rank(scenario):
    scenario.check()


@each(on(2, *(moe(family).using(ep=2) for family in (*NAMED, "qwen2_moe", "llama4_text"))))
def test_a_family(scenario):
    scenario.check()


@each(
    on(
        2,
        *(SHARED.using(zero=stage) for stage in (1, 2, 3)),
        SHARED.using(zero=3, recompute=True, offload=True, offload_weights=True),
        SHARED.using(recompute_modules=["*.experts"]),
        SHARED.using(recompute_modules=["*.mlp"], offload_activations=True),
        SHARED.using(cp=2),
        replace(EP, batches=padded_and_packed).using(cp=2, zero=2),
    ),
    on(
        4,
        *(EP.using(zero=stage, bucket_mb=0.01) for stage in range(4)),
        EP.using(zero=3, zero_group=2),
        SHARED.using(ep=4, zero=3),
        SHARED.using(tp=2),
        moe("gpt_oss").using(ep=2, tp=2, sequence_parallel=True, zero=1),
        SHARED.using(ep=4, cp=2),
        SHARED.using(cp=2, tp=2, sequence_parallel=True),
        SHARED.using(pp=2, zero=3),
        EP.using(pp=2, pp_schedule="zero_bubble", recompute=True),
    ),
)
def test_with_other_options(scenario):
    scenario.check()


def lengths(case, *lengths):
    return replace(case, batches=partial(zoo.token_batches, lengths=lengths))


@each(
    on(2, lengths(SHARED, 9), lengths(EP, 9, 5, 7).using(zero=3, recompute=True)),
    on(4, lengths(EP, 9).using(zero=2), lengths(EP, 6).using(pp=2), lengths(EP, 9, 4, 5).using(tp=2)),
)
def test_replicas_with_fewer_micro_batches_or_none(scenario):
    scenario.check()
