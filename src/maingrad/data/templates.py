"""Renders a conversation with a chat template, and finds the assistant's turns in the text.

Few templates have `{% generation %}` tags. So the conversation is rendered again with a sentinel in place of
an answer, and the span in which the two texts differ is that answer.
"""

import re
from bisect import bisect_left
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from maingrad.data import jsons
from maingrad.data.formats import BadRecord, Chat, Message
from maingrad.errors import MaingradError

Span = tuple[int, int]

_SENTINEL = "\ue000maingrad\ue001"
_ANSWER = {"role": "assistant", "content": _SENTINEL}
_TRY_PLAIN = "Try --chat_template plain"
_QUESTION = {"role": "user", "content": "?"}
# OpenAI's older files end each completion with it, whatever the model.
_LEGACY_EOS = "<|endoftext|>"
# With the real date, a resumed run would get other tokens. A macro, because transformers hands a
# template only plain data, never a function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{{ '' if loop.first else '%' }}{{ part"
    + "".join(
        f" | replace('%{code}', '{datetime(2024, 7, 26).strftime('%' + code)}')"
        for code in (*"aAbBcCdDeFGhHIjmMprRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I", "-M")
    )
    + " }}{% endfor %}{% endmacro %}\n"
)
_PLAIN = r"""
{%- if tools %}{{ '### Tools\n' }}{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {%- set shown = {'name': function.name, 'arguments': function.arguments} %}
        {{- '<tool_call>' + shown | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '' }}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}
""".strip()


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def choose_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> Any:
    """The Jinja text; or, where the tokenizer has several, its mapping of them."""
    own = tokenizer.chat_template
    if choice is None and own:
        return own
    if choice is None or choice == "plain":
        return "{{- bos_token }}" * adds_bos(tokenizer) + _PLAIN
    if isinstance(own, dict) and choice in own:
        return own[choice]
    if "{{" in choice or "{%" in choice:
        return choice
    try:
        text = Path(choice).read_text(encoding="utf-8-sig")
        if choice.lower().endswith(".json"):
            config = jsons.parse(text)
            text = config.get("chat_template") if isinstance(config, dict) else None  # type: ignore[assignment]
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaingradError(
            f"chat_template must be a Jinja file, or plain. Reading {choice}: {cause}"
        ) from None
    if not isinstance(text, str) or "{{" not in text:
        raise MaingradError(f"chat_template: {choice} holds no Jinja template")
    return text


def without_end(answer: str, ends: list[str]) -> str:
    """Strip trailing stop tokens from an answer that is about to get one."""
    ends, length = [*ends, _LEGACY_EOS], len(answer)
    while True:
        at = length
        while at and answer[at - 1].isspace():
            at -= 1
        end = next((end for end in ends if answer.endswith(end, 0, at)), None)
        if end is None:
            return answer[:length]
        length = at - len(end)


def _common_prefix(text: str, other: str) -> int:
    return bisect_left(range(len(other)), True, key=lambda at: not text.startswith(other[: at + 1]))


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": jsons.dumps(call["function"]["arguments"])}}


class Template:
    """A chat template. Probe renderings show what it supports; `notes` lists what was rewritten for it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Any) -> None:
        self.notes: set[str] = set()
        self._tokenizer, self._template = tokenizer, template
        self._eos = str(tokenizer.eos_token or "")
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()} | {self._eos}
        self._specials = sorted((token for token in added if token.strip()), key=len, reverse=True)
        _, found, after = self._render([_QUESTION, _ANSWER]).partition(_SENTINEL)
        if not found:
            raise BadRecord(f"the chat template leaves out the assistant's text. {_TRY_PLAIN}")
        self._stop = re.compile(rf"\s*({'|'.join(map(re.escape, self._specials)) or '(?!)'})")
        stop = self._stop.match(after)
        self._ends = [end for end in (self._eos, stop and stop[1]) if end]
        self._closing = after.rstrip()
        self._longest_special = max(map(len, self._specials), default=0)

        def call(name: str, arguments: Any) -> Message:
            # Mistral's template wants an id of nine characters.
            function = {"name": name, "arguments": arguments}
            calls = [{"id": "123456789", "type": "function", "function": function}]
            return {"role": "assistant", "content": "", "tool_calls": calls}

        result = {"role": "tool", "content": "maingrad", "name": "f", "tool_call_id": "123456789"}
        schema = {"name": "maingrad", "description": "", "parameters": {"type": "object", "properties": {}}}
        self._shows_system = self._shows([{"role": "system", "content": "maingrad"}, _QUESTION])
        # Most take a call's arguments as an object; DeepSeek's only as a string.
        self._takes_objects = self._shows([_QUESTION, call("maingrad", {})])
        self._shows_calls = self._takes_objects or self._shows([_QUESTION, call("maingrad", "{}")])
        self._shows_results = self._shows([_QUESTION, call("f", {} if self._takes_objects else "{}"), result])
        self._shows_tools = self._shows([_QUESTION], [{"type": "function", "function": schema}])

    def _shows(self, messages: list[Message], tools: list[Any] | None = None) -> bool:
        try:
            return "maingrad" in self._render(messages, tools)
        except BadRecord:
            return False

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        template = self._template
        if isinstance(template, dict):
            template = template.get("tool_use" if tools and "tool_use" in template else "default")
        if template and "strftime_now" in template:
            template = _FIXED_CLOCK + template
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template fails ({error}). {_TRY_PLAIN}") from None
        return str(text)

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the characters of each trained turn with its stop token."""
        messages, trained, tools = self._adapted(chat)
        text = self._render(messages, tools)
        turns = [at for at, wanted in enumerate(trained) if wanted]
        if not turns:
            return text, []
        if bodies := self._verbatim(text, messages, tools, turns):
            # The last turn may start with text that the generation prompt lacks: Qwen3's empty <think>.
            bodies[-1] = self._start(text, messages, tools, turns[-1], bodies[-1][0]), bodies[-1][1]
        else:
            bodies = [self._differing(text, messages, tools, turn) for turn in turns]
        spans = [(start, self._end(text, end)) for start, end in bodies]
        for turn, (start, end) in zip(turns, spans, strict=True):
            self._check_kept(messages[turn], text[start:end])
        start, end = spans[-1]
        stopped = text.endswith(tuple(self._specials), 0, end)
        if not stopped and not text[end:].strip():
            text, spans[-1] = text[:end] + self._eos, (start, end + len(self._eos))
        return text, spans

    def _check_kept(self, message: Message, written: str) -> None:
        for name in (call["function"]["name"] for call in message.get("tool_calls", ())):
            if name not in written:
                raise BadRecord(f"the chat template leaves out the call of {name!r}. {_TRY_PLAIN}")
        if str(message.get("reasoning_content", "")).strip() not in written:
            self.notes.add("the chat template leaves out some reasoning_content")

    def _verbatim(self, text: str, messages: list[Message], tools: Any, turns: list[int]) -> list[Span]:
        """Fast path: all spans from one more rendering, if the template copies answers verbatim. Else []."""
        if any("tool_calls" in messages[turn] for turn in turns):
            return []
        chosen = set(turns)
        marked = [_ANSWER if at in chosen else message for at, message in enumerate(messages)]
        between = self._render(marked, tools).split(_SENTINEL)
        if len(between) != len(turns) + 1 or not text.startswith(between[0]):
            return []
        spans, at = [], len(between[0])
        for turn, after in zip(turns, between[1:], strict=True):
            answer = messages[turn]["content"]
            body = next(
                (body for body in (answer, answer.strip()) if text.startswith(body + after, at)), None
            )
            if body is None:
                return []
            spans.append((at, at + len(body)))
            at += len(body) + len(after)
        return spans if at == len(text) else []

    def _differing(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """Where the text differs from one that has the sentinel for this turn."""
        try:
            marked = self._render([*messages[:turn], _ANSWER, *messages[turn + 1 :]], tools)
            head, found, tail = marked.partition(_SENTINEL)
            start = _common_prefix(text, head)
            end = len(text) - _common_prefix(text[start:][::-1], tail[::-1])
        except BadRecord:
            # Some templates refuse a tool result that follows no call. Render prefixes instead.
            head = self._render(messages[:turn], tools, prompt=True)
            so_far = self._render(messages[: turn + 1], tools).rstrip()
            found = _SENTINEL if text.startswith(so_far) and text.startswith(head) else ""
            start, end = len(head), len(so_far) - 1
        if not found:
            raise BadRecord(
                f"cannot find message {turn + 1} in what the chat template writes. "
                f"{_TRY_PLAIN}, or --assistant_only_loss false"
            )
        if following := [message for message in messages[turn + 1 : turn + 2] if message["role"] == "tool"]:
            # Gemma 4 writes a tool's result inside the turn that called it, and only there.
            marked = self._render([*messages[: turn + 1], following[0] | {"content": _SENTINEL}], tools)
            if start < _common_prefix(text, marked) < end and _SENTINEL in marked:
                end = _common_prefix(text, self._render(messages[: turn + 1], tools).rstrip()) - 1
        return self._start(text, messages, tools, turn, start), end

    def _start(self, text: str, messages: list[Message], tools: Any, turn: int, start: int) -> int:
        """Where generation would begin, if that is before `start`."""
        try:
            prompt = self._render(messages[:turn], tools, prompt=True)
        except BadRecord:
            return start
        return min(start, len(prompt)) if text.startswith(prompt) else start

    def _end(self, text: str, end: int) -> int:
        """The end of the stop token. The span may end inside it: `<|eom_id|>` against `<|eot_id|>`."""
        if stop := self._stop.match(text, end):
            return stop.end()
        for at in range(end - 1, max(end - self._longest_special, 0), -1):
            if (stop := self._stop.match(text, at)) and stop.end() > end:
                return stop.end()
        return end + len(self._closing) * text.startswith(self._closing, end)

    def _adapted(self, chat: Chat) -> tuple[list[Message], list[bool], list[Any] | None]:
        """Move whatever this template would drop or refuse into the messages' content."""
        messages, trained, tools = [dict(message) for message in chat.messages], chat.trained, chat.tools
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = without_end(message["content"], self._ends)
            if "tool_calls" in message and not self._shows_calls:
                calls = [
                    f"<tool_call>{jsons.dumps(c['function'])}</tool_call>" for c in message.pop("tool_calls")
                ]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
                self.notes.add("the chat template has no tool calls: they are written as <tool_call> text")
            elif "tool_calls" in message and not self._takes_objects:
                message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
            if message["role"] == "tool" and not self._shows_results:
                message.update(role="user", content=f"<tool_response>{message['content']}</tool_response>")
                self.notes.add("the chat template has no tool role: results are user turns")
        if tools and not self._shows_tools:
            if messages[0]["role"] != "system":
                messages, trained = [{"role": "system", "content": ""}, *messages], [False, *trained]
            listed = "\n".join(["<tools>", *map(jsons.dumps, tools), "</tools>"])
            messages[0]["content"], tools = f"{messages[0]['content']}\n\n{listed}".lstrip(), None
            self.notes.add("the chat template has no list of tools: it ends the system prompt")
        if [message["role"] for message in messages[:2]] == ["system", "user"] and not self._shows_system:
            messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages, trained = messages[1:], trained[1:]
            self.notes.add("the chat template has no system role: that prompt opens the first user turn")
        return messages, trained, tools
