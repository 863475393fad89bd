"""The rule for chats: an answer is trained after its own generation prompt, through its stop token.

The prompt is what the template writes for the messages before the answer. The answer is what the template
adds for it as the last message, which is the form in which a model generates it.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase

from maingrad.data.formats import BadRecord, Chat, Message
from maingrad.data.notes import Note
from maingrad.data.templates import (
    MARK,
    QUESTION,
    REASONING_KEYS,
    RESULT,
    TRY_PLAIN,
    Template,
    calling,
    without_end,
)

_ANSWER = {"role": "assistant", "content": MARK}
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
# They give a chat its structure, and a template need not write them.
_NOT_TEXT = ("role", "type", "id", "tool_call_id")


@dataclass(frozen=True)
class Turn:
    """`answer` ends in `stop`. `after` is what the template writes after that, if the chat ends there.

    `news` is the text of the first message since the previous answer.
    """

    prompt: str
    news: str
    answer: str = ""
    stop: str = ""
    after: str = ""


def _shared(text: str, other: str) -> int:
    """The length of the common prefix, short of a tag in which the two differ."""
    at = bisect_left(range(len(other)), True, key=lambda at: not text.startswith(other[: at + 1]))
    tag = at < min(len(text), len(other)) and _OPEN_TAG.search(text, max(at - 64, 0), at)
    return tag.start() if tag else at


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in _NOT_TEXT])


def _written(part: str, text: str) -> bool:
    """Whether the text has this part, perhaps quoted or with other white space."""
    if part.strip() in text:
        return True
    quoted = json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part)
    text = "".join(text.split())
    return any("".join(form.split()) in text for form in (part, *(form[1:-1] for form in quoted)))


class Turns:
    """Gives the prompt and the answer of each trained turn. Probes show how the template ends a turn."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Any) -> None:
        self._template = Template(tokenizer, template)
        render, eos = self._template.render, str(tokenizer.eos_token or "")
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()} | {eos}
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

        question = [QUESTION | {"content": MARK}]
        self.opening, idle = (render(question, prompt=on).rpartition(MARK)[2] for on in (True, False))
        # What follows the last message is no part of its turn: an EOS (Phi-3), or a generation prompt that
        # the template writes unasked, after the token that ends the question.
        starts = [token.start() for token in self._token.finditer(idle)][1:] or [len(idle)]
        trailer = idle[starts[0] if idle == self.opening else _shared(idle, self.opening) :]
        closing = render([QUESTION, _ANSWER]).rpartition(MARK)[2]
        closers = list(self._token.finditer(closing.removesuffix(trailer)))
        if closers:
            stop = next((token for token in closers if token[0] == eos), closers[-1])
            self._after = closing[stop.end() :]
            self._missing_stops = stop[0], stop[0]
            self._stops = [eos, stop[0], self._call_stop()]
        else:
            # GLM closes no turn: the model stops by opening the next.
            self._after = trailer
            self._missing_stops = (
                self._next(_ANSWER, QUESTION) or eos,
                self._next(calling("f"), RESULT) or eos,
            )
            self._stops = [eos]
        self._stops = [stop for stop in self._stops if stop]
        prompt = render([QUESTION], prompt=True)
        self._usual = self._ended(self._answer(prompt, [QUESTION], _ANSWER, None), _ANSWER)

    def _probe(self, *messages: Message) -> str:
        chat = Chat([QUESTION, *messages], [False] * (len(messages) + 1))
        try:
            text = self._template.render(self._template.adapted(chat, lambda _: None).messages)
        except BadRecord:
            return ""
        return text.removesuffix(self._after).rstrip()

    def _call_stop(self) -> str:
        """The token that ends a turn of calls, unless it merely closes each call."""
        one = self._probe(calling("f"))
        last = "".join(token[0] for token in self._token.finditer(one) if token.end() == len(one))
        try:
            two = self._template.render([QUESTION, calling("f", "g")])
        except BadRecord:
            return last
        return last if two.count(last) <= one.count(last) else ""

    def _next(self, answer: Message, reply: Message) -> str:
        """The token that opens the reply, with the white space before it, if it directly follows."""
        end = self._probe(answer)[-len(MARK) :]
        rest = self._probe(answer, reply).rpartition(end)[2] if end else ""
        token = self._token.match(rest, len(rest) - len(rest.lstrip()))
        return rest[: token.end()] if token else ""

    def of(self, chat: Chat, note: Note) -> Iterator[Turn]:
        """A turn for each trained answer, then one without an answer if messages are left."""
        stripped = [
            message | {"content": without_end(message["content"], self._stops)}
            if message["role"] == "assistant"
            else message
            for message in chat.messages
        ]
        chat = self._template.adapted(Chat(stripped, chat.trained, chat.tools), note)
        messages, done = chat.messages, 0
        unseen = [("part of the list of tools", text) for text in _strings(chat.tools)]
        answers = [at for at, trained in enumerate(chat.trained) if trained]
        prompts = chain((self._prompt(messages[:at], chat.tools) for at in answers), [None])
        for at, (prompt, later) in zip(answers, pairwise(prompts), strict=True):
            message, history = messages[at], messages[:at]
            if prompt is None:
                note("an answer before the first question has no generation prompt, and is not trained")
                continue
            answer, stop, after = self._usual[0].replace(MARK, message["content"]), self._usual[1], ""
            # No rendering is needed where the next prompt shows a plain answer in its usual form.
            plain = len(message) == 2 and "think>" not in message["content"]
            if not (plain and later and later.startswith(prompt + answer)):
                answer, stop, after = self._ended(self._answer(prompt, history, message, chat.tools), message)
            for name in (call["function"]["name"] for call in message.get("tool_calls", ())):
                if not _written(name, answer):
                    raise BadRecord(f"the chat template leaves out the call of {name!r}. {TRY_PLAIN}")
            self._note_left_out(list(self._parts([message])), answer, note)
            unseen = [
                part for part in (*unseen, *self._parts(history[done:])) if not _written(part[1], prompt)
            ]
            yield Turn(prompt, messages[done]["content"], answer, stop, after * (at + 1 == len(messages)))
            done = at + 1
        text = ""
        if done < len(messages):
            text = self._template.render(messages, chat.tools)
            yield Turn(text, messages[done]["content"])
        self._note_left_out([*unseen, *self._parts(messages[done:])], text, note)

    def _prompt(self, history: list[Message], tools: Any) -> str | None:
        try:
            if not history:
                # transformers renders no empty chat, so the prompt is whatever precedes a first answer.
                return self._template.render([_ANSWER], tools).partition(MARK)[0]
            return self._template.render(history, tools, prompt=True)
        except BadRecord:
            if any(message["role"] == "user" for message in history):
                raise
            return None

    def _answer(self, prompt: str, history: list[Message], message: Message, tools: Any) -> str:
        """What the model must write after the prompt, up to the end of the template's text."""
        thought, reasoning, bare = self._without_reasoning(message)
        key, opening = self._template.reasoning_key, prompt[-64:].rstrip()
        if bare["content"] != message["content"] and not opening.endswith("think>"):
            # A template that copies the text, with its think tags, does so in later prompts too.
            continues, answer = self._continuation(prompt, history, message, tools)
            if continues and answer.lstrip().startswith(message["content"].strip()):
                return answer
        if key and reasoning:
            continues, answer = self._continuation(prompt, history, bare | {key: reasoning}, tools)
            if continues:
                return answer
        continues, answer = self._continuation(prompt, history, bare, tools)
        if key and not continues:
            # If the prompt opens a thought, the template shows how to close it.
            opens, marked = self._continuation(prompt, history, bare | {key: MARK}, tools)
            if opens and marked.lstrip().startswith(MARK):
                return marked.replace(MARK, reasoning, 1)
        if opening.endswith("<think>") and (reasoning or not _EMPTY_THOUGHT.match(answer)):
            # DeepSeek-R1's template opens a thought, and writes none.
            thought = thought.removeprefix("<think>") if reasoning else "</think>"
            return (thought.lstrip() if prompt[-1].isspace() else thought) + _EMPTY_THOUGHT.sub("", answer)
        if reasoning and self._template.knows_think_tags and not key and not opening.endswith("</think>"):
            return thought + _EMPTY_THOUGHT.sub("", answer)
        return answer

    def _without_reasoning(self, message: Message) -> tuple[str, str, Message]:
        """The reasoning between think tags, the reasoning alone, and the rest of the message."""
        reasoning = next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "").strip()
        thought = f"<think>\n{reasoning}\n</think>\n\n"
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        inline, closed, rest = message["content"].partition("</think>")
        if closed and not reasoning and self._template.knows_think_tags:
            inline, bare["content"] = inline.lstrip().removeprefix("<think>"), rest.lstrip()
            reasoning = inline.strip()
            thought = f"<think>{inline}</think>{rest.removesuffix(bare['content'])}"
        return thought, reasoning, bare

    def _continuation(
        self, prompt: str, history: list[Message], message: Message, tools: Any
    ) -> tuple[bool, str]:
        """Whether the template writes the message after all of the generation prompt, and what it adds."""
        text = self._template.render([*history, message], tools)
        if history and not text.startswith(prompt):
            # Earlier text may differ too, as where the system prompt moves. So compare from the last text
            # that is written. Its start and end stay, because templates look there for <tool_response>.
            said = (at for at in reversed(range(len(history))) if history[at]["content"].strip())
            written = (at for at in said if _written(history[at]["content"], prompt))
            last = next(written, len(history) - 1)
            history, content = list(history), history[last]["content"]
            middle = len(content) // 2
            history[last] = history[last] | {"content": content[:middle] + MARK + content[middle:]}
            _, before, prompt = self._template.render(history, tools, prompt=True).rpartition(MARK)
            whole = self._template.render([*history, message], tools)
            if not before or MARK not in whole:
                raise BadRecord(f"cannot find an answer in what the chat template writes. {TRY_PLAIN}")
            text = whole.partition(MARK)[2]
        at = len(prompt) if text.startswith(prompt) else _shared(prompt, text)
        return at == len(prompt), text[at:]

    def _ended(self, text: str, message: Message) -> tuple[str, str, str]:
        """The answer through its stop token, that token, and what follows."""
        answer = text.removesuffix(self._after).rstrip()
        if stop := next((stop for stop in self._stops if answer.endswith(stop)), None):
            return answer, stop, text[len(answer) :]
        stop = self._missing_stops["tool_calls" in message]
        return answer + stop, stop.lstrip(), ""

    def _parts(self, messages: list[Message]) -> Iterator[tuple[str, str]]:
        """Each text in the messages, with its name for the user."""
        for message in messages:
            role = message["role"]
            if role == "assistant":
                _, reasoning, message = self._without_reasoning(message)
                yield "reasoning", reasoning
            for key, value in message.items():
                if key not in _NOT_TEXT:
                    yield from ((f"the {role}'s {key}", text) for text in _strings(value))

    def _note_left_out(self, parts: list[tuple[str, str]], text: str, note: Note) -> None:
        for name, part in parts:
            if not _written(part, text):
                hint = name == "reasoning" and self._template.has_thinking_switch
                note(f"the chat template leaves out {name}" + "; try --chat_template thinking" * hint, part)
