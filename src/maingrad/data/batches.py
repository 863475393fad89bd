"""Which samples make each step, whatever the layout, and which of them this replica takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class SampleOrder:
    """The samples of step after step: each epoch is a seeded shuffle, cut into global batches.

    An epoch's last step is short rather than padded or dropped. `position`, the number of samples taken so
    far, is all the state there is: set it to resume, on any layout.
    """

    def __init__(self, size: int, global_batch_size: int, seed: int, position: int = 0) -> None:
        self.size = size
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.position = position
        self._shuffled_epoch: int | None = None
        self._shuffled = np.arange(0)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.global_batch_size)

    @property
    def epoch(self) -> float:
        return self.position / self.size

    def take(self) -> list[int]:
        """The next step's samples, for all replicas together."""
        epoch, offset = divmod(self.position, self.size)
        if epoch != self._shuffled_epoch:
            # NumPy freezes RandomState's stream, but may change Generator's in any release.
            self._shuffled = np.random.RandomState([self.seed, epoch]).permutation(self.size)
            self._shuffled_epoch = epoch
        indices: list[int] = self._shuffled[offset : offset + self.global_batch_size].tolist()
        self.position += len(indices)
        return indices


class StepBatches:
    """One replica's micro-batches, a step at a time.

    They are dealt out in turn, so replica r's i-th is the step's (i x dp_size + r)-th: the place by which
    the engine keys dropout.
    """

    def __init__(
        self,
        samples: Samples,
        order: SampleOrder,
        collate: Callable[[list[Any]], Any],
        *,
        micro_batch_size: int,
        dp_rank: int,
        dp_size: int,
    ) -> None:
        self.samples = samples
        self.order = order
        self.collate = collate
        self.micro_batch_size = micro_batch_size
        self.dp_rank = dp_rank
        self.dp_size = dp_size

    def take(self) -> list[Any]:
        """The next step's micro-batches. On a short step there may be none."""
        indices, size = self.order.take(), self.micro_batch_size
        starts = range(self.dp_rank * size, len(indices), self.dp_size * size)
        return [self.collate([self.samples[i] for i in indices[at : at + size]]) for at in starts]


def pad_batch(samples: Sequence[dict[str, torch.Tensor]], *, mask: bool = False) -> dict[str, torch.Tensor]:
    """Pad on the right, with labels that are ignored.

    Causal attention never looks right, so it needs no mask, and runs its fastest kernels without one.
    """
    ids = [sample["input_ids"] for sample in samples]
    labels = [sample["labels"] for sample in samples]
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
    if mask:
        batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    return batch
