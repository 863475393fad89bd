"""Any model on any layout meets the bounds of docs/reference/numerics.md, or is refused before a rank starts.

Each seed is one draw. ``MAINGRAD_SEEDS=0:2000 pytest tests/engine/test_random_layouts.py`` runs a range.
Of those, 171, 242, 681, 756, 847, 962, 1100, 1837 and 1992 miss a 1.5 x bound by chance, on a CPU without
bf16 instructions: see "Random layouts" in that page.
"""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial

import composition
import pytest
import transformers
import zoo
from by_tokens import READ_TOO, assert_trained_and_read, preference
from draws import draw, drawn_batches, faults
from ranks import run_ranks
from reference import Case
from spawns import Spawn, each, on

import maingrad

SEEDS = range(*map(int, os.environ.get("MAINGRAD_SEEDS", "0:8").split(":")))
TOGETHER = 12
"""Of this many seeds in a row, those with as many ranks start them once."""


def refusal(one):
    with maingrad.empty_weights():
        model = one.model()
    return composition.refusal(model, zoo.adamw, one.strategy, one.world)


def run_accepted(device, draws):
    """Each draw's fault, which is empty if it met the bounds or was refused."""
    reasons = {one.seed: refusal(one) for one in draws}
    accepted = [one for one in draws if reasons[one.seed] is None]
    print(f"{len(accepted)} of {len(draws)} run", *(f"{s}: {r}" for s, r in reasons.items() if r), sep="\n")
    found = iter(run_ranks(draws[0].world, faults, accepted, device, timeout=1200)[0] if accepted else ())
    return [next(found) if one in accepted else "" for one in draws]


def spawns(seeds, device="cpu", marks=(), **strategy):
    batches = defaultdict(list)
    for one in map(draw, seeds):
        batches[one.world, one.seed // TOGETHER].append(replace(one, strategy=one.strategy | strategy))
    run = partial(run_accepted, device)
    return [Spawn(f"on {world}", draws, run, marks) for (world, _), draws in batches.items()]


def seed_of(one):
    return f"seed {one.seed}"


@each(*spawns(SEEDS), *spawns(range(8, 144), marks=[pytest.mark.slow]), name=seed_of)
def test_a_draw(scenario):
    assert not scenario.result(), scenario.result()


# On a GPU "auto" compiles, which takes longer than all the rest.
@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@each(
    *spawns(range(8), "cuda:0", compile=False),
    *spawns(range(8, 48), "cuda:0", [pytest.mark.slow], compile=False),
    name=seed_of,
)
def test_a_draw_on_a_gpu(scenario):
    assert not scenario.result(), scenario.result()


@pytest.mark.slow
def test_verify_allows_for_the_kernels_that_recomputing_parts_of_compiled_blocks_gives():
    one = draw(899)
    assert one.strategy["recompute_modules"] and one.strategy["precision"] == "fp16"
    assert run_accepted("cpu", [replace(one, strategy=one.strategy | {"compile": True})]) == [""]


def test_most_of_the_usual_draws_run_and_they_cover_every_axis():
    accepted = [one.strategy for one in map(draw, range(24)) if refusal(one) is None]
    assert len(accepted) >= 18
    for name in ("tp", "cp", "pp", "ep"):
        assert sum(strategy[name] > 1 for strategy in accepted) >= 3
    assert {strategy["zero"] for strategy in accepted} == {0, 1, 2, 3}


def test_the_table_of_what_composes_is_current():
    pinned = (composition.ROOT / "constraints.txt").read_text().split()
    if f"transformers=={transformers.__version__}" not in pinned:
        pytest.skip("the table is of the pinned transformers, whose plans for tp differ from others'")
    assert composition.PAGE.read_text() == composition.page(), "run python tests/support/composition.py"


def drawn(seeds):
    """The same layouts in FP32, with a `token_loss_fn`."""
    by_world, slow = {}, [pytest.mark.slow]
    for one in map(draw, seeds):
        kept = {k: v for k, v in one.strategy.items() if "loss_scale" not in k and k != "compact_masters"}
        one = replace(one, strategy=kept | {"precision": "fp32", "amp_level": "O2", "compile": False})
        if 1 < one.world <= 4 and refusal(one) is None:
            case = Case(
                one.strategy, one.model, partial(drawn_batches, one), token_loss_fn=preference, steps=1
            )
            by_world.setdefault(one.world, []).append(case)
    return [on(world, *cases, run_all=READ_TOO, marks=slow, timeout=900) for world, cases in by_world.items()]


@each(*drawn(range(40)), name=lambda case: f"seed {case.model.__self__.seed}")
def test_a_random_layout_trains_on_log_probabilities(scenario):
    assert_trained_and_read(scenario.case, scenario.result())
