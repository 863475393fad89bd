"""Keeping a 16-bit weight and its FP32 master consistent."""

from dataclasses import dataclass

import torch


def adopt_edits(master: torch.Tensor, weight: torch.Tensor) -> None:
    """A weight that differs from its rounded master was set by the user, and overwrites the master.

    Nothing cheaper would notice: a write through ``parameter.data`` leaves no trace.
    """
    rounded = master.to(weight.dtype)
    # Comparing 64-bit words is several times faster on the CPU.
    words = torch.int64 if len(master) % 4 == 0 else torch.int16
    if master.is_cuda or not torch.equal(rounded.view(words), weight.view(words)):
        torch.where(rounded == weight, master, weight, out=master)


@dataclass(frozen=True)
class Remainder:
    """The bits of FP32 masters that their bf16 weights lack. Lengths and offsets are multiples of 8.

    A weight is the high half of its master, plus one if it was rounded up. The low half alone cannot tell
    whether it was: a tie goes to the even neighbour, from either side.
    """

    low: torch.Tensor
    """int16."""
    rounded_up: torch.Tensor
    """uint8, with a bit for each of 8 weights."""

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Remainder":
        low = torch.zeros(count, dtype=torch.int16, device=device)
        return cls(low, low.new_zeros(count // 8, dtype=torch.uint8))

    def __getitem__(self, where: slice) -> "Remainder":
        start, stop, _ = where.indices(len(self.low))
        return Remainder(self.low[start:stop], self.rounded_up[start // 8 : stop // 8])

    def join(self, weight: torch.Tensor) -> torch.Tensor:
        """The masters, as a new tensor."""
        up = (self.rounded_up[:, None] >> self._places()) & 1
        master = (
            torch.stack([self.low, weight.view(torch.int16) - up.view(-1)], 1).view(-1).view(torch.float32)
        )
        adopt_edits(master, weight)  # the old remainder may not suit a new weight
        # A weight that was pruned is exactly zero. Only masters of 2^-134 or less lose by that.
        return torch.where(weight == 0, weight, master, out=master)

    def split(self, master: torch.Tensor, weight: torch.Tensor) -> None:
        """Sets itself and the weights from these masters."""
        low, high = master.view(torch.int16).view(-1, 2).unbind(1)
        self.low.copy_(low)
        up = (weight.copy_(master).view(torch.int16) != high).view(torch.uint8)
        torch.sum(up.view(-1, 8) << self._places(), 1, dtype=torch.uint8, out=self.rounded_up)

    def _places(self) -> torch.Tensor:
        return torch.arange(8, dtype=torch.uint8, device=self.low.device)
