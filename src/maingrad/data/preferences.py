"""Parses a preference record: a chosen and a rejected answer, or one answer with a label."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from maingrad.data.conversations import messages_of
from maingrad.data.formats import (
    VERDICTS,
    Chat,
    Completion,
    Example,
    Formats,
    Ranked,
    alpaca_prompt,
    messages_or_text,
)
from maingrad.data.options import RANKING, DataOptions
from maingrad.data.records import brief, field_name
from maingrad.data.values import BadRecord, as_list, as_string, as_switch, is_filled, parsed

# TRL's and LLaMA-Factory's, PaddleFormers' and ms-swift's, and OpenAI's.
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)
_CONVERSATIONS = ("messages", "conversations", "conversation")
_INSTRUCTIONS = ("instruction", "question", "query", "input")
_LAST_WORD = re.compile(r"(?<=\S)\s+\S{0,24}\Z")


def formats_for(objective: str, options: DataOptions, notes: list[str]) -> Formats:
    return Formats(options, notes) if objective not in RANKING else _Ranking(options, notes, objective)


class _Ranking(Formats):
    """Each answer is read with its prompt as an ordinary record would be, and is alone trained on."""

    def __init__(self, options: DataOptions, notes: list[str], objective: str) -> None:
        super().__init__(options, notes)
        self._needs_pairs = objective == "dpo"

    def knows(self, names: Any) -> bool:
        return any(rejected in names for _, rejected in _PAIRS) or super().knows(names)

    def read(self, fields: dict[str, Any]) -> tuple[str, Example]:
        named = [pair for pair in _PAIRS if pair[1] in fields]
        # A table of mixed records leaves the other formats' columns empty.
        filled = [pair for pair in named if any(is_filled(fields.get(name)) for name in pair)]
        verdicts = [name for name in VERDICTS if fields.get(name) not in (None, "")]
        if filled or (named and not verdicts):
            return self._pair(fields, *(filled or named)[0])
        if self._needs_pairs:
            remedy = "with a label, give --objective kto" if verdicts else "alone, leave --objective out"
            raise BadRecord(
                f'its fields are {brief(list(fields))}, but DPO needs "chosen" and "rejected". '
                f"For one answer {remedy}"
            )
        if not verdicts:
            raise BadRecord(
                f'its fields are {brief(list(fields))}, but KTO needs "label" or "kto_tag" beside an answer, '
                'or "chosen" and "rejected"'
            )
        name = verdicts[-1]
        if (desirable := as_switch(fields[name])) is None:
            raise BadRecord(f"{brief(name)} must be true or false, not {brief(fields[name])}")
        form, answer = super().read({key: value for key, value in fields.items() if key not in VERDICTS})
        if not isinstance(answer, Chat | Completion):
            raise BadRecord(
                f"KTO needs a prompt and its answer, which a record of {form} does not tell apart"
            )
        return f"labelled {form}", Ranked(
            [answer if form == "prompt_completion" else _last(answer)], [desirable]
        )

    def _pair(self, fields: dict[str, Any], chosen: str, rejected: str) -> tuple[str, Example]:
        options = self._options
        if options.dataset_completion_field:
            raise BadRecord("it has two answers, and --dataset_completion_field names one. Leave that out")
        if chosen == "preferred_output" and isinstance(request := parsed(fields.get("input"), "input"), dict):
            fields = fields | request
        name = field_name(options.dataset_prompt_field or options.dataset_messages_field or "")
        usual = (one for one in (*_CONVERSATIONS, "prompt", *_INSTRUCTIONS) if is_filled(fields.get(one)))
        if name and name not in fields:
            raise BadRecord(f"no {brief(name)} field; its fields are {brief(list(fields))}")
        name = name or next(usual, "")
        is_chat = name in _CONVERSATIONS or options.dataset_messages_field
        prompt = as_list(fields[name], name) if is_chat else messages_or_text(fields.get(name))
        if chosen not in fields and is_chat and chosen != "chosen":  # ms-swift's messages end in that answer
            whole = chosen == "chosen_messages"
            fields, prompt = fields | {chosen: prompt if whole else prompt[-1:]}, prompt[:-1]
        if chosen not in fields:
            raise BadRecord(f"it has {brief(rejected)}, but no {brief(chosen)}")
        self.check_unused(
            fields, "messages" if is_chat else "prompt_completion", [*VERDICTS, rejected, chosen]
        )
        sides = {side: _answer(fields[side], isinstance(prompt, list)) for side in (chosen, rejected)}
        prompt, answers = _split(prompt, list(sides.values()), (chosen, rejected))
        texts = not any(isinstance(part, list) for part in (prompt, *answers))
        alpaca = options.record_format == "alpaca" or (options.detects and name in _INSTRUCTIONS)
        read, name = self._alpaca if alpaca and texts else self._prompt_completion, name or "prompt"
        if not texts and isinstance(prompt, str):
            prompt = alpaca_prompt(fields, name) if alpaca else [{"role": "user", "content": prompt}]
        examples: list[Any] = [
            read(fields | {name: prompt, side: one}, name, side)
            for side, one in zip(sides, answers, strict=True)
        ]
        return "preference", Ranked([_last(one) if texts else one for one in examples], [True, False])


def _answer(value: Any, in_chat: bool) -> Any:
    """Text, or a list of messages. A table's cell holds ShareGPT's one message as JSON."""
    if in_chat and isinstance(value, str) and isinstance(turns := messages_or_text(f"[{value}]"), list):
        return turns
    return [value] if isinstance(value, dict) else messages_or_text("" if value is None else value)


def _split(prompt: Any, answers: list[Any], names: tuple[str, str]) -> tuple[Any, list[Any]]:
    """The prompt and the answers. A prompt that is implicit is the start that both answers share."""
    if all(isinstance(one, list) for one in answers):
        pairs = enumerate(zip(*answers, strict=False))
        # The last message is an answer, even where both sides have the same one.
        size = next((at for at, (a, b) in pairs if a != b), max(min(map(len, answers)) - 1, 0))
        shared = answers[0][:size]
        said = [message for turn in shared for message in messages_of(turn)]
        if questions := [message["content"].strip() for message in said if message["role"] == "user"]:
            if isinstance(prompt, list):
                if prompt[-size:] == shared:  # the answers repeat its end
                    shared = prompt
                repeated = not prompt or shared is prompt or messages_of(prompt[0])[0] in said
            else:
                repeated = prompt is None or any(as_string(prompt, "prompt").strip() in q for q in questions)
            before = (
                [] if repeated else [{"role": "user", "content": prompt}] * isinstance(prompt, str) or prompt
            )
            return before + shared, [one[size:] for one in answers]
    elif prompt is None and not any(isinstance(one, list) for one in answers):
        answers = [as_string(one, name) for one, name in zip(answers, names, strict=True)]
        # Not within a word, which would then get other tokens than at inference.
        same = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*answers, strict=False)))
        if (start := _LAST_WORD.sub("", same)).strip():
            return start, [one[len(start) :] for one in answers]
    if prompt is None:
        raise BadRecord(
            f'it has no "prompt", and {brief(names[0])} and {brief(names[1])} do not start with one. '
            "If the prompt has another name, give --dataset_prompt_field"
        )
    asks = not isinstance(prompt, list) or _last_role(prompt) == "user"
    for one, name in zip(answers, names, strict=True):
        if asks and isinstance(one, list) and _last_role(one[:1]) in ("system", "user"):
            raise BadRecord(
                f"{brief(name)} starts with a prompt that the other answer does not have. Give both the same"
            )
    return prompt, answers


def _last_role(turns: list[Any]) -> str | None:
    return messages_of(turns[-1])[-1]["role"] if turns else None


def _last(example: Any) -> Any:
    """With a chat's earlier answers as part of the prompt."""
    if not isinstance(example, Chat):
        return example
    return replace(example, trained=[*(False for _ in example.trained[1:]), *example.trained[-1:]])
