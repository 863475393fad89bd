"""The preference records of TRL, LLaMA-Factory and others, as the samples of DPO and KTO."""

import random

import pytest
from record_files import WRITERS

from maingrad import MaingradError, TrainingArguments
from maingrad.data import byte_tokenizer, load_samples

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(objective, *records, suffix="jsonl", length=100, **options):
        WRITERS[suffix](path := tmp_path / f"a.{suffix}", list(records))
        options = TrainingArguments(objective=objective, data_cache_dir=tmp_path / "cache", **options)
        return load_samples(path, tokenizer, length, options)

    return load


def shown(row):
    """With a bar for each stop token, and the trained tokens in upper case."""
    text = bytes(row["input_ids"].tolist()).replace(b"\xff", b"|").decode()
    marked = (char.upper().replace("|", "!") for char in text)
    return "".join(b if on else a for a, b, on in zip(text, marked, row["labels"] >= 0, strict=True)).strip()


def turn(role, content):
    return {"role": role, "content": content}


def said(speaker, value):
    return {"from": speaker, "value": value}


Q, OLD, GOOD, BAD = turn("user", "q"), *(turn("assistant", one) for one in ("old", "good", "bad"))
TEXTS, CHATS = {"chosen": "good", "rejected": "bad"}, {"chosen": [GOOD], "rejected": [BAD]}
WHOLE = {"chosen": [Q, OLD, Q, GOOD], "rejected": [Q, OLD, Q, BAD]}
SHAREGPT = [said("human", "q"), said("gpt", "old"), said("human", "q")]
ONE, TWO = "<u>q|\n<a>", "<u>q|\n<a>old|\n<u>q|\n<a>"
PAIRED = {
    "TRL standard": ({"prompt": "it is "} | TEXTS, "it is "),
    "TRL conversational": ({"prompt": [Q, OLD, Q]} | CHATS, TWO),
    "TRL conversational, implicit": (WHOLE, TWO),
    "UltraFeedback": ({"prompt": "q", "messages": WHOLE["chosen"], "score_chosen": 8.5} | WHOLE, TWO),
    "a text before whole chats": ({"prompt": "q"} | WHOLE, TWO),
    "a system prompt apart": ({"prompt": [turn("system", "s")]} | WHOLE, "<s>s|\n" + TWO),
    "a text before answers": ({"prompt": "q"} | CHATS, ONE),
    "Orca": ({"system": "s", "question": "q"} | TEXTS, "<s>s|\n" + ONE),
    "alpaca": ({"instruction": "q", "input": "", "history": [["q", "old"]]} | TEXTS, TWO),
    "alpaca with input": ({"instruction": "q", "input": "i"} | TEXTS, "<u>q\n\ni|\n<a>"),
    "alpaca with messages": (
        {"instruction": "q", "input": "i", "history": [["q", "old"]]} | CHATS,
        TWO.removesuffix("|\n<a>") + "\n\ni|\n<a>",
    ),
    "answers that repeat the question": (
        {"prompt": [turn("system", "s"), Q, OLD, Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        "<s>s|\n" + TWO,
    ),
    "sharegpt": (
        {"conversations": SHAREGPT, "chosen": said("gpt", "good"), "rejected": said("gpt", "bad")},
        TWO,
    ),
    "ms-swift": ({"messages": [Q, OLD, Q, GOOD], "rejected_response": "bad"}, TWO),
    "ms-swift, whole": ({"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]}, TWO),
    "PaddleFormers": ({"messages": [Q], "chosen_response": [GOOD], "rejected_response": [BAD]}, ONE),
    "OpenAI": ({"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, ONE),
}
LABELLED = {
    "TRL standard": ({"prompt": "it is ", "completion": "bad", "label": False}, "it is "),
    "TRL conversational": ({"prompt": [Q, OLD, Q], "completion": [BAD], "label": False}, TWO),
    "alpaca": ({"instruction": "q", "output": "bad", "history": [["q", "old"]], "kto_tag": False}, TWO),
    "sharegpt": ({"conversations": [*SHAREGPT, said("gpt", "bad")], "kto_tag": False}, TWO),
    "messages": ({"messages": [Q, OLD, Q, BAD], "label": 0}, TWO),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("name", PAIRED)
def test_each_answer_of_a_pair_is_trained_after_its_generation_prompt_through_its_stop(load, name, suffix):
    record, prompt = PAIRED[name]
    samples = load("dpo", record, suffix=suffix)
    assert [list(map(shown, pair)) for pair in samples] == [[prompt + "GOOD!", prompt + "BAD!"]]
    assert samples.stop_tokens == [255] and (samples.chat_template is not None) == ("<a>" in prompt)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("name", LABELLED)
def test_a_label_is_of_the_last_answer(load, name, suffix):
    record, prompt = LABELLED[name]
    samples = load("kto", record, record | {[*record][-1]: type([*record.values()][-1])(1)}, suffix=suffix)
    assert [(shown(one.answer), one.desirable) for one in samples] == [(prompt + "BAD!", on) for on in (0, 1)]


def test_an_implicit_prompt_ends_before_the_word_in_which_the_texts_differ(load):
    [pair] = load("dpo", {"chosen": "the sky is blue", "rejected": "the sky is black"})
    assert list(map(shown, pair)) == ["the sky is BLUE!", "the sky is BLACK!"]


def test_a_pair_with_the_same_answer_twice_is_counted(load):
    same = {"prompt": "q", "chosen": "a", "rejected": "a"}
    samples = load("dpo", {"prompt": "q"} | TEXTS, same, same)
    assert len(samples) == 3 and "no preference (2 time(s), first in " in samples.describe()


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_so_is_a_prompt_that_ends_in_an_answer(load, objective):
    samples = load(objective, {"prompt": [Q, OLD, Q]} | CHATS, {"prompt": [Q, OLD]} | CHATS)
    assert "does not continue (1 time(s), first in " in samples.describe() and "line 2" in samples.describe()


def test_kto_takes_a_pair_as_two_answers_and_mismatches_each_prompt(load):
    samples = load("kto", {"prompt": "a"} | TEXTS, {"prompt": "b", "completion": "fine", "label": True})
    assert [(shown(one.answer), one.desirable) for one in samples] == [
        ("aGOOD!", 1),
        ("aBAD!", 0),
        ("bFINE!", 1),
    ]
    assert samples.describe().endswith("2 desirable, 1 undesirable")
    mismatched = [(shown(one.mismatched), shown(one.answer)) for one in samples]
    assert all(other[0] == own[0] and other != own for other, own in mismatched)
    assert sorted(other[1:] for other, _ in mismatched) == ["BAD!", "FINE!", "GOOD!"]


@pytest.mark.parametrize("mode", ["keep_start", "keep_end", "drop"])
def test_a_pair_is_cut_alike_and_is_kept_or_dropped_whole(load, mode):
    draw = random.Random(0)
    sizes = [(draw.randint(1, 9), draw.randint(0, 9), draw.randint(0, 9)) for _ in range(200)]
    records = [{"prompt": "p" * p, "chosen": "c" * c, "rejected": "r" * r} for p, c, r in sizes]
    expected = []
    for p, c, r in sizes:
        rows, over = ["p" * p + "C" * c + "!", "p" * p + "R" * r + "!"], max(p + max(c, r) + 1 - 8, 0)
        rows = [row[over * (mode == "keep_end") :][:8] for row in rows]
        if c and r and not (over and mode == "drop") and all(row[1:].strip("p") for row in rows):
            expected.append([row[0].lower() + row[1:] for row in rows])
    samples = load("dpo", *records, length=8, truncation_mode=mode)
    assert [list(map(shown, pair)) for pair in samples] == expected
    assert samples.counts.dropped == 200 - len(expected) and (samples.counts.truncated > 0) == (
        mode != "drop"
    )


GOOD_PAIR = {"prompt": "q"} | TEXTS


@pytest.mark.parametrize(
    ("objective", "record", "options", "message"),
    [
        ("dpo", LABELLED["messages"][0], {}, "give --objective kto"),
        ("dpo", {"messages": [Q, GOOD]}, {}, "leave --objective out"),
        ("dpo", {"prompt": "q", "rejected": "bad"}, {}, 'no "chosen"'),
        ("dpo", {"prompt": "q", "chosen": "good"}, {}, 'needs "chosen" and "rejected"'),
        ("dpo", {"prompt": "q", "chosen": [Q, GOOD], "rejected": [turn("user", "r"), BAD]}, {}, "Give both"),
        ("dpo", {"messages": [Q, GOOD], "rejected_messages": [turn("system", "s"), Q, BAD]}, {}, "Give both"),
        ("dpo", {"task": "q"} | TEXTS, {}, "give --dataset_prompt_field"),
        ("dpo", {"prompt": "q", "chosen": 1.5, "rejected": "bad"}, {}, '"chosen" must be a string'),
        ("dpo", GOOD_PAIR | {"images": ["cat.png"]}, {}, "multimodal"),
        ("dpo", GOOD_PAIR | {"chosen": "long" * 30}, {"truncation_mode": "error"}, "has 122 tokens"),
        ("kto", {"prompt": "q", "completion": "a"}, {}, 'needs "label" or "kto_tag"'),
        ("kto", {"prompt": "q", "completion": "a", "label": "maybe"}, {}, "must be true or false"),
        ("kto", {"text": "q a", "label": True}, {}, "needs a prompt and its answer"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(load, objective, record, options, message):
    with pytest.raises(MaingradError, match=f"line 2: .*{message}"):
        load(objective, GOOD_PAIR, record, **options)


@pytest.mark.parametrize(("records", "objective"), [(PAIRED, "dpo"), (LABELLED, "kto")])
def test_sft_names_the_objective_for_such_records(load, records, objective):
    for record, _ in records.values():
        with pytest.raises(MaingradError, match=f"--objective {objective}"):
            load("sft", record)


def test_plain_text_is_refused(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("some words")
    options = TrainingArguments(objective="dpo", data_cache_dir=tmp_path / "cache")
    with pytest.raises(MaingradError, match="plain text, which has no answers"):
        load_samples(tmp_path / "a.txt", tokenizer, 10, options)
