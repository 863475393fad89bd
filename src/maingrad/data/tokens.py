"""Turns records into token ids, each marked as a target or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache, partial

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from maingrad.data.chats import Turn, Turns
from maingrad.data.formats import BadRecord, Chat, Completion, Example, Pretokenized, Ranked, Text
from maingrad.data.notes import Findings, Note, add_finding
from maingrad.data.options import DataOptions
from maingrad.data.templates import adds_bos, choose_template, without_end
from maingrad.errors import MaingradError

# A target is stored as its id and any other token as ~id, so one array holds the inputs and the labels.
Tokens = npt.NDArray[np.int32]
# An example, with its place for error messages.
Item = tuple[str, Example]
# How many times `max_record_mb` the samples of one chat may hold: each repeats the messages before it.
_MOST_REPEATS = 8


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


class Kind(IntEnum):
    """Of a document."""

    WHOLE = 0
    WINDOWED = 1
    """It may be cut into windows."""
    FURTHER = 2
    """It is another sample of the chat that the previous document came from."""
    DESIRABLE = 3
    UNDESIRABLE = 4


@dataclass(frozen=True)
class Encoded:
    """Concatenated tokens. `parts` has (length, ends a document, its kind) for each document or piece."""

    tokens: Tokens
    parts: list[tuple[int, bool, Kind]]
    findings: Findings
    stop_tokens: set[int]


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: DataOptions) -> None:
        self.chat_template = choose_template(tokenizer, options.chat_template)
        self.tokenizer = tokenizer
        self._answers_only = options.assistant_only_loss
        self._most_characters = _MOST_REPEATS * options.max_record_mb << 20
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._stops: set[int] = set()
        # The same few texts open and close every turn.
        self._short = lru_cache(64)(self._call)

    @cached_property
    def _turns(self) -> Turns:
        # Lazy, so that a broken template does not stop a run on plain text.
        return Turns(self.tokenizer, self.chat_template)

    def encode(self, items: Sequence[Item]) -> Encoded:
        arrays, parts, self._stops = [np.empty(0, np.int32)], [], set()
        findings: Findings = {}
        for place, item in items:
            try:
                documents = self._encode(item, partial(add_finding, findings, place))
            except BadRecord as error:
                raise MaingradError(f"{place}: {error}") from None
            arrays += documents
            if isinstance(item, Pretokenized):
                kind = Kind.WINDOWED if item.trained is None else Kind.WHOLE
                parts += [(length, True, kind) for length in item.lengths]
            elif isinstance(item, Ranked):
                kinds = [Kind.DESIRABLE if good else Kind.UNDESIRABLE for good in item.desirable]
                parts += [
                    (len(document), True, kind) for document, kind in zip(documents, kinds, strict=True)
                ]
            elif isinstance(item, Text):
                parts.append((len(documents[0]), item.last, Kind.WINDOWED))
            else:
                parts += [
                    (len(d), True, Kind.FURTHER if at else Kind.WHOLE) for at, d in enumerate(documents)
                ]
        return Encoded(np.concatenate(arrays), parts, findings, self._stops)

    def _encode(self, item: Example, note: Note) -> list[Tokens]:
        match item:
            case Text():
                return [self._text(item)]
            case Pretokenized():
                return [_with_mask(item.ids, item.trained or True)]
            case Completion():
                return [self._completion(item)]
            case Chat():
                return self._chat(item, note) or [_with_mask([], True)]
            case Ranked():
                documents = [document for one in item.answers for document in self._encode(one, note)]
                if len(documents) > len(item.answers):
                    raise BadRecord(
                        "an answer has several turns, and the chat template rewrites the earlier ones, so it "
                        "is not one sequence. Move all but its last turn into the prompt"
                    )
                if len(documents) == 2 and len(documents[0]) and np.array_equal(documents[0], documents[1]):
                    note("a pair's two answers are the same, so it shows no preference")
                if isinstance(chat := item.answers[0], Chat) and True in chat.trained[1:]:
                    before = chat.messages[chat.trained.index(True) - 1]
                    if before["role"] == "assistant":
                        note("a prompt ends in an assistant's turn, which the answer does not continue")
                return documents

    def _call(self, text: str) -> list[int]:
        # verbose=False: a text may be longer than the model's context, as it is cut later.
        ids: list[int] = self.tokenizer(
            text,
            add_special_tokens=False,
            truncation=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        return ids

    def _following(self, text: str, before: str) -> list[int] | None:
        """The ids of `text` where it follows `before`, or None if a token spans the boundary."""
        context = self._short(before) if before else []
        ids = (self._short if len(text) < 4 else self._call)(before + text)
        return ids[len(context) :] if ids[: len(context)] == context else None

    def _ids(self, text: str, before: str = "") -> list[int]:
        """The ids of `text` where it follows `before`. Alone, many tokenizers would put a space in front."""
        ids = self._following(text, before)
        # Retry after a line break, which never merges with a word.
        return self._ids(text, "" if before == "\n" else "\n") if ids is None else ids

    def last_token(self, text: str) -> Tokens:
        return _with_mask(self._call(text)[-1:], True)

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

    def _chat(self, chat: Chat, note: Note) -> list[Tokens]:
        if not chat.answers_only:
            said = [
                bool(message["content"].strip() or message.get("tool_calls")) for message in chat.messages
            ]
            roles = [message["role"] for message in chat.messages]
            chat = replace(chat, trained=[on and r == "assistant" for on, r in zip(said, roles, strict=True)])
        if not chat.messages or (chat.answers_only and not any(chat.trained)):
            return []
        parts = self._samples(self._turns.of(chat, note), prompts=not chat.answers_only)
        samples = [np.concatenate(sample) for sample in parts]
        if len(samples) > 1:
            note("a chat is several samples, because a later prompt rewrites its earlier turns")
        return samples

    def _samples(self, turns: Iterator[Turn], prompts: bool) -> list[list[Tokens]]:
        """A turn joins the previous sample if its prompt starts with that sample's very tokens.

        `prompts` says whether they are trained on too.
        """
        samples: list[list[Tokens]] = []
        text, stop, room = None, "", self._most_characters
        for turn in turns:
            joins = text is not None and turn.prompt.startswith(text)
            ids = self._following(turn.prompt[len(text or "") :], stop) if joins else None
            if ids is not None:
                samples[-1].append(_with_mask(ids, prompts))
            elif turn.answer or prompts:
                if (room := room - len(turn.prompt)) < 0:
                    raise BadRecord(
                        "the chat template makes a sample of each answer, and together they hold over "
                        f"{self._most_characters >> 20} MB. Split the chat, or raise --max_record_mb"
                    )
                samples.append([self._first_prompt(turn, prompts, repeated=bool(samples))])
            if not turn.answer:
                break
            opening = self._turns.opening
            context = opening if opening.strip() and turn.prompt.endswith(opening) else turn.prompt[-64:]
            text, stop = turn.prompt + turn.answer, turn.stop
            if (ids := self._following(turn.answer, context)) is None:
                # A later prompt has one token for the end of this prompt and the start of this answer.
                text, ids = None, self._ids(turn.answer, "\n")
            samples[-1].append(_with_mask(ids, True))
            self._stops.update(ids[-1:] if stop else [])
            if turn.after:
                samples[-1].append(_with_mask(self._ids(turn.after, stop), prompts))
        return samples

    def _first_prompt(self, turn: Turn, prompts: bool, repeated: bool) -> Tokens:
        ids = self._call(turn.prompt)
        if not prompts or not repeated:
            return _with_mask(ids, prompts)
        # An earlier sample has trained the messages up to its answer.
        start = turn.prompt.rfind(turn.news.strip())
        old = len(self._call(turn.prompt[:start])) if start >= 0 else len(ids)
        return _with_mask(ids, np.arange(len(ids)) >= old)


def _with_mask(ids: list[int], trained: bool | list[bool] | npt.NDArray[np.bool_]) -> Tokens:
    tokens = np.asarray(ids, np.int32)
    return np.where(trained, tokens, ~tokens)
