"""Turns each trainer's spelling of turns, calls and loss switches into the one that chat templates expect."""

import re
from dataclasses import dataclass
from typing import Any

from maingrad.data.records import brief, field_name
from maingrad.data.values import BadRecord, as_json, as_list, as_string, as_switch, is_filled, parsed

Message = dict[str, Any]
_MAX_MESSAGES = 1000

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# A turn's switch for its loss, in OpenAI's format and ms-swift's, which heed it in answers only.
_ANSWER_SWITCHES = ("weight", "loss", "loss_scale")
# And in LLaMA-Factory's and Axolotl's, which heed it in any turn.
_SWITCHES = (*_ANSWER_SWITCHES, "loss_weight", "train", "training")
MEDIA = ("image", "images", "image_info", "video", "videos", "video_info", "audio", "audios")
HOLDS_MEDIA = "holds media, for multimodal training"
# The types of a content's parts, in OpenAI's, Anthropic's and LLaMA-Factory's formats, and their fields.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("tool_call", "tool_use"), "tool_calls"),
    **dict.fromkeys((*MEDIA, "image_url", "video_url", "audio_url", "input_image", "input_audio")),
}
_CALL_FIELDS = ("name", "id", "type", "index")
_ARGUMENTS = re.compile(r"""["']arguments["'] ?:""")
_WITHIN_A_TURN = "switches the loss within a turn, but a turn is trained on whole"
_UNREAD = dict.fromkeys(MEDIA, HOLDS_MEDIA) | dict.fromkeys(
    ("train_detail", "training_detail"), _WITHIN_A_TURN
)


@dataclass(frozen=True)
class Chat:
    """`trained` says for each message whether its tokens are targets."""

    messages: list[Message]
    trained: list[bool]
    tools: list[Any] | None = None
    answers_only: bool = True


def chat_of(turns: list[Any], fields: dict[str, Any], answers_only: bool, prompt: int = 0) -> Chat:
    """`fields` may add a system prompt, tools and switches. The first `prompt` turns are not answers."""
    if len(turns) > _MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(turns):,} messages; the limit is {_MAX_MESSAGES:,}")
    messages: list[Message] = []
    wanted: list[bool] = []
    for number, turn in enumerate(turns, 1):
        try:
            for message in messages_of(turn):
                switch = _pop_switch(message, answers_only)
                _append(message, False if answers_only and number <= prompt else switch, messages, wanted)
        except BadRecord as error:
            raise BadRecord(f"message {number}: {error}") from None
    if fields.get("system"):
        system = as_string(fields["system"], "system")
        if not messages or messages[0]["role"] != "system":
            messages, wanted = [{"role": "system", "content": system}, *messages], [False, *wanted]
        elif system.strip() not in messages[0]["content"]:
            raise BadRecord('the "system" field and the first message give two system prompts. Keep one')
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [False] * len(messages)
    for at, label in zip(answers, labels_of(fields, len(answers)), strict=True):
        if label and wanted[at]:
            trained[at] = bool(messages[at]["content"].strip() or messages[at].get("tool_calls"))
        elif not answers_only:
            raise BadRecord(
                "an answer's loss is switched off, but every token is to be trained on. "
                "Give --assistant_only_loss true"
            )
    tools = as_list(fields.get("tools") or fields.get("functions") or [], "tools")
    return Chat(messages, trained, [_tool(tool) for tool in tools] or None, answers_only)


def _append(message: Message, switch: bool | None, messages: list[Message], wanted: list[bool]) -> None:
    """ms-swift writes an answer's text and each of its calls as turns of their own. They become one."""
    if message["role"] != "call" or not messages or messages[-1]["role"] != "assistant":
        messages.append(message | {"role": "assistant"} if message["role"] == "call" else message)
        wanted.append(switch is not False)
    elif switch in (None, wanted[-1]):
        calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
        messages[-1] = message | messages[-1] | {"tool_calls": calls}
    else:
        raise BadRecord(f"the call is part of the answer before it, so it {_WITHIN_A_TURN}")


def _pop_switch(message: Message, answers_only: bool) -> bool | None:
    switches = []
    for name in filter(message.__contains__, _SWITCHES):
        if (on := as_switch(value := message.pop(name))) is None:
            raise BadRecord(f"{brief(name)} must be 0 or 1, not {brief(value)}: a loss cannot be scaled")
        if (
            on
            and answers_only
            and name not in _ANSWER_SWITCHES
            and message["role"] not in ("assistant", "call")
        ):
            raise BadRecord(
                f"{brief(name)} asks to train on a {message['role']} turn, but only answers have a switch. "
                "To train on every turn, give --assistant_only_loss false"
            )
        switches.append(on)
    return all(switches) if switches else None


def labels_of(fields: dict[str, Any], answers: int) -> list[bool]:
    """PaddleFormers' switches, one for each answer. Any other `label` is metadata."""
    label = fields.get("label")
    if isinstance(label, str) and re.fullmatch(r"\[[01, ]+\]", label):
        label = as_list(label, "label")
    if not label or not isinstance(label, list) or None in map(as_switch, label):
        return [True] * answers
    if len(label) != answers:
        raise BadRecord(
            f'"label" has {len(label)} switch(es) for the loss, but there are {answers} answer(s)'
        )
    return [bool(as_switch(one)) for one in label]


def _tool(tool: Any) -> dict[str, Any]:
    if not isinstance(schema := parsed(tool, "tools"), dict):
        raise BadRecord(f'each of "tools" must be an object, not {brief(tool)}')
    if "function" in schema:
        return schema | {"function": parsed(schema["function"], "function")}
    # A bare function: ShareGPT's, Anthropic's, or that of OpenAI's Responses.
    function = {"parameters" if name == "input_schema" else name: value for name, value in schema.items()}
    return {"type": function.pop("type", "function"), "function": function}


def messages_of(turn: Any) -> list[Message]:
    """One message, after any tool results that its content holds. A turn of calls has the role "call"."""
    if isinstance(turn, str) and turn.startswith("{"):
        turn = parsed(turn, "message")
    if not isinstance(turn, dict):
        raise BadRecord(f'expected an object with "role" and "content", not {brief(turn)}')
    message = {field_name(name): value for name, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    role = _ROLES.get(field_name(speaker)) if isinstance(speaker, str) else None
    if role is None:
        raise BadRecord(f"the role must be system, user, assistant or tool, not {brief(speaker)}")
    for name in (name for name in message if name in _UNREAD and is_filled(message[name])):
        raise BadRecord(f"{brief(name)} {_UNREAD[name]}")
    content = next((message.pop(name) for name in ("content", "value", "refusal") if name in message), None)
    calls = _calls(message.pop("tool_calls", None)) + _calls(message.pop("function_call", None))
    # OpenAI's `function` is a result, and has a name. PaddleFormers' is a call.
    if role == "call" or (
        speaker == "function" and "name" not in message and _ARGUMENTS.search(str(content))
    ):
        role, content, calls = "call", None, calls + _calls(content)
    if content is None and not calls:
        raise BadRecord(f'its "content" is missing or null: {brief(turn)}')
    message = {"role": role, "content": "", **message, **({"tool_calls": calls} if calls else {})}
    results = []
    for part in [] if content is None else _parts(content, role):
        if part["type"] == "tool_result":
            result = {"content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results += messages_of({"role": "tool", **result})
        else:
            _add_part(message, part)
    return results if results and not message["content"] else [*results, message]


def _parts(content: Any, role: str) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content]
    kinds = {str(part.get("type")) if isinstance(part, dict) else "" for part in parts}
    # A tool may return any JSON, such as a list of objects with a "type" of their own.
    if role == "tool" and not isinstance(content, str) and (parts is not content or kinds.isdisjoint(_PARTS)):
        parts = [as_json(content, "content")]
    return [
        part
        if isinstance(part, dict) and "type" in part
        else {"type": "text", "text": as_string(part, "content")}
        for part in parts
    ]


def _add_part(message: Message, part: dict[str, Any]) -> None:
    kind = str(part["type"])
    if (field := _PARTS.get(kind)) is None:
        why = f". It {HOLDS_MEDIA}" if kind in _PARTS else ""
        raise BadRecord(f"only text is read, but the content has a part of type {brief(kind)}{why}")
    for name in _SWITCHES:
        if part.get(name) is not None and as_switch(part[name]) != (message["role"] == "assistant"):
            raise BadRecord(f"{brief(name)} {_WITHIN_A_TURN}")
    spelled = (part[name] for name in ("text", "value", "content", kind) if part.get(name) is not None)
    if field == "tool_calls":
        message[field] = message.get(field, []) + _calls(next(spelled, part))
    else:
        message[field] = as_string(message.get(field, ""), field) + as_string(next(spelled, None), kind)


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = parsed(value or [], "tool_calls") or []
    return [_call(parsed(call, "tool_calls")) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = parsed(call.get("function") or call, "function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f'a tool call needs a function with a "name", but is {brief(call)}')
    rest = {name: value for name, value in function.items() if value and name not in _CALL_FIELDS}
    spelled = [name for name in ("arguments", "parameters", "args", "input") if name in function]
    if rest and not spelled:
        raise BadRecord(
            f'a tool call has no "arguments", but {brief(list(rest))}. Put its arguments in that field'
        )
    # OpenAI writes the arguments as a string; templates would quote that a second time.
    arguments = parsed(next((rest[name] for name in spelled if name in rest), {}), "arguments") or {}
    as_json(arguments, "arguments")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
