"""Holds trl's chat templates, and real tokenizers, to the rule for chats.

The oracle uses transformers alone. Every text in a chat is a word that occurs once, so it can be followed
into the samples.
"""

import copy
import json
import random
import re
from datetime import datetime
from importlib.util import find_spec
from itertools import count, groupby, pairwise, product
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from maingrad.data import DataOptions, load_samples

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
QUICK = [
    "qwen3",
    "qwen3_8",
    "gptoss",
    "glm4_7",
    "gemma3",
    "gemma4_v10",
    "deepseek_r1_distill",
    "llama3_1",
    "phi3",
    "cohere2",
]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"]
EOS = "<eos>"
# The tokens at which each family's generation stops, by the start of the template's name.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>", EOS],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": [EOS, "</s>"],
    "muse": ["<|eot|>"],
    "olmo": [EOS, "<|im_end|>"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "tinyllama": [EOS],
    **{key: ["<|im_end|>"] for key in ("lfm", "minicpm", "nemotron", "phi4", "qwen", "smollm")},
}
WORD = re.compile(r"w\d+[a-z]")


def tokenizer_for(template):
    """Bytes, the template's tags as added tokens, and a merge that can span the start of an answer."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()} | {"ĊĊ": 256}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token="<bos>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<[\w|\uff5c▁/\\]+>|\[/?[A-Z_]+\]", template))))
    tokenizer.chat_template = template
    return tokenizer


def draw_chat(seed, numbers):
    """A word ends in its kind: system, question, answer, reasoning, function, value, tool or description."""
    draw = random.Random(seed)
    thinks, calls = [None, "field", "inline"][seed % 3], seed % 2

    def word(kind):
        return f"w{next(numbers)}{kind}"

    def answer(text, **more):
        if thinks == "field" and draw.random() < 0.8:
            more["reasoning_content"] = word("r")
        elif thinks == "inline" and draw.random() < 0.8:
            text = f"<think>\n{word('r')}\n</think>\n\n{text}"
        return {"role": "assistant", "content": text, **more}

    messages = [{"role": "system", "content": word("s")}] * (draw.random() < 0.5)
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": word("q")})
        for _ in range(calls * draw.randint(0, 2)):
            functions = [
                {"name": word("f"), "arguments": {"x": word("v")}} for _ in range(draw.randint(1, 3))
            ]
            made = [{"id": f"{next(numbers):09}", "type": "function", "function": f} for f in functions]
            messages.append(answer(word("a") * (draw.random() < 0.3), tool_calls=made))
            messages += [{"role": "tool", "content": word("t"), "tool_call_id": call["id"]} for call in made]
        messages.append(answer(word("a")))
    while calls and draw.random() < 0.3 and any("tool_calls" in message for message in messages[:-1]):
        while "tool_calls" not in messages[-2]:
            messages.pop()
        messages.pop()
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    schema = {"name": "f", "description": word("d"), "parameters": parameters}
    return {"messages": messages, "tools": [{"type": "function", "function": schema}] if calls else None}


def rewritten(chat, said):
    """The chat to prompt with, by the manual's table of what a template may lack."""
    messages, tools, later = [], chat["tools"], []
    for message in copy.deepcopy(chat["messages"]):
        if "one call in a turn" in said and len(calls := message.get("tool_calls", [])) > 1:
            message["tool_calls"], later = calls[:1], calls[1:]
        messages.append(message)
        if message["role"] == "tool" and later:
            messages.append({"role": "assistant", "content": "", "tool_calls": [later.pop(0)]})
    messages += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in later]
    for before, message in pairwise(messages[:]):
        if "no tool calls" in said and "tool_calls" in message:
            calls = [f"<tool_call>{json.dumps(c['function'])}</tool_call>" for c in message.pop("tool_calls")]
            message["content"] = "\n".join([message["content"]] * bool(message["content"]) + calls)
        if "beside a call's" in said and {"tool_calls", "reasoning_content"} <= set(message):
            message["reasoning_content"] = f"{message['reasoning_content']}\n\n{message['content']}".strip()
            message["content"] = ""
        if "no tool role" in said and message.pop("tool_call_id", None):
            message.update(role="user", content=f"<tool_response>{message['content']}</tool_response>")
            if before["role"] == "user":
                message["content"] = before["content"] + "\n" + message["content"]
                messages.remove(before)
    if "no list of tools" in said:
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        system.append(f"<tools>\n{json.dumps(tools[0])}\n</tools>")
        messages, tools = [{"role": "system", "content": "\n\n".join(system)}, *messages], None
    if "no system role" in said:
        messages[:2] = [{"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
    return messages, tools


def renderings(tokenizer, messages, tools, **options):
    """What transformers writes, for each spelling of content and arguments in which it writes them all."""
    # Mistral's older templates write the system prompt only into a user's message that ends the chat.
    dropped = "loop.last and system_message" in tokenizer.chat_template and messages[-1]["role"] != "user"
    kinds = "qftd" if dropped else "sqftd"
    needed = {word for word in WORD.findall(json.dumps([messages, tools])) if word[-1] in kinds}
    for parts, alone, strings in product((False, True), repeat=3):
        spelled = copy.deepcopy(messages)
        for message in spelled:
            if "reasoning_content" in message:  # older versions of transformers do not add this name
                message["thinking"] = message["reasoning_content"]
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()):
                message["content"] = None if alone else message["content"]
                if strings:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            text = tokenizer.apply_chat_template(spelled, tools, tokenize=False, **options)
        except Exception:
            continue
        if needed <= set(WORD.findall(text)):
            yield text


def trained_runs(samples):
    """The ids before each run of targets, and that run."""
    for sample in samples:
        ids, at = sample["input_ids"].tolist(), 0
        for trained, run in groupby((sample["labels"] != -100).tolist()):
            start, at = at, at + len(list(run))
            if trained:
                yield ids[:start], ids[start:at]


def check_rule(tokenizer, stops, folder, seed, **options):
    """Returns the number of samples."""
    chat = draw_chat(seed, count())
    (folder / "a.jsonl").write_text(json.dumps(chat))
    options = DataOptions(data_cache_dir=str(folder / "cache"), **options)
    samples = load_samples(folder / "a.jsonl", tokenizer, 10**6, options)
    tokenizer.chat_template, said = samples.chat_template, " ".join(samples.notes)
    messages, tools = rewritten(chat, said)
    runs = list(trained_runs(samples))
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    assert samples.counts.records == 1
    assert samples.stop_tokens == sorted({run[-1] for _, run in runs})
    assert len(samples) == 1 + sum(b[: len(a + run)] != a + run for (a, run), (b, _) in pairwise(runs))

    for at, (before, run) in zip(answers, runs, strict=True):
        prompt, text = tokenizer.decode(before), tokenizer.decode(run)
        assert prompt in renderings(tokenizer, messages[:at], tools, add_generation_prompt=True), seed
        assert before == tokenizer(prompt, add_special_tokens=False)["input_ids"], seed
        *body, stop = tokenizer.convert_ids_to_tokens(run)
        assert stop in stops and not set(body) & set(stops), (seed, text)
        assert set(WORD.findall(text)) <= set(WORD.findall(str(messages[at]))), (seed, text)
        opened = prompt.rstrip().endswith("<think>")
        assert text.count("</think>") == text.count("<think>") + opened <= 1, (seed, prompt, text)
        # Where the template writes the answer after its prompt, that is the answer, to the character.
        wholes = [w for w in renderings(tokenizer, messages[: at + 1], tools) if w.startswith(prompt)]
        if wholes and not re.search(r"w\d+r", str(messages[at])):
            assert any(w.startswith(prompt + text.removesuffix(stop)) for w in wholes), (seed, text)

    trained = WORD.findall(" ".join(tokenizer.decode(run) for _, run in runs))
    everything = WORD.findall(" ".join(tokenizer.decode(sample["input_ids"]) for sample in samples))
    words = WORD.findall(json.dumps(chat))
    lost = [word for word in words if word not in (trained if word[-1] in "arfv" else everything)]
    assert sum(map(int, re.findall(r"leaves out [^(]*\((\d+) time", said))) == len(lost), (seed, lost, said)
    # Only reasoning, and the text beside a call, may lack a place in a template.
    beside = str([message["content"] for message in chat["messages"] if "tool_calls" in message])
    assert all(word[-1] == "r" or word in beside for word in lost), (seed, lost)
    return len(samples)


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    class Clock(datetime):
        now = staticmethod(lambda: datetime(2024, 7, 26))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[] if p.stem in QUICK else [pytest.mark.slow]) for p in TEMPLATES],
)
def test_each_answer_is_trained_after_its_generation_prompt_through_its_stop_token(path, tmp_path):
    stops = next(stops for family, stops in STOPS.items() if path.stem.startswith(family))
    tokenizer = tokenizer_for(path.read_text(encoding="utf-8"))
    for seed in range(12):
        check_rule(tokenizer, stops, tmp_path, seed)


@pytest.mark.parametrize(("name", "stop"), [("plain", EOS), ("chatml", "<|im_end|>")])
def test_the_built_in_templates_keep_the_rule_in_one_sample(name, stop, tmp_path):
    tokenizer = tokenizer_for("<|im_start|><|im_end|>")
    assert {check_rule(tokenizer, [stop], tmp_path, seed, chat_template=name) for seed in range(12)} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_keep_the_rule(name, tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("needs the tokenizer")
    for seed in range(12):
        check_rule(tokenizer, [tokenizer.eos_token], tmp_path, seed)
