"""Parses a record into an example: text, a conversation, a prompt and completion, or token ids."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from maingrad.data.conversations import HOLDS_MEDIA, MEDIA, chat_of, labels_of, messages_of
from maingrad.data.conversations import Chat as Chat
from maingrad.data.conversations import Message as Message
from maingrad.data.options import DataOptions
from maingrad.data.records import brief, field_name
from maingrad.data.values import BadRecord as BadRecord
from maingrad.data.values import as_list, as_string, as_switch, is_filled

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_PIECE = 1 << 16
# Where tokenizers split anyway: before the space that starts a word, else before a line break.
_CUTS = [re.compile(cut, re.S) for cut in (r".*\S(?= \w)", r".*\w(?=\n)", r".*\w(?=[^\w<>|])")]

# In the formats of TRL, LLaMA-Factory, ms-swift, PaddleFormers and OpenAI.
_PREFERENCES = (
    *("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    *("chosen", "chosen_response", "chosen_messages", "preferred_output"),
)
_RANKS = "ranks answers, for preference training (DPO, with --objective dpo)"
VERDICTS = ("label", "kto_tag")
_OTHER_TASKS = {
    **dict.fromkeys(_PREFERENCES, _RANKS),
    "sort": "ranks answers, for preference training (DPO), which reads them as chosen and rejected",
    **dict.fromkeys(VERDICTS, "is false or 0, which marks a bad answer, for KTO (--objective kto)"),
    **dict.fromkeys(MEDIA, HOLDS_MEDIA),
    "chat_template_kwargs": "holds variables for the chat template",
}


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one. `before` is the end of the previous piece, if there is one."""

    text: str
    before: str = ""
    last: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Pretokenized:
    """`lengths` has one entry for each document: several if the record was packed."""

    ids: list[int]
    trained: list[bool] | None
    lengths: list[int]


@dataclass(frozen=True)
class Ranked:
    """The answers of a preference record, each with its prompt."""

    answers: list[Chat | Completion]
    desirable: list[bool]


Example = Text | Chat | Completion | Pretokenized | Ranked


def pieces_of(blocks: Iterable[str]) -> Iterator[Text]:
    """One document in pieces, because a tokenizer takes a hundred times its input's size in memory."""
    text, before = "", ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > _PIECE:
            cuts = (cut.match(text, at + _PIECE // 2, at + _PIECE) for cut in _CUTS)
            end = next((cut.end() for cut in cuts if cut), at + _PIECE)
            yield Text(text[at:end], before, last=False)
            before, at = text[end - 64 : end], end
        text = text[at:]
    yield Text(text, before)


class Formats:
    """Recognises each record by its fields. Of several formats that fit, the first in the table wins."""

    def __init__(self, options: DataOptions, notes: list[str]) -> None:
        self._options, self._notes = options, notes
        text, messages = options.dataset_text_field, options.dataset_messages_field
        pair = options.dataset_prompt_field, options.dataset_completion_field
        table: list[tuple[str, tuple[str, ...], tuple[str | None, ...], Callable[..., Example]]] = [
            ("input_ids", ("input_ids",), (None,), _pretokenized),
            ("messages", ("messages",), (messages,), self._conversation),
            ("sharegpt", ("conversations",), (messages,), self._conversation),
            ("sharegpt", ("conversation",), (messages,), self._conversation),
            ("prompt_completion", ("prompt", "completion"), pair, self._prompt_completion),
            ("alpaca", ("instruction", "output"), pair, self._alpaca),
            ("alpaca", ("instruction", "response"), pair, self._alpaca),
            ("src_tgt", ("src", "tgt"), pair, self._src_tgt),
            ("text", ("text",), (text,), lambda fields, name: Text(as_string(fields[name], name))),
        ]
        if options.record_format == "trl":
            table.sort(key=lambda row: row[0] in ("alpaca", "src_tgt"))
        # Naming a field rules out the formats that do not use it.
        named = bool(text or messages or any(pair))
        self._table = [
            (form, [field_name(new or old) for old, new in zip(usual, given, strict=True)], read)
            for form, usual, given, read in table
            if (options.detects or options.record_format == form) and (any(given) or not named)
        ]

    def knows(self, names: Collection[str]) -> bool:
        return any(all(name in names for name in needed) for _, needed, _ in self._table)

    def read(self, fields: dict[str, Any]) -> tuple[str, Example]:
        """The name of the record's format, and its example."""
        fitting = [row for row in self._table if all(name in fields for name in row[1])]
        if not fitting:
            for name in filter(fields.get, _PREFERENCES):
                raise BadRecord(
                    f"{brief(name)} {_RANKS}, and this run has no use for it. To train on the better answers "
                    "alone, name their field with --dataset_messages_field or --dataset_completion_field"
                )
            for _, needed, _ in self._table:
                if len(missing := [name for name in needed if name not in fields]) < len(needed):
                    raise BadRecord(
                        f"no {brief(missing[0])} field; its fields are {brief(list(fields))}. If it has "
                        "another name, give --dataset_prompt_field and --dataset_completion_field"
                    )
            wanted = dict.fromkeys(" + ".join(needed) for _, needed, _ in self._table)
            raise BadRecord(
                f"its fields are {brief(list(fields))}, but a record needs {' or '.join(wanted)}. Name the "
                "fields with --dataset_text_field, --dataset_messages_field, or --dataset_prompt_field and "
                "--dataset_completion_field; for a table, see --header_line and --column_names"
            )
        # A table of mixed records leaves the other formats' columns empty.
        filled = (row for row in fitting if any(fields[name] not in (None, "") for name in row[1]))
        form, needed, read = next(filled, fitting[0])
        # Beside a plain text or token ids, other tasks' fields are only metadata.
        if form not in ("text", "input_ids"):
            self.check_unused(fields, form, needed)
        return form, read(fields, *needed)

    def check_unused(self, fields: dict[str, Any], form: str, needed: list[str]) -> None:
        for name in _other_tasks(fields, needed):
            if self._options.detects:
                raise BadRecord(
                    f"{brief(name)} {_OTHER_TASKS[name]}, and this run has no use for it. To train on "
                    f"{brief(needed[-1])} regardless, give --record_format {form}"
                )
            if (note := f"the field {brief(name)} is passed over") not in self._notes:
                self._notes.append(note)

    def _conversation(self, fields: dict[str, Any], name: str) -> Chat:
        turns = as_list(fields[name], name) if fields[name] != "" else []
        if turns and all(isinstance(turn, dict) and {"human", "assistant"} <= turn.keys() for turn in turns):
            turns = _alternating([(turn["human"], turn["assistant"]) for turn in turns])
        return chat_of(turns, fields, self._options.assistant_only_loss is True)

    def _prompt_completion(self, fields: dict[str, Any], prompt: str, completion: str) -> Example:
        before, after = messages_or_text(fields[prompt]), messages_or_text(fields[completion])
        if isinstance(before, list) or isinstance(after, list):
            asked = _turns(before, prompt, "user")
            turns = asked + _turns([after] if isinstance(after, dict) else after, completion, "assistant")
            return chat_of(turns, fields, bool(self._options.assistant_only_loss), prompt=len(asked))
        pair = as_string(before, prompt), as_string(after, completion)
        return self._dialogue([pair], fields, usually_chat=False)

    def _alpaca(self, fields: dict[str, Any], instruction: str, output: str) -> Example:
        return self._dialogue(_alpaca_pairs(fields, instruction, output), fields, usually_chat=True)

    def _src_tgt(self, fields: dict[str, Any], src: str, tgt: str) -> Example:
        prompts, answers = _strings(fields[src], src), _strings(fields[tgt], tgt)
        if len(prompts) != len(answers):
            raise BadRecord(f"{brief(src)} has {len(prompts)} turn(s), but {brief(tgt)} has {len(answers)}")
        if isinstance(context := fields.get("context"), dict):
            fields = context | fields
        pairs = list(zip(prompts, answers, strict=True))
        if pairs and as_switch(fields.get("is_system")):
            fields = fields | {"system": pairs.pop(0)[0]}
        return self._dialogue(pairs, fields, usually_chat=True)

    def _dialogue(self, pairs: list[tuple[str, str]], fields: dict[str, Any], usually_chat: bool) -> Example:
        as_chat = self._options.apply_chat_template
        if as_chat or (as_chat is None and (usually_chat or fields.get("system"))):
            return chat_of(_alternating(pairs), fields, bool(self._options.assistant_only_loss))
        if len(pairs) != 1 or fields.get("system"):
            raise BadRecord("several turns or a system prompt need the chat template, which is turned off")
        [(prompt, answer)] = pairs
        return Completion(prompt, answer if all(labels_of(fields, 1)) else "")


def _alpaca_pairs(fields: dict[str, Any], instruction: str, output: str) -> list[tuple[str, str]]:
    parts = [as_string(fields[instruction], instruction)]
    parts += [
        as_string(fields[name], name)
        for name in ("input", "context")
        if name not in (instruction, output) and fields.get(name) is not None
    ]
    history = as_list(fields.get("history") or [], "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadRecord(f'"history" must be a list of [prompt, answer] pairs, not {brief(history)}')
    pairs = [(as_string(prompt, "history"), as_string(answer, "history")) for prompt, answer in history]
    pairs.append(("\n\n".join(part for part in parts if part.strip()), as_string(fields[output], output)))
    return pairs


def alpaca_prompt(fields: dict[str, Any], instruction: str) -> list[Message]:
    return _alternating(_alpaca_pairs(fields | {"output": ""}, instruction, "output"))[:-1]


def _other_tasks(fields: dict[str, Any], used: Collection[str]) -> list[str]:
    """The fields that change a record's meaning, and that training on the `used` ones would ignore."""
    unused = (_OTHER_TASKS.keys() & fields.keys()).difference(used)
    # Whoever names one side of a preference pair means to leave out the other.
    if any(name in _PREFERENCES for name in used):
        unused.difference_update(_PREFERENCES)
    # PaddleFormers' `sort` ranks its `response`. Elsewhere it is any number.
    if not {"src", "response"} <= fields.keys():
        unused.discard("sort")
    return [
        name
        for name in sorted(unused)
        if (as_switch(fields[name]) is False if name in VERDICTS else is_filled(fields[name]))
    ]


def _strings(value: object, name: str) -> list[str]:
    return [as_string(item, name) for item in (value if isinstance(value, list) else [value])]


def messages_or_text(value: Any) -> Any:
    """Parse a string that holds a list of messages. Any other JSON stays text, for the model to learn."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        with suppress(BadRecord):
            turns = as_list(value, "")
            for turn in turns:
                with suppress(BadRecord):
                    messages_of(turn)
                    return turns
    return value


def _turns(value: Any, name: str, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": as_string(value, name)}]


def _alternating(pairs: list[tuple[Any, Any]]) -> list[Message]:
    roles = "user", "assistant"
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _pretokenized(fields: dict[str, Any], name: str) -> Pretokenized:
    columns = {
        key: as_list(fields[key], key)
        for key in (name, "labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids")
        if key == name or fields.get(key) is not None
    }
    ids = columns[name]
    for key, column in columns.items():
        if not set(map(type, column)) <= ({int} if key in (name, "labels") else {int, bool}):
            raise BadRecord(f"{brief(key)} must be a list of whole numbers, not {brief(column)}")
        if len(column) != len(ids):
            raise BadRecord(f"{brief(key)} has {len(column)} entries, but input_ids has {len(ids)}")
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise BadRecord(f"input_ids holds {min(ids) if min(ids) < 0 else max(ids)}, which is no token's id")
    masks = [columns[key] for key in ("completion_mask", "assistant_masks") if key in columns]
    if (labels := columns.get("labels")) is not None:
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise BadRecord('each of "labels" must be -100 or the token at the same place: do not shift them')
        masks.append([label != -100 for label in labels])
    kept = [at for at, real in enumerate(columns.get("attention_mask", [1] * len(ids))) if real]
    trained = [all(mask[at] for mask in masks) for at in kept]
    documents = _document_numbers(fields, columns.get("position_ids", range(len(ids))))
    starts = [0, *(n for n, (a, b) in enumerate(pairwise(kept), 1) if documents[a] != documents[b])]
    spans = list(pairwise([*starts, len(kept)]))
    whole = all(all(trained[start + 1 : end]) for start, end in spans)
    return Pretokenized(
        [ids[at] for at in kept], None if whole else trained, [end - start for start, end in spans]
    )


def _document_numbers(fields: dict[str, Any], positions: Sequence[int]) -> list[int]:
    """Each token's document. One starts where the positions jump, or where `seq_lengths` say."""
    if fields.get("seq_lengths") is None:
        counted: Sequence[int] = range(len(positions))
    else:
        counted = positions_of(as_list(fields["seq_lengths"], "seq_lengths"), len(positions))
    starts = (
        now - last != 1 or not at for (last, now), at in zip(pairwise(positions), counted[1:], strict=True)
    )
    return list(accumulate(starts, initial=0))


def positions_of(lengths: list[Any], total: int) -> list[int]:
    """Convert TRL's `seq_lengths` to `position_ids`."""
    if not all(type(length) is int and length >= 0 for length in lengths) or sum(lengths) != total:
        raise BadRecord(
            f'"seq_lengths" must be lengths that add up to the {total} of input_ids, not {brief(lengths)}'
        )
    return [at for length in lengths for at in range(length)]
