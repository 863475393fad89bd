"""Entries in transformers' process-wide attention registries that last only as long as their users."""

import weakref
from collections.abc import Callable
from typing import Any


def register(interface: Any, name: str, function: Callable[..., Any], user: object) -> None:
    """Keeps the entry until the last `user` is collected. All share one name, and so one compiled graph."""
    users: set[int] = vars(function).setdefault("users", set())

    def release(key: int) -> None:
        users.discard(key)
        if not users:
            interface._global_mapping.pop(name, None)  # transformers has no public way to unregister

    users.add(id(user))
    weakref.finalize(user, release, id(user))
    interface.register(name, function)
