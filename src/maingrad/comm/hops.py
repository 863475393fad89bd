"""Recursive doubling: every rank's value reaches every rank in log2(size) hops, over as many links."""

from typing import NamedTuple


class Hop(NamedTuple):
    peer: int
    sends: bool = True
    receives: bool = True
    whole: bool = False
    """Whether what arrives is the result, and not a part to combine with this rank's."""


def plan_hops(rank: int, size: int) -> list[Hop]:
    """Each hop combines two adjacent ranges of ranks, of which the lower rank holds the lower.

    Ranks in excess of a power of two send their value to a neighbour, and receive the result from it.
    """
    rounds = size.bit_length() - 1
    spare = size - 2**rounds
    paired = rank < 2 * spare
    if paired and rank % 2 == 0:
        return [Hop(rank + 1, receives=False), Hop(rank + 1, sends=False, whole=True)]
    index = rank // 2 if paired else rank - spare
    partners = (index ^ 2**bit for bit in range(rounds))
    hops = [Hop(2 * other + 1 if other < spare else other + spare) for other in partners]
    return [Hop(rank - 1, sends=False), *hops, Hop(rank - 1, receives=False)] if paired else hops
