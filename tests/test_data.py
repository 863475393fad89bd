import json
import re
from itertools import pairwise, zip_longest

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoTokenizer

from maingrad import MaingradError
from maingrad.data.batches import SampleOrder, StepBatches, pad_batch
from maingrad.data.readers import read_documents
from maingrad.data.tokens import Windows, byte_tokenizer, encode

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
TEXTS = ["one\u2028two\u0085three", "kept\r\nas written\n\n", "null", " {{name}} [b]007[/b] ", "naïve 語 🙂"]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return list(read_documents([str(tmp_path / name)]))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_d4_files_survive_however_they_were_saved(tmp_path, encoding, newline):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS]
    jsonl = newline + (newline + "  " + newline).join(lines)
    assert read(tmp_path, "a.JSONL", jsonl.encode(encoding)) == TEXTS
    text = "  naïve\u2028語\n\n\nend\f\n"
    assert read(tmp_path, "a.txt", text.replace("\n", newline).encode(encoding)) == [text]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON (Extra data"),
        (b'{"body": "a"}', 'no "text" field; its fields are ["body"]'),
        (b'{"text": null}', '"text" must be a string, not null'),
        (b"[", "not valid JSON (the start of an array"),
        (b'["a"]', "expected an object"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
        (b'{"text": "\\ud83d"}', '"text" holds \\ud83d'),
        (b"{\0}\0", "a NUL byte"),
        pytest.param(b"[" * 100_000, "not valid JSON (nested too deeply", id="deep"),
    ],
)
def test_d5_a_broken_line_is_named(tmp_path, line, cause):
    with pytest.raises(MaingradError, match=re.escape(f"a.jsonl, line 3: {cause}")):
        read(tmp_path, "a.jsonl", b'{"text": "fine"}\n\n' + line + b"\n")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "a.txt is empty"),
        ("a.jsonl", b'{"text": ""}\n', "a.jsonl is empty"),
        ("a.csv", b"text\nhello\n", ".csv files are not read"),
        ("a.txt", "abc".encode("utf-16")[:-1], "a.txt is not valid utf-16"),
    ],
)
def test_a_file_without_usable_text_is_refused(tmp_path, name, content, cause):
    with pytest.raises(MaingradError, match=cause):
        read(tmp_path, name, content)


def test_the_default_text_needs_no_file():
    documents = list(read_documents([]))
    assert len(set(documents)) == len(documents)
    assert sum(map(len, documents)) > 100_000


@pytest.fixture(scope="module")
def saved_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@quick
@given(text=st.text(st.characters(codec="utf-8")))
def test_the_saved_byte_tokenizer_is_utf8(saved_tokenizer, text):
    (ids,) = encode([text], saved_tokenizer)
    assert ids == [*text.encode(), 255]
    assert saved_tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_long_text_is_kept_whole_without_a_warning(monkeypatch):
    tokenizer, warnings = byte_tokenizer(), []
    tokenizer.model_max_length = 16
    tokenizer.backend_tokenizer.enable_truncation(16)
    monkeypatch.setattr("logging.Logger.handle", lambda _, record: warnings.append(record.getMessage()))
    assert list(encode(["ab" * 500] * 600, tokenizer)) == [[97, 98] * 500 + [255]] * 600
    assert warnings == []


def test_a_document_gets_one_start_and_one_end_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    assert list(encode(["a"], tokenizer)) == [[97, 255]]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    assert list(encode(["a", "<s>a<|endoftext|>"], tokenizer)) == [[256, 97, 255]] * 2


@quick
@given(st.lists(st.lists(st.integers(0, 70_000), max_size=30), max_size=5), st.integers(2, 9))
def test_every_token_after_a_documents_first_is_a_target_once(documents, length):
    windows = Windows(documents, length)
    rows = [windows[i]["input_ids"].tolist() for i in range(len(windows))]
    assert all(2 <= len(row) <= length for row in rows)
    assert [pair for row in rows for pair in pairwise(row)] == [p for ids in documents for p in pairwise(ids)]


def replicas(size, total, micro, dp_size, position=0):
    return [
        StepBatches(
            range(size),
            SampleOrder(size, total, seed=3, position=position),
            list,
            micro_batch_size=micro,
            dp_rank=rank,
            dp_size=dp_size,
        )
        for rank in range(dp_size)
    ]


def in_step_order(shares):
    return [sample for turn in zip_longest(*shares, fillvalue=[]) for batch in turn for sample in batch]


@quick
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.integers(0, 40))
def test_a_step_has_the_same_samples_on_any_layout_and_after_a_resume(size, total, micro, dp_size, stop):
    alone = SampleOrder(size, total, seed=3)
    for _ in range(stop):
        alone.take()
    resumed = replicas(size, total, micro, dp_size, alone.position)
    for _ in range(2 * alone.steps_per_epoch):
        assert in_step_order([replica.take() for replica in resumed]) == alone.take()


def test_each_epoch_and_seed_shuffles_all_samples_anew():
    order = SampleOrder(20, 20, seed=0)
    epochs = [order.take(), order.take(), SampleOrder(20, 20, seed=1).take()]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_n2_ten_micro_batches_in_fours_make_three_steps():
    (replica,) = replicas(size=20, total=8, micro=2, dp_size=1)
    assert [len(replica.take()) for _ in range(replica.order.steps_per_epoch)] == [4, 4, 2]


def test_h3_seven_samples_on_two_replicas_count_once():
    pair = replicas(size=7, total=2, micro=1, dp_size=2)
    steps = [[replica.take() for replica in pair] for _ in range(4)]
    assert sorted(sample for step in steps for sample in in_step_order(step)) == list(range(7))
    assert steps[-1][1] == []


def test_padding_is_ignored_but_a_real_token_with_its_id_is_not():
    rows = [torch.tensor([5, 0, 7]), torch.tensor([6, 0])]
    batch = pad_batch([{"input_ids": row, "labels": row} for row in rows], mask=True)
    assert batch["labels"].tolist() == [[5, 0, 7], [6, 0, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
