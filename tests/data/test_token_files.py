"""Megatron's and PaddleNLP's token files, read in place."""

import os
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from corpora import Replicas, arguments_in, prepared, write_indexed, write_texts

from maingrad import MaingradError
from maingrad.data import read_records
from maingrad.data.batches import hold_out_evenly
from maingrad.data.shuffling import permuted
from maingrad.data.sources import find_sources
from maingrad.data.token_files import TokenFiles

_chance = random.Random(0)
# Of one to three sentences, and an end token.
DOCUMENTS = [
    [*([_chance.randrange(255) for _ in range(_chance.randrange(1, 9))] for _ in range(n % 3)), [7, 255]]
    for n in range(20)
]
FLAT = [token for document in DOCUMENTS for sentence in document for token in sentence]
STARTS = set(np.cumsum([0, *(sum(map(len, document)) for document in DOCUMENTS)]).tolist())


def paddle_npy(prefix):
    np.save(f"{prefix}_ids.npy", np.array(FLAT, "uint16"))
    lens = [len(sentence) for document in DOCUMENTS for sentence in document]
    np.savez(f"{prefix}_idx.npz", lens=lens, docs=np.cumsum([0, *map(len, DOCUMENTS)]))
    return f"{prefix}_ids.npy"


def plain_npy(prefix, dtype=">i4"):
    np.save(f"{prefix}.npy", np.array(FLAT, dtype))
    return f"{prefix}.npy"


FORMS = {
    "uint16": lambda prefix: write_indexed(prefix, DOCUMENTS),
    "int32": lambda prefix: write_indexed(prefix, DOCUMENTS, "int32"),
    "Megatron's lazy": lambda prefix: write_indexed(prefix, DOCUMENTS, "int64", lazy="int64"),
    "PaddleNLP's lazy": lambda prefix: write_indexed(prefix, DOCUMENTS, "uint32", lazy="int32"),
    "PaddleNLP's npy": paddle_npy,
    "npy": plain_npy,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_every_token_as_a_target_once(tmp_path, form):
    path = FORMS[form](tmp_path / "a")
    for length in (2, 5, 16, 1000):
        joined, apart = (list(TokenFiles([path], length, packed=packed, eos=255)) for packed in (False, True))
        assert {len(one["input_ids"]) for one in joined[:-1]} <= {length}
        assert [token for one in joined for token in one["labels"][1:].tolist()] == FLAT[1:]
        assert [token for one in apart for token in one["input_ids"][1:].tolist()] == FLAT[1:]
        expected = [-100 if at in STARTS else token for at, token in enumerate(FLAT)][1:]
        assert [token for one in apart for token in one["labels"][1:].tolist()] == expected
        assert all(((one["position_ids"] == 0) == (one["labels"] == -100)).all() for one in apart)


def test_documents_of_very_unequal_lengths_are_found(tmp_path):
    chance = random.Random(1)
    lengths = [chance.randrange(most) for most in (3, 400, 2, 30) for _ in range(60)]
    path = write_indexed(tmp_path / "a", [[[1] * length] for length in lengths])
    targets = np.concatenate([one["labels"][1:] for one in TokenFiles([path], 37, packed=True)])
    assert set(np.flatnonzero(targets < 0) + 1) == set(np.cumsum(lengths)) - {0, sum(lengths)}


def test_paddlenlps_loss_mask_acts(tmp_path):
    path = write_indexed(tmp_path / "a", DOCUMENTS)
    (np.arange(len(FLAT)) % 3 > 0).astype("uint8").tofile(tmp_path / "a.lsm")
    [sample] = TokenFiles([path], 1000)
    assert sample["input_ids"].tolist() == FLAT
    assert sample["labels"].tolist() == [token if at % 3 else -100 for at, token in enumerate(FLAT)]


def test_a_token_file_is_found_by_any_of_its_names(tmp_path):
    first, second = write_indexed(tmp_path / "a", DOCUMENTS), paddle_npy(tmp_path / "b")
    np.save(tmp_path / "a_train_indexmap_8ns_16sl_1234s_shuffle_idx.npy", np.arange(999))
    (tmp_path / "notes.txt").write_text("Tokenised in May.")

    def found(*names):
        return [source.name for source in find_sources([f"{tmp_path}/{name}" for name in names])[0]]

    assert found("a") == found("a.bin") == found("a.idx") == found("a.*") == [first]
    assert found("b") == found("b_ids.npy") == found("b_idx.npz") == [second]
    assert found("") == [first, second]
    assert "passed over 2 file(s)" in find_sources(tmp_path)[1][0]
    os.remove(tmp_path / "a.idx")
    with pytest.raises(MaingradError, match=r"a\.bin lacks its other half"):
        found("")
    with pytest.raises(MaingradError, match=r"NAME\.bin with NAME\.idx"):
        found("a.bin")
    text = write_texts(tmp_path / "corpus.jsonl", ["word " * 999])
    assert found("") == [str(text), f"{tmp_path}/notes.txt"]
    for attempt in (
        lambda: list(read_records(second)),
        lambda: prepared(arguments_in(tmp_path, data=[second, text])),
    ):
        with pytest.raises(MaingradError, match=r"holds token ids.*--data_weights"):
            attempt()


@pytest.mark.parametrize("names", ["a.bin a.idx a.lsm b_ids.npy b_idx.npz", "./a.idx a.bin b_ids.npy", "*"])
def test_a_token_file_counts_once_where_the_shell_names_all_its_parts(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    expected = [write_indexed("a", DOCUMENTS), paddle_npy("b")]
    Path("a.lsm").write_bytes(b"\1" * len(FLAT))
    sources, notes = find_sources(names.split())
    assert ([one.name for one in sources], notes) == (expected, [])
    sources, [note] = find_sources([*names.split(), tmp_path])
    assert len(sources) == 4 and "2 file(s) are named more than once" in note


def test_options_for_text_are_said_to_have_no_effect(tmp_path):
    arguments = arguments_in(tmp_path, data=write_indexed(tmp_path / "a", DOCUMENTS), packing=True)
    assert "no effect" not in prepared(arguments).rows
    said = prepared(replace(arguments, encoding="gbk", chat_template="chatml")).rows["no effect"]
    assert said.startswith("encoding, chat_template: ")


def test_a_folder_of_text_still_gives_its_text_beside_larger_arrays(tmp_path):
    text = write_texts(tmp_path / "corpus.jsonl", ["word " * 40])
    assert os.path.getsize(write_indexed(tmp_path / "corpus", DOCUMENTS, "int32")) > os.path.getsize(text)
    np.save(tmp_path / "embeddings.npy", np.ones((40, 768), "float32"))
    sources, [note] = find_sources(tmp_path)
    assert [one.name for one in sources] == [str(text)] and "corpus.bin, embeddings.npy" in note


def test_the_index_of_a_blend_is_not_taken_for_tokens(tmp_path):
    path = write_indexed(tmp_path / "a", DOCUMENTS)
    np.save(tmp_path / f"{'5f' * 16}_index.npy", np.arange(99, dtype="uint8") % 3)
    assert [one.name for one in find_sources(tmp_path)[0]] == [path]


def test_an_end_token_that_ends_no_document_is_reported(tmp_path):
    np.save(path := str(tmp_path / "a.npy"), np.array([5, 6, 255, 7, 8], "uint16"))
    assert TokenFiles([path], 8, packed=True, eos=255).describe().endswith("by the end token, 255")
    assert "2, which is NOT in the first 5 tokens" in TokenFiles([path], 8, packed=True, eos=2).describe()


def test_no_array_is_unpickled(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", objects := np.array([[1], [2, 3]], object))
    paddle_npy(tmp_path / "b")
    np.savez(tmp_path / "b_idx.npz", lens=objects)
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    for source, said in zip(find_sources(tmp_path)[0], ("holds object", "is damaged"), strict=True):
        with pytest.raises(MaingradError, match=said):
            TokenFiles([source.name], 8, packed=True, eos=255)


def test_a_worker_reports_damage_without_its_traceback(tmp_path):
    np.save(tmp_path / "a.npy", np.where(np.arange(9000) == 4000, 256, 1))
    job = Replicas(arguments_in(tmp_path, data=tmp_path / "a.npy"), 600, micro=600, workers=1)
    with job.batches[0], pytest.raises(MaingradError, match=r"^\S+a\.npy, token 4,000 .*tokenizer\Z"):
        job.samples(1)


def patch(path, at, data):
    content = bytearray(Path(path).read_bytes())
    content[at : at + len(data) or None] = data
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("form", "damage", "said"),
    [
        (
            "uint16",
            lambda: os.truncate("a.bin", 100),
            r"a\.bin is cut short: it ends at byte 100, and a\.idx",
        ),
        ("uint16", lambda: os.truncate("a.idx", 100), r"a\.idx is cut short: it ends at byte 100"),
        ("uint16", lambda: os.truncate("a.idx", 20), r"a\.idx is damaged or cut short"),
        ("uint16", lambda: patch("a.idx", 0, b"??"), r"a\.idx is damaged at byte 0"),
        ("uint16", lambda: patch("a.idx", 17, b"\7"), r"type 7: no token ids"),
        (
            "uint16",
            lambda: patch("a.idx", -24, b"\x7f" * 8),
            r"a\.idx is damaged at byte \d+, in document 19",
        ),
        ("uint16", lambda: patch("a.bin", 80, b"\0\1"), r"a\.bin, token 40 \(byte 80\): the id is 256"),
        ("int32", lambda: patch("a.bin", 8, b"\xff" * 4), r"token 2 \(byte 8\): the id is -1"),
        ("uint16", lambda: patch("a.bin", 0, b"version https://git-lfs.github"), "Git LFS pointer"),
        ("uint16", lambda: Path("a.lsm").write_bytes(b"\1"), r"a\.lsm is cut short"),
        ("npy", lambda: os.truncate("a.npy", 200), r"a\.npy is cut short: it ends at byte 200"),
        ("npy", lambda: patch("a.npy", 0, b"\1\0"), r"a\.npy is damaged at byte 0"),
        ("npy", lambda: plain_npy("a", "float32"), "one row of whole numbers"),
        ("npy", lambda: np.save("a.npy", np.ones((2, 3), int)), r"shape \(2, 3\)"),
        ("PaddleNLP's npy", lambda: os.truncate("a_idx.npz", 99), r"a_idx\.npz is damaged"),
        ("PaddleNLP's npy", lambda: np.savez("a_idx.npz", lens=[3]), r"a_idx\.npz counts 3 tokens"),
    ],
)
def test_damage_is_named_with_its_place(tmp_path, monkeypatch, form, damage, said):
    monkeypatch.chdir(tmp_path)
    path = FORMS[form]("a")
    damage()
    with pytest.raises(MaingradError, match=said):
        list(TokenFiles([path], 8, packed=True, vocabulary=256, eos=255))


@pytest.mark.filterwarnings("ignore")
def test_a_npy_header_with_any_wrong_byte_is_read_or_named(tmp_path):
    sound, chance, refused = Path(path := plain_npy(tmp_path / "a")).read_bytes(), random.Random(0), 0
    for at in range(80):
        for byte in (*b" 0b({'", chance.randrange(256)):
            Path(path).write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
            try:
                TokenFiles([find_sources(tmp_path)[0][0].name], 8, vocabulary=256)
            except MaingradError as error:
                refused += 1
                assert "a.npy" in str(error)
    assert refused > 400


def test_an_epoch_of_several_files_has_each_window_once_but_those_held_out(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(100 * number, 100 * number + 100))
    job = Replicas(arguments_in(tmp_path, data=tmp_path, max_length=4, eval_fraction=0.1), 59, replicas=2)
    first, second = job.samples(1), job.samples(1)
    held = [bytes(one["labels"][1:].tolist()) for one in job.data.evaluation[""]]
    assert first != second and sorted(first) == sorted(second)
    assert list(b"".join(sorted(first + held))) == [*range(1, 100), *range(101, 200)]


def test_an_even_hold_out_and_a_computed_shuffle_lose_nothing():
    for size in range(2, 40):
        for fraction in (0.01, 0.1, 0.5, 0.77):
            assert sorted(x for part in hold_out_evenly(range(size), fraction) for x in part) == [
                *range(size)
            ]
    for size in (1, 4096, 4097, 20_000, 65_536):
        order = permuted(np.arange(size), size, 1, 2)
        assert np.array_equal(np.sort(order), np.arange(size))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert abs(np.corrcoef(order, permuted(np.arange(size), size, 1, 3))[0, 1]) < 0.02
    # Resumed runs depend on these very numbers.
    assert permuted(np.arange(3), 10**12, 0).tolist() == [555927205290, 385893480508, 428284385449]
