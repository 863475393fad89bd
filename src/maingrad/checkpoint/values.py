"""Python values as JSON, exactly and without pickle. Other types become an object with one ``$`` key."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from maingrad.checkpoint.index import DTYPE_NAMES, DTYPES
from maingrad.errors import CheckpointError

Other = Callable[[Any, str], Any]
"""Encodes a value of an unsupported type, given the value and its path."""


def keep(value: object, where: str) -> object:
    """Marks a value as not saved: loading keeps the current one. It warns, unless the value is code."""
    if not callable(value):
        warnings.warn(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold: loading will leave it as "
            "the program has made it",
            stacklevel=2,
        )
    return {"$kept": None}


def _refuse(value: object, where: str) -> object:
    raise CheckpointError(
        f"cannot save {where}, a {type(value).__name__}: a checkpoint holds numbers, text, tensors, and "
        "lists and dicts of them"
    )


def encode(value: Any, where: str, other: Other = _refuse, *, tensors: Other | None = None) -> Any:
    """`where` names the value in messages. `tensors` may store a tensor elsewhere; else it is inlined."""

    def within(item: Any, key: object) -> Any:
        return encode(item, f"{where}/{key}", other, tensors=tensors)

    def each(items: Any) -> list[Any]:
        return [within(item, number) for number, item in enumerate(items)]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"$tuple": each(value)}
    if isinstance(value, set | frozenset):
        return {"$set": each(sorted(value, key=repr))}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, Mapping):
        counts = isinstance(value, Counter)
        if not counts and all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: within(item, key) for key, item in value.items()}
        pairs = [[within(key, "key"), within(item, key)] for key, item in value.items()]
        return {"$counter" if counts else "$dict": pairs}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": [value.dtype.name, list(value.shape), each(value.ravel().tolist())]}
    if isinstance(value, torch.Tensor):
        if tensors is not None and value.dim():
            return tensors(value, where)
        if value.dtype in DTYPE_NAMES and not (value.is_complex() or value.is_meta or value.is_sparse):
            return {"$tensor": [DTYPE_NAMES[value.dtype], list(value.shape), each(value.flatten().tolist())]}
    return other(value, where)


def decode(saved: Any, present: Any = None, stored: Callable[[str], torch.Tensor] | None = None) -> Any:
    """`present` is what the result will replace, and `stored` gives the tensors stored elsewhere."""

    def within(item: Any, key: Any) -> Any:
        if isinstance(present, Mapping):
            return decode(item, present.get(key), stored)
        sequence = isinstance(present, list | tuple) and isinstance(key, int) and 0 <= key < len(present)
        return decode(item, present[key] if sequence else None, stored)

    def each(items: list[Any]) -> list[Any]:
        return [within(item, number) for number, item in enumerate(items)]

    if isinstance(saved, list):
        return each(saved)
    if not isinstance(saved, dict):
        return saved
    tag = next(iter(saved), "")
    if not tag.startswith("$"):
        return {key: within(item, key) for key, item in saved.items()}
    body = saved[tag]
    match tag:
        case "$kept":
            return present
        case "$float":
            return float(body)
        case "$tuple":
            return tuple(each(body))
        case "$set":
            return set(each(body))
        case "$bytes":
            return bytes.fromhex(body)
        case "$dict" | "$counter":
            pairs = {(key := decode(given)): within(item, key) for given, item in body}
            return Counter(pairs) if tag == "$counter" else pairs
        case "$array":
            return np.array(each(body[2]), dtype=body[0]).reshape(body[1])
        case "$tensor":
            device = present.device if isinstance(present, torch.Tensor) else "cpu"
            return torch.tensor(each(body[2]), dtype=DTYPES[body[0]], device=device).reshape(body[1])
        case "$stored" if stored is not None:
            return stored(body)
    raise ValueError(f"{tag} is no kind of value")
