"""Choices: which of its possible ways each module is split in. Plans offer the ways, and the proof picks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

AXES = ("tp", "cp", "sequence_parallel")
HINTED = "as its names say"
GATHERED = "gathered"
WHOLE = "whole"

Choice = tuple[str, str]
"""An axis, and a module's name."""


@dataclass
class Choices:
    """By default every module is split in its best way, which is an estimate until it has been proved."""

    ways: Mapping[Choice, str] = field(default_factory=dict)
    hopeful: Collection[str] = AXES
    """The axes on which a module that is not in `ways` takes its best way. Elsewhere it takes its safest."""
    twins: Mapping[str, str] = field(default_factory=dict)
    """For each block, the first of its kind, which is proved in its place."""
    idle: Collection[str] = ()
    """Modules with no gradient in the proof, such as a tower or an indexer. They take their safest way."""
    summed: Mapping[str, bool] = field(default_factory=dict)
    """For the replicated parameters that the proof has seen, whether each rank's gradient is partial."""
    inputs: Mapping[str, bool] = field(default_factory=dict)
    """The blocks' further arguments that have a value for each token, and whether a block has made it."""
    streams_last: bool = False
    """Whether blocks with n residual streams have them after the tokens: (rows, tokens, n, width)."""
    proved: bool = False
    unproved: str | None = None
    """Why the model could not be put to the proof."""
    offered: dict[Choice, Sequence[str]] = field(default_factory=dict, init=False)
    made: dict[Choice, str] = field(default_factory=dict, init=False)

    def choose(self, axis: str, name: str, ways: Sequence[str]) -> str:
        """`ways` go from the best to the safest."""
        choice = axis, self.twin(name)
        if choice[1] in self.idle:
            ways = ways[-1:]
        way = self.ways.get(choice)
        if way is None or way not in ways:
            way = ways[0] if axis in self.hopeful else ways[-1]
        self.offered[choice], self.made[choice] = ways, way
        return way

    def twin(self, name: str) -> str:
        ends = (end for end, letter in enumerate(name + ".") if letter == "." and name[:end] in self.twins)
        return next((self.twins[name[:end]] + name[end:] for end in ends), name)
