"""The phase of the step that this rank is in, and timers for the phases."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from maingrad.compat import profiling


class Phases:
    """Phases nest, and time counts only for the innermost. A running profiler sees their names."""

    def __init__(self, device: torch.device) -> None:
        self.current: str | None = None
        """After an exception it stays at the phase that raised."""
        self._device = device
        self._depth = 0
        self._marks: list[tuple[Any, str | None]] | None = None

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        outer = self.current if self._depth else None
        self._depth += 1
        self._switch(name)
        try:
            with torch.profiler.record_function(name) if profiling() else nullcontext():
                yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._mark(None)
        self._switch(outer)

    @contextmanager
    def recording(self) -> Iterator[Callable[[], dict[str, float]]]:
        """Yields a function for the body's seconds by phase. On a GPU they are the device's, so it waits."""
        outer, marks = self._marks, list[tuple[Any, str | None]]()
        self._marks = marks
        try:
            yield partial(self._seconds, marks)
        finally:
            self._marks = outer
            if outer is not None:
                outer += marks

    def _seconds(self, marks: list[tuple[Any, str | None]]) -> dict[str, float]:
        cuda = self._device.type == "cuda"
        if cuda and marks:
            marks[-1][0].synchronize()
        sums: dict[str, float] = defaultdict(float)
        for (start, name), (stop, _) in pairwise(marks):
            if name is not None:
                sums[name] += start.elapsed_time(stop) / 1000 if cuda else stop - start
        return sums

    def _switch(self, name: str | None) -> None:
        self.current = name
        self._mark(name)

    def _mark(self, name: str | None) -> None:
        if self._marks is None:
            return
        if self._device.type != "cuda":
            self._marks.append((time.perf_counter(), name))
        elif not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append((torch.cuda.current_stream(self._device).record_event(event), name))
