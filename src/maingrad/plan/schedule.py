"""Schedule: the passes that one rank runs over the micro-batches of a step, and its messages."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from maingrad.plan.comm_order import Pass
from maingrad.strategy import Strategy

# The textbook's model: backward has two GEMMs for each of forward's.
_DURATION = {Pass.FORWARD: 1, Pass.BACKWARD: 2, Pass.INPUT_GRADIENTS: 1, Pass.WEIGHT_GRADIENTS: 1}
_AS_LAST = {Pass.BACKWARD: Pass.LAST_BACKWARD, Pass.WEIGHT_GRADIENTS: Pass.LAST_WEIGHT_GRADIENTS}


class Pipe(NamedTuple):
    """The form of a pipeline. Chunk c of the model lives on stage ``c % stages``."""

    schedule: str = "1f1b"
    stages: int = 1
    chunks_per_stage: int = 1

    @classmethod
    def of(cls, strategy: Strategy) -> "Pipe":
        return cls(strategy.pp_schedule, strategy.pp, strategy.pp_chunks)

    @property
    def chunks(self) -> int:
        return self.stages * self.chunks_per_stage


class Action(NamedTuple):
    kind: Pass
    micro_batch: int
    chunk: int = 0


class Transfer(NamedTuple):
    """Starts to send, or to receive, what one chunk hands to the next or back to the one before."""

    send: bool
    micro_batch: int
    source: int
    target: int


class Timed(NamedTuple):
    start: int
    stop: int
    action: Action


_ALONE = Pipe()


def plan_schedule(
    micro_batches: int, *, train: bool, last: bool, pipe: Pipe = _ALONE, stage: int = 0
) -> list[Action | Transfer]:
    """What one stage does, in order. With `last`, no more gradients follow in the step.

    Every stage's list is cut from one order of all events, in which a receive stands beside its send. So the
    earliest event that is left can always run, even if a send blocks until it is received.
    """
    events: list[tuple[int, int, int, Action | Transfer]] = []
    for owner, row in enumerate(timeline(pipe, micro_batches, train=train)):
        for start, stop, action in row:
            if owner == stage:
                events.append((start, 1, owner, action))
            target = _hands_to(action, pipe)
            if target is not None and stage in (owner, target % pipe.stages):
                transfer = Transfer(owner == stage, action.micro_batch, action.chunk, target)
                events.append((stop, 0, owner, transfer))
    steps = [event[-1] for event in sorted(events, key=lambda event: event[:-1])]
    finals = {s.chunk: (at, s) for at, s in enumerate(steps) if isinstance(s, Action) and s.kind in _AS_LAST}
    for at, action in finals.values() if last else ():
        steps[at] = action._replace(kind=_AS_LAST[action.kind])
    return steps


def timeline(pipe: Pipe, micro_batches: int, *, train: bool = True) -> list[list[Timed]]:
    """When each stage runs each pass, if all chunks cost the same and messages cost nothing."""
    queues = [list(_passes(pipe, micro_batches, stage, train)) for stage in range(pipe.stages)]
    rows: list[list[Timed]] = [[] for _ in queues]
    arrival = {(False, index, 0): 0 for index in range(micro_batches)}
    woken = [0]
    while woken:
        stage = woken.pop()
        row, queue = rows[stage], queues[stage]
        while len(row) < len(queue):
            action = queue[len(row)]
            kind, index, chunk = action
            local = kind.backward and chunk == pipe.chunks - 1
            ready = 0 if local else arrival.get((kind.backward, index, chunk))
            if ready is None:
                break
            start = max(ready, row[-1].stop if row else 0)
            row.append(Timed(start, start + _DURATION[kind], action))
            if (target := _hands_to(action, pipe)) is not None:
                arrival[kind.backward, index, target] = row[-1].stop
                woken.append(target % pipe.stages)
    assert list(map(len, rows)) == list(map(len, queues)), f"{pipe} deadlocks on {micro_batches}"
    return rows


def idle_fraction(rows: list[list[Timed]]) -> float:
    """The share of a `timeline` that the stages spend waiting."""
    passes = [timed for row in rows for timed in row]
    if not passes:
        return 0.0
    return 1 - sum(t.stop - t.start for t in passes) / (len(rows) * max(t.stop for t in passes))


def peak_activations(pipe: Pipe, micro_batches: int, stage: int) -> float:
    """The most activations that a stage holds at once, in units of one micro-batch through all its chunks."""
    change = {Pass.FORWARD: 1, Pass.BACKWARD: -1, Pass.INPUT_GRADIENTS: 0, Pass.WEIGHT_GRADIENTS: -1}
    live = accumulate(change[action.kind] for action in _passes(pipe, micro_batches, stage, train=True))
    return max(live, default=0) / pipe.chunks_per_stage


def _hands_to(action: Action, pipe: Pipe) -> int | None:
    target = action.chunk + (-1 if action.kind.backward else 1)
    return target if action.kind is not Pass.WEIGHT_GRADIENTS and 0 <= target < pipe.chunks else None


def _passes(pipe: Pipe, micro_batches: int, stage: int, train: bool) -> Iterator[Action]:
    """All four schedules: some forwards, then a forward and a backward in turn, then the backwards left."""
    own = range(stage, pipe.chunks, pipe.stages)
    rounds = _rounds(micro_batches, pipe.stages)
    forwards = [Action(Pass.FORWARD, index, chunk) for batch in rounds for chunk in own for index in batch]
    backwards = [(index, chunk) for batch in rounds for chunk in reversed(own) for index in batch]
    later_stages = pipe.stages - 1 - stage
    if pipe.schedule == "gpipe" or not train:
        lead = len(forwards)
    elif pipe.chunks_per_stage > 1:
        lead = 2 * later_stages + (pipe.chunks_per_stage - 1) * len(rounds[0])
    else:
        lead = later_stages
    # Deferring the weight gradients of as many micro-batches as there are stages before this one fills the
    # wait at the end of the step, and no stage holds more activations than the first does anyway.
    delay = stage if pipe.schedule == "zero_bubble" else 0

    yield from forwards[:lead]
    for at in range(len(backwards) + delay) if train else ():
        yield from forwards[lead + at : lead + at + 1]
        if at < len(backwards):
            yield Action(Pass.INPUT_GRADIENTS if delay else Pass.BACKWARD, *backwards[at])
        if 0 < delay <= at:
            yield Action(Pass.WEIGHT_GRADIENTS, *backwards[at - delay])


def _rounds(micro_batches: int, stages: int) -> list[range]:
    """A round goes through a chunk together. With fewer members than stages it would leave them waiting."""
    count = max(micro_batches // stages, 1)
    size, larger = divmod(micro_batches, count)
    bounds = accumulate((size + (index < larger) for index in range(count)), initial=0)
    return [range(start, stop) for start, stop in pairwise(bounds)]
