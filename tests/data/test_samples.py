"""From records to samples: formats, chat templates, truncation, the cache and the preview."""

import json
import multiprocessing
import os
import pickle
import random
import re
import signal
import time
from contextlib import suppress
from dataclasses import make_dataclass
from itertools import groupby, pairwise
from pathlib import Path

import paths
import pyarrow
import pyarrow.parquet
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from maingrad import MaingradError
from maingrad.data import DataOptions, byte_tokenizer, load_samples, preview, read_records
from maingrad.data.packing import windows
from maingrad.data.tokens import Encoder

SHARED = paths.SHARED / "data"
END = "<|endoftext|>"


@pytest.fixture
def load(tmp_path):
    def load(records, tokenizer=None, max_length=2000, name="a.jsonl", **options):
        text = records if isinstance(records, str) else "".join(json.dumps(row) + "\n" for row in records)
        (tmp_path / name).write_text(text, encoding="utf-8")
        options = DataOptions(**{"data_cache_dir": str(tmp_path / "cache")} | options)
        return load_samples(tmp_path / name, tokenizer or byte_tokenizer(), max_length, options)

    return load


def marked(sample, tokenizer=None):
    """The sample's text, with its targets in brackets."""
    ids, labels = sample["input_ids"].tolist(), sample["labels"].tolist()
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    decode = (tokenizer or byte_tokenizer()).decode
    return "".join(("«{}»" if on else "{}").format(decode([pair[0] for pair in run])) for on, run in runs)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


ONE = f"### User\nq\n### Assistant\n«a{END}»\n"
TWO = ONE + f"### User\nr\n### Assistant\n«b{END}»\n"
LAST_ONLY = TWO.replace(f"«a{END}»", f"a{END}")
SHAREGPT = [{"from": ("Human", "gpt")[at % 2], "value": text} for at, text in enumerate("qarb")]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "abc", "id": 1}, {}, f"a«bc{END}»"),
        ({"text": "x", "Body": "abc"}, {"dataset_text_field": "Body"}, f"a«bc{END}»"),
        ({"messages": turns(*"qarb")}, {}, TWO),
        ({"messages": json.dumps(turns(*"qa"))}, {}, ONE),
        ({"messages": repr(turns(*"qa"))}, {}, ONE),
        ({"messages": turns("q", [{"type": "text", "text": "a"}])}, {}, ONE),
        ({"messages": [*turns("q"), turns(*"qa")[1] | {"weight": 0}, *turns(*"rb")]}, {}, LAST_ONLY),
        (
            {"messages": turns(*"qa")},
            {"assistant_only_loss": False},
            f"#«## User\nq\n### Assistant\na{END}\n»",
        ),
        ({"chat": turns(*"qa"), "text": "x"}, {"dataset_messages_field": "chat"}, ONE),
        ({"conversations": SHAREGPT, "system": "s"}, {}, "### System\ns\n" + TWO),
        ({"instruction": "q", "input": "", "output": "a", "text": "x"}, {}, ONE),
        ({"instruction": "q", "output": "a", "text": "xy"}, {"record_format": "text"}, f"x«y{END}»"),
        ({"instruction": "q", "input": "i", "output": "a"}, {}, ONE.replace("q", "q\n\ni")),
        ({"instruction": "q", "context": "i", "response": "a"}, {}, ONE.replace("q", "q\n\ni")),
        ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, {}, TWO),
        ({"prompt": "q ", "completion": 42}, {}, f"q «42{END}»"),
        ({"prompt": "q", "completion": "a"}, {"apply_chat_template": True}, ONE),
        ({"prompt": turns(*"qar"), "completion": turns(*"rb")[1:]}, {}, LAST_ONLY),
        ({"q": "q", "a": "a"}, {"dataset_prompt_field": "Q", "dataset_completion_field": "a"}, f"q«a{END}»"),
        ({"prompt": json.dumps(turns("q")), "completion": repr(turns(*"qa")[1:])}, {}, ONE),
        ({"prompt": "q", "completion": '[{"role": "user"}]'}, {}, f'q«[{{"role": "user"}}]{END}»'),
        ({"src": "q", "tgt": "a"}, {}, ONE),
        ({"src": "q", "tgt": "a"}, {"apply_chat_template": False}, f"q«a{END}»"),
        ({"src": ["q", "r"], "tgt": ["a", "b"], "context": {"system": "s"}}, {}, "### System\ns\n" + TWO),
        ({"input_ids": [97, 98, 99, 0], "attention_mask": [1, 1, 1, 0]}, {}, "a«bc»"),
        ({"input_ids": [0, 98, 99, 100], "labels": [-100, -100, 99, -100]}, {}, "\0b«c»d"),
    ],
)
def test_each_format_trains_on_the_right_tokens(load, record, options, expected):
    (sample,) = load([record], **options)
    assert marked(sample) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"body": "a"}, 'its fields are ["body"], but a record needs'),
        ({"instruction": "a"}, 'no "output" field'),
        ({"text": None}, '"text" must be a string, not null'),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "message 1: the role must be"),
        ({"messages": turns("q", None)}, 'message 2: its "content" is missing'),
        ({"messages": turns([{"type": "image_url"}], "a")}, "message 1: only text is read"),
        ({"messages": turns(*"qa" * 501)}, "the conversation has 1,002 messages; the limit is 1,000"),
        ({"messages": "[" * 5000}, '"messages" is not valid JSON (nested more than 64'),
        ({"src": ["a", "b"], "tgt": ["c"]}, '"src" has 2 turn(s)'),
        ({"input_ids": [1, 2], "labels": [2, -100]}, 'each of "labels" must be -100 or the token'),
        ({"input_ids": [1, 2], "position_ids": [0]}, '"position_ids" has 1 entries'),
        ({"input_ids": [1, 2], "seq_lengths": [1, 2]}, '"seq_lengths" must be lengths that add up to the 2'),
        ({"input_ids": [1, -2]}, "input_ids holds -2"),
        ({"input_ids": [1.5]}, '"input_ids" must be a list of whole numbers'),
    ],
)
def test_a_record_that_makes_no_sense_is_named(load, tmp_path, record, cause):
    with pytest.raises(MaingradError, match=re.escape(f"a.jsonl, line 2: {cause}")):
        load([{"text": "fine"}, record])
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] in ([], [".lock"])


def test_a_table_without_a_known_column_is_refused_though_a_cell_says_text(load):
    table = "sentence,kind\nhello,image\nthere,text\nagain,audio\n"
    with pytest.raises(
        MaingradError, match=r'line 2: its fields are \["sentence", "kind"\].*--dataset_text_field'
    ):
        load(table, name="a.csv")
    assert len(load(table, name="a.csv", dataset_text_field="sentence")) == 3


FILES = {
    "chats.jsonl": json.dumps({"messages": turns(*"qarb")}),
    "sharegpt.json": json.dumps([{"id": "x", "conversations": SHAREGPT}], indent=2),
    "alpaca.json": json.dumps([{"instruction": "r", "input": "", "output": "b", "history": [["q", "a"]]}]),
    "chats.tsv": f"id\tmessages\n1\t{json.dumps(turns(*'qarb'))}\n",
}


@pytest.mark.parametrize("name", FILES)
def test_one_conversation_gives_the_same_sample_from_each_kind_of_file(load, name):
    assert [marked(sample) for sample in load(FILES[name], name=name)] == [TWO]


CALL = {"id": "c1", "type": "function", "function": {"name": "sum", "arguments": '{"é": 1}'}}
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "sum"}}],
    "messages": [
        *turns("q"),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "RESULT"},
        {"role": "assistant", "content": "a"},
    ],
}
WRITTEN_CALL = '<tool_call>{"name": "sum", "arguments": {"é": 1}}</tool_call>'


def test_the_plain_template_renders_tool_calls_without_content(load, tmp_path):
    expected = (
        '### Tools\n{"type": "function", "function": {"name": "sum"}}\n### User\nq\n'
        f"### Assistant\n«{WRITTEN_CALL}{END}»\n### Tool\nRESULT\n### Assistant\n«a{END}»\n"
    )
    sharegpt = zip(
        ("human", "function_call", "observation", "gpt"),
        ("q", '{"name": "sum", "arguments": {"é": 1}}', "RESULT", "a"),
        strict=True,
    )
    other = {
        "conversations": [{"from": who, "value": text} for who, text in sharegpt],
        "tools": '[{"name": "sum"}]',
    }
    samples = load([TOOLS, other])
    assert [marked(sample) for sample in samples] == [expected] * 2

    # Parquet gives each message every field, and the exported template is the one that was trained with.
    rows = [
        TOOLS
        | {"messages": [m | {"tool_calls": [call]} if "tool_calls" in m else m for m in TOOLS["messages"]]}
        for call in ({"name": "sum", "arguments": arguments} for arguments in ({"é": 1}, {"other": 2}))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    options = DataOptions(data_cache_dir=str(tmp_path))
    assert marked(load_samples(tmp_path / "a.parquet", byte_tokenizer(), 999, options)[0]) == expected
    prompt = byte_tokenizer().apply_chat_template(
        turns("q"),
        TOOLS["tools"],
        chat_template=samples.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert prompt == expected.partition("«")[0]


def test_plain_text_reports_no_chat_template(load):
    assert load([{"text": "ab"}]).chat_template is None


def with_template(template, bos=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<eot>", "<eom>", "<result>"], special_tokens=True)
    if bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 256)]
        )
    tokenizer.chat_template = template
    return tokenizer


def template(turn, before="", after="{% if add_generation_prompt %}[assistant]{% endif %}"):
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after


TURN = "[{{ m.role }}]{{ m.content }}<eot> "
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
# Each has a habit of some stock template: the conversation, and its samples, with " | " between them.
HABITS = {
    "trims, and has its own start token": (
        template("[{{ m.role }}]{{ m.content | trim }}<eot> ", "{{ bos_token }}"),
        {"messages": turns("q", " a ", "a", "b<eot>")},
        "<s>[user]q<eot> [assistant]«a<eot>» [user]a<eot> [assistant]«b<eot>» ",
    ),
    "ends the whole text with a second stop token": (
        template(TURN, after="{{ '[assistant]' if add_generation_prompt else eos_token }}"),
        {"messages": turns(*"qarb")},
        f"[user]q<eot> [assistant]«a<eot>» [user]r<eot> [assistant]«b<eot>» {END}",
    ),
    "keeps a thought in the last turn only": (
        template(
            "[{{ m.role }}]{{ '<t></t>' if loop.last and m.role == 'assistant' else '' }}"
            "{{ m.content.split('</t>')[-1] }}<eot>"
        ),
        {"messages": turns("q", "<t>hm</t>a", "r", "b")},
        "[user]q<eot>[assistant]«<t></t>a<eot>» | "
        "[user]q<eot>[assistant]a<eot>[user]r<eot>[assistant]«<t></t>b<eot>»",
    ),
    "moves the system prompt to the last question": (
        template(
            "{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex <= 2 and "
            "messages[0].role == 'system' else '' }}{{ m.content }}]"
            "{% elif m.role == 'assistant' %}{{ m.content }}<eot>{% endif %}",
            after="",
        ),
        {"messages": turns(*"qarb"), "system": "S"},
        "[Sq]«a<eot>» | [q]a<eot>[Sr]«b<eot>»",
    ),
    "refuses a system prompt": (
        template("{{ raise_exception('no') if m.role == 'system' else '' }}" + TURN),
        {"messages": turns(*"qa"), "system": "S"},
        "[user]S\n\nq<eot> [assistant]«a<eot>» ",
    ),
    "has no stop token": (
        template("[{{ m.role }}]{{ m.content }}{{ '\n' }}"),
        {"messages": turns(*"qarb")},
        f"[user]q\n[assistant]«a{END}» | [user]q\n[assistant]a\n[user]r\n[assistant]«b{END}»",
    ),
    "opens a thought, and cuts it from every answer": (
        template(
            "[{{ m.role }}]{{ m.content.rpartition('</think>')[2] }}<eot>",
            after="{{ '[assistant]<think>' if add_generation_prompt else '' }}",
        ),
        {"messages": turns("q", "<think>hm</think>a")},
        "[user]q<eot>[assistant]<think>«hm</think>a<eot>»",
    ),
    "ends its generation prompt in text that no answer has": (
        template(TURN, after="{{ '[assistant]<t></t>' if add_generation_prompt else '' }}"),
        {"messages": turns(*"qa")},
        "[user]q<eot> [assistant]<t></t>«a<eot>» ",
    ),
    "closes an answer with one token and the turn with the next": (
        template("[{{ m.role }}]{{ m.content }}{{ '<eom>' if m.role == 'assistant' else '' }}<eot>"),
        {"messages": turns(*"qa")},
        "[user]q<eot>[assistant]«a<eom><eot>»",
    ),
    "closes no turn": (
        template("{{ '<eom>' if m.role == 'user' else '[assistant]' }}{{ m.content }}"),
        {"messages": turns(*"qarb")},
        "<eom>q[assistant]«a<eom>»r[assistant]«b<eom>»",
    ),
    "knows nothing of tools": (
        template("{% if m.role != 'tool' %}{{ '[' + m.role + ']' + m.content }}<eot>{% endif %}"),
        TOOLS,
        '[system]<tools>\n{"type": "function", "function": {"name": "sum"}}\n</tools><eot>[user]q<eot>'
        f"[assistant]«{WRITTEN_CALL}<eot>»[user]<tool_response>RESULT</tool_response><eot>[assistant]«a<eot>»",
    ),
    "ends a call with another token": (
        template("[{{ m.role }}]{{ m.content }}" + CALLS + "{{ '<eom>' if m.tool_calls else '<eot>' }}"),
        {"messages": TOOLS["messages"]},
        '[user]q<eot>[assistant]«sum({"é": 1})<eom>»[tool]RESULT<eot>[assistant]«a<eot>»',
    ),
    "refuses a result that follows no call, and takes arguments as a string": (
        template(
            "{{ raise_exception('no') if m.role == 'tool' and not loop.previtem.tool_calls else '' }}"
            "[{{ m.role }}]{{ m.content }}"
            "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}<eot> "
        ),
        {"messages": TOOLS["messages"]},
        '[user]q<eot> [assistant]«sum{"é": 1}<eot>» [tool]RESULT<eot> [assistant]«a<eot>» ',
    ),
    "writes the result inside the turn that called": (
        template(
            "{% if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}" + CALLS + "{% if m.tool_calls %}<result>"
            "{{ loop.nextitem.content + ';' if loop.nextitem else '' }}{% else %}<eot>{% endif %}{% endif %}"
        ),
        {"messages": TOOLS["messages"]},
        '[user]q<eot>[assistant]«sum({"é": 1})<result>»RESULT;[assistant]«a<eot>»',
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_labels_are_the_assistants_turns_whatever_the_template(load, habit):
    jinja, record, expected = HABITS[habit]
    tokenizer = with_template(jinja, bos=True)
    assert " | ".join(marked(sample, tokenizer) for sample in load([record], tokenizer)) == expected


def test_one_start_token_and_one_stop_token_that_is_also_the_padding(load):
    tokenizer = with_template(None, bos=True)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    records = [
        *({"text": text} for text in ("a", f"<s>a{END}")),
        *({"prompt": p, "completion": c} for p, c in (("q", "a"), ("<s>q", f"a{END}\n"))),
        *({"messages": turns("q", answer)} for answer in ("a", f"a{END}{END}")),
    ]
    expected = [f"<s>«a{END}»"] * 2 + [f"<s>q«a{END}»"] * 2 + ["<s>" + ONE] * 2
    assert [marked(sample, tokenizer) for sample in load(records, tokenizer)] == expected


CHAT = [{"messages": turns(*"qa")}]
FAILING = "{{ raise_exception('sorry') }}"


def test_a_template_file_replaces_the_tokenizers(load, tmp_path):
    (tmp_path / "t.jinja").write_text(template(TURN))
    tokenizer = with_template(FAILING)
    (sample,) = load(CHAT, tokenizer, chat_template=str(tmp_path / "t.jinja"))
    assert marked(sample, tokenizer) == "[user]q<eot> [assistant]«a<eot>» "


def test_the_plain_template_replaces_the_tokenizers(load):
    assert marked(load(CHAT, with_template(FAILING), chat_template="plain")[0]) == ONE


def test_a_templates_error_is_reported_with_the_line(load):
    with pytest.raises(MaingradError, match=r"line 1: the chat template fails \(sorry\)"):
        load(CHAT, with_template(FAILING))


def test_an_unknown_template_name_is_refused(load):
    with pytest.raises(MaingradError, match="must be a Jinja file"):
        load(CHAT, chat_template="vicuna")


def test_a_template_that_drops_a_tool_call_is_refused(load):
    dropping = with_template(template("{{ m.content }}{% if loop.index < 3 %}" + CALLS + "{% endif %}<eot>"))
    with pytest.raises(MaingradError, match="leaves out the call of 'sum'"):
        load([{"messages": [*turns(*"qar"), {"role": "assistant", "tool_calls": [CALL]}]}], dropping)


def test_the_preview_counts_and_shows_what_a_template_leaves_out(load):
    tokenizer = with_template(template("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"))
    late = {"role": "system", "content": "Be brief"}
    answer = {"role": "assistant", "content": "a", "reasoning_content": "Hm"}
    chats = [turns(*"qa"), [turns("q")[0] | {"name": "Ann"}, answer], [*turns("q"), late, answer]]
    shown = preview(load([{"messages": chat} for chat in chats], tokenizer), tokenizer).plain
    assert set(re.findall(r"leaves out (.+?) \((\d) time.*?line (\d): (.+?)\)", shown)) == {
        ("reasoning", "2", "2", '"Hm"'),
        ("the user's name", "1", "2", '"Ann"'),
        ("the system's content", "1", "3", '"Be brief"'),
    }


def test_a_chat_in_several_samples_is_one_record_and_trains_each_message_once(load):
    tokenizer = with_template(template(TURN, after="{{ '[assistant]+' if add_generation_prompt else '' }}"))
    samples = load([{"messages": turns(*"QARB")}], tokenizer, assistant_only_loss=False)
    assert [marked(sample, tokenizer) for sample in samples] == [
        "[«user]Q<eot> [assistant]+A<eot>»",
        "[user]Q<eot> [assistant]A<eot> [user]«R<eot> [assistant]+B<eot> »",
    ]
    assert samples.counts.records == 1
    with pytest.raises(MaingradError, match="line 2: the record has 47 tokens"):
        load([*CHAT, {"messages": turns(*"QARB")}, *CHAT], tokenizer, 30, truncation_mode="error")
    with pytest.raises(MaingradError, match="together they hold over 8 MB"):
        load([{"messages": turns("q" * 400_000, *"aq" * 30, "a")}], tokenizer, max_record_mb=1)


def test_thinking_turns_on_the_switch_without_which_reasoning_is_left_out(load):
    turn = "[{{ m.role }}]{{ m.reasoning if enable_thinking else '' }}{{ m.content }}<eot>"
    tokenizer = with_template(template(turn))
    chat = [{"messages": [*turns("q"), {"role": "assistant", "content": "a", "reasoning_content": "R"}]}]
    assert "leaves out reasoning; try --chat_template thinking" in load(chat, tokenizer).describe()
    samples = load(chat, tokenizer, chat_template="thinking")
    assert (marked(samples[0], tokenizer), samples.notes) == ("[user]q<eot>[assistant]«Ra<eot>»", [])


def test_chatml_needs_its_markers_as_tokens_and_writes_every_part_of_a_chat(load):
    tokenizer = byte_tokenizer()
    with pytest.raises(MaingradError, match=re.escape("add_tokens(['<|im_start|>', '<|im_end|>']")):
        load(CHAT, tokenizer, chat_template="chatml")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    samples = load([TOOLS], tokenizer, chat_template="chatml")
    assert (samples.notes, samples.stop_tokens) == ([], [257])
    assert marked(samples[0], tokenizer) == (
        '<|im_start|>system\n<tools>\n{"type": "function", "function": {"name": "sum"}}\n</tools><|im_end|>\n'
        f"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«{WRITTEN_CALL}<|im_end|>»\n"
        "<|im_start|>tool\nRESULT<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"
    )


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample files")
@pytest.mark.slow
def test_real_files_with_smollm2_agree_with_transformers_own_mask(tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("needs the tokenizer")
    options = DataOptions(data_cache_dir=str(tmp_path))
    # The stock template again, with the marks that it lacks.
    reference = template(
        "<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}",
        after="",
    )
    path = SHARED / "openai_chat_gsm8k.jsonl"
    for sample, record in zip(load_samples(path, tokenizer, 1024, options), read_records(path), strict=True):
        messages = record.fields["messages"]
        assert sample["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
        own = tokenizer.apply_chat_template(
            messages, chat_template=reference, return_assistant_tokens_mask=True
        )
        assert (sample["labels"] != -100).tolist() == own["assistant_masks"]
    first = load_samples(SHARED / "prompt_completion_qasc.jsonl", tokenizer, 1024, options)[0]
    assert marked(first, tokenizer).endswith("liquid\n«beads<|im_end|>»")
    for name, count in (("alpaca_identity.json", 91), ("sharegpt_dummy_conversation.json", 500)):
        assert len(load_samples(SHARED / name, tokenizer, 1024, options)) == count
    rows = [record.fields for record in read_records(SHARED / "banking77_test.csv")]
    assert (len(rows), len({row["category"] for row in rows})) == (3080, 77)


PAIRS = [
    {"prompt": p, "completion": c} for p, c in [("q", "a"), ("qq", "aaaaaaa"), ("qqqqqqq", "a"), ("q", " ")]
]


@pytest.mark.parametrize(
    ("mode", "expected", "truncated", "dropped"),
    [
        ("keep_start", [f"q«a{END}»", "qq«aaa»"], 1, 2),
        ("keep_end", [f"q«a{END}»", f"a«aaa{END}»", f"qqq«a{END}»"], 2, 1),
        ("drop", [f"q«a{END}»"], 0, 3),
    ],
)
def test_truncation_is_counted(load, mode, expected, truncated, dropped):
    samples = load(PAIRS, max_length=5, truncation_mode=mode)
    assert [marked(sample) for sample in samples] == expected
    counts = samples.counts
    assert (counts.records, counts.truncated, counts.dropped, counts.highest_id) == (
        4,
        truncated,
        dropped,
        255,
    )
    assert counts.targets == sum(int((sample["labels"] != -100).sum()) for sample in samples)
    assert counts.tokens == sum(len(sample["input_ids"]) for sample in samples)


@pytest.mark.parametrize(
    ("records", "mode", "cause"),
    [
        ([PAIRS[2]], "keep_start", r"max_length=5 leaves no token to train on in .* up to 9 tokens"),
        (PAIRS, "error", "line 2: the record has 10 tokens, more than max_length=5"),
        ([{"messages": turns("q")}], "keep_start", r"no record in .* has an answer"),
        ([{"text": " "}], "keep_start", r"is empty: no record in .*a\.jsonl"),
    ],
)
def test_a_data_set_that_cannot_be_trained_on_is_refused(load, records, mode, cause):
    with pytest.raises(MaingradError, match=cause):
        load(records, max_length=5, truncation_mode=mode)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 40), st.integers(2, 9))
def test_every_token_after_a_texts_first_is_a_target_once(length, max_length):
    rows = [range(start, start + size) for start, size in windows(length, max_length)]
    assert all(2 <= len(row) <= max_length for row in rows)
    assert [pair for row in rows for pair in pairwise(row)] == list(pairwise(range(length)))


def test_the_saved_byte_tokenizer_is_utf8_and_a_long_text_stays_whole(load, tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    tokenizer, warnings = AutoTokenizer.from_pretrained(tmp_path / "tokenizer"), []
    tokenizer.model_max_length = 16
    tokenizer.backend_tokenizer.enable_truncation(16)
    monkeypatch.setattr("logging.Logger.warning", lambda *arguments: warnings.append(arguments))
    text = "".join(map(chr, [*range(256), 0x8A9E, 0x1F642]))
    assert load([{"text": text}], tokenizer)[0]["input_ids"].tolist() == [*text.encode(), 255]
    assert tokenizer.decode(list(text.encode())) == text and warnings == []


def words(count):
    pool = ["the", "a", "river,", "naïve", "語語", "runs\n", "\n\n", "  deep", "1234", "it's"]
    return " ".join(random.Random(0).choices(pool, k=count))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_text_that_is_read_in_pieces_has_the_tokens_of_the_whole(load, kind):
    text, backend = words(30_000), Tokenizer(models.BPE())
    if kind == "byte-level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        # It starts a text with a space, which the start of a piece must not get.
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        text = text.replace(" ", "\n")
    backend.train_from_iterator(text[:5000].split(), trainers.BpeTrainer(initial_alphabet=list("\nĊĠ")))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    expected = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    for samples in (load(text, tokenizer, name="a.txt"), load([{"text": text}], tokenizer)):
        rows = [sample["input_ids"].tolist() for sample in samples]
        assert rows[0][:1] + [token for row in rows for token in row[1:]] == expected


@pytest.fixture
def encodes(monkeypatch):
    calls, real = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, items: calls.append(1) or real(self, items))
    return calls


def test_the_cache_is_keyed_by_file_tokenizer_and_options_but_not_by_length(load, tmp_path, encodes):
    chat = [{"messages": turns(*"qa")}]
    first = load(chat)
    assert load(chat).fingerprint == first.fingerprint
    assert load(chat, max_length=26, packing=True).fingerprint != first.fingerprint
    run = make_dataclass("Run", [("learning_rate", float, 0.1)], bases=(DataOptions,), frozen=True)
    load_samples(tmp_path / "a.jsonl", byte_tokenizer(), 99, run(data_cache_dir=str(tmp_path / "cache")))
    assert len(encodes) == 1
    assert marked(load([{"messages": turns(*"qb")}])[0]) == ONE.replace("«a", "«b")
    assert load(chat, with_template(None, bos=True))[0]["input_ids"][0] == 256
    assert load(chat, with_template(template(TURN), bos=True))[0]["input_ids"][0] == ord("[")
    assert load(chat, assistant_only_loss=False).counts.targets > first.counts.targets
    assert len(encodes) == 5


def test_the_trained_stop_tokens_are_reported_from_the_cache_too(load, encodes):
    tokenizer = with_template(template(TURN))
    for _ in range(2):
        assert load(CHAT, tokenizer).stop_tokens == tokenizer.convert_tokens_to_ids(["<eot>"])
    assert len(encodes) == 1


def test_overwrite_cache_tokenises_again(load, tmp_path, encodes):
    first = load(CHAT)
    for path in (tmp_path / "cache").iterdir():
        os.utime(path, (0, 0))
    assert load(CHAT, overwrite_cache=True).fingerprint == first.fingerprint and len(encodes) == 2


def test_a_truncated_cache_entry_is_rebuilt(load, tmp_path):
    load(CHAT)
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[4:])
    assert marked(pickle.loads(pickle.dumps(load(CHAT)))[0]) == ONE


@pytest.mark.parametrize("kind", ["tokens", "index"])
def test_a_cache_entry_with_zeroed_bytes_is_rebuilt(load, tmp_path, encodes, kind):
    records = [{"text": f"text {at}"} for at in range(100)]
    load(records)
    (path,) = (tmp_path / "cache").glob(f"*.{kind}")
    whole, status = path.read_bytes(), path.stat()
    path.write_bytes(whole[:1024] + bytes(512) + whole[1536:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [marked(sample) for sample in load(records)] == [f"t«ext {at}{END}»" for at in range(100)]
    assert path.read_bytes() == whole and len(encodes) == 1 + (kind == "tokens")


def test_tokenising_needs_no_temporary_folder(load, tmp_path, monkeypatch):
    monkeypatch.setattr("maingrad.data.tokenise._CHUNK_CHARACTERS", 1000)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert [marked(sample) for sample in load(CHAT * 50, dataset_num_proc=2)] == [ONE] * 50


def _load_until_killed(folder, number):
    def encode(self, items):
        Path(folder, f"{os.getpid()}.pid").touch()
        while len(list(Path(folder).glob("*.pid"))) < 2:
            time.sleep(0.01)
        with suppress(ProcessLookupError):
            os.kill(loader, number)
        # More than a pipe holds.
        return bytes(1 << 20)

    loader, Encoder.encode = os.getpid(), encode
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    options = DataOptions(data_cache_dir=f"{folder}/cache", dataset_num_proc=2)
    load_samples(f"{folder}/a.txt", byte_tokenizer(), 99, options)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_worker_outlives_a_process_that_is_killed_while_tokenising(tmp_path, number):
    (tmp_path / "a.txt").write_text("word " * 400_000)
    # The pipe is at its end once every process that inherited it has ended.
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_load_until_killed, args=(tmp_path, number))
    process.start()
    writer.close()
    ended, workers = reader.poll(20), [int(path.stem) for path in tmp_path.glob("*.pid")]
    for worker in [] if ended else workers:
        os.kill(worker, signal.SIGKILL)
    process.join()
    assert (ended, len(workers), process.exitcode) == (True, 2, -number)


def test_a_cache_folder_that_cannot_be_written_names_the_flag(load, tmp_path):
    with pytest.raises(MaingradError, match="--data_cache_dir"):
        load(CHAT, data_cache_dir=str(tmp_path / "a.jsonl" / "cache"))


def test_the_encoding_is_part_of_the_caches_key(load):
    texts = [marked(load("café", name="a.txt", encoding=name)[0]) for name in (None, "cp1252")]
    assert texts == [f"c«afé{END}»", f"c«afÃ©{END}»"]


def test_a_detected_encoding_is_reported_from_the_cache_too(tmp_path, encodes):
    (tmp_path / "a.txt").write_text("učenici čitaju", encoding="cp1250")
    options = DataOptions(data_cache_dir=str(tmp_path / "cache"))
    for _ in range(2):
        assert "as in 'učenici'" in load_samples(tmp_path / "a.txt", byte_tokenizer(), 99, options).describe()
    assert len(encodes) == 1


def test_a_large_file_has_its_own_entry_which_an_edit_renews(tmp_path, monkeypatch, encodes):
    monkeypatch.setattr("maingrad.data.tokenise._SMALL_FILE", 3)
    (tmp_path / "data").mkdir()

    def texts(**files):
        for name, text in files.items():
            (tmp_path / "data" / f"{name}.txt").write_text(text)
        options = DataOptions(data_cache_dir=str(tmp_path / "cache"))
        return [marked(sample) for sample in load_samples(tmp_path / "data", byte_tokenizer(), 9, options)]

    assert texts(a="a", b="bbb", c="c", d="d") == [f"a«{END}»", f"b«bb{END}»", f"c«{END}»", f"d«{END}»"]
    assert len(encodes) == 3
    assert texts(b="xxxx")[1] == f"x«xxx{END}»" and len(encodes) == 4


def test_workers_give_the_same_samples_and_the_first_error(load, monkeypatch, tmp_path):
    monkeypatch.setattr("maingrad.data.tokenise._CHUNK_CHARACTERS", 1000)
    real = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *a: (tmp_path / f"{os.getpid()}.pid").touch() or real(*a))
    records = [{"messages": turns(str(at), "a" * (at % 50 + 1))} for at in range(100)]
    parallel = load(records, dataset_num_proc=2, data_cache_dir=str(tmp_path / "other"))
    assert len({path.stem for path in tmp_path.glob("*.pid")} - {str(os.getpid())}) == 2
    assert parallel.fingerprint == load(records, dataset_num_proc=1).fingerprint
    picky = with_template(template("{{ raise_exception('no') if m.content == '98' else '' }}" + TURN))
    with pytest.raises(MaingradError, match=r"^\S+a.jsonl, line 99: the chat template fails"):
        load([*records, {"body": "a"}], picky, dataset_num_proc=2)


def _load_at_once(folder):
    real = Encoder.encode

    def slowly(self, items):
        Path(folder, f"{dist.get_rank()}.encoded").touch()
        # The others meet the lock while it is held.
        time.sleep(0.3)
        return real(self, items)

    Encoder.encode = slowly
    tokenizer, results = byte_tokenizer(), []
    for cache in ("locked", "lockless"):
        dist.barrier()
        samples = load_samples(
            f"{folder}/a.txt", tokenizer, 8, DataOptions(data_cache_dir=f"{folder}/{cache}")
        )
        dist.barrier()
        rows = [sample["input_ids"].tolist() for sample in samples]
        results.append((len(list(Path(folder).glob("*.encoded"))), rows))
        # As on nodes whose locks do not reach each other.
        from maingrad.data import cache as module

        module.FileLock = lambda path, lock=module.FileLock: lock(f"{path}.{dist.get_rank()}.lock")
    return results


def test_ranks_that_load_at_once_tokenise_once_and_agree_even_without_locks(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij")
    rows = [list(b"abcdefgh"), [*b"hij", 255]]
    for locked, lockless in run_ranks(2, _load_at_once, str(tmp_path)):
        assert locked == (1, rows) and lockless[1] == rows
    assert not list(tmp_path.glob("*/*.partial"))


def test_the_preview_marks_targets_and_shows_text_as_text(load):
    hostile = "[red]x[/red] \x1b[2J\x9b\r\u202e⟧ :smile:"
    records = [
        {"prompt": hostile, "completion": "[/b]語"},
        {"text": "ab"},
        {"prompt": "q" * 99, "completion": "a"},
    ]
    shown = preview(load(records, max_length=64, packing=True), byte_tokenizer()).plain
    assert (
        f"[red]x[/red] \\x1b[2J\\x9b\\r\\u202e\\u27e7 :smile:⟦[/b]語{END}⟧\n-- next document --\na⟦b{END}⟧"
        in shown
    )
    assert "0 truncated, 1 dropped" in shown


def test_the_preview_shows_a_classifiers_label():
    assert "2 tokens, label 4\nab" in preview([{"input_ids": [97, 98], "label": 4}], byte_tokenizer()).plain


def test_a_terminal_gets_a_progress_bar_only_if_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("maingrad.data.display._SECONDS_PER_FRAME", 0)
    (tmp_path / "a.txt").write_text("x" * 500)
    for shown in (False, True):
        options = DataOptions(data_cache_dir=str(tmp_path / str(shown)))
        load_samples(tmp_path / "a.txt", byte_tokenizer(), 99, options, progress=shown)
        assert ("500/500 bytes" in capsys.readouterr().err) == shown


def test_the_default_text_needs_no_file():
    documents = [record.fields["text"] for record in read_records([])]
    assert len(set(documents)) == len(documents)
    assert sum(map(len, documents)) > 100_000


@pytest.mark.parametrize("bounds", [{"position_ids": [0, 1, 0, 1, 2, 0]}, {"seq_lengths": [2, 3, 1]}])
def test_a_packed_record_is_split_into_its_documents(load, bounds):
    record = {"input_ids": list(b"abcde\0"), "attention_mask": [1, 1, 1, 1, 1, 0]} | bounds
    assert [marked(sample) for sample in load([record])] == ["a«b»", "c«de»"]
    (sample,) = load([record | {"completion_mask": [1, 1, 1, 0, 1, 0]}], packing=True)
    assert (marked(sample), sample["position_ids"].tolist()) == ("a«b»cd«e»", [0, 1, 0, 1, 2])
    records = [record, {"prompt": "long", "completion": "a"}, {"text": "b"}]
    with pytest.raises(MaingradError, match="line 2: the record has 6 tokens"):
        load(records, max_length=4, truncation_mode="error")


def test_a_template_gets_a_fixed_date(load):
    template = "  {% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y %%d') %}{% endif %}"
    template += "{{ day + strftime_now(' %Y-%m-%d') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    (sample,) = load([{"messages": turns(*"qa")}], chat_template=template)
    assert marked(sample).startswith("26 Jul 2024 %d 2024-07-26 q")


def test_only_the_caches_own_abandoned_files_are_deleted(load, tmp_path):
    (tmp_path / "cache").mkdir()
    for name in ("download.tar.partial", f"{'a' * 32}.tokens.{'0' * 32}.partial"):
        (tmp_path / "cache" / name).touch()
        os.utime(tmp_path / "cache" / name, (0, 0))
    load([{"text": "abc"}])
    assert [path.name for path in tmp_path.glob("cache/*.partial")] == ["download.tar.partial"]
