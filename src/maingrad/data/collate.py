"""Stacks samples into a micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from maingrad.errors import MaingradError

IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")


class RankedPair(NamedTuple):
    """DPO's sample. A micro-batch has the chosen rows, then the rejected ones."""

    chosen: Any
    rejected: Any


class Judged(NamedTuple):
    """KTO's sample. A micro-batch has the other two in its `extras`."""

    answer: Any
    mismatched: Any
    desirable: bool


@dataclass(frozen=True)
class Collator:
    """Right-pads token samples, with ignored labels, and stacks any other samples as they are.

    A sample is lists or tensors, with or without labels, or has a classifier's "label", or is an (inputs,
    labels) pair. Right padding needs no `attention_mask` under causal attention, so by default there is none
    and the fastest kernels run. A classifier's batch, or one whose samples have a mask, gets one. Packed
    samples (`causal`, with `position_ids` and a label for each token) never do, because transformers would
    then attend across documents. `document_mask` gives them a 4-D mask: see `needs_document_mask`.

    `pad_to_multiple_of` never pads beyond `max_length`.
    """

    pad_token_id: int | None = 0
    attention_mask: bool = False
    document_mask: bool = False
    pad_to_multiple_of: int = 1
    max_length: int | None = None
    causal: bool = True

    def __call__(self, samples: Sequence[Any]) -> Any:
        if isinstance(samples[0], RankedPair):
            return self([row for side in zip(*samples, strict=True) for row in side])
        if isinstance(samples[0], Judged):
            answers, mismatched, desirable = zip(*samples, strict=True)
            extras = {"mismatched": self(mismatched), "desirable": torch.tensor(desirable)}
            return self(answers) | {"extras": extras}
        if not isinstance(samples[0], Mapping):
            return _stacked(samples, "the samples")
        columns = _columns(samples)
        if "input_ids" not in columns:
            return {name: self._joined(name, values) for name, values in columns.items()}

        ids = [torch.as_tensor(row, dtype=torch.long) for row in columns.pop("input_ids")]
        if ids[0].ndim != 1:
            raise MaingradError(f"a sample's input_ids must be one row of ids, not {tuple(ids[0].shape)}")
        longest = max(map(len, ids))
        width = longest + -longest % self.pad_to_multiple_of
        width = max(longest, min(width, self.max_length or width))
        batch = {"input_ids": _padded(ids, width, self.pad_token_id or 0)}
        if "labels" not in columns:
            columns["labels"] = _next_token_labels(ids, columns)
        per_token = True
        for name, values in columns.items():
            rows = [_tensor(value, name) for value in values]
            if all(row.shape[:1] == tokens.shape for row, tokens in zip(rows, ids, strict=True)):
                batch[name] = _padded(rows, width, IGNORED if name == "labels" else 0)
            else:
                batch[name] = self._joined(name, rows)
                per_token &= name != "labels"

        real = torch.arange(width) < torch.tensor([len(row) for row in ids])[:, None]
        if "position_ids" in batch and self.causal and per_token:
            self._isolate_documents(batch, real)
        elif self.attention_mask or not per_token:
            batch.setdefault("attention_mask", real.long())
        return batch

    def _joined(self, name: str, values: list[Any]) -> Any:
        """A decoder's rows have lengths of their own."""
        fill = {"labels": IGNORED, "decoder_input_ids": self.pad_token_id or 0, "decoder_attention_mask": 0}
        if name in fill and not self.causal and isinstance(values[0], list | torch.Tensor):
            rows = [_tensor(value, name) for value in values]
            if all(row.ndim == 1 and not row.is_floating_point() for row in rows):
                return _padded(rows, max(map(len, rows)), fill[name])
        return _stacked(values, repr(name))

    def _isolate_documents(self, batch: dict[str, torch.Tensor], real: torch.Tensor) -> None:
        # The padding is one more document, rather than many of one token.
        positions = batch["position_ids"] = torch.where(real, batch["position_ids"], (~real).cumsum(1) - 1)
        starts = positions.diff(dim=1, prepend=positions[:, :1]) != 1
        if batch["labels"].shape == starts.shape:
            batch["labels"] = batch["labels"].masked_fill(starts, IGNORED)
        batch.pop("attention_mask", None)
        if self.document_mask:
            documents = starts.cumsum(1)
            seen = (documents[:, :, None] == documents[:, None, :]).tril()
            # Additive, which eager attention needs and SDPA takes too.
            batch["attention_mask"] = torch.where(seen, 0.0, -torch.inf)[:, None]


def _columns(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = list(samples[0])
    if other := next((list(sample) for sample in samples if set(sample) != set(names)), None):
        raise MaingradError(f"the samples of a batch differ in their fields: {names} and {other}")
    renamed = {} if "labels" in names else {"label": "labels", "label_ids": "labels"}
    return {renamed.get(name, name): [sample[name] for sample in samples] for name in names}


def _next_token_labels(ids: list[torch.Tensor], columns: dict[str, list[Any]]) -> list[torch.Tensor]:
    masks = [columns.pop(name) for name in _LOSS_MASKS if name in columns]
    if "attention_mask" in columns:
        masks.append(columns["attention_mask"])
    for mask in masks:
        ids = [row.masked_fill(torch.as_tensor(on) == 0, IGNORED) for row, on in zip(ids, mask, strict=True)]
    return ids


def _tensor(value: Any, name: str) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise MaingradError(
            f"the samples' {name!r} is a {type(value).__name__}, which makes no tensor. "
            "Remove that field from the data set, or pass a data_collator"
        ) from None


def _padded(rows: list[torch.Tensor], width: int, fill: int) -> torch.Tensor:
    dtype = torch.long if rows[0].dtype == torch.int32 else rows[0].dtype
    padded = torch.full((len(rows), width, *rows[0].shape[1:]), fill, dtype=dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _stacked(values: Sequence[Any], what: str) -> Any:
    try:
        # default_collate would transpose a list of numbers, which is how Hugging Face data sets hold a row.
        if isinstance(values[0], list) and not any(isinstance(part, torch.Tensor) for part in values[0]):
            return torch.as_tensor(values)
        return default_collate(list(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaingradError(f"cannot stack {what} into a batch ({error}). Pass a data_collator") from None
