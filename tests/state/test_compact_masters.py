"""Masters that keep only what their bf16 weights lack are, bit for bit, the whole FP32 ones."""

import copy
from dataclasses import replace

import pytest
import torch
import zoo
from ranks import close_groups, run_ranks
from reference import REGRESSION, Case

from maingrad import MaingradError
from maingrad.kernels.masters import Remainder

pytestmark = pytest.mark.filterwarnings("error:maingrad runs without compact")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WHOLE = Case({"precision": "bf16", "bucket_mb": 0.02})
COMPACT = WHOLE.using(compact_masters=True)


def same(found, expected):
    return list(found) == list(expected) and all(map(torch.equal, found.values(), expected.values()))


def trained(case, steps=range(2), engine=None):
    engine = engine or case.engine()
    for step in steps:
        engine.train_step(case.share(engine, step))
    return engine


@pytest.mark.parametrize("device", DEVICES)
def test_every_high_half_survives_with_the_low_halves_around_a_tie(device):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device) << 16
    low = high.new_tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    master = (high[:, None] | low).view(-1).view(torch.float32)
    weight, remainder = master.bfloat16().zero_(), Remainder.zeros(len(master), device)
    remainder.split(master, weight)
    joined, number = remainder.join(weight), ~master.isnan()
    master = torch.where(master.abs() <= 2.0**-134, weight, master)
    assert torch.equal(weight[number], master.bfloat16()[number])
    assert torch.equal(joined.view(torch.int32)[number], master.view(torch.int32)[number])
    assert joined[~number].isnan().all()


def _both_ways(layouts, folder):
    for number, layout in enumerate(layouts):
        whole, compact = WHOLE.using(**layout), COMPACT.using(**layout)
        engine = compact.engine()
        assert same(engine.full_parameters(), {k: v.detach() for k, v in zoo.causal_lm().named_parameters()})
        trained(compact, range(2), engine).save(folder / f"compact-{number}", wait=False)
        expected = trained(whole)
        expected.save(folder / f"whole-{number}")
        trained(compact, [2], engine).finish_save()
        expected = trained(whole, [2], expected).full_parameters()
        assert same(engine.full_parameters(), expected), layout
        for case, saved in ((compact, "whole"), (whole, "compact")):
            engine = case.engine()
            engine.load(folder / f"{saved}-{number}")
            assert same(trained(case, [2], engine).full_parameters(), expected), (layout, saved)
            assert ("(compact)" in engine.describe()["optimizer state"]) == (case is compact)
        close_groups()


def test_training_and_checkpoints_are_the_same_either_way(tmp_path):
    _both_ways([{"keep_fp32": ["*Norm"]}], tmp_path / "alone")
    run_ranks(3, _both_ways, [{"zero": 1}, {"zero": 3}], tmp_path)


@pytest.mark.gpu
def test_the_same_either_way_on_a_gpu(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cases = [replace(REGRESSION, device="cuda").using(**case.strategy) for case in (WHOLE, COMPACT)]
    assert same(*(trained(case, range(4)).full_parameters() for case in cases))


def test_load_state_dict_sets_every_digit():
    engine = trained(COMPACT)
    given = {name: torch.randn_like(value) for name, value in engine.full_parameters().items()}
    engine.model.load_state_dict(given, strict=False)
    assert same(engine.full_parameters(), given)


def test_an_edited_weight_stays_and_its_neighbours_keep_their_digits():
    engine = trained(COMPACT)
    name, weight = next(iter(engine.model.named_parameters()))
    before = engine.full_parameters()[name]
    weight.data[:2], weight.data[2:4] = 0.0, -1.5
    after = engine.full_parameters()[name]
    assert torch.equal(after.bfloat16(), weight) and torch.equal(after[4:], before[4:])
    assert not after[:2].any()


def test_the_optimizers_tensors_become_real_masters_when_they_are_used():
    engines = trained(WHOLE), trained(COMPACT)
    groups = [engine._stepper.updaters[0].optimizer.param_groups for engine in engines]
    optimizer = engines[1]._stepper.updaters[0].optimizer
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # needs no values
    groups[1] = optimizer.param_groups
    assert "compact master" in repr(groups[1])
    with pytest.warns(UserWarning, match="without compact masters"):
        assert torch.equal(groups[1][0]["params"][0], groups[0][0]["params"][0])
        for engine, own in zip(engines, groups, strict=True):
            trained(WHOLE, [2], engine)
            own[0]["amsgrad"] = True  # torch's own step takes over
            trained(WHOLE, [3], engine)
    assert same(*(engine.full_parameters() for engine in engines))


@pytest.mark.parametrize(
    ("case", "needs"),
    [
        (COMPACT.using(precision="fp16"), "precision=bf16"),
        (COMPACT.using(amp_level="O1"), "amp_level=O2"),
        (COMPACT.using(offload=True), "without offload"),
        (Case(COMPACT.strategy, optimizer=lambda model: torch.optim.SGD(model.parameters())), "AdamW"),
    ],
)
def test_they_are_refused_where_they_cannot_act(case, needs):
    with pytest.raises(MaingradError, match=f"compact_masters=True .*needs .*{needs}"):
        case.engine()
