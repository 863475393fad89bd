"""Finds a model's safetensors files, checks them, and reads parts of their tensors."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from maingrad.errors import MaingradError, cannot
from maingrad.loading.hub import HubName, pin
from maingrad.options import AnyPath

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"

_OTHER_FORMATS = ("*model*.bin*", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx")
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a safetensors file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    format: str
    """The dtype, by safetensors' name."""

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is a floating-point type of 16 bits or more."""
        return _FLOATS.get(self.format)

    def read(self, index: tuple[slice, ...] = ()) -> torch.Tensor:
        # Mapped pages stay resident for as long as the file, or any view of it, is open.
        with _opened(self.path) as file:
            view: torch.Tensor = file.get_tensor(self.key)
            return view[index].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _Location:
    """A folder or a hub repository."""

    name: str
    files: Collection[str]
    fetch: Callable[[Collection[str]], Path]
    """Returns the local folder, once these files are in it."""
    entry: str | None
    """The safetensors file or index to start from; None if there is only a config."""


def has_weights(name_or_folder: AnyPath) -> bool:
    """False for a source with only a config. Weights that cannot be read are an error, never False."""
    return _locate(name_or_folder).entry is not None


def open_stored(name_or_path: AnyPath) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The tensors by name, and the config if any. Downloads the files if need be, and reads only headers."""
    location = _locate(name_or_path)
    if location.entry is None:
        raise MaingradError(f"{location.name} has a {CONFIG} but no weights ({WEIGHTS} or {INDEX}).")
    config = _read_json(location.fetch([CONFIG]) / CONFIG) if CONFIG in location.files else {}
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    if any(part.get("quantization_config") for part in parts):
        raise MaingradError(
            f"{location.name} is quantised (its {CONFIG} has a quantization_config). "
            "Train from the model's 16-bit or 32-bit weights."
        )
    entry = location.fetch([location.entry]) / location.entry
    return _read_shards(entry, location) if location.entry == INDEX else _header(entry), config


def is_inner_path(name: object) -> bool:
    """Whether a relative path stays in its folder. It is not resolved: the hub's cache is made of links."""
    if not isinstance(name, str) or "\0" in name or "\\" in name:
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _locate(name_or_path: AnyPath) -> _Location:
    name = pin(os.fspath(name_or_path))
    if isinstance(name, HubName):
        # A cached config alone does not show that the model has no weights.
        if name.unreachable and WEIGHTS not in name.files and INDEX not in name.files:
            raise name.not_found()
        return _Location(name, name.files, name.download, _entry(name, name.files))
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isfile(path):
        if path.suffix != ".safetensors":
            raise MaingradError(f"{name} is not a .safetensors file. Give one, or the model's folder.")
        return _Location(name, [path.name], lambda _: path.parent, path.name)
    if name and os.path.isdir(path):
        with cannot(f"read the folder {name}"):
            files = os.listdir(path)
        return _Location(name, files, lambda _: path, _entry(name, files))
    raise MaingradError(f"There is no file or folder {name!r} to load a model from.")


def _entry(name: str, files: Collection[str]) -> str | None:
    for entry in (WEIGHTS, INDEX):
        if entry in files:
            return entry
    for file in sorted(files):
        if file.endswith(".safetensors"):
            raise MaingradError(
                f"{name} has {file} but neither {WEIGHTS} nor {INDEX}. "
                "If that file holds the whole model, give its path."
            )
    for file in sorted(files):
        if any(fnmatch(file, pattern) for pattern in _OTHER_FORMATS):
            raise MaingradError(
                f"{name} has weights only as {file}, and maingrad reads only safetensors. "
                "Convert them: load the model with from_pretrained and write it with save_pretrained."
            )
    if CONFIG not in files:
        raise MaingradError(f"{name} holds no model: it has no {WEIGHTS}, {INDEX} or {CONFIG}.")
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MaingradError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise MaingradError(f"{path} does not hold a JSON object.")
    return content


def _read_shards(index: Path, location: _Location) -> dict[str, StoredTensor]:
    homes = _read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(file, str) for file in homes.values()):
        raise MaingradError(f"{index} has no weight_map from tensor names to files.")
    files = sorted(set(homes.values()))
    for file in files:
        if not is_inner_path(file):
            raise MaingradError(f"{index} points outside its folder, to {file}.")
    folder = location.fetch(files)
    headers = {file: _header(folder / file) for file in files}
    for key, file in homes.items():
        if key not in headers[file]:
            raise MaingradError(f"{index} places {key} in {file}, which does not hold it.")
    unlisted = {key: tensor for header in headers.values() for key, tensor in header.items()}
    return unlisted | {key: headers[file][key] for key, file in homes.items()}


def _header(path: Path) -> dict[str, StoredTensor]:
    with _opened(path) as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
        return {
            key: StoredTensor(path, key, tuple(part.get_shape()), part.get_dtype())
            for key, part in parts.items()
        }


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        problem = f"cannot be read: {error}" if os.path.exists(path) else "is missing."
        raise MaingradError(f"The weights file {path} {problem}") from error
    except SafetensorError as error:
        raise MaingradError(
            f"The weights file {path} is truncated or corrupt ({error}). Download or copy it again."
        ) from error
