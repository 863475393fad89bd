"""What an export needs to know of the model, taken before the engine changes it, and kept in checkpoints."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.adapters import Adapters, plain_name, unwrapped
from maingrad.checkpoint.export import SHARD_BYTES, export_configs, write_pretrained
from maingrad.checkpoint.index import DTYPE_NAMES
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.values import encode, keep
from maingrad.errors import CheckpointError, MaingradError
from maingrad.hf.model_info import is_peft_model
from maingrad.options import AnyPath
from maingrad.plan.spec import ParamSpec
from maingrad.state.whole import Named

# Config keys that do not change what the weights mean.
_INCIDENTAL = re.compile(
    r"""^_ | name_or_path | model_name | version | dtype | ^transformers | ^architectures$ | ^auto_map$
    | use_cache | _implementation$ | ^gradient_checkpointing$ | ^pretraining_tp$ | ^chunk_size_feed_forward$
    | ^output_ | ^return_dict | token_ids?$ | suppress_tokens$ | ^tokenizer_class$ | ^task_specific_params$
    | dropout | pdrop | layerdrop | drop_path | drop_rate | jitter | loss_coef | ^initializer_ | init_std$
    | ^max_\w*(position|length|seq_len) | ^(n_positions|n_ctx|seq_length|model_max_length|context_length)$
    | ^(id2label|label2id|problem_type|finetuning_task)$""",
    re.VERBOSE,
)


@dataclass
class ExportInfo:
    configs: tuple[Any, Any]
    """The model's config and generation config; under adapters, the base model's."""
    adapters: Adapters | None = None
    adapter_configs: Mapping[str, Any] | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The dtype in which each parameter first came, which an export has by default."""

    @classmethod
    def of(cls, model: nn.Module) -> "ExportInfo":
        if not is_peft_model(model):
            return cls(export_configs(model))
        peft: Any = model
        configs = {name: config.to_dict() for name, config in peft.peft_config.items()}
        return cls(export_configs(peft.get_base_model()), Adapters(model), configs)

    def name_base(self, name: str, revision: str | None) -> None:
        """In the adapters' configs, from which ``from_pretrained`` learns what to apply them to."""
        assert self.adapters is not None
        configs = self.adapters.model.peft_config
        for config in configs.values():
            config.base_model_name_or_path, config.revision = name, revision
        self.adapter_configs = {key: config.to_dict() for key, config in configs.items()}
        vars(self).pop("_described_configs", None)

    def check(self, dtype: object, *, merge_adapters: bool) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise MaingradError(f"Weights are exported in a floating-point dtype, not {dtype!r}.")
        if merge_adapters and self.adapters is None:
            raise MaingradError("merge_adapters needs a PEFT model, and this is none")

    def check_same_kind(self, checkpoint: Checkpoint) -> None:
        """Many architectures share their parameters' names and shapes."""
        text, ours = checkpoint.values["model"]["config"], getattr(self.configs[0], "model_type", None)
        if text and ours and (theirs := json.loads(text).get("model_type")) and theirs != ours:
            raise CheckpointError(f"{checkpoint.index_path} is of another model: a {theirs}, not a {ours}")

    def check_same_config(self, checkpoint: Checkpoint) -> None:
        """Other head counts or another activation leave the shapes as they are."""
        texts = checkpoint.values["model"]["config"], self._described_configs["config"]
        if not all(texts):
            return
        theirs, ours = map(json.loads, texts)
        same_release = theirs.get("transformers_version") == ours.get("transformers_version")
        for key, saved, own in _differences(theirs, ours):
            # One release of transformers fills in a value that another leaves null.
            if same_release or None not in (saved, own):
                raise CheckpointError(
                    f"{checkpoint.index_path} is of another model: its config has {key}={saved!r}, "
                    f"and this one {own!r}"
                )

    def write(
        self,
        directory: AnyPath,
        tensors: Iterable[Named],
        buffers: Mapping[str, torch.Tensor],
        dtype: torch.dtype | None,
        *,
        merge_adapters: bool,
        max_shard_bytes: int = SHARD_BYTES,
    ) -> None:
        folder, dtypes = Path(os.path.expanduser(directory)), self.dtypes
        if (adapters := self.adapters) is not None:
            if not merge_adapters:
                adapters.write(folder, tensors, buffers, dict.fromkeys(dtypes, dtype) if dtype else dtypes)
                return
            adapters.check_mergeable()
            tensors, buffers = unwrapped(adapters.merged(tensors)), dict(unwrapped(buffers.items()))
            # A new head that replaces the original has the original's name, and comes after it.
            dtypes = {plain_name(name): one for name, one in dtypes.items()}
        write_pretrained(
            folder,
            tensors,
            buffers=buffers,
            configs=self.configs,
            dtype=dtype or dtypes,
            max_shard_bytes=max_shard_bytes,
        )

    def describe(self, specs: Sequence[ParamSpec]) -> dict[str, Any]:
        """As JSON. The parameters are in the model's order."""
        parameters = [
            {"name": spec.name, "dtype": DTYPE_NAMES[self.dtypes[spec.name]], "aliases": list(spec.aliases)}
            for spec in specs
        ]
        return {"parameters": parameters, **self._described_configs}

    @cached_property
    def _described_configs(self) -> dict[str, Any]:
        config, generation = self.configs
        return {
            # As text, because transformers has its own encoding of values that JSON lacks.
            "config": config and config.to_json_string(),
            "generation_config": generation and generation.to_json_string(keys_to_pop=["compile_config"]),
            "adapters": encode(self.adapter_configs, "the adapter's config", keep),
        }


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """On the keys that both have: releases of transformers add and drop some."""
    for key in sorted(theirs.keys() & ours.keys()):
        saved, own = theirs[key], ours[key]
        if _INCIDENTAL.search(key) or saved == own:
            continue
        if isinstance(saved, dict) and isinstance(own, dict):
            yield from ((f"{key}.{inner}", a, b) for inner, a, b in _differences(saved, own))
        else:
            yield key, saved, own
