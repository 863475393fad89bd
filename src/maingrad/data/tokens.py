"""Turns records into token ids, each marked as a target or not."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from maingrad.data.formats import BadRecord, Chat, Completion, Example, Pretokenized, Text
from maingrad.data.options import DataOptions
from maingrad.data.templates import Span, Template, adds_bos, choose_template, without_end
from maingrad.errors import MaingradError

# A target is stored as its id and any other token as ~id, so one array holds the inputs and the labels.
Tokens = npt.NDArray[np.int32]
# An example, with its place for error messages.
Item = tuple[str, Example]


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """256 tokens: a byte's id is its value, and 255, which UTF-8 never uses, ends a text."""
    end = "<|endoftext|>"
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items() if byte < 255} | {end: 255}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end)


def ids_of(tokens: Tokens) -> Tokens:
    return np.maximum(tokens, ~tokens)


@dataclass(frozen=True)
class Encoded:
    """Concatenated tokens. `parts` has (length, ends a document, may be cut into windows) for each item."""

    tokens: Tokens
    parts: list[tuple[int, bool, bool]]
    notes: set[str]
    stop_tokens: set[int]


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: DataOptions) -> None:
        self.chat_template = choose_template(tokenizer, options.chat_template)
        self.tokenizer = tokenizer
        self._answers_only = options.assistant_only_loss
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._stops: set[int] = set()

    @cached_property
    def _template(self) -> Template:
        # Lazy, so that a broken template does not stop a run on plain text.
        return Template(self.tokenizer, self.chat_template)

    def encode(self, items: Sequence[Item]) -> Encoded:
        arrays, parts, self._stops = [np.empty(0, np.int32)], [], set()
        for place, item in items:
            try:
                arrays.append(self._encode(item))
            except BadRecord as error:
                raise MaingradError(f"{place}: {error}") from None
            if isinstance(item, Pretokenized):
                parts += [(length, True, item.trained is None) for length in item.lengths]
            else:
                parts.append(
                    (len(arrays[-1]), not isinstance(item, Text) or item.last, isinstance(item, Text))
                )
        chats = any(isinstance(item, Chat) for _, item in items)
        return Encoded(np.concatenate(arrays), parts, self._template.notes if chats else set(), self._stops)

    def _encode(self, item: Example) -> Tokens:
        match item:
            case Text():
                return self._text(item)
            case Pretokenized():
                return _with_mask(item.ids, item.trained or True)
            case Completion():
                return self._completion(item)
            case Chat():
                return self._chat(item)

    def _call(self, text: str, offsets: bool = False) -> Any:
        # verbose=False: a text may be longer than the model's context, as it is cut later.
        return self.tokenizer(
            text,
            add_special_tokens=False,
            truncation=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )

    def _ids(self, text: str, before: str = "") -> list[int]:
        """The ids of `text` where it follows `before`. Alone, many tokenizers would put a space in front."""
        context = self._call(before)["input_ids"] if before else []
        ids: list[int] = self._call(before + text)["input_ids"]
        if ids[: len(context)] == context:
            return ids[len(context) :]
        # A token spans the boundary. Retry after a line break, which never merges with a word.
        return self._ids(text, "" if before == "\n" else "\n")

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._bos else self._bos + ids

    def _text(self, piece: Text) -> Tokens:
        """A document gets one BOS, if the tokenizer adds one, and one EOS."""
        if not piece.before and piece.last and not piece.text.strip():
            return _with_mask([], True)
        self._stops.update(self._eos)
        ids = self._ids(piece.text, piece.before)
        ids = ids if piece.before else self._with_bos(ids)
        return _with_mask(ids + self._eos if piece.last and ids[-1:] != self._eos else ids, True)

    def _completion(self, item: Completion) -> Tokens:
        completion = without_end(item.completion, [str(self.tokenizer.eos_token)] * len(self._eos))
        if not completion.strip():
            return _with_mask([], True)
        self._stops.update(self._eos)
        # The prompt is tokenised alone, as it will be at inference.
        prompt = self._with_bos(self._ids(item.prompt))
        answer = self._ids(completion, item.prompt[-64:]) + self._eos
        return np.concatenate([_with_mask(prompt, not self._answers_only), _with_mask(answer, True)])

    def _chat(self, chat: Chat) -> Tokens:
        if not chat.messages or (self._answers_only and not any(chat.trained)):
            return _with_mask([], True)
        if not self._answers_only:
            text, _ = self._template.render(Chat(chat.messages, [False] * len(chat.trained), chat.tools))
            return _with_mask(self._ids(text), True)
        text, spans = self._template.render(chat)
        ids, ranges = self._with_ranges(text, spans)
        trained = np.zeros(len(ids), bool)
        for start, end in ranges:
            trained[start:end] = True
            self._stops |= {ids[end - 1]} & self.tokenizer.added_tokens_decoder.keys()
        return _with_mask(ids, trained)

    def _with_ranges(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """The ids, and the range of those that overlap each span of characters."""
        if not self.tokenizer.is_fast:
            return self._ids(text), [(len(self._ids(text[:a])), len(self._ids(text[:b]))) for a, b in spans]
        encoded = self._call(text, offsets=True)
        offsets = encoded["offset_mapping"]
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        return encoded["input_ids"], [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in spans]


def _with_mask(ids: list[int], trained: bool | list[bool] | npt.NDArray[np.bool_]) -> Tokens:
    tokens = np.asarray(ids, np.int32)
    return np.where(trained, tokens, ~tokens)
