"""Where a model is cut into the chunks of a pipeline."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from maingrad.plan.schedule import Pipe

PARTIAL_OUTPUTS = "under pp, {} would give only the last stage's layers: leave it out"


@dataclass(frozen=True)
class Stages:
    pipe: Pipe = field(default_factory=Pipe)
    cuts: tuple[int, ...] = ()
    """The first block of each chunk but the first."""
    collected: Mapping[str, int] = field(default_factory=dict)
    """Modules within blocks whose output the model collects by a hook, and which element of that output."""
    partial_outputs: tuple[str, ...] = ()
    """Keywords of the model's forward that would collect from within the blocks what is not handed on."""

    def describe(self, blocks: int) -> dict[str, str]:
        sizes = " + ".join(str(stop - start) for start, stop in pairwise([0, *self.cuts, blocks]))
        return {"pipeline": f"{self.pipe.schedule}, in chunks of {sizes} blocks"} if self.cuts else {}

    def chunk_of(self, block: int) -> int:
        return bisect_right(self.cuts, block)


def balanced_cuts(costs: Sequence[int], chunks: int) -> tuple[int, ...]:
    """The cuts that make the costliest chunk cheapest, and of those the ones with the most even chunks."""
    sums = list(accumulate(costs, initial=0))
    blocks = len(costs)

    def starts(chunk: int, stop: int) -> range:
        return range(chunk, stop) if chunk else range(1)

    def stops(chunk: int) -> range:
        return range(chunk + 1, blocks - (chunks - 1 - chunk) + 1)

    worst = {0: 0}
    for chunk in range(chunks):
        worst = {
            stop: min(max(worst[start], sums[stop] - sums[start]) for start in starts(chunk, stop))
            for stop in stops(chunk)
        }
    limit = worst[blocks]

    # On a tie the earlier chunks are the smaller: they hold the activations of more micro-batches.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for chunk in range(chunks):
        options = {
            stop: [
                (best[start][0] + (sums[stop] - sums[start]) ** 2, (*best[start][1], start))
                for start in starts(chunk, stop)
                if start in best and sums[stop] - sums[start] <= limit
            ]
            for stop in stops(chunk)
        }
        best = {stop: min(found) for stop, found in options.items() if found}
    return best[blocks][1][1:]
