"""Defers SIGTERM and Ctrl-C until the step is finished and saved."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn


class Interruption:
    """Within it, a signal is only recorded in `number`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A second SIGTERM is normal: a job scheduler sends one to every process, and the launcher another.
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number


def exit_for_signal(number: int) -> NoReturn:
    """Exits as the signal would have, so that no caller takes the run for finished."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
