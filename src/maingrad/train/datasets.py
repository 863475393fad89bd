"""Turns the arguments' files, or the user's data sets, into a run's samples and their collator."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from maingrad.data import (
    Collator,
    DataOptions,
    Samples,
    TokenSamples,
    eval_batches,
    load_samples,
    needs_document_mask,
)
from maingrad.data.batches import Subset
from maingrad.data.cache import Cache
from maingrad.data.collate import IGNORED
from maingrad.data.formats import BadRecord, positions_of
from maingrad.data.mixture import MixedSamples, identity_of
from maingrad.data.shards import IterableShard
from maingrad.data.streams import Stream
from maingrad.data.token_files import TokenFiles
from maingrad.data.writer import write_records
from maingrad.errors import MaingradError
from maingrad.hf.structure import plan_model
from maingrad.optim.loads import Balancing
from maingrad.options import changed
from maingrad.train.arguments import TrainingArguments
from maingrad.train.corpora import Corpora, Listed
from maingrad.train.mixing import check_sampling, hold_out_each, mixed
from maingrad.train.model import context_length, sample_length, text_config, without_adapters

S = TypeVar("S", bound=Samples)
Collate = Callable[[list[Any]], Any]
# How many samples are searched for one that has a prompt.
_SEARCHED = 256
_FOR_TEXT = frozenset(one.name for one in fields(DataOptions)) - {"packing", "data_cache_dir"}


@dataclass(frozen=True)
class Data:
    train: Samples
    evaluation: dict[str, Samples]
    """By name. A single set may have the empty one."""
    collate: Collate
    fingerprint: str | None
    """Of the training samples' contents, if they came from text."""
    rows: dict[str, str]
    stop_tokens: Sequence[int]
    held_out: dict[str, int]
    """What `eval_fraction` takes of each source, by its identity, which under a cap does not show that."""


def check_cache_folder(arguments: TrainingArguments) -> None:
    # Tokenising comes first, and the run would then find its output folder in use.
    cache = Cache(arguments).folder
    if Path(os.path.realpath(cache)).is_relative_to(os.path.realpath(arguments.output_dir)):
        raise MaingradError(
            f"the token cache, {cache}, is inside output_dir {arguments.output_dir}, which may hold only "
            "what the run exports and saves. Name a folder outside it with --data_cache_dir"
        )


@dataclass
class DataPreparer:
    """`tokenizer` is called only if there is text to tokenise. `few_shapes` pads for compiled code."""

    arguments: TrainingArguments
    model: Any
    tokenizer: Callable[..., Any]
    collate: Collate | None = None
    _: KW_ONLY
    causal: bool = True
    progress: bool = False
    few_shapes: bool = False

    def __post_init__(self) -> None:
        self._inputs = set(inspect.signature(without_adapters(self.model).forward).parameters)
        self._corpora = Corpora(self.arguments, self.model, self.tokenizer)

    def prepare(self, train_dataset: Any, eval_dataset: Any, pad_token_id: int | None) -> Data:
        arguments = self.arguments
        if arguments.ranks_answers and self.collate is not None:
            raise MaingradError(
                f"objective={arguments.objective} makes its own batches: leave data_collator out"
            )
        arguments.require("data", train_dataset is None, "no train_dataset")
        arguments.require("eval_data eval_fraction", eval_dataset is None, "no eval_dataset")
        if arguments.ranks_answers and not (arguments.data or train_dataset is not None):
            raise MaingradError(
                f"objective={arguments.objective} needs preference records: name them in --data"
            )
        wholes = self.sources() if train_dataset is None else {"train_dataset": self._given(train_dataset)}
        streamed = train_dataset is None or isinstance(wholes["train_dataset"], Stream)
        arguments.require("streaming", streamed, "data, or an iterable train_dataset")
        check_sampling(wholes, arguments)
        trains = dict(wholes)
        evaluation, sets = {} if eval_dataset is None else self.named(eval_dataset), arguments.eval_sets()
        evaluation |= {name: self.read(sources, evaluation=True) for name, sources in sets.items()}
        titles = {name: f"data {at}" if len(wholes) > 1 else "data" for at, name in enumerate(wholes, 1)}
        rows = {titles[name]: _described(name, samples) for name, samples in wholes.items()}
        for name, samples in evaluation.items():
            rows[f"evaluation {name}".strip()] = _described(
                ", ".join(sets.get(name, ["eval_dataset"])), samples
            )
        if arguments.eval_fraction:
            trains, evaluation[""] = hold_out_each(wholes, arguments)
            rows["evaluation"] = f"{len(evaluation['']):,} of those samples, held out"
        parts = [*wholes.values(), *evaluation.values()]
        arguments.require("max_eval_samples", bool(evaluation), "eval_data or eval_fraction")
        held_out = {}
        for name, samples in trains.items():
            trains[name] = _first(samples, arguments.max_train_samples, rows, titles[name])
            whole: Any = wholes[name]
            identity = identity_of(whole.fingerprint if _from_text(whole) else None, len(trains[name]))
            held_out[identity] = len(whole) - len(samples)
        for name, samples in evaluation.items():
            evaluation[name] = _first(samples, arguments.max_eval_samples, rows, f"evaluation {name}".strip())

        if evaluation and arguments.eval_steps == "epoch" and any(isinstance(one, Stream) for one in parts):
            rows["evaluated"] = "only at the end, as a stream has no epochs: --eval_steps sets how often"
        if all(isinstance(one, TokenFiles) for one in parts) and (idle := changed(arguments, *_FOR_TEXT)):
            rows["no effect"] = f"{', '.join(idle)}: token files hold no text to read or render"

        from_text = any(map(_from_text, parts))
        remedy = "text to tokenise, but the data set holds ready samples"
        arguments.require(DataOptions, from_text, remedy)
        arguments.require("max_length", from_text, remedy)
        arguments.require(
            "packing", self.collate is None, "the default collator, which keeps documents apart"
        )
        train = mixed(trains, arguments)
        ours: list[Any] = [one for one in wholes.values() if _from_text(one)]
        fingerprint = (
            train.fingerprint if isinstance(train, MixedSamples) else ours[0].fingerprint if ours else None
        )
        collate = self.collate or self._collator(parts, pad_token_id)
        stop_tokens = sorted({token for one in ours for token in one.stop_tokens})
        return Data(train, evaluation, collate, fingerprint, rows, stop_tokens, held_out)

    def sources(self) -> dict[str, Samples]:
        """Those of the arguments, by name. Without weights they are one."""
        data = self.arguments.data
        if self.arguments.data_weights:
            return {name: self.read([name]) for name in data}
        return {", ".join(data) or "pydoc_data.topics": self.read(data)}

    def named(self, datasets: Any) -> dict[str, Samples]:
        """A user's data set to evaluate on, or a mapping of several."""
        if not isinstance(datasets, Mapping) or not datasets or datasets.keys() & self._inputs:
            datasets = {"": datasets}
        return {
            str(name): self.samples(one, self.arguments.max_eval_samples) for name, one in datasets.items()
        }

    def samples(self, dataset: Any, most: int | None = None) -> Samples:
        """As a map-style data set. An iterable one is read into memory, up to `most` samples."""
        samples = self._given(dataset, "the data set")
        return Listed(samples, most) if isinstance(samples, Stream) else samples

    def _given(self, dataset: Any, name: str = "train_dataset") -> Samples:
        """A user's data set, tokenised if it holds records of text."""
        kind = type(dataset).__name__
        if isinstance(dataset, Mapping | str | os.PathLike):
            raise MaingradError(
                f"a data set holds samples, not a {kind}: pick a split, or name files in `data`"
            )
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset) or "Iterable" in kind:
            if not isinstance(dataset, Iterable) or isinstance(dataset, DataLoader):
                raise MaingradError(f"a {kind} is no data set: pass one that is map-style, or iterable")
            return self._streamed(IterableShard(dataset, name, self.arguments.seed).tried())
        if not len(dataset):
            raise MaingradError("the data set is empty")
        if self.arguments.ranks_answers:
            if not isinstance(dataset[0], Mapping):
                raise MaingradError(f"objective={self.arguments.objective} needs records, with named fields")
            return self._tokenised([self._write_records(dataset)])
        first = dataset[0] if self._is_stock() else None
        return (
            self._tokenised([self._write_records(dataset)])
            if self._is_text(first)
            else self._ready(first)(dataset)
        )

    def _streamed(self, shard: IterableShard) -> Stream:
        _, first = next(shard.read().items, (None, None))
        if self._is_text(first) or self.arguments.ranks_answers:
            return self._checked(self._corpora.iterable(replace(shard, options=self.arguments), None))
        ready = self._ready(first if self._is_stock() else None)
        return self._corpora.iterable(shard, lambda sample: ready([sample])[0])

    def _is_stock(self) -> bool:
        """A collator of the user's own may want any field, and do its own tokenising."""
        return self.collate is None or type(self.collate).__module__.startswith("transformers.")

    def _is_text(self, first: Any) -> bool:
        usual = self.collate is None and self.causal and isinstance(first, Mapping)
        return usual and not first.keys() & (self._inputs | {"input_ids"})

    def _ready(self, first: Any) -> Callable[[Samples], Samples]:
        """What makes the model's inputs of a data set that starts with this sample."""
        if not isinstance(first, Mapping):
            return lambda dataset: dataset
        wanted = self._inputs | {"labels", "label", "label_ids", "completion_mask", "assistant_masks"}
        if self.causal:
            # Whether or not forward names them, they say where packed documents start.
            wanted.add("position_ids")
        packed = self.causal and {"input_ids", "seq_lengths"} <= first.keys() and "position_ids" not in first
        unused = first.keys() - wanted if first.keys() & self._inputs else set()
        return lambda dataset: _ModelInputs(dataset, unused, packed) if unused or packed else dataset

    def read(self, sources: Sequence[str], *, evaluation: bool = False) -> Samples:
        if not self.causal:
            raise MaingradError(
                "text files give samples for a causal language model only: for this one, pass a train_dataset"
            )
        if (uncached := self._corpora.open(sources, evaluation=evaluation)) is not None:
            return self._checked(uncached)
        return self._tokenised(sources, evaluation=evaluation)

    def _tokenised(self, sources: Sequence[str], *, evaluation: bool = False) -> TokenSamples:
        arguments, tokenizer = self.arguments, self.tokenizer()
        length = sample_length(self.model, arguments.max_length)
        held_out = () if evaluation else arguments.eval_sources()
        samples = load_samples(
            sources, tokenizer, length, arguments, progress=self.progress, held_out=held_out
        )
        highest, vocabulary = samples.counts.highest_id, getattr(text_config(self.model), "vocab_size", None)
        if vocabulary is not None and highest >= vocabulary:
            raise MaingradError(
                f"the tokenizer ({tokenizer.name_or_path or 'bytes'}) gives token {highest}, but the model "
                f"has vocab_size={vocabulary}. Give a config with vocab_size of {len(tokenizer)} or more, "
                "or another --tokenizer_name_or_path"
            )
        return self._checked(samples)

    def _checked(self, samples: S) -> S:
        if self.collate is not None:
            _check_labels_kept(samples, self.collate)
        if (template := getattr(samples, "chat_template", None)) is not None:
            # The exported tokenizer must have the chat template that the model was trained with.
            self.tokenizer().chat_template = template
        return samples

    def _write_records(self, dataset: Any) -> str:
        """The records as a file in the cache, named by its contents, so that they are tokenised once."""
        folder = Cache(self.arguments).folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                unfinished = os.path.join(scratch, "records")
                path = folder / write_records(dataset, unfinished)
                if not path.exists():
                    os.replace(unfinished, path)
        except TypeError as error:
            raise MaingradError(
                f"the samples have no input_ids, and are no records of text ({error}). Pass a data_collator"
            ) from None
        except OSError as error:
            raise MaingradError(f"cannot write to data_cache_dir {folder}: {error.strerror}") from None
        return str(path)

    def _collator(self, parts: list[Samples], pad_token_id: int | None) -> Collator:
        config, firsts = text_config(self.model), [samples[0] for samples in parts]
        length = sample_length(self.model, self.arguments.max_length)
        packed = self.causal and any(
            isinstance(first, Mapping) and "position_ids" in first for first in firsts
        )
        # The user's own samples are not cut to max_length.
        cut = _from_text(parts[0])
        # The balancing of experts is the one thing in a causal model that would see the padding.
        rate = self.arguments.router_bias_update_rate
        weight = Balancing(self.arguments.router_aux_loss_coef).weight(plan_model(self.model), own_loss=False)
        masked = bool(weight or rate) or not self.causal
        own_pad = getattr(config, "pad_token_id", None)
        return Collator(
            pad_token_id=pad_token_id if own_pad is None else max(own_pad, 0),
            attention_mask=masked and "attention_mask" in self._inputs,
            document_mask=packed and needs_document_mask(self.model, length),
            # Nearly full rows then all have one shape, and so share one CUDA graph.
            pad_to_multiple_of=128 if self.few_shapes and self.causal else 1,
            max_length=length if cut else context_length(self.model),
            causal=self.causal,
        )


def _from_text(samples: Samples) -> bool:
    """Whether they were made here, of text or of token ids."""
    if isinstance(samples, Stream | Listed):
        return samples.from_text
    return isinstance(samples, TokenSamples | TokenFiles)


def _check_labels_kept(samples: Samples, collate: Collate) -> None:
    """Refuses a collator that makes its own labels of the ids, and so would train on the prompts."""
    count = min(len(samples), _SEARCHED)
    spread = (samples[at * len(samples) // count] for at in range(count))
    sample = next((sample for sample in spread if (sample["labels"][1:] == IGNORED).any()), None)
    if sample is None:
        return
    ids, ignored = sample["input_ids"].clone(), sample["labels"][1:] == IGNORED
    [[batch]] = eval_batches([sample], collate, micro_batch_size=1, dp_rank=0, dp_size=1)
    pair = (batch.get("input_ids"), batch.get("labels")) if isinstance(batch, Mapping) else batch
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(torch.is_tensor, pair)):
        return
    inputs, labels = (part.flatten().cpu() for part in pair)
    # The collator may pad on either side.
    for start in range(min(len(inputs), len(labels)) - len(ids) + 1):
        end = start + len(ids)
        if (inputs[start:end] == ids).all() and (labels[start + 1 : end] == ids[1:])[ignored].any():
            raise MaingradError(
                f"the data_collator ({getattr(collate, '__name__', type(collate).__name__)}) replaces the "
                "samples' labels, so the prompts would be trained on. Leave it out, pass one that keeps "
                "them (DataCollatorForSeq2Seq does), or set assistant_only_loss=False"
            )


@dataclass(frozen=True)
class _ModelInputs:
    """A user's data set, with each sample changed as it is read."""

    dataset: Any
    unused: set[str]
    """Fields to drop, because the model does not take them, such as the text that was tokenised."""
    packed: bool
    """Whether TRL has packed it, so that `position_ids` follow from each sample's `seq_lengths`."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = dict(self.dataset[index])
        if self.packed:
            lengths = torch.as_tensor(sample["seq_lengths"]).flatten().tolist()
            try:
                sample["position_ids"] = positions_of(lengths, len(sample["input_ids"]))
            except BadRecord as error:
                raise MaingradError(f"sample {index}: {error}") from None
        return {name: value for name, value in sample.items() if name not in self.unused}


def _first(samples: Samples, most: int | None, rows: dict[str, str], row: str) -> Samples:
    if most is None or most >= len(samples):
        return samples
    rows[row] += f"; only the first {most:,} samples are used"
    return Subset(samples, np.arange(most))


def _described(source: str, samples: Samples) -> str:
    if isinstance(samples, TokenSamples | TokenFiles | Stream | Listed):
        return f"{source}: {samples.describe()}"
    return f"{source}: {len(samples):,} samples"
