"""The index of a large job. One process writes each rank's files in turn, and then commits them."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from maingrad.checkpoint import Checkpoint, Part, list_checkpoints, newest_checkpoint, prune_checkpoints
from maingrad.checkpoint.datafile import write_file
from maingrad.checkpoint.folder import Staging
from maingrad.checkpoint.index import Chunk, Entry, data_file
from maingrad.checkpoint.manifest import Manifest, join_manifests
from maingrad.checkpoint.rectangles import ends, ravel, rectangle
from maingrad.errors import DamagedCheckpointError
from maingrad.parallel.tensor.splits import Split
from maingrad.plan.regions import boxes, regions
from maingrad.plan.spec import ParamSpec

SHAPE, BLOCK, SIZES = (1030, 12), 256, (32, 512)
WHOLES = {f"w{at}": torch.arange(1030 * 12.0).view(SHAPE) + at for at in range(4)}


def shard(wholes, rank, ranks, tp):
    """As ZeRO 3 cuts them, after tensor parallel has split every other by columns, and the rest by rows."""
    (place, tp_rank), parts = divmod(rank, tp), []
    for at, (name, whole) in enumerate(wholes.items()):
        cuts = [SHAPE[at % 2] * part // tp for part in range(tp + 1)]
        split = Split(at % 2, tuple((span,) for span in itertools.pairwise(cuts)))
        spec = ParamSpec(name, SHAPE, boxes=split.boxes(SHAPE), dim=split.dim)
        span = tuple(spec.local_numel(tp_rank) * end * tp // ranks for end in (place, place + 1))
        for region in regions(spec, tp_rank, span):
            parts.append(Part(name, SHAPE, tuple(start for start, _ in region.box), whole[region.index]))
    return parts


def save(folder, ranks, tp):
    staging = Staging(folder)
    for rank in range(ranks):
        manifest = Manifest(parts := shard(WHOLES, rank, ranks, tp), {"first": rank})
        manifest.written(parts, *write_file(staging.path / data_file(rank, 0), parts, BLOCK))
        manifest.write(staging.path, rank)
    staging.commit(join_manifests(staging.path, ranks, 0, BLOCK))
    staging.close()
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids=["zero", "tp"])
def jobs(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        return {
            size: save(tmp_path_factory.mktemp("job") / "checkpoint-1", size, request.param) for size in SIZES
        }


def watched(work):
    """The bytes of the index and its table that `work` reads, and the data files that it looks at."""
    read, files = [], set()
    pread, read_bytes, stat = os.pread, Path.read_bytes, Path.stat
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pread", lambda *given: (read.append(got := pread(*given)), got)[1])
        patch.setattr(Path, "read_bytes", lambda path: (read.append(got := read_bytes(path)), got)[1])
        patch.setattr(Path, "stat", lambda path, **how: (files.add(path.name), stat(path, **how))[1])
        work()
    return sum(map(len, read)), sum(name.endswith(".safetensors") for name in files)


def load_one_rank(folder, rank, ranks, tp):
    wanted = shard({name: torch.zeros(SHAPE) for name in WHOLES}, rank, ranks, tp)
    cost = watched(lambda: Checkpoint(folder, rank=rank, ranks=ranks).read(wanted))
    for found, expected in zip(wanted, shard(WHOLES, rank, ranks, tp), strict=True):
        assert torch.equal(found.data, expected.data)
    return cost


@pytest.mark.parametrize(("share", "tp"), [(1, 1), (1, 2), (0.75, 1), (2, 4)])
def test_what_a_rank_reads_of_the_index_does_not_grow_with_the_job(jobs, share, tp):
    def worst(size):
        ranks = int(size * share)
        costs = [load_one_rank(jobs[size], (ranks - 1) * at // 7, ranks, tp) for at in range(8)]
        return [max(column) for column in zip(*costs, strict=True)]

    (few_bytes, few_files), (many_bytes, many_files) = map(worst, SIZES)
    assert 512 < many_bytes <= 1.5 * few_bytes and 0 < many_files <= 1.5 * few_files


def test_pruning_with_nothing_to_delete_reads_only_the_sizes_of_the_files_from_the_table(jobs):
    folder = jobs[512]
    read, files = watched(lambda: prune_checkpoints(folder.parent, 1))
    assert files == 512 and read < (folder / "index.json").stat().st_size + 512 * 20
    assert (folder / "index.json").stat().st_size < (jobs[32] / "index.json").stat().st_size + 20


def test_opening_and_reading_each_open_the_table_once_and_close_it(jobs, monkeypatch):
    opened, real = [], Path.open

    def recording(path, *arguments, **options):
        file = real(path, *arguments, **options)
        opened.extend([file] * (path.suffix == ".bin"))
        return file

    monkeypatch.setattr(Path, "open", recording)
    Checkpoint(jobs[512]).read(shard({name: torch.zeros(SHAPE) for name in WHOLES}, 1, 4, 1))
    assert [file.closed for file in opened] == [True, True]


@pytest.mark.parametrize(("damaged", "keep", "left"), [(3, 1, [2, 3]), (2, 2, [1, 2, 3]), (1, 1, [1, 3])])
def test_a_checkpoint_with_any_page_of_its_table_damaged_does_not_count(
    tmp_path, monkeypatch, damaged, keep, left
):
    def steps(paths):
        return sorted(int(path.name[-1]) for path in paths)

    monkeypatch.setattr("maingrad.checkpoint.table._PAGES_AT_ONCE", 3)
    saved = save(tmp_path / "saved", 8, 1)
    for step in (1, 2, 3):
        shutil.copytree(saved, tmp_path / "run" / f"checkpoint-{step}")
    table = tmp_path / "run" / f"checkpoint-{damaged}" / "maingrad-table.bin"
    pages = table.read_bytes()
    for start in reversed(range(0, len(pages), 512)):
        table.write_bytes(pages[:start] + bytes(512) + pages[start + 512 :])
        assert steps(list_checkpoints(tmp_path / "run")) == sorted({1, 2, 3} - {damaged})
    if damaged == 3:
        with pytest.warns(UserWarning, match=r"table\.bin was altered: bytes 0 to 512"):
            assert newest_checkpoint(tmp_path / "run").name == "checkpoint-2"
    prune_checkpoints(tmp_path / "run", keep)
    assert steps((tmp_path / "run").iterdir()) == left


def test_one_process_reads_a_large_job_whole(jobs):
    checkpoint = Checkpoint(jobs[512])
    assert checkpoint.values == {"first": 0}
    assert torch.equal(checkpoint.tensor("w1"), WHOLES["w1"])


def test_exactly_one_of_the_ranks_notices_any_missing_file(tmp_path):
    folder = save(tmp_path / "checkpoint-1", 8, 1)
    (folder / data_file(7, 0)).unlink()
    assert list_checkpoints(tmp_path) == []
    Checkpoint(folder, rank=0, ranks=3), Checkpoint(folder, rank=2, ranks=3)
    with pytest.raises(DamagedCheckpointError, match=r"00007\.safetensors is missing"):
        Checkpoint(folder, rank=1, ranks=3)


def test_a_page_of_the_table_is_told_from_another(tmp_path):
    path = save(tmp_path / "saved", 8, 1) / "maingrad-table.bin"
    pages = path.read_bytes()
    path.write_bytes(pages[512:1024] + pages[512:])
    with pytest.raises(DamagedCheckpointError, match=r"table\.bin was altered: bytes 0 to 512"):
        Checkpoint(path.parent).tensor("w0")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.sets(st.integers(1, 119)), st.integers(0, 119), st.integers(1, 120))
def test_the_search_finds_every_chunk_that_meets_a_rectangle_however_uneven_they_are(cuts, start, length):
    def cut(*span):
        found = boxes(shape, *span)
        return [Chunk(0, *zip(*((first, stop - first) for first, stop in box), strict=True)) for box in found]

    def cells(chunk):
        spans = (range(at, at + size) for at, size in zip(chunk.offset, chunk.shape, strict=True))
        return {ravel(shape, cell) for cell in itertools.product(*spans)}

    shape = (6, 5, 4)
    chunks = [chunk for span in itertools.pairwise([0, *sorted(cuts), 120]) for chunk in cut(*span)]
    entry = Entry(shape, torch.float32, chunks, max(len(cells(chunk)) for chunk in chunks) - 1)
    for wanted in cut(start, min(start + length, 120)):
        assert rectangle(shape, *ends(shape, wanted.offset, wanted.shape)) == (wanted.offset, wanted.shape)
        near = entry.near(wanted.offset, wanted.shape)
        assert all(chunk in near for chunk in chunks if cells(chunk) & cells(wanted))
