"""From a checkpoint to a ``from_pretrained`` folder, in one process and a tensor at a time."""

import json
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from maingrad.checkpoint import buffers, parameters
from maingrad.checkpoint.adapters import Adapters
from maingrad.checkpoint.base import BaseLocation, BaseWeights, NamedBase
from maingrad.checkpoint.disk import damage, writing
from maingrad.checkpoint.export import SHARD_BYTES
from maingrad.checkpoint.index import as_folder, under
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.source import ExportInfo
from maingrad.checkpoint.state import FILES, open_engine_checkpoint, source_dtypes
from maingrad.checkpoint.values import decode
from maingrad.errors import CheckpointError, DamagedCheckpointError, MaingradError
from maingrad.loading.conversion import meta_model
from maingrad.loading.files import is_inner_path
from maingrad.loading.hub import pin
from maingrad.options import AnyPath
from maingrad.state.digest import digest_term
from maingrad.state.whole import Named


def export_checkpoint(
    checkpoint_dir: AnyPath,
    directory: AnyPath,
    *,
    dtype: torch.dtype | None = None,
    merge_adapters: bool = False,
    max_shard_bytes: int | None = None,
    files: Mapping[str, bytes] | None = None,
    base_model: str | None = None,
) -> list[str]:
    """Writes what `Engine.export` would, then the stored files, overridden by `files`. Lists those.

    `base_model` stands in for the one that the checkpoint names.
    """
    checkpoint, folder = open_engine_checkpoint(checkpoint_dir), as_folder(directory)
    with damage(checkpoint.index_path):
        dtypes, described = source_dtypes(checkpoint), checkpoint.values["model"]
        config, generation = _config(described["config"]), described["generation_config"]
        adapter_configs = decode(described["adapters"])
    adapters = _adapters(checkpoint, config, adapter_configs) if adapter_configs else None
    source = ExportInfo((config, generation and _TextConfig(generation)), adapters, dtypes=dtypes)
    source.check(dtype, merge_adapters=merge_adapters)
    if adapters is not None and not merge_adapters and max_shard_bytes is not None:
        raise MaingradError("the size of a shard cannot be chosen for adapters alone, which are one file")
    files = _stored_files(checkpoint) | dict(files or {})
    buffer_names = under(buffers.PREFIX, checkpoint.tensors)
    base = NamedBase.of(checkpoint)
    if base is not None and adapters is not None:
        tensors = _with_base(checkpoint, base, adapters, base_model, folder, merge=merge_adapters)
    elif base_model is None:
        tensors = ((name, checkpoint.tensor(parameters.PREFIX + name).float()) for name in dtypes)
    else:
        raise MaingradError(
            f"{checkpoint.folder} holds all its weights, and needs no base: leave --model out"
        )
    source.write(
        folder,
        tensors,
        {name: checkpoint.tensor(buffers.PREFIX + name) for name in buffer_names},
        dtype,
        merge_adapters=merge_adapters,
        max_shard_bytes=max_shard_bytes or SHARD_BYTES,
    )
    for name, content in files.items():
        with writing(path := folder / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # It may be a link into the hub's cache.
            path.write_bytes(content)
    return list(files)


def _with_base(
    checkpoint: Checkpoint,
    base: NamedBase,
    adapters: Adapters,
    moved: str | None,
    folder: Path,
    *,
    merge: bool,
) -> Iterator[Named]:
    """The parameters that the export needs. Adapters alone usually need none of their base's."""
    dtypes = source_dtypes(checkpoint)
    location = base.location if moved is None else BaseLocation.of(pin(moved))
    for one in (base.location, location):
        one.check_overwrite(folder, checkpoint.folder)
    weights = cache(lambda: BaseWeights(location.pinned(), adapters.model, dtypes))

    def read(name: str) -> torch.Tensor:
        if name not in base.digests:
            return checkpoint.tensor(parameters.PREFIX + name).float()
        with base.needed_by(checkpoint):
            tensor = weights().read(name).float() if name in weights() else torch.empty(0)
            base.check(location, {name: digest_term(tensor) if tensor.numel() else None})
        return tensor

    needed = dtypes.keys() if merge else adapters.needed(grown=False)
    # The adapters will name this base. A commit on the Hub cannot have changed, and is not downloaded.
    try:
        for name in base.digests if not merge and (moved or not location.revision) else ():
            read(name)
    except CheckpointError as error:
        if moved or not base.digests.keys().isdisjoint(needed):
            raise
        warnings.warn(f"{error}. The adapters are exported all the same.", stacklevel=1)
    for config in adapters.model.peft_config.values() if moved else ():
        config.base_model_name_or_path, config.revision = location.name, location.revision
    wanted = needed if merge else needed | (adapters.needed() - base.digests.keys())
    return ((name, read(name)) for name in dtypes if name in wanted)


class _TextConfig:
    """Stands in for a config whose class is not available. The tensors then keep the model's own names."""

    architectures = None
    sub_configs = ()
    dtype: torch.dtype | None = None

    def __init__(self, text: str) -> None:
        self._text = text

    def to_json_string(self, **_: Any) -> str:
        if self.dtype is None:
            return self._text
        content = json.loads(self._text) | {"dtype": str(self.dtype).removeprefix("torch.")}
        content.pop("transformers_weights", None)
        return json.dumps(content, indent=2, sort_keys=True) + "\n"


def _config(text: str | None) -> Any:
    """No code is ever run from a checkpoint: only transformers' own classes are built."""
    if text is None:
        return None
    from transformers import CONFIG_MAPPING

    # transformers writes an infinite number as {"__float__": "Infinity"}.
    content = json.loads(text, object_hook=lambda one: float(one["__float__"]) if "__float__" in one else one)
    if "auto_map" in content or content.get("model_type") not in CONFIG_MAPPING:
        return _TextConfig(text)
    return CONFIG_MAPPING[content["model_type"]](**content)


def _stored_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    names = under(FILES, checkpoint.tensors)
    for name in names:
        if not is_inner_path(name):
            raise DamagedCheckpointError(f"{checkpoint.index_path} points outside its folder, to {name!r}")
    return {name: checkpoint.tensor(FILES + name).numpy().tobytes() for name in names}


def _adapters(checkpoint: Checkpoint, config: Any, saved: Mapping[str, Any]) -> Adapters:
    """Rebuilds the PEFT model on the meta device."""
    try:
        import peft
    except ImportError:
        raise MaingradError(f"{checkpoint.folder} is of a PEFT model: pip install peft") from None
    try:
        if (model := meta_model(config)) is None:
            raise ValueError("their base model is not one of transformers' own classes")
        with torch.device("meta"):
            for name, settings in saved.items():
                # The values come from the checkpoint, and some ways to draw them need the real weights.
                # PEFT would warn that this model lacks the base's name.
                plain = {"init_lora_weights": True, "base_model_name_or_path": None}
                plain = {key: value for key, value in plain.items() if key in settings}
                adapter = peft.PeftConfig.from_peft_type(**settings | plain)
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(name, adapter)
                else:
                    model = peft.get_peft_model(model, adapter, adapter_name=name)
                vars(model.peft_config[name]).update({key: settings[key] for key in plain})
    except Exception as error:  # PEFT raises many kinds.
        raise CheckpointError(
            f"cannot build the adapters of {checkpoint.folder}: {error}. "
            "Load it into an Engine, and use engine.export"
        ) from error
    if tokens := getattr(model, "prompt_tokens", None):  # a learnt prompt's, which were lost on meta
        tokens.update({name: torch.arange(len(one)) for name, one in tokens.items()})
    trained = {name for group in checkpoint.values["groups"] for name in group["parameters"]}
    shapes = {}
    for name, parameter in model.named_parameters():
        shapes[name] = tuple(parameter.requires_grad_(name in trained).shape)
    parameters.check_parameters(checkpoint, shapes)
    return Adapters(model)
