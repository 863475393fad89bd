"""Many scenarios in one spawn of ranks, for a module-scoped fixture. Each test then asserts its own."""

import warnings
from functools import partial

from ranks import close_groups, run_ranks
from reference import assert_close, assert_matches, record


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


def assert_ranks_match(case, ranks):
    """All ranks agree exactly, and match the reference."""
    first, *others = ranks
    for other in others:
        assert [seen.result for seen in other] == [seen.result for seen in first]
        assert_close(other[-1].after, first[-1].after, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in no optimizer")
        assert_matches(case, first)
