"""What a backward pass will do, read from its autograd graph beforehand."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from maingrad.compat import sequence_number

Visit = tuple[int, int] | None
"""One call of a block: its number among the calls, and the block."""


@dataclass
class BackwardGraph:
    leaves: dict[int, int] = field(default_factory=dict)
    """The ids of the tensors that will get a gradient, each with the number of its uses."""
    opaque: list[Any] = field(default_factory=list)
    """Reentrant checkpoints, whose graphs do not exist yet."""
    entries: dict[Any, int] = field(default_factory=dict)
    """The nodes through which backward enters a block, and that block."""


def scan_backward(roots: Iterable[torch.Tensor], visit_of: Callable[[int], Visit] | None) -> BackwardGraph:
    """`visit_of` maps a node's sequence number to the call of a block that made it."""
    found = BackwardGraph()
    visits: dict[Any, Visit] = {}
    edges: list[tuple[Any, Visit]] = [(root.grad_fn, None) for root in roots if root.grad_fn is not None]
    while edges:
        node, source = edges.pop()
        if node not in visits:
            if hasattr(node, "variable"):
                found.leaves[id(node.variable)] = found.leaves.get(id(node.variable), 0) + 1
                continue
            visit = visits[node] = visit_of(sequence_number(node)) if visit_of else None
            if "Checkpoint" in type(node).__name__:
                found.opaque.append(node)
            edges += [(child, visit) for child, _ in node.next_functions if child is not None]
        if (visit := visits[node]) is not None and visit != source:
            found.entries[node] = visit[1]
    return found
