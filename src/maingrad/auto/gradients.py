"""Exposes the buckets' gradients as the placed parameters' ``.grad``, and takes the user's edits back."""

from collections.abc import Sequence
from typing import Any

import torch

from maingrad.auto.leaf import Leaf
from maingrad.auto.mixing import marked
from maingrad.auto.placements import summed, wrap
from maingrad.compat import no_subclass_dispatch
from maingrad.errors import MaingradError
from maingrad.state.guards import ShardedGradient
from maingrad.state.store import Store


class ExposedGradients:
    def __init__(self, leaves: Sequence[Leaf], store: Store) -> None:
        self._comms, self._gradients = store.comms, store.gradients
        self._trained = {at: leaf for at, leaf in enumerate(leaves) if store.specs[at].trainable}
        self._exposed: dict[int, torch.Tensor] = {}
        self._addends: dict[Leaf, torch.Tensor] = {}
        for leaf in self._trained.values():
            leaf.parameter.main_grad = self._gradient(leaf)  # type: ignore[attr-defined]

    def expose(self) -> None:
        self._comms.await_gradients()
        self._gradients.clear_stale()
        with no_subclass_dispatch():
            for position in self._gradients.reached:
                leaf = self._trained[position]
                parameter: Any = leaf.parameter
                parameter.grad = parameter.main_grad = self._exposed[position] = self._gradient(leaf)

    def reclaim(self) -> bool:
        """Returns whether the user's code cleared or replaced every gradient."""
        reached, changed = self._gradients.reached, {}
        with no_subclass_dispatch():
            for position, leaf in self._trained.items():
                exposed, given = self._exposed.pop(position, None), leaf.parameter.grad
                leaf.parameter.grad = None
                if given is not exposed or getattr(exposed, "cleared", False):
                    changed[position] = None if given is exposed else given
        replaced = {position: given for position, given in changed.items() if given is not None}
        if any(_is_reduced(self._trained[position]) for position in reached & replaced.keys()):
            raise MaingradError("this gradient is sharded over the ranks, so it cannot be replaced")
        # A new gradient may be a view of the old one.
        addends = {at: self._trained[at].addend(given.clone()) for at, given in replaced.items()}
        if starts_anew := bool(reached) and reached <= changed.keys():
            self.clear()
        for position in reached & changed.keys():
            reached.remove(position)
            if (sink := self._trained[position].sink) is not None:
                self._comms.await_gradients()
                sink.clear()
        for position, addend in addends.items():
            reached.add(position)
            if (sink := self._trained[position].sink) is not None and addend is not None:
                sink.add(addend)
        return starts_anew

    def clear(self) -> None:
        """The buckets' memory is left for the first write to overwrite."""
        self._gradients.reset()
        self._gradients.reached.clear()
        self._exposed.clear()
        with no_subclass_dispatch():
            for leaf in self._trained.values():
                leaf.parameter.grad = None

    def _gradient(self, leaf: Leaf) -> torch.Tensor:
        """This rank's addend, as a view of the bucket. No rank has one of a gradient that is sharded."""
        if (sink := leaf.sink) is None:
            local = leaf.local.new_zeros(0, dtype=torch.float32)
        elif sink.bucket.grad is None or sink.bucket.scattered:
            return ShardedGradient.like(leaf.parameter)
        elif sink.bucket.sealed:
            return _placed(leaf, sink.within(sink.bucket.grad), leaf.placements)
        else:
            local = sink.within(sink.bucket.grad)
        if leaf not in self._addends:
            self._addends[leaf] = _placed(leaf, local, summed(leaf.placements))
        return self._addends[leaf]


def _is_reduced(leaf: Leaf) -> bool:
    return leaf.sink is not None and (leaf.sink.bucket.grad is None or leaf.sink.bucket.sealed)


def _placed(leaf: Leaf, local: torch.Tensor, placements: Any) -> torch.Tensor:
    if leaf.plain and leaf.device_mesh.size() == 1:
        return local.data
    placed: torch.Tensor = marked(wrap(local.data, leaf.device_mesh, placements, leaf.parameter.shape))
    return placed
