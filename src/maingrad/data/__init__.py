"""From files to the micro-batches of each step. docs/reference/data.md has examples.

sources -> readers (decoding, jsons, tables) -> formats -> tokens (chats, templates) -> tokenise (cache) ->
packing -> samples -> batches (collate). A new file format is a suffix in `sources.FORMATS` and a branch in
`readers.Reader`; a new record format is a row in `formats.Formats`.

Two other kinds of source skip the cache: token_files, and shards -> streams. A mixture joins all three.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maingrad.data.options import DataOptions
from maingrad.data.records import Record
from maingrad.data.sources import check_sources

if TYPE_CHECKING:
    from maingrad.data.batches import SampleOrder, Samples, StepBatches, eval_batches, hold_out
    from maingrad.data.collate import Collator
    from maingrad.data.display import preview
    from maingrad.data.isolation import needs_document_mask
    from maingrad.data.readers import read_records
    from maingrad.data.samples import Counts, TokenSamples, load_samples
    from maingrad.data.tokens import byte_tokenizer

_MODULES = {
    "batches": ("SampleOrder", "Samples", "StepBatches", "eval_batches", "hold_out"),
    "collate": ("Collator",),
    "display": ("preview",),
    "isolation": ("needs_document_mask",),
    "readers": ("read_records",),
    "samples": ("Counts", "TokenSamples", "load_samples"),
    "tokens": ("byte_tokenizer",),
}

__all__ = [
    "Collator",
    "Counts",
    "DataOptions",
    "Record",
    "SampleOrder",
    "Samples",
    "StepBatches",
    "TokenSamples",
    "byte_tokenizer",
    "check_sources",
    "eval_batches",
    "hold_out",
    "load_samples",
    "needs_document_mask",
    "preview",
    "read_records",
]


def __getattr__(name: str) -> Any:
    # Most of these import torch, which takes seconds that `maingrad --help` should not pay.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"maingrad.data.{module}"), name)
    raise AttributeError(f"module 'maingrad.data' has no attribute {name!r}")
