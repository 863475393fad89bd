"""Many scenarios in one spawn of ranks, and a test for each.

`each` serves the cases of one test function, and `run_each` a module-scoped fixture that several share.
"""

from concurrent.futures import Future
from dataclasses import is_dataclass
from functools import partial
from typing import Any, NamedTuple

import pytest
from ranks import close_groups, run_ranks
from reference import assert_ranks_match, record, record_all


def _run(scenarios):
    results = {}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario()
            close_groups()
        except Exception as error:
            raise AssertionError(f"in the scenario {name!r}") from error
    return results


def run_each(world, scenarios, timeout=600):
    """Calls each function on `world` ranks. Returns, by the scenario's name, the results in rank order."""
    ranks = run_ranks(world, _run, scenarios, timeout=timeout)
    return {name: [results[name] for results in ranks] for name in scenarios}


def recordings(cases):
    """A scenario for each `Case`, whose results go to `assert_ranks_match`."""
    return {name: partial(record, case) for name, case in cases.items()}


class Spawn:
    """Cases that run together, when the first of their tests asks. `run` gives a result for each."""

    def __init__(self, title, cases, run, marks=()):
        self.title, self.cases, self.marks, self._run = title, cases, marks, run
        self._outcome = Future()

    def results(self):
        if not self._outcome.done():
            try:
                self._outcome.set_result(self._run(self.cases))
            except Exception as error:  # kept, so that ranks which hang cost their timeout once
                self._outcome.set_exception(error)
        return self._outcome.result()


def on(world, *cases, run_all=record_all, marks=(), **options):
    """A Spawn of `world` ranks that call `run_all(cases)`. A case's result has an item for each rank."""

    def run(cases):
        ranks = run_ranks(world, run_all, cases, **options) if world > 1 else [run_all(cases)]
        return list(zip(*ranks, strict=True))

    return Spawn(f"on {world}", cases, run, marks)


class Scenario(NamedTuple):
    case: Any
    spawn: Spawn
    index: int

    def result(self):
        return self.spawn.results()[self.index]

    def check(self):
        assert_ranks_match(self.case, self.result())


def each(*spawns, name=None):
    """Makes a test for each case, which takes a `scenario`. By default it is named by what sets it apart."""
    common = set.intersection(*(set(_words(case)) for spawn in spawns for case in spawn.cases))

    def decorate(test):
        tests = []
        for number, spawn in enumerate(spawns):
            marks = [*spawn.marks, pytest.mark.xdist_group(f"{test.__name__}{number}")]
            for index, case in enumerate(spawn.cases):
                own = [name(case)] if name else [word for word in _words(case) if word not in common]
                title = " ".join([spawn.title, *own])
                tests.append(pytest.param(Scenario(case, spawn, index), id=title, marks=marks))
        return pytest.mark.parametrize("scenario", tests)(test)

    return decorate


def _words(value):
    if is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return [w if "=" in w else f"{key}={w}" for key, inner in value.items() for w in _words(inner)]
    if isinstance(value, partial):
        return [word for part in (value.func, *value.args, value.keywords) for word in _words(part)]
    return [getattr(value, "__name__", None) or str(value)]
