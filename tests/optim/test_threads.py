"""An offloaded update runs on the rank's share of the machine's cores."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import REGRESSION, assert_close

from maingrad.optim.threads import host_threads

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}


def launched(monkeypatch, variables, own=range(6), launchers=range(6)):
    for name in (*TORCHRUN, "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(launchers if pid else own), raising=False)


@pytest.mark.parametrize(
    ("variables", "own", "threads"),
    [
        (TORCHRUN, range(6), 3),
        (TORCHRUN, range(3, 6), 3),
        (TORCHRUN, range(2), 2),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}, range(6), 1),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, range(6), 1),
        (TORCHRUN | {"OMP_NUM_THREADS": "4"}, range(6), 1),
        (TORCHRUN | {"MKL_NUM_THREADS": "1"}, range(6), 1),
        ({"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}, range(6), 1),
    ],
)
def test_only_torchruns_default_gives_way_to_the_ranks_share_of_the_cores(
    monkeypatch, variables, own, threads
):
    launched(monkeypatch, variables, own)
    with host_threads():
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 1


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize(("optimizer", "kernel"), [(zoo.adamw, "_fused_adamw_"), (momentum, "add_")])
def test_an_offloaded_update_has_those_cores_and_the_same_bits(monkeypatch, optimizer, kernel):
    case = replace(REGRESSION, model=partial(zoo.mlp, width=331, depth=1), optimizer=optimizer)

    class Threads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == kernel:
                seen.add(torch.get_num_threads())
            return function(*args, **kwargs or {})

    weights = []
    for variables, threads in (({}, 1), (TORCHRUN, 3)):
        launched(monkeypatch, variables)
        engine, seen = case.using(offload=True).engine(), set()
        for step in range(2):
            engine.accumulate(case.batches(step))
            with Threads():
                engine.step()
        assert max(seen) == threads and torch.get_num_threads() == 1
        weights.append(engine.full_parameters())
    assert_close(*weights, 0)
