"""On a GPU the host runs ahead of a step's result, and rewinds if the step turns out to be skipped."""

import copy
import dataclasses
import pickle

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import assert_close
from torch.optim import lr_scheduler

import maingrad

pytestmark = pytest.mark.gpu


def scheduled(device="cuda", **strategy):
    """An engine whose loss is NaN for labels that are."""
    model = zoo.mlp()
    optimizer = zoo.adamw(model)
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [3])
    strategy = maingrad.Strategy(precision="fp32", compile=False, **strategy)
    engine = maingrad.Engine(
        model, optimizer, strategy, loss_fn=zoo.squared_error, scheduler=scheduler, device=device
    )
    return engine, optimizer, scheduler


def batches_of(step, *, broken=False):
    return [
        (inputs, labels * torch.nan if broken else labels) for inputs, labels in zoo.vector_batches(step)[:2]
    ]


def test_a_step_waits_only_for_the_step_before_it(simulated, host_kernels):
    engine, _, _ = scheduled()
    engine.train_step(batches_of(0))
    first_done = torch.cuda.current_stream().record_event()
    simulated.clear_counts()
    results = [engine.train_step(batches_of(step)) for step in (1, 2)]
    assert simulated.syncs.total() == 2 and first_done.query()
    assert results[0].count == 6 and simulated.syncs.total() == 2
    assert results[1].count == 6 and simulated.syncs.total() == 3


@pytest.mark.parametrize("use", [repr, vars, dataclasses.asdict, copy.copy, pickle.dumps, hash])
def test_an_unread_result_is_an_ordinary_one(use, host_kernels):
    unread, read = (scheduled()[0].train_step(batches_of(0)) for _ in range(2))
    assert not read.skipped
    assert use(unread) == use(read) and unread == read


@pytest.mark.parametrize("broken", [{1}, {2}, {0, 1, 4}])
def test_a_skip_that_nobody_reads_moves_no_schedule_and_no_step_count(broken, host_kernels):
    runs = [scheduled(device) for device in ("cuda", "cpu")]
    results = [
        [engine.train_step(batches_of(step, broken=step in broken)) for step in range(5)]
        for engine, *_ in runs
    ]
    ours, expected = ((optimizer.state_dict(), scheduler.state_dict()) for _, optimizer, scheduler in runs)
    assert ours[0]["param_groups"] == expected[0]["param_groups"] and ours[1] == expected[1]
    assert {float(state["step"]) for state in ours[0]["state"].values()} == {5 - len(broken)}
    assert_close(*(engine.full_parameters() for engine, *_ in runs), 1e-5)
    assert {step for step, result in enumerate(results[0]) if result.skipped} == broken


def test_a_rate_that_was_set_after_an_unread_skip_stays(host_kernels):
    engine, optimizer, _ = scheduled()
    rates = [group["lr"] for group in optimizer.param_groups]
    result = engine.train_step(batches_of(0, broken=True))
    optimizer.param_groups[0]["lr"] = 0.5
    assert result.skipped and [group["lr"] for group in optimizer.param_groups] == [0.5, rates[1]]


@pytest.mark.parametrize("patience", [1, 3])
def test_a_run_that_nobody_reads_still_stops_when_it_diverges(patience, host_kernels):
    engine, _, _ = scheduled(max_skipped_steps=patience)
    for step in range(patience - 1):
        engine.train_step(batches_of(step, broken=True))
    with pytest.raises(maingrad.DivergenceError, match=rf"{patience} steps in a row.*gradient of 4\.bias"):
        engine.train_step(batches_of(9, broken=True))


def _skip_that_one_rank_reads_at_once():
    engine, optimizer, _ = scheduled(zero=1)
    if engine.rank == 0:
        optimizer.register_step_post_hook(lambda *_: None)
    results = [engine.train_step(batches_of(step, broken=step == 1)) for step in range(3)]
    return [result.skipped for result in results], engine.full_parameters()


def test_ranks_keep_in_step_when_only_some_run_ahead_of_a_skip(host_kernels):
    (skipped, weights), (theirs, their_weights) = run_ranks(2, _skip_that_one_rank_reads_at_once)
    assert skipped == theirs == [False, True, False]
    assert_close(weights, their_weights, 0)
