"""Opens the sources that skip the token cache: token files, streams, and a user's iterable data set."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from maingrad.data.batches import Samples
from maingrad.data.shards import IterableShard, shards_of
from maingrad.data.sources import find_sources
from maingrad.data.streams import SHUFFLE_BUFFER, ReadyPacker, Stream, TextPacker
from maingrad.data.token_files import TokenFiles
from maingrad.data.tokens import Encoder
from maingrad.errors import MaingradError, listed
from maingrad.train.arguments import TrainingArguments
from maingrad.train.model import sample_length, text_config


class Listed(list[Any]):
    """A stream's samples, read once to be evaluated on."""

    def __init__(self, stream: Stream, most: int | None) -> None:
        self._counts: Counter[str] = Counter()
        super().__init__(islice(stream.once(self._counts), most))
        self.from_text, self.chat_template = stream.from_text, stream.chat_template

    def describe(self) -> str:
        lost = f"; {self._counts['truncated']:,} truncated, {self._counts['dropped']:,} dropped"
        return f"{len(self):,} samples, read into memory" + lost * self.from_text


@dataclass
class Corpora:
    """`tokenizer(optional=True)` gives None where the model has none."""

    arguments: TrainingArguments
    model: Any
    tokenizer: Callable[..., Any]

    def open(self, names: Sequence[str], *, evaluation: bool) -> Samples | None:
        """None for sources that go through the cache."""
        arguments = self.arguments
        sources, notes = find_sources(names, () if evaluation else arguments.eval_sources())
        kinds = {source.kind for source in sources}
        if kinds == {"tokens"} and not arguments.ranks_answers:
            if arguments.max_records and not evaluation:
                raise MaingradError(f"max_records cannot cut {listed(names)}: use max_train_samples")
            tokenizer, config = self.tokenizer(optional=True), text_config(self.model)
            eos = getattr(tokenizer or config, "eos_token_id", None)
            return TokenFiles(
                [source.name for source in sources],
                sample_length(self.model, arguments.max_length),
                packed=arguments.packing,
                vocabulary=getattr(config, "vocab_size", None),
                eos=eos[0] if isinstance(eos, list) else eos,
                notes=notes,
            )
        # Loading one split of a hub data set downloads them all.
        if not arguments.streaming or "tokens" in kinds or (evaluation and "hub" not in kinds):
            return None
        name = ", ".join(names) or sources[0].name
        stream = Stream(
            name, shards_of(sources, arguments), self._packer(), self._buffer(SHUFFLE_BUFFER), notes
        )
        return Listed(stream, arguments.max_eval_samples) if evaluation else stream

    def iterable(self, shard: IterableShard, finish: Callable[[Any], Any] | None) -> Stream:
        """With `finish` its items are ready samples, which keep their order unless a buffer is asked for."""
        packer = self._packer() if finish is None else ReadyPacker(finish)
        return Stream(shard.name, [shard], packer, self._buffer(0 if finish else SHUFFLE_BUFFER))

    def _buffer(self, usual: int) -> int:
        return (self.arguments.shuffle_buffer or usual) * self.arguments.shuffle

    def _packer(self) -> TextPacker:
        if self.arguments.ranks_answers:
            raise MaingradError(
                f"objective={self.arguments.objective} does not read a stream: leave streaming out, or pass "
                "a map-style data set"
            )
        length = sample_length(self.model, self.arguments.max_length)
        vocabulary = getattr(text_config(self.model), "vocab_size", None)
        return TextPacker(self._encoder, length, self.arguments, vocabulary)

    @cached_property
    def _encoder(self) -> Encoder:
        # A copy for the prefetch thread: a fast tokenizer fails if another thread sets its padding meanwhile.
        return Encoder(copy.deepcopy(self.tokenizer()), self.arguments)
