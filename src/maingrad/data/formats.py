"""Parses a record into an example: text, a conversation, a prompt and completion, or token ids."""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from maingrad.data import jsons
from maingrad.data.options import DataOptions
from maingrad.data.records import brief, field_name

Message = dict[str, Any]
_MAX_MESSAGES = 1000
# Python's parser takes hundreds of times a literal's size in memory.
_LONGEST_LITERAL = 1 << 20
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_PIECE = 1 << 16
# Where tokenizers split anyway: before the space that starts a word, else before a line break.
_CUTS = [re.compile(cut, re.S) for cut in (r".*\S(?= \w)", r".*\w(?=\n)", r".*\w(?=[^\w<>|])")]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}


class BadRecord(ValueError):
    """Gives the cause. The caller adds the file and line."""


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one. `before` is the end of the previous piece, if there is one."""

    text: str
    before: str = ""
    last: bool = True


@dataclass(frozen=True)
class Chat:
    """`trained` says for each message whether its tokens are targets."""

    messages: list[Message]
    trained: list[bool]
    tools: list[Any] | None = None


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


Example = Text | Chat | Completion | Pretokenized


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

    def __init__(self, options: DataOptions) -> None:
        self._as_chat = options.apply_chat_template
        text, messages = options.dataset_text_field, options.dataset_messages_field
        pair = options.dataset_prompt_field, options.dataset_completion_field
        table: list[tuple[str, tuple[str, ...], tuple[str | None, ...], Callable[..., Example]]] = [
            ("input_ids", ("input_ids",), (None,), _pretokenized),
            ("messages", ("messages",), (messages,), _conversation),
            ("sharegpt", ("conversations",), (messages,), _conversation),
            ("sharegpt", ("conversation",), (messages,), _conversation),
            ("prompt_completion", ("prompt", "completion"), pair, self._prompt_completion),
            ("alpaca", ("instruction", "output"), pair, self._alpaca),
            ("alpaca", ("instruction", "response"), pair, self._alpaca),
            ("src_tgt", ("src", "tgt"), pair, self._src_tgt),
            ("text", ("text",), (text,), lambda fields, name: Text(_string(fields[name], name))),
        ]
        # Naming a field rules out the formats that do not use it.
        named = bool(text or messages or any(pair))
        self._table = [
            (form, [field_name(new or old) for old, new in zip(usual, given, strict=True)], read)
            for form, usual, given, read in table
            if options.record_format in ("auto", form) and (any(given) or not named)
        ]

    def knows(self, names: Collection[str]) -> bool:
        return any(all(name in names for name in needed) for _, needed, _ in self._table)

    def read(self, fields: dict[str, Any]) -> tuple[str, Example]:
        """The name of the record's format, and its example."""
        fitting = [row for row in self._table if all(name in fields for name in row[1])]
        if not fitting:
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
        return form, read(fields, *needed)

    def _prompt_completion(self, fields: dict[str, Any], prompt: str, completion: str) -> Example:
        before, after = _messages_or_text(fields[prompt]), _messages_or_text(fields[completion])
        if isinstance(before, list) or isinstance(after, list):
            answer = _turns(after, completion, "assistant")
            chat = _chat(_turns(before, prompt, "user") + answer, fields)
            untrained = len(chat.messages) - len(answer)
            return Chat(chat.messages, [False] * untrained + chat.trained[untrained:], chat.tools)
        pair = _string(before, prompt), _string(after, completion)
        return self._dialogue([pair], fields, usually_chat=False)

    def _alpaca(self, fields: dict[str, Any], instruction: str, output: str) -> Example:
        parts = [_string(fields[instruction], instruction)]
        parts += [
            _string(fields[name], name)
            for name in ("input", "context")
            if name not in (instruction, output) and fields.get(name) is not None
        ]
        history = _list(fields.get("history") or [], "history")
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise BadRecord(f'"history" must be a list of [prompt, answer] pairs, not {brief(history)}')
        pairs = [(_string(prompt, "history"), _string(answer, "history")) for prompt, answer in history]
        pairs.append(("\n\n".join(part for part in parts if part.strip()), _string(fields[output], output)))
        return self._dialogue(pairs, fields, usually_chat=True)

    def _src_tgt(self, fields: dict[str, Any], src: str, tgt: str) -> Example:
        prompts, answers = _strings(fields[src], src), _strings(fields[tgt], tgt)
        if len(prompts) != len(answers):
            raise BadRecord(f"{brief(src)} has {len(prompts)} turn(s), but {brief(tgt)} has {len(answers)}")
        if isinstance(context := fields.get("context"), dict):
            fields = context | fields
        return self._dialogue(list(zip(prompts, answers, strict=True)), fields, usually_chat=True)

    def _dialogue(self, pairs: list[tuple[str, str]], fields: dict[str, Any], usually_chat: bool) -> Example:
        if self._as_chat or (self._as_chat is None and (usually_chat or fields.get("system"))):
            turns = [
                {"role": role, "content": text}
                for pair in pairs
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
            return _chat(turns, fields)
        if len(pairs) != 1 or fields.get("system"):
            raise BadRecord("several turns or a system prompt need the chat template, which is turned off")
        return Completion(*pairs[0])


def _string(value: object, name: str) -> str:
    # A float is refused, because parsing has lost how it was written (1.10).
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{brief(name)} must be a string, not {brief(value)}")
    return value


def _strings(value: object, name: str) -> list[str]:
    return [_string(item, name) for item in (value if isinstance(value, list) else [value])]


def _parsed(value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON, or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    try:
        return jsons.parse(value)
    except ValueError as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if len(value) <= _LONGEST_LITERAL:
                return jsons.parse(jsons.dumps(ast.literal_eval(value.strip())))
        raise BadRecord(f"{brief(name)} is not valid JSON ({error}): {brief(value)}") from None


def _list(value: Any, name: str) -> list[Any]:
    parsed = _parsed(value, name)
    if not isinstance(parsed, list):
        raise BadRecord(f"{brief(name)} must be a list, not {brief(value)}")
    return parsed


def _messages_or_text(value: Any) -> Any:
    """Parse a string that holds a list of messages. Any other JSON stays text, for the model to learn."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        with suppress(BadRecord):
            turns = _list(value, "")
            for turn in turns:
                with suppress(BadRecord):
                    _message(turn)
                    return turns
    return value


def _turns(value: Any, name: str, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": _string(value, name)}]


def _conversation(fields: dict[str, Any], name: str) -> Chat:
    return _chat(_list(fields[name], name) if fields[name] != "" else [], fields)


def _chat(turns: list[Any], fields: dict[str, Any]) -> Chat:
    if len(turns) > _MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(turns):,} messages; the limit is {_MAX_MESSAGES:,}")
    messages, trained = [], []
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn)
        except BadRecord as error:
            raise BadRecord(f"message {number}: {error}") from None
        # OpenAI's way to leave an answer out of the loss.
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise BadRecord(f'message {number}: "weight" must be 0 or 1, not {brief(weight)}')
        has_content = bool(message["content"].strip() or message.get("tool_calls"))
        messages.append(message)
        trained.append(message["role"] == "assistant" and has_content and weight == 1)
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": _string(fields["system"], "system")})
        trained.insert(0, False)
    tools = _list(fields.get("tools") or fields.get("functions") or [], "tools")
    return Chat(messages, trained, [_tool(tool) for tool in tools] or None)


def _tool(tool: Any) -> dict[str, Any]:
    parsed = _parsed(tool, "tools")
    if not isinstance(parsed, dict):
        raise BadRecord(f'each of "tools" must be an object, not {brief(tool)}')
    return parsed if "function" in parsed else {"type": "function", "function": parsed}


def _message(turn: Any) -> Message:
    """One message as chat templates expect it, from OpenAI's or ShareGPT's format."""
    if not isinstance(turn, dict):
        raise BadRecord(f'expected an object with "role" and "content", not {brief(turn)}')
    message = {field_name(name): value for name, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    role = _ROLES.get(field_name(speaker)) if isinstance(speaker, str) else None
    if role is None:
        raise BadRecord(f"the role must be system, user, assistant or tool, not {brief(speaker)}")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if field_name(speaker) == "function_call":
        content, calls = "", content
    if calls:
        calls = _parsed(calls, "tool_calls")
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise BadRecord(f'its "content" is missing or null: {brief(turn)}')
    return {"role": role, "content": _content(content, role), **message}


def _content(content: Any, role: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if other := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
            raise BadRecord(f"only text is read, but the content has a part of type {brief(other[0])}")
        return "".join(part["text"] for part in content)
    if role == "tool" and not isinstance(content, str):
        return jsons.dumps(content)
    return "" if content is None else _string(content, "content")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f'a tool call needs a function with a "name", but is {brief(call)}')
    # OpenAI writes the arguments as a string; templates would quote that a second time.
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, "arguments")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _pretokenized(fields: dict[str, Any], name: str) -> Pretokenized:
    columns = {
        key: _list(fields[key], key)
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
        counted = positions_of(_list(fields["seq_lengths"], "seq_lengths"), len(positions))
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
