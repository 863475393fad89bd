"""Translates between a checkpoint's tensors and a Hugging Face model's, by transformers' own mapping.

This is the one file that uses the internals of transformers' loader.
"""

import copy
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from maingrad.errors import MaingradError, listed
from maingrad.hf.model_info import is_transformers_model, meta_copy
from maingrad.loading.files import StoredTensor
from maingrad.state.whole import Named

# What PEFT adds to the name of a module that it wraps.
_ADAPTER_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


@dataclass(frozen=True)
class _Conversion:
    """One use of a transformers WeightConverter."""

    model: Any
    converter: Any
    first_target: str
    sources: dict[str, list[StoredTensor]]
    """By the converter's pattern that they match."""

    def run(self, load: Callable[[StoredTensor], torch.Tensor], rows: slice) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for source in sources[rows]:
                converter.add_tensor(self.first_target, source.key, pattern, load(source))
        results = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    @property
    def by_row(self) -> bool:
        """Whether row i of the result needs only the i-th source of each pattern, as stacked experts do."""
        first, *rest = ((type(op).__name__, getattr(op, "dim", 0)) for op in self.converter.operations)
        return first == ("MergeModulelist", 0) and all(
            kind == "Concatenate" and dim > 0 for kind, dim in rest
        )


@dataclass(frozen=True)
class ConvertedTensor:
    """A tensor of the model that is computed from the checkpoint's; it reads like a StoredTensor."""

    conversion: _Conversion
    key: str
    shape: tuple[int, ...]

    def read(self, index: tuple[slice, ...] = ()) -> torch.Tensor:
        def convert(rows: slice) -> torch.Tensor:
            return self.conversion.run(lambda source: source.read().float(), rows)[self.key]

        if not self.conversion.by_row:
            return convert(slice(None))[index].clone()
        shape = torch.empty(self.shape, device="meta")[index].shape
        result = torch.empty(shape, dtype=torch.float32, device="cpu")
        for place, row in enumerate(range(self.shape[0])[index[0] if index else slice(None)]):
            result[place] = convert(slice(row, row + 1))[0][index[1:]]
        return result


Readable = StoredTensor | ConvertedTensor


def stored_parts(tensor: Readable) -> list[StoredTensor]:
    if isinstance(tensor, StoredTensor):
        return [tensor]
    return [source for sources in tensor.conversion.sources.values() for source in sources]


def from_checkpoint(
    model: Any, names: Collection[str], stored: Mapping[str, StoredTensor]
) -> dict[str, Readable]:
    """The checkpoint under the names that the model would give its tensors; `names` are those that it has."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known = dict.fromkeys(names, True)

    found: dict[str, Readable] = {}
    groups: dict[str, dict[str, list[StoredTensor]]] = defaultdict(dict)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if pattern is None or name not in known:
            found.setdefault(name, stored[key])
        else:
            groups[name].setdefault(pattern, []).append(stored[key])

    frozen = meta_copy(model) if groups else None
    for name, sources in groups.items():
        conversion = _Conversion(frozen, by_pattern[next(iter(sources))], name, sources)
        try:
            results = conversion.run(lambda source: torch.empty(source.shape, device="meta"), slice(None))
        except (RuntimeError, ValueError) as error:
            keys = listed(source.key for group in sources.values() for source in group)
            raise MaingradError(
                f"Cannot make {name} from the checkpoint's {keys}: some are missing or misshapen ({error})."
            ) from error
        found |= {key: ConvertedTensor(conversion, key, tuple(value.shape)) for key, value in results.items()}
    return found


class InnerModel:
    """The one Hugging Face model that a model is or wraps, if any, and the mapping of names to it."""

    def __init__(self, model: nn.Module, architectures: Collection[str]) -> None:
        """`architectures` are those in the checkpoint's config."""
        outermost: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            if is_transformers_model(module) and not path.startswith(tuple(outermost)):
                outermost[f"{path}." if path else ""] = module
        self.model: Any
        self._prefix, self.model = outermost.popitem() if len(outermost) == 1 else ("", None)
        self._keys, self._architectures = set(model.state_dict()), architectures

    def holds(self, key: str) -> bool:
        """Whether `key` names a tensor of the inner model as only the wrapper would."""
        return key in self._keys and key.startswith(self._prefix) and self._prefix + key not in self._keys

    def name(self, key: str) -> str:
        return _ADAPTER_WRAPPING.sub("", key.removeprefix(self._prefix))

    def may_be_unused(self, key: str) -> bool:
        """Whether transformers silently ignores this tensor of a checkpoint when the model lacks it."""
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return self.model is not None and any(re.search(one, key) for one in (*_OLD_BUFFERS, *patterns))

    def may_be_missing(self, key: str) -> bool:
        """Whether transformers silently accepts a checkpoint that lacks this tensor of the model."""
        patterns = getattr(self.model, "_keys_to_ignore_on_load_missing", None) or ()
        return any(re.search(one, self.name(key)) for one in patterns)

    def is_new_head(self, key: str) -> bool:
        if self.model is None:
            return False
        if not key.startswith(self._prefix):
            return True
        # A checkpoint of this same class should have the head, so its absence is an error.
        if self.model.base_model is self.model or type(self.model).__name__ in self._architectures:
            return False
        return not self.name(key).startswith(f"{self.model.base_model_prefix}.")


def to_checkpoint(config: Any, tensors: Iterable[Named]) -> Iterator[Named]:
    """A model's tensors as save_pretrained would store them, buffering only those that it stores fused."""
    try:
        model = meta_model(config)
    except Exception as error:  # An export under the model's own names is better than none.
        model = None
        warnings.warn(
            f"Cannot build {config.architectures[0]} from its config ({error}), so the exported tensors keep "
            "the names that they have in the model.",
            stacklevel=2,
        )
    if model is None:
        yield from tensors
        return
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    # Set once, or revert_weight_conversion would recompute it in every call.
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [each for each in transforms if not isinstance(each, loading.PrefixChange)]
    reverse = [each.reverse_transform() for each in model._weight_conversions[::-1]]
    converters = [each for each in reverse if isinstance(each, loading.WeightConverter)]
    group_of = {name: loading.rename_source_key(name, [], converters)[0] for name in model.state_dict()}
    sizes = Counter(group_of.values())

    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        group = group_of.get(name)
        if group is None:
            yield name, tensor
        elif len(waiting[group]) + 1 < sizes[group]:
            waiting[group][name] = tensor.clone()  # The caller may reuse its memory.
        else:
            yield from loading.revert_weight_conversion(model, {**waiting.pop(group), name: tensor}).items()
    for incomplete in waiting.values():
        yield from incomplete.items()


def meta_model(config: Any) -> Any:
    """The config's model on the meta device; None unless its class is one of transformers' own."""
    if config is None or not config.architectures:
        return None
    import transformers

    architecture = getattr(transformers, config.architectures[0], None)
    with torch.device("meta"):
        return architecture and architecture._from_config(copy.deepcopy(config), attn_implementation="eager")
