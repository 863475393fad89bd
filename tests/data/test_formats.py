"""Other trainers' records mean here what they mean there, or are refused with the reason."""

import datetime
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from record_files import WRITERS

from maingrad import MaingradError
from maingrad.data import DataOptions, byte_tokenizer, load_samples
from maingrad.data.writer import write_records


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(*records, suffix="jsonl", **options):
        WRITERS[suffix](path := tmp_path / f"a.{suffix}", list(records))
        return load_samples(path, tokenizer, 2000, DataOptions(data_cache_dir=tmp_path / "cache", **options))

    return load


def targets(samples):
    """The trained text, with a bar for each stop token."""
    ids = [token for sample in samples for token in sample["labels"].tolist() if token >= 0]
    return bytes(ids).replace(b"\xff", b"|").decode()


def tokens(samples):
    return [(bytes(sample["input_ids"].tolist()), sample["labels"].tolist()) for sample in samples]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


Q, GOOD, BAD = turn("user", "q"), turn("assistant", "good"), turn("assistant", "bad")
CHAT = {"messages": [Q, GOOD]}
OTHER_TASKS = [
    ({"prompt": "q", "chosen": "good", "rejected": "bad"}, "rejected", "DPO"),
    ({"instruction": "q", "chosen": "good", "rejected": "bad"}, "rejected", "DPO"),
    ({"conversations": [Q, GOOD, Q], "chosen": GOOD, "rejected": BAD}, "chosen", "DPO"),
    (CHAT | {"rejected_response": "bad"}, "rejected_response", "DPO"),
    ({"messages": [Q], "chosen_response": [GOOD], "rejected_response": [BAD]}, "chosen_response", "DPO"),
    ({"chosen_messages": [Q, GOOD], "rejected_messages": [Q, BAD]}, "rejected_messages", "DPO"),
    (
        {"input": CHAT, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        "non_preferred_output",
        "DPO",
    ),
    ({"src": ["q"], "tgt": [], "response": [["good"], ["bad"]], "sort": [1, 0]}, "sort", "DPO"),
    ({"messages": [Q, BAD], "label": False}, "label", "KTO"),
    ({"prompt": "q", "completion": "bad", "label": 0}, "label", "KTO"),
    ({"instruction": "q", "output": "bad", "kto_tag": False}, "kto_tag", "KTO"),
    (CHAT | {"images": ["cat.png"]}, "images", "multimodal"),
    ({"conversations": [Q, GOOD], "image": "cat.png"}, "image", "multimodal"),
    ({"instruction": "q", "output": "a", "audios": ["a.wav"]}, "audios", "multimodal"),
    ({"messages": [Q | {"images": ["cat.png"]}, GOOD]}, "images", "multimodal"),
    ({"messages": [turn("user", [{"type": "image", "text": "a"}])]}, "image", "multimodal"),
    (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs", "chat template"),
]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("record", "field", "task"), OTHER_TASKS)
def test_a_record_for_another_task_is_refused_with_its_field_and_task(load, suffix, record, field, task):
    with pytest.raises(MaingradError, match=rf'(line|row) \d: .*"{field}".*{task}'):
        load(record, suffix=suffix)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "more", [{"label": True}, {"label": "math"}, {"images": []}, {"rejected": None}, {"sort": 3}]
)
def test_fields_that_do_not_change_a_chats_meaning_are_ignored(load, suffix, more):
    assert targets(load(CHAT | more, suffix=suffix)) == "good|"


def test_a_plain_texts_label_and_image_are_metadata(load):
    assert targets(load({"text": "abc", "label": 0, "image": "a.png"})) == "bc|"


def test_a_classifiers_table_is_told_to_name_its_column_and_not_about_kto(load):
    with pytest.raises(MaingradError, match="--dataset_text_field"):
        load({"sentence": "a", "label": 0}, suffix="csv")


def test_naming_the_format_passes_over_another_tasks_field_with_a_note(load):
    samples = load(CHAT | {"rejected": [Q, BAD]}, record_format="messages")
    assert targets(samples) == "good|" and samples.notes == ['the field "rejected" is passed over']


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "q", "chosen": "good", "rejected": "bad"}, {"dataset_completion_field": "chosen"}),
        ({"chosen": [Q, GOOD], "rejected": [Q, BAD]}, {"dataset_messages_field": "chosen"}),
        (
            {"conversations": [Q, BAD, Q], "chosen": GOOD, "rejected": BAD},
            {"dataset_prompt_field": "conversations", "dataset_completion_field": "chosen"},
        ),
    ],
)
def test_naming_the_chosen_answers_trains_on_them_alone(load, record, options):
    assert targets(load(record, **options)) == "good|"


def switched(**switch):
    return {"messages": [Q, BAD | switch, Q, GOOD]}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "record",
    [
        *(switched(**{name: 0.0}) for name in ("weight", "loss_weight", "loss_scale")),
        *(switched(**{name: False}) for name in ("loss", "train", "training")),
        switched() | {"label": [0, 1]},
        {
            "messages": [
                Q | {"loss_weight": 0, "weight": 1},
                BAD | {"loss_weight": 0},
                Q,
                GOOD | {"loss": True},
            ]
        },
    ],
)
def test_an_answer_that_is_switched_off_stays_as_context(load, suffix, record):
    samples = load(record, suffix=suffix)
    assert targets(samples) == "good|" and b"bad" in tokens(samples)[0][0]


def test_a_label_switches_each_turn_of_src_and_tgt(load):
    assert targets(load({"src": ["q", "q"], "tgt": ["bad", "good"], "label": [0, 1]})) == "good|"


def test_a_label_switches_a_completion_without_a_template(load):
    records = [{"src": "q", "tgt": tgt, "label": [on]} for tgt, on in (("bad", 0), ("good", 1))]
    samples = load(*records, apply_chat_template=False)
    assert targets(samples) == "good|" and samples.counts.dropped == 1


def test_is_system_makes_the_first_src_the_system_prompt(load):
    record = {"src": ["s", "q"], "tgt": ["", "good"], "is_system": 1}
    assert tokens(load(record)) == tokens(load(CHAT | {"system": "s"}))


def test_an_answer_that_is_switched_off_is_refused_where_every_token_is_trained(load):
    with pytest.raises(MaingradError, match=r"switched off.*--assistant_only_loss true"):
        load(switched(weight=0), assistant_only_loss=False)


ONE, TWO = {"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": "z"}}
TOOL = {"name": "f", "parameters": {"type": "object"}}
CANONICAL = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        Q,
        turn("assistant", "wait", tool_calls=[{"type": "function", "function": one} for one in (ONE, TWO)]),
        turn("tool", '[{"type": "cat"}]'),
        turn("tool", "[]"),
        turn("assistant", "good", reasoning_content="hm"),
    ],
}


def respelled(start, end, *turns, **fields):
    messages = CANONICAL["messages"]
    return CANONICAL | {"messages": [*messages[:start], *turns, *messages[end:]], **fields}


def part(kind, **fields):
    return {"type": kind, **fields}


def calling(*calls):
    return respelled(1, 2, turn("assistant", "wait", tool_calls=list(calls)))


WAIT = turn("assistant", "wait")
SPELLINGS = {
    "arguments as text": calling(*(one | {"arguments": json.dumps(one["arguments"])} for one in (ONE, TWO))),
    "args": calling(*({"name": one["name"], "args": one["arguments"]} for one in (ONE, TWO))),
    "calls as text": calling(json.dumps(ONE), json.dumps(TWO)),
    "tool_call turns": respelled(1, 2, WAIT, *(turn("tool_call", json.dumps(one)) for one in (ONE, TWO))),
    "a function turn": respelled(1, 2, WAIT, turn("function", json.dumps([ONE, TWO]))),
    "parts with values": respelled(
        1,
        2,
        turn(
            "assistant",
            [part("text", value="wait"), *(part("tool_call", value=json.dumps(one)) for one in (ONE, TWO))],
        ),
    ),
    "tool_use and tool_result": respelled(
        1,
        4,
        turn(
            "assistant",
            ["wait", *(part("tool_use", name=one["name"], input=one["arguments"]) for one in (ONE, TWO))],
        ),
        turn("user", [part("tool_result", content=text) for text in ('[{"type": "cat"}]', "[]")]),
        tools=[{"name": "f", "input_schema": TOOL["parameters"]}],
    ),
    "results as JSON": respelled(2, 4, turn("tool_response", [part("cat")]), turn("observation", [])),
    "a reasoning part": respelled(
        4, 5, turn("assistant", [part("reasoning", text="hm"), part("output_text", text="good")])
    ),
    "a refusal": respelled(4, 5, turn("assistant", None, refusal="good", reasoning_content="hm")),
    "a flat tool": CANONICAL | {"tools": [{"type": "function", **TOOL}]},
    "messages as text": CANONICAL | {"messages": [json.dumps(one) for one in CANONICAL["messages"]]},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_calls_and_parts_gives_the_same_sample(load, spelling):
    expected = load(CANONICAL)
    assert all(text in targets(expected) for text in ("wait", json.dumps(ONE), json.dumps(TWO), "hm", "good"))
    assert tokens(load(SPELLINGS[spelling])) == tokens(expected)


def test_a_conversation_of_pairs_is_a_chat(load):
    assert tokens(load({"conversation": [{"human": "q", "assistant": "good"}]})) == tokens(load(CHAT))


MIXED = [
    CANONICAL,
    calling(TWO) | {"tools": [{"type": "function", "function": {"name": "g"}}]},
    switched(weight=0) | {"system": "s"},
    {"instruction": "q", "output": "a"},
    {"text": "abc"},
]
DAY = datetime.datetime(2024, 5, 1)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_mixed_records_give_the_same_samples_from_any_file(load, suffix):
    assert tokens(load(*MIXED, suffix=suffix)) == tokens(load(*MIXED))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: data, MIXED),
        (lambda data: data.select([4, 1]).with_format("numpy"), [MIXED[4], MIXED[1]]),
        (lambda data: data.select([4]).with_transform(lambda rows: {"text": ["new"]}), [{"text": "new"}]),
    ],
)
def test_a_data_set_gives_the_samples_of_its_file(load, tmp_path, tokenizer, change, expected):
    datasets = pytest.importorskip("datasets")
    rows = pyarrow.array([record | {"written": DAY, "raw": b"\xff"} for record in MIXED])
    data = change(datasets.Dataset(pyarrow.Table.from_struct_array(rows)))
    name = write_records(data, tmp_path / "first")
    assert write_records(data, tmp_path / name) == name
    samples = load_samples(tmp_path / name, tokenizer, 2000, DataOptions(data_cache_dir=tmp_path / "cache"))
    assert tokens(samples) == tokens(load(*expected))


@pytest.mark.parametrize(("spelling", "noted"), [("a flat tool", True), ("arguments as text", False)])
def test_arguments_that_arrow_may_have_changed_get_a_note(load, spelling, noted):
    samples = load(SPELLINGS[spelling], suffix="parquet")
    assert any("as JSON strings" in note for note in samples.notes) == noted


def test_an_argument_that_arrow_made_a_timestamp_is_refused(load):
    with pytest.raises(MaingradError, match='row 1: message 2: "arguments" is not JSON'):
        load(calling({"name": "f", "arguments": {"day": DAY}}), suffix="parquet")


def test_a_folder_trains_despite_an_empty_file_and_a_blank_one(tmp_path, tokenizer):
    (folder := tmp_path / "data").mkdir()
    for name, text in {"a.jsonl": "", "b.txt": "abc", "c.jsonl": '{"text": ""}'}.items():
        (folder / name).write_text(text)
    options = DataOptions(data_cache_dir=tmp_path / "cache")
    samples = load_samples(folder, tokenizer, 9, options)
    assert targets(samples) == "bc|" and samples.counts.dropped == 1
    assert samples.notes == [f"{folder / 'a.jsonl'}: passed over, as it is empty"]
    (folder / "b.txt").write_text("")
    (folder / "c.jsonl").unlink()
    with pytest.raises(MaingradError, match="the data set is empty"):
        load_samples(folder, tokenizer, 9, options)


def test_a_table_with_a_category_named_text_is_told_to_name_its_column(load):
    rows = [{"sentence": "hi", "kind": "audio"}, {"sentence": "hello", "kind": "text"}] * 2
    with pytest.raises(MaingradError, match=r'line 2: .*"sentence", "kind".*--dataset_text_field'):
        load(*rows, suffix="csv")
    assert targets(load(*rows, suffix="csv", dataset_text_field="sentence")) == "i|ello|" * 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (switched(loss_scale=2.0), 'message 2: "loss_scale" must be 0 or 1, not 2.0'),
        (switched(train_detail=[{"begin_offset": 0}]), '"train_detail" switches the loss within a turn'),
        (switched(content=[part("text", text="a", train=False)]), '"train" switches the loss within a turn'),
        ({"messages": [Q, GOOD, turn("tool_call", ONE, loss=False)]}, "the call is part of the answer"),
        ({"messages": [Q | {"loss_weight": 1}, GOOD]}, '"loss_weight" asks to train on a user turn'),
        (switched() | {"label": [1]}, '"label" has 1 switch(es) for the loss, but there are 2'),
        (calling({"name": "f", "kwargs": {"x": 1}}), 'a tool call has no "arguments", but ["kwargs"]'),
        ({"messages": [turn("system", "s"), Q, GOOD], "system": "t"}, "two system prompts"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, record, cause):
    with pytest.raises(MaingradError, match=re.escape(cause)):
        load(record)
