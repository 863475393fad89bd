"""Temporary signal handlers, and the exit that a deferred signal asked for."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

STOPS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can handle signals, so on another this does nothing."""
    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


def exit_for_signal(number: int) -> NoReturn:
    """Exits as the signal would have, so that no caller takes the run for finished."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
