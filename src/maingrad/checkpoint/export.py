"""Writes a folder that ``from_pretrained`` loads, from a stream of tensors."""

import copy
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from maingrad.checkpoint.disk import sync, write_synced, writing
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_transformers_model
from maingrad.loading.conversion import to_checkpoint
from maingrad.loading.files import CONFIG, INDEX, WEIGHTS
from maingrad.options import AnyPath
from maingrad.state.whole import Named

SHARD_BYTES = 2 * 10**9
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")
_GENERATION_CONFIG = "generation_config.json"
_STAGING = ".export.partial"
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


def export_configs(model: nn.Module) -> tuple[Any, Any]:
    """Copies of the model's config and generation config, ready for writing; None for one that it lacks."""
    if not is_transformers_model(model):
        return None, None
    pretrained: Any = model
    config = copy.deepcopy(pretrained.config)
    config.architectures = [type(model).__name__]
    return config, copy.deepcopy(pretrained.generation_config) if pretrained.can_generate() else None


def write_pretrained(
    directory: AnyPath,
    tensors: Iterable[Named],
    *,
    buffers: Mapping[str, torch.Tensor] | None = None,
    configs: tuple[Any, Any] = (None, None),
    dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes the parameters `tensors` in `dtype` (one, or by name), and the persistent `buffers` unchanged.

    Names are the model's state_dict names, with tied weights given once. Each tensor is copied before the
    next is asked for, and at most one shard is held. An earlier export stays until all files are written.
    `configs` are those of `export_configs`.
    """
    folder, (config, generation_config) = Path(directory), configs
    staging = folder / _STAGING
    sizes: Counter[torch.dtype] = Counter()

    def everything() -> Iterator[Named]:
        for name, tensor in tensors:
            if tensor.is_meta:
                raise MaingradError(f"Cannot export {name}: it is on the meta device and has no values.")
            if tensor.is_floating_point():
                wanted = dtype[name] if isinstance(dtype, Mapping) else dtype
                tensor = _cast(name, tensor.detach(), wanted or tensor.dtype)
                sizes[tensor.dtype] += tensor.numel()
            yield name, tensor
        yield from (buffers or {}).items()

    try:
        with writing(folder):
            shutil.rmtree(staging, ignore_errors=True)  # Left by an export that was killed.
            staging.mkdir(parents=True)
        _write_weights(staging, to_checkpoint(config, everything()), max_shard_bytes)
        if config is not None:
            main_dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
            write_synced(staging / CONFIG, _with_dtype(config, main_dtype).to_json_string().encode())
        if generation_config is not None:
            # Its save_pretrained refuses settings that many published models have.
            text = generation_config.to_json_string(keys_to_pop=["compile_config"])
            write_synced(staging / _GENERATION_CONFIG, text.encode())
        _publish(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 and result.isinf().any() and not tensor.isinf().any():
        raise MaingradError(f"{name} has values too large for float16. Export in bfloat16 or float32.")
    return result


def _with_dtype(config: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    # It would send from_pretrained to the file name of the original checkpoint.
    vars(config).pop("transformers_weights", None)
    return config


def _write_weights(staging: Path, tensors: Iterable[Named], max_shard_bytes: int) -> None:
    homes: dict[str, int] = {}
    paths: list[Path] = []
    shard: dict[str, torch.Tensor] = {}
    held = total = 0

    def flush() -> None:
        paths.append(staging / f"model-{len(paths) + 1:05d}.safetensors")
        with writing(paths[-1]):
            save_file(shard, paths[-1], metadata={"format": "pt"})
            # safetensors makes files that only their owner can read; the folder shows what the umask allows.
            paths[-1].chmod(staging.stat().st_mode & 0o666)
            sync(paths[-1])
        shard.clear()

    for name, tensor in tensors:
        if name in homes:
            raise MaingradError(f"The tensor {name} was given twice for export.")
        if shard and held + tensor.nbytes > max_shard_bytes:
            flush()
            held = 0
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        homes[name] = len(paths)
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    count = len(paths)
    files = [f"{path.stem}-of-{count:05d}.safetensors" for path in paths] if count > 1 else [WEIGHTS]
    for path, file in zip(paths, files, strict=True):
        with writing(staging / file):
            path.rename(staging / file)
    if count > 1:
        weight_map = {key: files[at] for key, at in homes.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_synced(staging / INDEX, json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")


def _publish(staging: Path) -> None:
    """Moves the files in, in an order in which a reader never finds a mix of two exports."""
    # The shards come before their index, and the weights before the configs.
    files = sorted(os.listdir(staging), key=lambda name: (name.endswith(CONFIG), name == INDEX, name))
    folder = staging.parent
    # from_pretrained would apply old adapters to the new weights, and an old index to new shards.
    for file in (*_ADAPTER_FILES, INDEX) if INDEX in files else _ADAPTER_FILES:
        with writing(folder / file):
            (folder / file).unlink(missing_ok=True)
    for file in files:
        with writing(folder / file):
            (staging / file).replace(folder / file)
    with writing(folder):
        for path in list(folder.iterdir()):
            if path.name not in files and (path.name in (WEIGHTS, INDEX) or _SHARD.fullmatch(path.name)):
                path.unlink()
        sync(folder)
