"""The job as the trainer must see it: each replica is one process, however many ranks it has."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from accelerate import utils

from maingrad.comm.group import Group
from maingrad.comm.same_batches import SameBatches, digest_of
from maingrad.compat import tree_map_only
from maingrad.data.batches import generator_states, set_generators
from maingrad.transforms.wrap import Overlay


@dataclass(frozen=True)
class ReplicaView:
    """A replica's ranks are neighbours, and the values of its first stand for it."""

    rank: int
    ranks: int
    size: int
    """Ranks in one replica."""

    @property
    def index(self) -> int:
        return self.rank // self.size

    @property
    def count(self) -> int:
        return self.ranks // self.size

    @property
    def leads(self) -> bool:
        return self.rank % self.size == 0

    def gather(self, tensors: Any) -> Any:
        def firsts(whole: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(whole, 0, (self.ranks, len(whole) // self.ranks))[:: self.size].flatten(
                0, 1
            )

        gathered = utils.gather(tensors)
        return gathered if self.size == 1 else utils.recursively_apply(firsts, gathered)

    def gather_object(self, values: Any) -> Any:
        return utils.gather_object(values if self.leads else [])

    def reduce(self, tensors: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        if reduction == "sum" and not self.leads:
            tensors = utils.recursively_apply(torch.zeros_like, tensors)
        return utils.reduce(tensors, reduction, scale)

    def renumber_generators(self, device: torch.device) -> None:
        """Replica r draws what rank r would have drawn. GRPO's trainer has seeded each rank apart."""
        if self.size > 1:
            set_generators(utils.gather_object([generator_states(device)])[self.index], device)

    @contextmanager
    def shown_to(self, trainer: Any) -> Iterator[None]:
        """Covers what bypasses the accelerator: ``args.world_size``, and accelerate's bare collectives."""
        with ExitStack() as stack:
            if self.size > 1:
                stack.enter_context(self.numbered(trainer.args))
                callers = trainer, trainer.accelerator, *trainer.callback_handler.callbacks
                for module in {
                    sys.modules.get(kind.__module__) for one in callers for kind in type(one).__mro__
                }:
                    for name in ("gather", "gather_object", "reduce"):
                        if getattr(module, name, None) is getattr(utils, name):
                            stack.enter_context(patch.object(module, name, getattr(self, name)))
            yield

    def numbered(self, args: Any, **more: int) -> Any:
        state = Overlay(args.distributed_state, {"num_processes": self.count, **more})
        return patch.object(args, "distributed_state", state)


def compare_inputs(same: SameBatches, /, *args: Any, **kwargs: Any) -> None:
    """Ranks of one replica with different samples would compute on a mix of them."""
    inputs = args, sorted(kwargs.items())
    on_host = tree_map_only(torch.Tensor, lambda one: one if one.is_floating_point() else one.cpu(), inputs)
    same.counts([digest_of(on_host)])


def share_generators(replica: Group, device: torch.device) -> None:
    """A callback may have drawn on some ranks only."""
    if replica.size > 1:
        set_generators(replica.fold(generator_states(device), lambda lower, _: lower), device)
