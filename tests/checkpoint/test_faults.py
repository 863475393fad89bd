"""An engine's saves and loads when something goes wrong, or happens at the same time."""

import json
import os
import re
import resource
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import REGRESSION
from resuming import LM, LM_16, ODD, assert_same, build, frozen_lm, local_state, state, stock, train
from torch.optim import lr_scheduler

from maingrad.checkpoint import newest_checkpoint, prune_checkpoints, saver
from maingrad.errors import CheckpointError


@contextmanager
def held_writer():
    """The writing thread waits for the event that this yields."""
    go, write = threading.Event(), saver.write_file
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver, "write_file", lambda *arguments: (go.wait(60), write(*arguments))[1])
        try:
            yield go
        finally:
            go.set()


@contextmanager
def no_room(when=True):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000 if when else before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def loaded(case, path, **options):
    engine = build(case, scramble=True)
    engine.load(path, **options)
    return engine


def test_training_goes_on_while_a_save_is_written(tmp_path):
    engine = build(ODD)
    train(engine, ODD, [0])
    expected, extra = local_state(engine), {"seen": [1]}
    with held_writer():
        engine.save(tmp_path / "saved", wait=False, extra=extra)
        extra["seen"].append(2)
        train(engine, ODD, [1, 2])
        assert not engine.finish_save(wait=False) and not (tmp_path / "saved").exists()
    assert engine.finish_save()
    assert engine.load(tmp_path / "saved") == {"seen": [1]}
    assert_same(local_state(engine), expected)


def test_offloaded_state_is_written_from_where_it_lies_before_the_update(tmp_path):
    case = REGRESSION.using(offload=True, precision="bf16")
    engine = build(case)
    train(engine, case, [0])
    expected = local_state(engine)
    with held_writer() as go:
        engine.save(tmp_path / "saved", wait=False)
        assert len(engine._state._saver._buffer) == 0
        engine.accumulate(case.share(engine, 1))  # Forward and backward do not wait.
        threading.Timer(0.2, go.set).start()
        engine.step()
        assert go.is_set()
    engine.finish_save()
    assert_same(local_state(loaded(case, tmp_path / "saved")), expected)

    with held_writer():
        engine.save(tmp_path / "torn", wait=False)
        engine.model.load_state_dict(zoo.mlp().state_dict())
    with pytest.raises(CheckpointError, match="was changed while it was being written"):
        engine.finish_save()
    assert os.listdir(tmp_path) == ["saved"]


def test_a_collective_that_breaks_in_a_background_save_is_raised_as_it_is(tmp_path, monkeypatch):
    """The Trainer knows a lost rank by this error. As a CheckpointError, it would blame the survivor."""

    def lose_a_peer(*_):
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(saver._Save, "_on_every_rank", lose_a_peer)
    engine = build(ODD)
    engine.save(tmp_path / "saved", wait=False)
    with pytest.raises(RuntimeError, match=r"^Connection closed by peer"):
        engine.finish_save()


def error_of(work, *arguments):
    with pytest.raises(CheckpointError) as caught:
        work(*arguments)
    return f"{caught.typename}: {caught.value}"


def fail_on_one_rank(folder):
    """One engine meets every failure in turn, and trains on after each."""
    case = LM.using(zero=2)
    engine = build(case)
    engine.save(folder / "saved")
    seen = {"first state": state(engine), "steps behind the save": 0}

    def train_until_the_save_fails():
        for step in range(1, 1000):
            seen["steps behind the save"] = step
            train(engine, case, [step])

    train(engine, case, [0])
    with no_room(engine.rank == 1):
        seen["full disk"] = error_of(engine.save, folder / "saved")
        engine.save(folder / "behind", wait=False)
        seen["full disk in the background"] = error_of(train_until_the_save_fails)
    train(engine, case, [0])
    seen["own folder"] = error_of(engine.save, folder / f"own-{engine.rank}")
    seen["files"] = os.listdir(folder), len(os.listdir(folder / "saved"))

    engine.save(folder / "later")
    if engine.rank == 0:  # Only rank 1 reads this byte.
        with (folder / "later" / "maingrad-00001.safetensors").open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\xff")
    train(engine, case, [1])
    seen["before the loads"] = local_state(engine)
    seen["damage"] = error_of(engine.load, folder / "later")
    engine.save(folder / "third")
    seen["two checkpoints"] = error_of(engine.load, folder / ["saved", "third"][engine.rank])
    seen["after the loads"] = local_state(engine)

    engine.accumulate(case.share(engine, 2) if engine.rank else [])
    seen["gradients"] = error_of(engine.save, folder / "never")
    engine.load(folder / "saved")
    return seen | {"reloaded": state(engine)}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_ranks(2, fail_on_one_rank, tmp_path_factory.mktemp("failures"))


one_spawn = pytest.mark.xdist_group("checkpoint-faults")
TOO_LARGE = "cannot write .*maingrad-00001.*safetensors: File too large"
FAILURES = {
    "full disk": TOO_LARGE,
    "full disk in the background": f"background save of .*behind failed: {TOO_LARGE}",
    "own folder": "rank 1 does not see .* must name the same folder",
    "damage": r"^DamagedCheckpointError: .*later/maingrad-00001\.safetensors was altered",
    "two checkpoints": "the ranks see different checkpoints",
    "gradients": "between accumulate and step",
}


@one_spawn
@pytest.mark.parametrize("failure", FAILURES)
def test_what_fails_on_one_rank_is_raised_by_all(two_ranks, failure):
    for seen in two_ranks:
        assert re.search(FAILURES[failure], seen[failure])


@one_spawn
def test_all_ranks_raise_a_background_failure_in_the_same_step(two_ranks):
    assert len({seen["steps behind the save"] for seen in two_ranks}) == 1


@one_spawn
def test_failed_saves_leave_no_files_and_the_last_checkpoint_loads(two_ranks):
    for seen in two_ranks:
        assert seen["files"] == (["saved"], 4)
        assert_same(seen["reloaded"], seen["first state"])


@one_spawn
def test_a_load_that_one_rank_refuses_changes_no_rank(two_ranks):
    for seen in two_ranks:
        assert_same(seen["after the loads"], seen["before the loads"])


def die_in_the_second_save(folder):
    engine = build(LM.using(zero=1))
    for step in (1, 2):
        train(engine, LM, [step])
        if (step, engine.rank) == (2, 1):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        engine.save(folder / f"checkpoint-{step}")
        if engine.rank == 0:
            prune_checkpoints(folder, 1)


def test_the_checkpoint_before_a_killed_save_survives(tmp_path):
    with pytest.raises(AssertionError, match=r"exit codes \[\w+, -9\]"):
        run_ranks(2, die_in_the_second_save, tmp_path)
    assert newest_checkpoint(tmp_path) == tmp_path / "checkpoint-1"
    assert loaded(LM, tmp_path / "checkpoint-1")._stepper.steps == 1


def test_a_failure_that_no_call_raises_is_printed(tmp_path, capsys):
    one = saver.Saver(build(REGRESSION)._world)
    with no_room():
        one.save(tmp_path / "saved", lambda: ([saver.Part.whole("w", torch.ones(10_000))], {}), wait=False)
        one._pending.join()
    del one
    assert "saved failed: cannot write" in capsys.readouterr().err


def unfrozen():
    return frozen_lm().requires_grad_()


def swapped_groups(model):
    return torch.optim.AdamW(zoo.adamw(model).param_groups[::-1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    engine = build(LM)
    train(engine, LM, range(2))
    engine.save(folder := tmp_path_factory.mktemp("saved"))
    return folder, state(engine)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": partial(frozen_lm, num_hidden_layers=4)}, "another model: it lacks .* model.layers.3"),
        ({"model": partial(frozen_lm, num_hidden_layers=2)}, "another model: it has .* model.layers.2"),
        ({"model": partial(frozen_lm, vocab_size=102)}, r"embed_tokens.weight is \[101, 32\], and .*102"),
        ({"model": partial(frozen_lm, tie_word_embeddings=False)}, "lacks the parameter lm_head.weight"),
        ({"model": partial(frozen_lm, family="mistral")}, "another model: a llama, not a mistral"),
        ({"model": unfrozen}, "up_proj.weight.* was frozen there.*weights_only=True"),
        ({"optimizer": partial(stock, "SGD")}, "was trained by AdamW, not SGD"),
        ({"optimizer": partial(stock, "AdamW")}, r"its 2 group\(s\) divide the parameters otherwise"),
        ({"optimizer": swapped_groups}, "its groups come in another order"),
        ({"schedule": None}, "its scheduler is SequentialLR, and this one none"),
    ],
)
def test_a_refused_load_leaves_the_engine_as_it_was(saved, changes, message):
    options = {key: changes.pop(key) for key in {"schedule"} & set(changes)}
    case = replace(LM, **changes)
    engine, twin = build(case, **options), build(case, **options)
    for one in (engine, twin):
        one.accumulate(case.share(one, 0))
    with pytest.raises(CheckpointError, match=f"index.json .*{message}"):
        engine.load(saved[0])
    assert engine.step() == twin.step()
    assert_same(local_state(engine), local_state(twin))


def test_a_load_drops_gradients_and_a_save_refuses_to_lose_them(saved, tmp_path):
    engine, twin = loaded(LM, saved[0]), loaded(LM, saved[0])
    engine.accumulate(LM.share(engine, 7))
    with pytest.raises(CheckpointError, match="between accumulate and step"):
        engine.save(tmp_path)
    engine.model.zero_grad()
    engine.save(tmp_path)
    engine.accumulate(LM.share(engine, 8))
    engine.load(tmp_path)
    assert train(engine, LM, [2]) == train(twin, LM, [2])


def test_weights_only_leaves_the_optimizer_and_the_step(saved):
    engine = loaded(replace(LM, model=unfrozen, optimizer=partial(stock, "SGD")), saved[0], weights_only=True)
    found = state(engine)
    assert found["step and seed"] == (0, 4)
    for name in engine.full_parameters():
        assert torch.equal(found[f"parameter {name}"], saved[1][f"parameter {name}"])


def test_a_frozen_16_bit_weight_takes_all_the_digits_that_were_saved(saved):
    assert_same(state(loaded(LM_16, saved[0])), saved[1])


def test_groups_are_found_by_their_parameters(tmp_path):
    engine = build(LM, None)
    train(engine, LM, [0])
    engine._stepper.updaters[0].optimizer.param_groups[1]["lr"] = 0.123
    engine.save(tmp_path)
    other = build(replace(LM, optimizer=swapped_groups), None)
    other.load(tmp_path)
    assert state(other)["groups"] == state(engine)["groups"][::-1]
    assert train(other, LM, [1, 2])[1].loss == pytest.approx(train(engine, LM, [1, 2])[1].loss, rel=1e-6)


def test_an_edited_weight_is_saved_as_edited(tmp_path):
    case = REGRESSION.using(precision="bf16")
    engine = build(case)
    engine.model[0].bias.data.fill_(0.5)
    engine.save(tmp_path)
    assert loaded(case, tmp_path).full_parameters()["0.bias"].eq(0.5).all()


def test_extra_state_is_restored_and_what_cannot_be_saved_is_refused_at_once(tmp_path):
    engine = build(ODD)
    engine.model.note = {"seen": (5, "ß")}
    for wrong, message in [
        ({"extra": {"loader": object()}}, "cannot save extra/loader"),
        ({"files": {"../x": b""}}, "relative paths within the export"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            engine.save(tmp_path, wait=False, **wrong)
    assert os.listdir(tmp_path) == []
    engine.save(tmp_path)
    assert loaded(ODD, tmp_path).model.note == {"seen": (5, "ß")}


class Warm:
    def __init__(self):
        self.steps, self.shape = 3, abs

    def __call__(self, step):
        return min(1, self.shape(step + 1) / self.steps)


SCHEDULES = [
    partial(lr_scheduler.MultiStepLR, milestones=[1, 3, 3]),
    partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
    partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2, mode="triangular2"),
    partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, Warm()),
    lambda one: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(one), lr_scheduler.StepLR(one, 2)]),
    lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.05),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_torchs_schedulers_go_on_from_json(tmp_path, schedule):
    engine, resumed = build(REGRESSION, schedule), build(REGRESSION, schedule)
    train(engine, REGRESSION, range(2))
    engine.save(tmp_path)
    json.loads((tmp_path / "index.json").read_bytes(), parse_constant=pytest.fail)
    resumed.load(tmp_path)
    assert train(resumed, REGRESSION, range(2, 6)) == train(engine, REGRESSION, range(2, 6))


def own_loop_behind_a_save(folder):
    case = REGRESSION.using(zero=3, precision="bf16")
    engine, twin = build(case), build(case)
    with held_writer():
        engine.save(folder, wait=False)
        for one in (engine, twin):
            for inputs, labels in case.share(one, 0)[:2]:
                one.backward(*zoo.squared_error(one.model(inputs), labels))
            one.step()
    assert_same(local_state(engine), local_state(twin))
    assert engine.finish_save()


def test_a_hand_written_loop_goes_on_behind_a_save(tmp_path):
    run_ranks(2, own_loop_behind_a_save, tmp_path)
