"""Sources that are read as the run goes."""

import gzip
import itertools
import json
import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
import torch
from corpora import Replicas, arguments_in, prepared, texts, write_indexed, write_texts

from maingrad import MaingradError
from maingrad.data import decoding, shards, streams
from maingrad.data.tokens import Encoder

TEXTS = texts(400, longest=30)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """A file of 10 kB then has many shards, lanes, blocks and groups."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 300)
    monkeypatch.setattr(streams, "SHARD_BYTES", 300)
    monkeypatch.setattr(streams, "_LANE_BYTES", 1000)
    monkeypatch.setattr(streams, "_UNEVEN", 0.35)
    monkeypatch.setattr(streams, "_GROUP_CHARACTERS", 8)


def streamed(folder, data, **options):
    return arguments_in(folder, data=data, streaming=True, **{"shuffle_buffer": 60} | options)


def write(folder, form, rows=TEXTS):
    path, lines = folder / f"a.{form}", write_texts(folder / "lines", rows).read_text("utf-8")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), path, row_group_size=10)
    else:
        content = {
            "jsonl": lambda: b"\xef\xbb\xbf" + lines.replace("\n", "\r\n").encode(),
            "ndjson": lambda: lines.encode("utf-16"),
            "jsonl.gz": lambda: gzip.compress(lines.encode()),
            "json": lambda: json.dumps([{"text": row} for row in rows], indent=1).encode(),
            "csv": lambda: "\n".join(["text", *(f'"{row}"' for row in rows)]).encode(),
            "txt": lambda: "\r\n".join(rows).encode(),
            "md": lambda: "".join(rows).replace(" ", "é").encode(),
        }
        path.write_bytes(content[form]())
    return path


def stream_of(job):
    return job.data.train.sources[0].samples


@pytest.mark.parametrize(
    "form", ["jsonl", "jsonl.gz", "parquet", *(slow(form) for form in ("ndjson", "json", "csv"))]
)
def test_an_epoch_has_the_samples_of_the_token_cache(tmp_path, form):
    path = write(tmp_path, form)
    cached = arguments_in(tmp_path, data=path, shuffle=False)
    expected = Replicas(cached, size := len(prepared(cached).train), micro=size).samples(1)
    assert Replicas(replace(cached, streaming=True), size, micro=size).samples(1) == expected
    # A prime, so that there is one lane, whose epochs are exact.
    job = Replicas(streamed(tmp_path, path), 53, micro=53)
    first, second = (both := job.samples(2 * size // 53 + 1))[:size], both[size : 2 * size]
    assert sorted(first) == sorted(second) == sorted(expected) and expected != first != second
    assert 0.8 < stream_of(job).estimate / size < 1.25
    seeks = form in ("jsonl", "parquet")
    assert ("cannot be entered in the middle" in job.data.rows["data"]) != seeks
    assert ("--file_format jsonl" in job.data.rows["data"]) == (form == "json")
    assert (len(stream_of(job).lanes(4)) == 4) == seeks


def test_a_long_row_group_is_said_to_be_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LONG_SHARD", 2000)
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), path := tmp_path / "a.parquet")
    assert "1 shard(s) cannot be entered in the middle" in prepared(streamed(tmp_path, path)).rows["data"]


@pytest.mark.parametrize("form", ["txt", "md"])
def test_a_plain_text_is_one_document_however_it_is_cut(tmp_path, form):
    path = write(tmp_path, form)
    job = Replicas(streamed(tmp_path, path, shuffle=False, shuffle_buffer=None), 1)
    expected = path.read_text("utf-8").encode()[1:] + b"\xff"
    assert len(stream_of(job)._shards) > 20
    assert b"".join(job.samples(len(expected) // 12)).startswith(expected + expected[:9])


def test_a_character_across_the_end_of_the_first_block_is_still_utf_8(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK", 64)
    (path := tmp_path / "a.txt").write_text(text := "word " * 12 + "café noir", "utf-8")
    samples = Replicas(streamed(tmp_path, path, shuffle=False, shuffle_buffer=None), 5).samples(1)
    assert b"".join(samples) == text.encode()[1:] + b"\xff"


def test_packing_fills_the_samples_and_keeps_every_target(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_GROUP_CHARACTERS", 32)
    job = Replicas(streamed(tmp_path, write(tmp_path, "jsonl"), packing=True, max_length=32), 1)
    samples = list(stream_of(job).once(Counter()))
    assert sum(len(one["input_ids"]) for one in samples) > 0.9 * 32 * len(samples)
    assert all(((one["position_ids"] == 0) == (one["labels"] == -100)).all() for one in samples)
    targets = Counter(token for one in samples for token in one["labels"].tolist() if token >= 0)
    assert targets == Counter(b"".join(text.encode()[1:] + b"\xff" for text in TEXTS))


def test_a_streamed_mixture_is_the_same_on_any_replicas_and_after_any_resume(tmp_path):
    data = [write(tmp_path, "jsonl"), write(tmp_path, "parquet", texts(200, "b", 1, 30))]
    data += [write(tmp_path, "jsonl.gz", texts(20, "c")), write_indexed(tmp_path / "d", [[[*range(99)]]])]
    arguments = streamed(tmp_path, data, data_weights=[5, 3, 1, 1], packing=True)
    whole, chance, saved, done = Replicas(arguments, 24, micro=2), random.Random(0), None, 0
    expected = whole.micro_batches(70)
    assert len(stream_of(whole).lanes(24)) > 3
    for replicas in (2, 7, 1, 3, 5, 13, 4):
        job = Replicas(arguments, 24, replicas, micro=2, saved=saved, prefetch=int(replicas == 1))
        steps = 70 - done if replicas == 4 else chance.randint(1, 12)
        assert job.micro_batches(steps) == expected[done : done + steps]
        saved, done = job.save(), done + steps
    assert saved == whole.save() and saved[1][0]["lanes"][0][1] >= 1  # in a later epoch
    with (job := Replicas(arguments, 24, micro=2, workers=3)).batches[0]:
        assert job.micro_batches(3) == expected[:3]


def test_a_replica_reads_only_its_own_lanes_and_a_resume_only_their_blocks(tmp_path, monkeypatch):
    arguments, seen = streamed(tmp_path, write(tmp_path, "jsonl", texts(4000, longest=2))), Counter()
    encode, read = Encoder.encode, decoding._Until.readinto
    monkeypatch.setattr(Encoder, "encode", lambda *given: seen.update(records=1) or encode(*given))
    monkeypatch.setattr(
        decoding._Until, "readinto", lambda *given: seen.update(bytes=(n := read(*given))) or n
    )
    work = []
    for replicas in (1, 2, 16):
        job = Replicas(arguments, 2 * replicas, replicas, micro=2)
        seen.clear()
        for _ in range(100):
            job.batches[-1].take()
        work.append(seen.copy())
    assert all(200 <= one["records"] < 280 and one["bytes"] < 8000 for one in work), work
    (job := Replicas(arguments, 4)).samples(900)
    job = Replicas(arguments, 4, saved=job.save())
    seen.clear()
    job.samples(1)
    assert 0 < seen["bytes"] < 5000 and seen["records"] < 150


def test_files_of_unequal_size_or_kind_keep_their_shares(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for number, size in enumerate([300, 30, 30, 30, 30]):
        lines = write_texts(tmp_path / "lines", texts(size, f"-{number}", longest=3)).read_bytes()
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines, 0))
    assert len(set(Replicas(streamed(tmp_path, folder), 4, 2).samples(105))) == 420


def test_files_of_equal_size_and_unequal_records_keep_their_shares(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for mark, count in (("a", 20), ("b", 100)):
        rows = (json.dumps({"text": f"-{mark}{n}"}).ljust(2000 // count - 1) + "\n" for n in range(count))
        (folder / f"{mark}.jsonl.gz").write_bytes(gzip.compress("".join(rows).encode(), 0))
    assert len(set(Replicas(streamed(tmp_path, folder), 4, 2).samples(30))) == 120
    # Packed samples follow the bytes, so there each file may have a lane.
    assert len(stream_of(Replicas(streamed(tmp_path, folder, packing=True), 4)).lanes(4)) == 2


def test_a_file_that_shrinks_during_the_run_is_refused(tmp_path):
    job = Replicas(streamed(tmp_path, path := write_texts(tmp_path / "a.jsonl", TEXTS)), 8)
    write_texts(path, TEXTS[:300])
    with pytest.raises(MaingradError, match=r"a\.jsonl has been cut short.* byte \d"):
        job.samples(200)


def test_truncated_and_dropped_records_are_counted_once(tmp_path):
    pairs = [{"prompt": "p" * (2, 12, 20)[n % 3], "completion": f"{n:08}"} for n in range(30)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    saved = None
    for _ in range(5):
        (job := Replicas(streamed(tmp_path, path), 4, 3, saved=saved)).samples(1)
        saved = job.save()
    assert saved[1][0]["counts"] == {"truncated": 10, "dropped": 10}
    with pytest.raises(MaingradError, match=r"a\.jsonl, line 2: the record has 21 tokens"):
        prepared(streamed(tmp_path, path, truncation_mode="error"))


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize(
    ("form", "damage", "said"),
    [
        (
            "jsonl",
            lambda path: overwrite(path, 7000, b'"\n"'),
            r"a\.jsonl from byte 6,\d+, line \d+: not valid",
        ),
        ("jsonl", lambda path: overwrite(path, 7000, b"\0"), r"a\.jsonl from byte 6,\d+, line \d+: a NUL"),
        ("jsonl", lambda path: overwrite(path, 7000, b"\xe9 "), r"from byte 6,\d+, line \d+: byte 0x"),
        ("jsonl.gz", lambda path: os.truncate(path, 1000), r"a\.jsonl\.gz: .*cut short.*after line \d"),
        (
            "parquet",
            lambda path: overwrite(path, 6000, b"\xff" * 400),
            r"a\.parquet as Parquet.*after row \d",
        ),
    ],
)
def test_a_damaged_shard_is_named_with_its_place(tmp_path, monkeypatch, form, damage, said):
    monkeypatch.setattr(decoding, "BLOCK", 500)
    damage(path := write(tmp_path, form))
    with pytest.raises(MaingradError, match=said):
        Replicas(streamed(tmp_path, path), 8).samples(200)


def test_a_hub_data_set_is_streamed_by_its_shards(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "repo").mkdir()
    rows = texts(40, longest=3)
    for number in range(4):
        write_texts(tmp_path / "repo" / f"train-{number}.jsonl", rows[number::4])
    write_texts(tmp_path / "repo" / "test.jsonl", rows[:3])
    real = datasets.load_dataset

    def load(name, config, split, streaming):
        return real(str(tmp_path / "repo"), split=split, streaming=streaming, cache_dir=str(tmp_path / "hf"))

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(streams, "_LANE_SHARDS", 2)
    arguments = streamed(tmp_path, "someone/texts", shuffle_buffer=8, eval_data="someone/texts:test")
    expected = (job := Replicas(arguments, 4)).samples(20)
    assert sorted(expected[:40]) == sorted(row.encode()[1:] + b"\xff" for row in rows)
    assert len(stream_of(job).lanes(4)) == 2 and len(job.data.evaluation[""]) == 3
    assert "4 shard(s) cannot be entered in the middle" in job.data.rows["data"]
    (job := Replicas(arguments, 4, 3)).samples(7)
    assert Replicas(arguments, 4, 2, saved=job.save()).samples(13) == expected[28:]
    job = Replicas(arguments, 4)
    (tmp_path / "repo" / "train-2.jsonl").write_text('{"text": "cut')
    with pytest.raises(MaingradError, match="cannot read someone/texts, shard 3 after row 0"):
        job.samples(10)


class Noisy(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(50):
            yield {"input_ids": [0, number, random.randrange(256), int(torch.randint(256, ()))], "note": "x"}


class Seeking:
    made, at = Counter(), 0

    def __iter__(self):
        while self.at < 500:
            self.at += 1
            self.made.update(items=1)
            yield {"text": f"-{self.at}"}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def of_datasets(shuffled):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS[:90]}).to_iterable_dataset(3)
    return rows.shuffle(seed=0, buffer_size=20) if shuffled else rows


@pytest.mark.parametrize(
    ("make", "seeks"),
    [
        (Noisy, False),
        (Seeking, True),
        slow(lambda: of_datasets(False), True),
        slow(lambda: of_datasets(True), False),
    ],
)
def test_an_iterable_data_set_resumes_to_the_sample_and_says_how(tmp_path, caplog, make, seeks):
    arguments = arguments_in(tmp_path, shuffle_buffer=10, max_length=None, data_cache_dir=None)
    state = random.getstate(), torch.get_rng_state()
    expected = (job := Replicas(arguments, 6, dataset=make())).samples(90)
    assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])
    assert ("reads its epoch again" in job.data.rows["data"]) != seeks
    saved = None
    for at, replicas in ((0, 2), (30, 1), (60, 3)):
        job = Replicas(arguments, 6, replicas, saved=saved, dataset=make(), workers=int(replicas == 1))
        Seeking.made.clear()
        first = job.samples(1)
        assert Seeking.made["items"] < 100 * replicas
        assert first + job.samples(29) == expected[6 * at : 6 * at + 180]
        saved = job.save()
        job.batches[0].close()
    assert "different items" not in caplog.text and "does not give" not in caplog.text
    assert ("each epoch starts from the state that it came in" in job.data.rows["data"]) == (make is Seeking)


class Reshuffled:
    """In another order at each pass, or with `whole` after each whole one."""

    def __init__(self, whole):
        self.whole, self.passes = whole, 0

    def __iter__(self):
        order = random.Random(self.passes).sample(range(40), 40)
        self.passes += not self.whole
        yield from ({"input_ids": [0, number]} for number in order)
        self.passes += self.whole


@pytest.mark.parametrize("whole", [False, True])
def test_an_iterable_that_follows_its_earlier_passes_is_reported(tmp_path, caplog, whole):
    arguments = arguments_in(tmp_path, max_length=None, data_cache_dir=None)
    job = Replicas(arguments, 8, dataset=Reshuffled(whole))
    assert "only if the items do not depend on earlier passes" in job.data.rows["data"]
    assert ("two passes over it began with different items" in caplog.text) != whole
    for exact in (True, False):  # in its first epoch, and in its second
        job.samples(3)
        resumed = Replicas(arguments, 8, saved=job.save(), dataset=Reshuffled(whole))
        assert (resumed.samples(1) == job.samples(1)) == exact
        assert ("does not give the samples that it gave before" in caplog.text) != exact


def test_a_checksum_sees_numbers_and_texts_but_no_addresses():
    samples = [
        {"a": [1, 2]},
        {"a": [2, 1]},
        ("a", 1),
        ("b", 1),
        torch.ones(9999),
        torch.zeros(9999).bfloat16(),
    ]
    assert len(set(map(shards.checksum, samples))) == len(samples)
    first, second = [object(), torch.tensor([1, 2])], [object(), [1, 2]]
    assert shards.checksum(first) == shards.checksum(second)


def test_a_checksum_passes_over_what_it_cannot_read():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    (circle := {}).update(outer=circle, sparse=torch.eye(3).to_sparse(), rows=[jagged])
    assert shards.checksum([1, circle]) != shards.checksum([2, circle])


@pytest.mark.parametrize("varying", ["id", "text"])
def test_only_a_field_that_is_trained_on_must_be_the_same_in_each_pass(tmp_path, caplog, varying):
    class Numbered:
        numbers = itertools.count()

        def __iter__(self):
            return ({"text": text} | {varying: f"no. {next(self.numbers)}"} for text in TEXTS)

    prepared(arguments_in(tmp_path), Numbered())
    assert ("began with different items" in caplog.text) == (varying == "text")


def test_the_state_of_a_shuffled_pipeline_is_not_trusted():
    assert [shards.IterableShard(of_datasets(on), "", 0).tried().stateful for on in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("options", "dataset", "said"),
    [
        ({"eval_fraction": 0.1}, None, "Name a part in eval_data"),
        ({"max_train_samples": 3}, None, "cannot cut a stream"),
        ({"dataloader_drop_last": True}, None, "no effect"),
        ({"shuffle": False}, None, "shuffle_buffer=60 would have no effect"),
        ({"streaming": False}, None, "shuffle_buffer=60 would have no effect"),
        ({"objective": "dpo"}, None, "does not read a stream"),
        ({"data": ()}, [{"text": "abc"}], "streaming=True would have no effect"),
        ({"data": ()}, iter([{"text": "abc"}]), "read only once"),
        ({"data": ()}, set(), "is empty"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(tmp_path, options, dataset, said):
    with pytest.raises(MaingradError, match=said):
        prepared(replace(streamed(tmp_path, write(tmp_path, "jsonl")), **options), dataset)
