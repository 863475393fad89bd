"""Messages between the stages of a pipeline: a pickled header (the *note*) and its tensors."""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from maingrad.comm.group import Group, Work

_NOTE_BYTES = 4096
_LENGTH_BYTES = 8
_SENDS_IN_FLIGHT = 2

Strides = dict[int, tuple[int, ...]]
"""Of a message's tensors that are not contiguous, by place."""


class PointToPoint:
    """Two ranks must post their sends and receives in the same order: messages have no tags.

    Notes travel over gloo, so that learning a shape never synchronises with a GPU.
    """

    def __init__(self, notes: Group, tensors: Group, *, overlap: bool) -> None:
        self._notes, self._tensors = notes, tensors
        self._limit = _SENDS_IN_FLIGHT if overlap else 0
        self._sends: dict[int, deque[Work]] = defaultdict(deque)

    def send(self, peer: int, note: Any, tensors: Sequence[torch.Tensor]) -> None:
        """The tensors keep their order in memory, which dropout's masks and the order of sums follow."""
        dense = [one.detach() if one.is_contiguous() else one.detach().clone() for one in tensors]
        body = pickle.dumps((note, {at: t.stride() for at, t in enumerate(dense) if not t.is_contiguous()}))
        data = (len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(_NOTE_BYTES, b"\0")
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        parts = [self._notes.send(part, peer) for part in (raw[:_NOTE_BYTES], raw[_NOTE_BYTES:])]
        parts += [self._tensors.send(_bytes(tensor), peer) for tensor in dense]
        sends = self._sends[peer]
        sends.append(Work(parts))
        # A send holds its tensors until it is waited for.
        while len(sends) > self._limit:
            sends.popleft().wait()

    def expect_note(self, peer: int) -> Callable[[], tuple[Any, Strides]]:
        """Returns a function that waits for the note. If that may exceed 4 KiB, call it before the next."""
        first = torch.zeros(_NOTE_BYTES, dtype=torch.uint8, device="cpu")
        arriving = self._notes.receive(first, peer)

        def read() -> tuple[Any, Strides]:
            arriving.wait()
            data = bytearray(first.numpy())
            stop = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
            if stop > _NOTE_BYTES:
                rest = first.new_empty(stop - _NOTE_BYTES)
                self._notes.receive(rest, peer).wait()
                data += bytes(rest.numpy())
            note, strides = pickle.loads(data[_LENGTH_BYTES:stop])
            return note, strides

        return read

    def expect_tensors(self, peer: int, tensors: Sequence[torch.Tensor]) -> Work:
        return Work([self._tensors.receive(_bytes(tensor), peer) for tensor in tensors])

    def finish(self) -> None:
        for sends in self._sends.values():
            while sends:
                sends.popleft().wait()


def restride(buffers: Sequence[torch.Tensor], strides: Strides) -> None:
    """Makes the buffers of a message read as the tensors that were sent."""
    for place, own in strides.items():
        buffers[place].as_strided_(buffers[place].shape, own)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Not every dtype can be sent."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
