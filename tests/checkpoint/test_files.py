"""The format and the folders, without an engine: rectangles, damage, kills, and what is kept and deleted."""

import itertools
import json
import math
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks
from resuming import rewrite_index
from safetensors.torch import load_file

from maingrad.checkpoint import (
    Checkpoint,
    Part,
    Saver,
    datafile,
    list_checkpoints,
    newest_checkpoint,
    prune_checkpoints,
    reader,
)
from maingrad.checkpoint.folder import Staging
from maingrad.checkpoint.index import DTYPES
from maingrad.checkpoint.rectangles import measure
from maingrad.checkpoint.values import decode, encode
from maingrad.comm.world import join
from maingrad.errors import CheckpointError, DamagedCheckpointError

DATA, TABLE = "maingrad-00000.safetensors", "maingrad-table.bin"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def save(folder, parts, values=None, block=256):
    Saver(join("cpu"), block).save(folder, lambda: (parts, values or {}))
    return folder


def filled(folder, value=1):
    return save(folder, [Part.whole("w", torch.full((40, 8), float(value)))], {"value": value})


def value_of(folder):
    checkpoint = Checkpoint(folder)
    assert (checkpoint.tensor("w") == checkpoint.values["value"]).all()
    return checkpoint.values["value"]


def names(folder):
    return sorted(os.listdir(folder))


@st.composite
def cut_up(draw, box):
    dims = [dim for dim, (start, stop) in enumerate(box) if stop - start > 1]
    if not dims or not draw(st.integers(0, 2)):
        return [box]
    dim = draw(st.sampled_from(dims))
    at = draw(st.integers(box[dim][0] + 1, box[dim][1] - 1))
    halves = [(*box[:dim], span, *box[dim + 1 :]) for span in ((box[dim][0], at), (at, box[dim][1]))]
    return draw(cut_up(halves[0])) + draw(cut_up(halves[1]))


def parts_of(whole, boxes):
    cuts = [tuple(slice(*span) for span in box) for box in boxes]
    return [Part("w", tuple(whole.shape), tuple(one.start for one in cut), whole[cut]) for cut in cuts]


@SEEDED
@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_any_rectangles_read_what_any_others_wrote(tmp_path_factory, shape, data):
    whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    written, wanted = (data.draw(cut_up(tuple((0, size) for size in shape))) for _ in range(2))
    found = torch.zeros(shape, dtype=data.draw(st.sampled_from([torch.float32, torch.float64])))
    with pytest.MonkeyPatch.context() as patch:
        for module in (datafile, reader):
            patch.setattr(module, "AT_ONCE", 24)
        folder = save(tmp_path_factory.mktemp("any") / "saved", parts_of(whole, written))
        Checkpoint(folder).read(parts_of(found, wanted))
    assert torch.equal(found.float(), whole)


@SEEDED
@given(cut_up(((0, 3), (0, 4))), st.integers(0, 11), st.integers(-1, 1), st.integers(-1, 1))
def test_a_cover_is_told_from_one_with_a_gap_or_an_overlap(boxes, moved, down, right):
    chunks = [((top, left), (low - top, end - left)) for (top, low), (left, end) in boxes]
    (top, left), shape = chunks.pop(moved % len(chunks))
    chunks.append(((top + down, left + right), shape))
    cells = Counter(
        cell
        for offset, shape in chunks
        for cell in itertools.product(*(range(at, at + size) for at, size in zip(offset, shape, strict=True)))
    )
    covers = sum(measure(*chunk) for chunk in chunks) % 2**64 == measure((0, 0), (3, 4))
    assert covers == (cells == Counter(itertools.product(range(3), range(4))))


def test_the_safetensors_library_reads_every_dtype_that_we_write(tmp_path):
    bits = torch.arange(48, dtype=torch.uint8)
    tensors = {name: (bits % 2 if name == "BOOL" else bits).view(dtype)[:3] for name, dtype in DTYPES.items()}
    folder = save(tmp_path / "saved", [Part.whole(name, tensor) for name, tensor in tensors.items()])
    assert names(folder) == ["index.json", DATA, TABLE]
    theirs, ours = load_file(folder / DATA), Checkpoint(folder)
    for name, tensor in tensors.items():
        for found in (theirs[f"{name}@0"], ours.tensor(name)):
            assert found.dtype == tensor.dtype
            assert torch.equal(found.view(torch.uint8), tensor.view(torch.uint8))


def test_values_come_back_as_they_were():
    value = {
        "plain": [None, True, 2**80, 0.1, -0.0, 5e-324, "µ\u2028\ud800", {}],
        "tuple": (1, (2.0, [3])),
        "keys": {1: "a", (2, 3): "b", None: "c"},
        "dollar": {"$tuple": [1]},
        "odd": [math.inf, -math.inf, math.nan, b"\0\xff", {3}, Counter({30: 2})],
        "arrays": [torch.tensor([[0.1, math.inf]]), torch.tensor(7), np.arange(3, dtype=np.int16)],
    }
    assert repr(decode(json.loads(json.dumps(encode(value, "x"), allow_nan=False)))) == repr(value)
    assert decode(encode([np.float32(0.5), np.int64(3)], "x")) == [0.5, 3]
    with pytest.raises(CheckpointError, match="cannot save x/a/0, a range"):
        encode({"a": [range(3)]}, "x")


@pytest.mark.parametrize("offsets", [[0], [2], [0, 1], [0, 2, 2]], ids=str)
def test_parts_that_miss_or_repeat_an_element_are_not_committed(tmp_path, offsets):
    with pytest.raises(CheckpointError, match="do not cover each of its elements once"):
        save(tmp_path / "saved", [Part("w", (4,), (at,), torch.ones(2)) for at in offsets])
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("shape", "offset", "message"),
    [
        ((4,), (3,), r"a part of w at \[3\] reaches beyond the tensor"),
        ((5,), (2,), r"w is saved both as \[4\] and as \[5\]"),
        ((2,), (0,), r"w is saved both as \[4\] and as \[2\]"),
    ],
)
def test_a_part_that_does_not_fit_its_tensor_is_not_committed(tmp_path, shape, offset, message):
    parts = [Part("w", (4,), (0,), torch.ones(2)), Part("w", shape, offset, torch.ones(2))]
    with pytest.raises(CheckpointError, match=message):
        save(tmp_path / "saved", parts)
    assert names(tmp_path) == []


def test_a_tensor_has_the_dtype_that_holds_all_its_parts(tmp_path):
    halves = torch.tensor([1.5], dtype=torch.bfloat16), torch.tensor([1 + 2**-20])
    folder = save(tmp_path / "saved", [Part("w", (2,), (at,), half) for at, half in enumerate(halves)])
    assert Checkpoint(folder).tensor("w").tolist() == [1.5, 1 + 2**-20]


def test_no_changed_byte_goes_unnoticed(tmp_path):
    folder = filled(tmp_path / "saved")
    for path in folder.iterdir():
        original = path.read_bytes()
        for at in range(0, len(original) - 1, 3):
            path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
            with pytest.raises(CheckpointError, match=re.escape(str(folder))):
                value_of(folder)
        path.write_bytes(original)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda at: cut_short(at / DATA), f"{DATA} is truncated: it has \\d+ bytes"),
        (lambda at: (at / DATA).unlink(), f"{DATA} is missing"),
        (lambda at: cut_short(at / "index.json"), "index.json is truncated"),
        (lambda at: (at / "index.json").unlink(), "index.json is missing"),
        (lambda at: (at / "index.json").write_text("[]"), "index.json is not the index of a maingrad"),
        (lambda at: shutil.copy(filled(at / "other", 2) / DATA, at), f"{DATA} was altered: bytes 0 to 256"),
        (lambda at: shutil.rmtree(at), "there is no checkpoint at"),
        (lambda at: cut_short(at / TABLE), f"{TABLE} is truncated: it has 503 bytes, not 512"),
        (lambda at: (at / TABLE).unlink(), f"{TABLE} is missing"),
        (lambda at: shutil.copy(filled(at / "other", 2) / TABLE, at), f"{TABLE} was altered: bytes 0 to 512"),
        (lambda at: rewrite_index(at, lambda x: x.update(version=4)), "version 4, .* up to 3: upgrade"),
        (lambda at: rewrite_index(at, lambda x: x.update(generation="/../x")), "malformed: '/../x' is not"),
        (lambda at: rewrite_index(at, lambda x: x.update(block=0)), "malformed"),
        (lambda at: rewrite_index(at, lambda x: x.pop("tensors")), "malformed: it lacks 'tensors'"),
        (lambda at: rewrite_index(at, lambda x: x["tensors"]["w"].update(chunks=[0, 0])), "do not cover"),
        (lambda at: rewrite_index(at, lambda x: x["tensors"]["w"].update(chunks=[1, 1])), "not in the table"),
    ],
)
def test_damage_is_named(tmp_path, harm, message):
    harm(folder := filled(tmp_path / "saved"))
    with pytest.raises(CheckpointError, match=message) as caught:
        value_of(folder)
    assert str(folder) in str(caught.value)


def test_an_index_may_be_reformatted(tmp_path):
    path = filled(tmp_path / "saved") / "index.json"
    text = json.dumps(json.loads(path.read_bytes()), indent=1, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert value_of(path.parent) == 1


def test_a_reader_touches_only_the_blocks_that_it_needs(tmp_path):
    folder = save(tmp_path / "saved", [Part.whole("w", torch.arange(4096.0).view(64, 64))])
    with (folder / DATA).open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        file.write(b"x")
    checkpoint, rows = Checkpoint(folder), torch.zeros(8, 64)
    checkpoint.read([Part("w", (64, 64), (16, 0), rows)])
    assert torch.equal(rows.flatten(), torch.arange(1024.0, 1536.0))
    assert checkpoint.bytes_verified <= rows.nbytes + 2 * 256
    with pytest.raises(DamagedCheckpointError, match="was altered"):
        checkpoint.read([Part("w", (64, 64), (0, 0), rows), Part("w", (64, 64), (56, 0), rows)])
    assert rows[0, 0] == 1024


def killed_at(moment, work):
    """Whether a child that does `work` got as far as its `moment`-th change to the disk, and died there."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    calls, status = itertools.count(), 1
    for name in ("fsync", "rename", "replace", "unlink", "mkdir", "rmdir"):
        real = getattr(os, name)
        setattr(os, name, lambda *a, real=real, **k: os._exit(9) if next(calls) == moment else real(*a, **k))
    try:
        work()
        status = 0
    finally:
        os._exit(status)


def kill_everywhere(root):
    def save_and_prune():
        filled(run / "checkpoint-2", 2)
        prune_checkpoints(run, 1)

    outcomes = {"new": [], "over": []}
    for kind, seen in outcomes.items():
        work = save_and_prune if kind == "new" else lambda: filled(run / "checkpoint-1", 2)
        for moment in itertools.count():
            filled((run := root / f"{kind}{moment}") / "checkpoint-1", 1)
            died = killed_at(moment, work)
            assert [value_of(path) for path in sorted(run.glob("checkpoint-*"))] in ([1], [1, 2], [2])
            seen.append(value_of(newest_checkpoint(run)))
            work()  # The restarted job gets there again, and leaves nothing behind.
            assert len(names(run)) == 1 and len(names(newest_checkpoint(run))) == 3
            if not died:
                break
    return outcomes


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path):
    for seen in run_ranks(1, kill_everywhere, tmp_path)[0].values():
        assert seen == sorted(seen) and seen.count(1) > 3 and seen.count(2) > 2


def test_everything_is_on_the_disk_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    folder = filled(tmp_path / "saved")
    files = [folder / name for name in (DATA, TABLE, "index.json")]
    inodes = [path.stat().st_ino for path in (*files, folder, tmp_path)]
    assert events == [*inodes[:4], "rename", inodes[4]]


def test_a_save_keeps_what_else_is_in_its_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for value in (1, 2, 3):
        assert value_of(filled(tmp_path, value)) == value
    assert names(tmp_path) == ["index.json", DATA, TABLE, "notes.txt"]
    with pytest.raises(CheckpointError, match=r"notes\.txt: it is not a folder"):
        filled(tmp_path / "notes.txt")
    (other := tmp_path / "site").mkdir()
    (other / "index.json").write_text("{}")
    with pytest.raises(CheckpointError, match="is not a checkpoint's, and would be lost"):
        filled(other)
    assert names(other) == ["index.json"]


def test_a_save_under_way_is_neither_joined_nor_pruned(tmp_path):
    staging = Staging(tmp_path / "checkpoint-1")
    with pytest.raises(CheckpointError, match="another save to it is under way"):
        filled(tmp_path / "checkpoint-1")
    prune_checkpoints(tmp_path, 1)
    assert staging.path.is_dir()
    staging.close()


def test_pruning_deletes_only_our_own(tmp_path):
    run = tmp_path / "run"
    for step in (1, 2, 3, 9, 10, 11):
        filled(run / f"checkpoint-{step}", step)
    filled(run / "checkpoint-best")
    (run / "checkpoint-0").symlink_to(filled(tmp_path / "elsewhere"))
    (run / "checkpoint-4").mkdir()
    (run / "checkpoint-4" / "trainer_state.json").write_text("{}")
    (run / "checkpoint-3" / "notes.txt").write_text("mine")
    cut_short(run / "checkpoint-11" / DATA)
    assert [value_of(path) for path in list_checkpoints(run)] == [1, 1, 2, 3, 9, 10]

    deleted = prune_checkpoints(run, 1, protect=[run / "checkpoint-2"])
    assert [path.name for path in deleted] == ["checkpoint-1", "checkpoint-3", "checkpoint-9"]
    assert names(run) == [f"checkpoint-{end}" for end in (0, 10, 11, 2, 3, 4, "best")]
    assert names(run / "checkpoint-3") == ["notes.txt"] and value_of(tmp_path / "elsewhere") == 1


def test_the_newest_is_never_a_silent_step_back(tmp_path):
    assert newest_checkpoint(tmp_path) is newest_checkpoint(tmp_path / "absent") is None
    cut_short(filled(tmp_path / "checkpoint-10") / DATA)
    with pytest.raises(DamagedCheckpointError, match=r"truncated.*no whole checkpoint"):
        newest_checkpoint(tmp_path)
    older = filled(tmp_path / "checkpoint-9")
    with pytest.warns(UserWarning, match=r"checkpoint-10.* is truncated"):
        assert newest_checkpoint(tmp_path) == older
    rewrite_index(filled(tmp_path / "checkpoint-11"), lambda index: index.update(version=4))
    with pytest.raises(CheckpointError, match="format version 4"):
        newest_checkpoint(tmp_path)


def test_a_checkpoint_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    (closed := tmp_path / "checkpoint-5").mkdir()
    listdir = os.listdir

    def refusing(path):
        if path == closed:
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    with pytest.raises(CheckpointError, match=r"cannot read .*checkpoint-5: Permission denied"):
        list_checkpoints(tmp_path)
