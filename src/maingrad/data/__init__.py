"""From files to the micro-batches of each step. Names load on first use.

`sources` are files, folders, globs or hub names; none means the language reference that Python ships.

Without torch:
    DataOptions(...)                      frozen; each field's metadata has "help" and "aliases"
    check_sources(sources)                refuses a missing file without reading anything
    read_records(sources, options=None)   yields Record(path, line, fields); field names are in lower case

Samples:
    byte_tokenizer()
    load_samples(sources, tokenizer, max_length, options=None, *, progress=False, held_out=()) -> TokenSamples
        Files that `held_out` names too are left out, unless there are no others.
        Every rank may call it at once. `samples[i]` has input_ids, labels and, when packed, position_ids.
        .counts          Counts(records, samples, tokens, targets, truncated, dropped, highest_id)
        .describe()      one line: the formats and the counts
        .chat_template   the template that was used, or None: put it on the tokenizer that is exported
        .fingerprint     a digest of the samples' contents, the same on any machine
    hold_out(samples, fraction, seed) -> (train, held_out)      any map-style data set
    preview(samples, tokenizer, count=3) -> rich.text.Text      trained tokens marked, then the counts

Batches, over any map-style data set:
    needs_document_mask(model, max_length) -> bool
        Call it before packing; the model may be on the meta device. False: position_ids keep documents
        apart. True: pass document_mask=True to the Collator. It raises if nothing keeps them apart.
    Collator(pad_token_id=0, attention_mask=False, document_mask=False, pad_to_multiple_of=1,
             max_length=None, causal=True)
        Pads on the right. Also takes a user's samples: lists or tensors, with or without labels, a
        classifier's "label", or (inputs, labels) pairs. An encoder needs causal=False, or its position_ids
        are taken for packing.
    SampleOrder(size, global_batch_size, seed, position=0, *, shuffle=True, drop_last=False)
        .steps_per_epoch  .epoch  .position  .state_dict()  .load_state_dict(state)
    StepBatches(samples, order, collate, *, micro_batch_size, dp_rank, dp_size, prefetch=2, workers=0)
        .take() gives this replica's micro-batches of the next step. `.order` counts what was taken, not
        what was prefetched. .state_dict() (JSON), .load_state_dict(state), .close(); a context manager.
    eval_batches(samples, collate, *, micro_batch_size, dp_rank, dp_size, per_call=8)
        Yields lists of micro-batches for `engine.evaluate`, equally many lists on every replica (some may
        be empty), each sample once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maingrad.data.options import DataOptions

if TYPE_CHECKING:
    from maingrad.data.batches import SampleOrder, Samples, StepBatches, eval_batches, hold_out
    from maingrad.data.collate import Collator
    from maingrad.data.display import preview
    from maingrad.data.isolation import needs_document_mask
    from maingrad.data.readers import read_records
    from maingrad.data.records import Record
    from maingrad.data.samples import Counts, TokenSamples, load_samples
    from maingrad.data.sources import check_sources
    from maingrad.data.tokens import byte_tokenizer

_HOMES = {
    "check_sources": "sources",
    "Record": "records",
    "read_records": "readers",
    "byte_tokenizer": "tokens",
    "Counts": "samples",
    "TokenSamples": "samples",
    "load_samples": "samples",
    "preview": "display",
    "needs_document_mask": "isolation",
    "Collator": "collate",
    "SampleOrder": "batches",
    "Samples": "batches",
    "StepBatches": "batches",
    "eval_batches": "batches",
    "hold_out": "batches",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'maingrad.data' has no attribute {name!r}")
    return getattr(import_module(f"maingrad.data.{_HOMES[name]}"), name)
