"""Where a model is cut into the chunks of a pipeline."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from maingrad.plan.schedule import Pipe

PARTIAL_OUTPUTS = "under pp, {} would give only the last stage's layers: leave it out"


@dataclass(frozen=True)
class Stages:
    pipe: Pipe = field(default_factory=Pipe)
    cuts: tuple[int, ...] = ()
    """The first block of each chunk but the first."""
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

    def best(score: Callable[[float, int], float]) -> tuple[float, tuple[int, ...]]:
        """The lowest score, to which `score` adds each chunk's cost, and the first block of each chunk."""
        # By the number of blocks so far. On a tie the earlier chunks are the smaller: they hold the
        # activations of more micro-batches.
        found: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, ())}
        for chunk in range(chunks):
            found = {
                stop: min(
                    (score(so_far, sums[stop] - sums[start]), (*starts, start))
                    for start, (so_far, starts) in found.items()
                    if start < stop
                )
                for stop in range(chunk + 1, len(costs) - chunks + chunk + 2)
            }
        return found[len(costs)]

    limit, _ = best(max)
    return best(lambda squares, cost: squares + cost**2 if cost <= limit else math.inf)[1][1:]
