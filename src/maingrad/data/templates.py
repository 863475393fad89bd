"""Chooses and renders a chat template, and rewrites a chat into the forms that the template can write."""

from collections.abc import Iterator
from datetime import datetime
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from maingrad.data import jsons
from maingrad.data.formats import BadRecord, Chat, Message
from maingrad.data.notes import Note
from maingrad.errors import MaingradError

# Put in a message, to see where and whether the template writes it.
MARK = "maingrad0mark"
QUESTION = {"role": "user", "content": "?"}
RESULT = {"role": "tool", "content": "?", "name": "f", "tool_call_id": "123456789"}
TRY_PLAIN = "Try --chat_template plain"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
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
_THINKING = "".join(
    f"{{%- set {switch} = {switch} | default(true) -%}}" for switch in ("enable_thinking", "thinking")
)
_MESSAGE = r"""
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {%- set shown = {'name': function.name, 'arguments': function.arguments} %}
        {{- '<tool_call>' + shown | tojson + '</tool_call>' }}
    {%- endfor %}
""".strip("\n")
_PLAIN = r"""
{%- if tools %}{{ '### Tools\n' }}{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + '\n' }}
MESSAGE
    {{- eos_token if message.role == 'assistant' else '' }}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}
"""
_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
MESSAGE
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""
_BUILT_IN = {"plain": _PLAIN, "chatml": _CHATML}


def markers(choice: str | None) -> list[str]:
    """The special tokens that a built-in template needs."""
    return ["<|im_start|>", "<|im_end|>"] * (choice == "chatml")


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def choose_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> Any:
    """The Jinja text; or, where the tokenizer has several, its mapping of them."""
    own = tokenizer.chat_template
    if choice in (None, "own") and own:
        return own
    if choice == "own":
        raise MaingradError(
            "the tokenizer has no chat template. Give --chat_template chatml, or a Jinja file"
        )
    if missing := [token for token in markers(choice) if token not in tokenizer.get_added_vocab()]:
        raise MaingradError(
            f"chat_template={choice} needs special tokens that the tokenizer lacks. "
            f"Call tokenizer.add_tokens({missing}, special_tokens=True), and resize the embeddings"
        )
    if choice is None or choice in _BUILT_IN:
        text = _BUILT_IN[choice or "plain"].strip().replace("MESSAGE", _MESSAGE)
        return "{{- bos_token }}" * adds_bos(tokenizer) + text
    if isinstance(own, dict) and choice in own:
        return own[choice]
    if choice == "thinking" and isinstance(own, str):
        return own if own.startswith(_THINKING) else _THINKING + own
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
            f"chat_template must be a Jinja file, plain, chatml or thinking. Reading {choice}: {cause}"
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


def calling(*names: str, **fields: Any) -> Message:
    """An answer that calls these functions."""
    # Mistral's template wants an id of nine characters.
    calls = [
        {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": jsons.dumps(call["function"]["arguments"])}}


class Template:
    """A chat template. Probe renderings show which parts of a chat it writes, and in which form."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Any) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.knows_think_tags = "think>" in str(template)
        self.has_thinking_switch = "enable_thinking" in str(template) and _THINKING not in str(template)
        answer = {"role": "assistant", "content": MARK}
        self._takes_parts = self._takes_strings = self._calls_stand_alone = False
        if not self._shows(QUESTION, answer):
            # A vision model's template.
            self._takes_parts = True
            self._takes_parts = self._shows(QUESTION, answer)
        _, shown_answer, closing = self.render([QUESTION, answer]).rpartition(MARK)
        if not shown_answer:
            raise BadRecord(f"the chat template leaves out the assistant's text. {TRY_PLAIN}")

        # DeepSeek's take a call's arguments only as a string, and some of them only where content is None.
        for spelling in product((False, True), repeat=2):
            self._calls_stand_alone, self._takes_strings = spelling
            if self._shows(QUESTION, calling(MARK, content="?")):
                break
        else:
            self._calls_stand_alone = self._takes_strings = False
        self._shows_calls = self._shows(QUESTION, calling(MARK))
        self._shows_several_calls = self._shows(QUESTION, several := calling("f", "g", MARK))
        if self._shows_calls and self._shows_several_calls and closing.strip():
            # DeepSeek-V3's first template ends the turn after the second call, and then goes on.
            one, three = (self.render([QUESTION, m]).partition(MARK)[0] for m in (calling(MARK), several))
            self._shows_several_calls = three.count(closing.strip()) <= one.count(closing.strip())
        self._shows_results = self._shows(QUESTION, calling("f"), RESULT | {"content": MARK})
        self._shows_system = self._shows({"role": "system", "content": MARK}, QUESTION)
        schema = {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        self._shows_tools = self._shows(QUESTION, tools=[{"type": "function", "function": schema}])
        answers = (answer | {"content": "?"}, calling("f"))
        shown = (key for key in REASONING_KEYS for m in answers if self._shows(QUESTION, m | {key: MARK}))
        self.reasoning_key = next(shown, None)
        # gpt-oss has one place for a call's reasoning and its text, and refuses to get both.
        both = calling(MARK, content="?") | {self.reasoning_key or "": "?"}
        self._takes_text_and_reasoning = self._shows(QUESTION, both)

    def _shows(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return MARK in self.render(list(messages), tools)
        except BadRecord:
            return False

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        template = self._template
        if isinstance(template, dict):
            template = template.get("tool_use" if tools and "tool_use" in template else "default")
        if template and "strftime_now" in template:
            template = _FIXED_CLOCK + template
        if self._takes_parts or self._takes_strings or self._calls_stand_alone:
            messages = [self._spelled(message) for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template fails ({error}). {TRY_PLAIN}") from None
        return str(text)

    def _spelled(self, message: Message) -> Message:
        message = dict(message)
        if self._takes_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message and self._takes_strings:
            message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
        if "tool_calls" in message and self._calls_stand_alone:
            message["content"] = None
        return message

    def adapted(self, chat: Chat, note: Note) -> Chat:
        """The chat, with whatever this template would drop or refuse moved to where it is written."""
        turns = [(dict(message), on) for message, on in zip(chat.messages, chat.trained, strict=True)]
        several = any(len(message.get("tool_calls", ())) > 1 for message in chat.messages)
        if several and self._shows_calls and not self._shows_several_calls:
            turns = list(_one_call_a_turn(turns))
            note("the chat template has one call in a turn: each gets its own turn, before its result")
        messages: list[Message] = []
        trained: list[bool] = []
        after_result = False
        for message, on in turns:
            if message["role"] == "assistant":
                self._adapt_answer(message, note)
            result = message["role"] == "tool" and not self._shows_results
            if result:
                message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
                note("the chat template has no tool role: results are user turns")
            # Many templates insist that the roles alternate.
            if (result or after_result) and messages and message["role"] == messages[-1]["role"] == "user":
                messages[-1]["content"] += "\n" + message["content"]
            else:
                messages.append(message)
                trained.append(on)
            after_result = result
        tools = chat.tools
        if tools and not self._shows_tools:
            if messages[0]["role"] != "system":
                messages, trained = [{"role": "system", "content": ""}, *messages], [False, *trained]
            listed = "\n".join(["<tools>", *map(jsons.dumps, tools), "</tools>"])
            messages[0]["content"], tools = f"{messages[0]['content']}\n\n{listed}".lstrip(), None
            note("the chat template has no list of tools: it ends the system prompt")
        if [message["role"] for message in messages[:2]] == ["system", "user"] and not self._shows_system:
            messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages, trained = messages[1:], trained[1:]
            note("the chat template has no system role: that prompt opens the first user turn")
        return Chat(messages, trained, tools)

    def _adapt_answer(self, message: Message, note: Note) -> None:
        given = next((key for key in REASONING_KEYS if message.get(key)), None)
        if given and self.reasoning_key:
            message[self.reasoning_key] = message.pop(given)
        if "tool_calls" not in message:
            return
        if not self._shows_calls:
            calls = [
                f"<tool_call>{jsons.dumps(c['function'])}</tool_call>" for c in message.pop("tool_calls")
            ]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            note("the chat template has no tool calls: they are written as <tool_call> text")
        elif given and self.reasoning_key and message["content"] and not self._takes_text_and_reasoning:
            message[self.reasoning_key] = f"{message[self.reasoning_key]}\n\n{message['content']}"
            message["content"] = ""
            note("the chat template has no text beside a call's reasoning: it ends the reasoning")


def _one_call_a_turn(turns: list[tuple[Message, bool]]) -> Iterator[tuple[Message, bool]]:
    at = 0
    while at < len(turns):
        (message, trained), at = turns[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message, trained
            continue
        results = list(takewhile(lambda turn: turn[0]["role"] == "tool", turns[at:]))
        at += len(results)
        for call in calls:
            yield message | {"tool_calls": [call]}, trained
            message = {"role": "assistant", "content": ""}
            if results:
                ids = [result.get("tool_call_id") for result, _ in results]
                yield results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0)
        yield from results
