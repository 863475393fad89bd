"""The pipeline's pure planning: schedules and cuts."""

import random
from collections import Counter
from itertools import combinations, pairwise, product

import pytest
from paths import ROOT

from maingrad.plan.comm_order import Pass
from maingrad.plan.schedule import (
    Action,
    Pipe,
    Transfer,
    idle_fraction,
    peak_activations,
    plan_schedule,
    timeline,
)
from maingrad.plan.stages import balanced_cuts

FORMS = [("gpipe", 1), ("1f1b", 1), ("zero_bubble", 1), *(("interleaved", chunks) for chunks in (1, 2, 3))]


def lists(pipe, micro_batches, *, train=True, last=True):
    return [
        plan_schedule(micro_batches, train=train, last=last, pipe=pipe, stage=stage)
        for stage in range(pipe.stages)
    ]


def run_with_blocking_sends(pipe, queues):
    """A send and its receive happen only while both ranks stand at them. Returns what was computed."""
    queues = [list(reversed(queue)) for queue in queues]
    done, arrived, moved = [], set(), True
    made = set()
    while moved:
        moved = False
        for stage, queue in enumerate(queues):
            while queue and isinstance(queue[-1], Action):
                kind, index, chunk = action = queue.pop()
                kind = kind.ordinary
                assert chunk % pipe.stages == stage
                if kind is Pass.FORWARD:
                    assert chunk == 0 or (index, chunk - 1, chunk) in arrived
                    made |= {(index, chunk, chunk + 1), (Pass.FORWARD, index, chunk)}
                elif kind is Pass.WEIGHT_GRADIENTS:
                    assert (Pass.INPUT_GRADIENTS, index, chunk) in made
                else:
                    assert (Pass.FORWARD, index, chunk) in made
                    assert chunk == pipe.chunks - 1 or (index, chunk + 1, chunk) in arrived
                    made |= {(index, chunk, chunk - 1), (kind, index, chunk)}
                done.append(action)
                moved = True
            if queue and queue[-1].send:
                other = queues[queue[-1].target % pipe.stages]
                if other and isinstance(other[-1], Transfer) and other[-1] == queue[-1]._replace(send=False):
                    assert queue[-1][1:] in made and queue[-1][1:] not in arrived
                    arrived.add(queue.pop()[1:])
                    other.pop()
                    moved = True
    assert not any(queues), f"deadlock at {[queue[-1:] for queue in queues]}"
    return done


def assert_sound(pipe, micro_batches):
    everything = Counter(product(range(micro_batches), range(pipe.chunks)))
    done = run_with_blocking_sends(pipe, lists(pipe, micro_batches))

    def of(*kinds):
        return [action for action in done if action.kind.ordinary in kinds]

    for kinds in (
        [Pass.FORWARD],
        [Pass.BACKWARD, Pass.INPUT_GRADIENTS],
        [Pass.BACKWARD, Pass.WEIGHT_GRADIENTS],
    ):
        assert Counter(action[1:] for action in of(*kinds)) == everything
    for chunk in range(pipe.chunks):
        own = [action for action in done if action.chunk == chunk]
        # The chunk's reduction starts behind its very last pass, and dropout keys count the forwards.
        assert [action for action in own if action.kind.last] == own[-1:]
        assert [action.micro_batch for action in own if action.kind is Pass.FORWARD] == [
            *range(micro_batches)
        ]
    # Weight gradients are made in the order in which they were put off.
    for stage in range(pipe.stages):
        halves = (of(Pass.INPUT_GRADIENTS), of(Pass.WEIGHT_GRADIENTS))
        first, second = ([a[1:] for a in half if a.chunk % pipe.stages == stage] for half in halves)
        assert first == second

    done = run_with_blocking_sends(pipe, lists(pipe, micro_batches, train=False, last=False))
    assert Counter(action[1:] for action in done) == everything
    assert all(action.kind is Pass.FORWARD for action in done)


@pytest.mark.parametrize(("schedule", "chunks"), FORMS)
def test_complete_and_free_of_deadlock(schedule, chunks):
    for stages in range(2, 7):
        for micro_batches in range(3 * stages + 1):
            assert_sound(Pipe(schedule, stages, chunks), micro_batches)


def test_larger_pipelines():
    generator = random.Random(0)
    for _ in range(12):
        schedule, chunks = generator.choice([*FORMS, ("interleaved", 5)])
        assert_sound(Pipe(schedule, generator.randint(7, 12), chunks), generator.randint(1, 40))


def test_the_checker_finds_a_deadlock():
    pipe = Pipe("1f1b", 2)
    first, second = lists(pipe, 2)
    # As in a naive 1F1B, both stages send before they receive.
    receive, send = second.index(Transfer(False, 1, 0, 1)), second.index(Transfer(True, 0, 1, 0))
    second.insert(send, second.pop(receive))
    with pytest.raises(AssertionError, match="deadlock"):
        run_with_blocking_sends(pipe, [first, second])


def test_one_stage_accumulates():
    forward, backward = (Action(kind, 0) for kind in (Pass.FORWARD, Pass.BACKWARD))
    expected = [forward, backward, Action(Pass.FORWARD, 1), Action(Pass.LAST_BACKWARD, 1)]
    assert plan_schedule(2, train=True, last=True) == expected
    assert plan_schedule(1, train=True, last=False) == [forward, backward]


@pytest.mark.parametrize("p", [2, 3, 4, 8])
def test_idle_time_and_memory_are_the_textbook_ones(p):
    for m in range(1, 4 * p + 1):
        plain = (p - 1) / (m + p - 1)
        assert idle_fraction(timeline(Pipe("gpipe", p), m)) == pytest.approx(plain)
        assert idle_fraction(timeline(Pipe("1f1b", p), m)) == pytest.approx(plain)
        assert idle_fraction(timeline(Pipe("zero_bubble", p), m)) < plain
        if m >= p:
            assert idle_fraction(timeline(Pipe("zero_bubble", p), m)) == pytest.approx(
                (p - 1) / (3 * m + p - 1)
            )
            assert idle_fraction(timeline(Pipe("zero_bubble", p), m)) <= plain / 2
            for v in (2, 3):
                assert idle_fraction(timeline(Pipe("interleaved", p, v), m)) == pytest.approx(
                    (p - 1) / (v * m + p - 1)
                )
        for stage in range(p):
            assert peak_activations(Pipe("gpipe", p), m, stage) == m
            assert peak_activations(Pipe("1f1b", p), m, stage) == min(p - stage, m)
            assert peak_activations(Pipe("zero_bubble", p), m, stage) == min(p, m)


def test_cuts_are_the_best_of_all():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([1, 5, 6, 30]) for _ in range(generator.randint(2, 9))]
        chunks = generator.randint(2, len(costs))

        def worst(cuts, costs=costs):
            return max(sum(costs[start:stop]) for start, stop in pairwise([0, *cuts, len(costs)]))

        every = list(combinations(range(1, len(costs)), chunks - 1))
        found = balanced_cuts(costs, chunks)
        assert found in every
        assert worst(found) == min(map(worst, every))
    assert balanced_cuts([1] * 6 + [100], 4) == (2, 4, 6)


def draw(pipe, micro_batches):
    """A line for each stage. Every second chunk of a stage is in lower case, and a dot is idle time."""
    letters = {Pass.FORWARD: "F", Pass.BACKWARD: "B", Pass.INPUT_GRADIENTS: "I", Pass.WEIGHT_GRADIENTS: "W"}
    rows = timeline(pipe, micro_batches)
    end = max((timed.stop for row in rows for timed in row), default=0)
    width = len(str(micro_batches - 1)) + 2
    lines = []
    for stage, row in enumerate(rows):
        cells = [".".ljust(width)] * end
        for start, stop, (kind, index, chunk) in row:
            letter = letters[kind].lower() if chunk // pipe.stages % 2 else letters[kind]
            cells[start:stop] = [""] * (stop - start)
            cells[start] = f"{letter}{index}".ljust((stop - start) * width - 1, "-") + " "
        lines.append(f"stage {stage}  {''.join(cells)}".rstrip())
    return "\n".join(lines)


@pytest.mark.parametrize(("schedule", "chunks"), [*FORMS[:3], ("interleaved", 2)])
def test_the_docs_show_what_runs(schedule, chunks):
    page = (ROOT / "docs" / "reference" / "pipeline.md").read_text()
    assert f"\n{draw(Pipe(schedule, 3, chunks), 5)}\n" in page
