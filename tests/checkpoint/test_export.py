"""write_pretrained writes what save_pretrained would, from a stream."""

import errno
import json
import os
import resource
import stat

import pytest
import torch
from pretrained import FAMILIES, TOKENS, assert_same, auto_class, contents, stored, trained

from maingrad import MaingradError
from maingrad.checkpoint.export import export_configs, write_pretrained


def filled(value, count=4):
    return [(f"w{number}", torch.full((256,), float(value))) for number in range(count)]


def through_one_buffer(tensors):
    """As the engine gathers: each tensor is overwritten by the next."""
    buffer = torch.empty(100_000)
    for name, tensor in tensors:
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())


@pytest.mark.parametrize("family", FAMILIES)
def test_export_equals_save_pretrained(family, tmp_path):
    model, ours, theirs = trained(family), tmp_path / "ours", tmp_path / "theirs"
    configs = export_configs(model)
    assert model.config.architectures is None
    tensors = through_one_buffer(model.named_parameters())
    write_pretrained(ours, tensors, configs=configs, max_shard_bytes=40_000)
    model.save_pretrained(theirs)

    assert_same(stored(ours), stored(theirs))
    for path in theirs.glob("*config.json"):
        assert json.loads((ours / path.name).read_text()) == json.loads(path.read_text())
    assert torch.equal(auto_class(family).from_pretrained(ours)(TOKENS).logits, model(TOKENS).logits)


def test_only_parameters_are_cast_and_the_config_says_so(tmp_path):
    model = trained("llama")
    configs = export_configs(model)
    buffers = {"mean": torch.tensor([0.1234567]), "count": torch.tensor(7)}
    write_pretrained(
        tmp_path, model.named_parameters(), buffers=buffers, configs=configs, dtype=torch.bfloat16
    )
    assert_same(
        stored(tmp_path), {name: value.bfloat16() for name, value in model.named_parameters()} | buffers
    )
    assert auto_class("llama").from_pretrained(tmp_path).dtype == torch.bfloat16
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_shards_are_written_as_the_tensors_come_and_appear_at_the_end(tmp_path):
    def tensors():
        for number, named in enumerate(filled(1, count=6)):
            assert len(list(tmp_path.rglob("*.safetensors"))) == max(0, number - 1) // 2
            assert not stored(tmp_path)
            yield named

    write_pretrained(tmp_path, tensors(), max_shard_bytes=2048)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 6 * 1024
    assert index["weight_map"] == {f"w{n}": f"model-0000{n // 2 + 1}-of-00003.safetensors" for n in range(6)}


def test_an_export_replaces_the_last_one_and_nothing_else(tmp_path):
    others = {"metrics.jsonl", "tokenizer.json", "model-notes.txt", "checkpoint-5"}
    for name in others:
        (tmp_path / name).mkdir() if "." not in name else (tmp_path / name).touch()
    (tmp_path / ".export.partial").mkdir()
    (tmp_path / ".export.partial" / "model-00009.safetensors").touch()
    for value, (limit, files) in enumerate([(1024, 5), (2048, 3), (2048, 3), (4096, 1), (1, 5)]):
        write_pretrained(tmp_path, filled(value), max_shard_bytes=limit)
        assert_same(stored(tmp_path), filled(value))
        assert others < set(os.listdir(tmp_path))
        assert len(os.listdir(tmp_path)) == len(others) + files


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (("w0", torch.ones(1)), "w0 was given twice"),
        (("big", torch.tensor([1e5])), "big has values too large for float16"),
        (("absent", torch.ones(1, device="meta")), "absent: it is on the meta device"),
    ],
)
def test_a_refused_export_leaves_the_last_one(tmp_path, last, message):
    write_pretrained(tmp_path, filled(1), max_shard_bytes=1024)
    before = contents(tmp_path)
    with pytest.raises(MaingradError, match=message):
        write_pretrained(tmp_path, [*filled(2), last], dtype=torch.float16, max_shard_bytes=512)
    assert contents(tmp_path) == before


def test_a_failed_write_names_the_file_and_leaves_the_last_export(tmp_path):
    write_pretrained(tmp_path, filled(1))
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(MaingradError, match=r"cannot write .*model.*\.safetensors: .*too large"):
            write_pretrained(tmp_path, filled(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    with pytest.raises(MaingradError, match=r"cannot write .*inside: Not a directory"):
        write_pretrained(tmp_path / "model.safetensors" / "inside", filled(2))


def test_a_file_system_that_cannot_sync_a_folder_takes_an_export(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    write_pretrained(tmp_path, [("w", torch.ones(2))])
    assert stored(tmp_path)["w"].tolist() == [1, 1]
