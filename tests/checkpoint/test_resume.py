"""Resuming: bit-equal on the same layout, and the same state on any other."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case
from resuming import (
    LM,
    LM_16,
    ODD,
    assert_resumed,
    assert_same,
    build,
    frozen_lm,
    relay,
    resume,
    resume_each,
    stock,
    train,
)
from safetensors.torch import load_file
from zoo import muon_and_adamw

from maingrad.checkpoint import Checkpoint, parameters
from maingrad.checkpoint.datafile import OpenFile
from maingrad.comm.group import Group


def with_tensor_rate(model):
    return torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-2), amsgrad=True)


SCALING = {"precision": "fp16", "initial_loss_scale": 2.0**14, "loss_scale_growth_interval": 2}
STOCK = {
    "adafactor": partial(stock, "Adafactor"),
    "sgd": partial(stock, "SGD", momentum=0.9),
    "amsgrad": with_tensor_rate,
    "nadam": partial(stock, "NAdam"),
    "asgd": partial(stock, "ASGD"),
    "adagrad": partial(stock, "Adagrad"),
}
ALONE = {"fp32": LM, "bf16-offload": LM_16.using(offload=True), "fp16": LM.using(**SCALING), "odd": ODD}
# Adafactor takes no empty tensor.
ALONE |= {f"odd-{name}": replace(ODD, optimizer=one) for name, one in STOCK.items() if name != "adafactor"}
SHARDED = {
    **{f"zero{stage}": LM.using(zero=stage, precision="bf16", offload=stage == 2) for stage in range(4)},
    "offload_weights": LM_16.using(zero=3, offload=True, offload_weights=True),
    "fp16": LM.using(zero=1, **SCALING),
    "odd": ODD,
    "odd-zero3": ODD.using(zero=3),
    "muon": replace(LM, optimizer=muon_and_adamw).using(zero=2),
    **{
        name: replace(REGRESSION, optimizer=STOCK[name]).using(zero=1, offload=True)
        for name in ("adafactor", "sgd", "amsgrad")
    },
}


@pytest.mark.parametrize(("name", "wait"), [(name, at % 2 == 0) for at, name in enumerate(ALONE)])
def test_one_rank_resumes_bit_for_bit(tmp_path, name, wait):
    assert_resumed(resume(ALONE[name], tmp_path / "saved", wait=wait))


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    return run_ranks(3, resume_each, SHARDED, tmp_path_factory.mktemp("sharded"), timeout=400)


@pytest.mark.xdist_group("resume")
@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit(three_ranks, name):
    for rank in three_ranks:
        assert_resumed(rank[name])


def assert_relayed(case, folder, *jobs):
    """`jobs` are pairs of a number of ranks and layouts. The reference never stops, and runs alone."""
    seen = []
    for world, layouts in jobs:
        seen += run_ranks(world, relay, [case.using(**layout) for layout in layouts], folder, len(seen))[-1]
    for (*_, saved), (layout, loaded, *_) in itertools.pairwise(seen):
        assert_same(loaded, saved, layout)
    whole = build(case)
    expected = [result.loss for result in train(whole, case, range(len(seen)))]
    assert [loss for _, _, loss, _ in seen] == pytest.approx(expected, rel=1e-4)
    for number, (layout, *_, saved) in enumerate(seen):
        files = (folder / str(number)).glob("*.safetensors")
        written = sum(tensor.numel() for file in files for tensor in load_file(file).values())
        tensors = [one for one in saved.values() if isinstance(one, torch.Tensor) and one.dim()]
        assert written == sum(map(torch.numel, tensors)), layout  # each element once


def test_any_layout_loads_what_any_other_saved(tmp_path):
    split = {"tp": 2, "sequence_parallel": True}
    assert_relayed(
        replace(LM, model=partial(frozen_lm, attention_dropout=0.0, num_hidden_layers=4)),
        tmp_path,
        (4, [{"zero": 1}]),
        (3, [{"zero": 3, "bucket_mb": 0.004}, {"pp": 3}, {}]),
        (4, [{"tp": 4}, {"pp": 2, "zero": 1}, split | {"zero": 3}, {"cp": 2, "zero": 2, "offload": True}]),
        (4, [split | {"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2}, {"zero": 3, "zero_group": 2}]),
        (1, [{}]),
    )


def test_fused_projections_are_resharded(tmp_path):
    case = Case(model=partial(zoo.causal_lm, "gpt2"))
    assert_relayed(case, tmp_path, (4, [{"tp": 2, "zero": 1}, {"zero": 2}, {"tp": 4}, {"pp": 2, "tp": 2}]))


def test_optimizer_state_of_other_shapes_than_its_parameter_is_resharded(tmp_path):
    case = replace(REGRESSION, optimizer=STOCK["adafactor"])
    assert_relayed(case, tmp_path, (3, [{"zero": 1}, {}]), (2, [{"zero": 3}]), (1, [{}]))


def save_and_count_reads(folder):
    parameters._LEAST_SHARE, counts, read = 64, [], OpenFile.read_into
    OpenFile.read_into = lambda file, view, start: (counts.append(len(view)), read(file, view, start))
    case = replace(REGRESSION, model=partial(zoo.mlp, 128)).using(bucket_mb=0.05)
    build(case).save(folder)
    build(case.using(zero=3)).load(folder)
    return sum(counts)


def test_replicas_share_the_writing_and_a_rank_reads_only_its_shard(tmp_path):
    reads = run_ranks(4, save_and_count_reads, tmp_path)
    total = sum(4 * math.prod(entry.shape) for entry in Checkpoint(tmp_path).tensors.values())
    writes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert len(writes) == 4 and max(writes + reads) < 0.3 * total


def running_means(folder, save):
    engine = build(ODD)
    if save:
        train(engine, ODD, [0])
    Group.exchange = None  # Neither a save nor a load may use it: what it sends grows with the job.
    if save:
        engine.save(folder)
    else:
        engine.load(folder)
    return engine.model.body[1].running_mean.tolist()


def test_another_number_of_replicas_all_get_the_first_ones_buffers(tmp_path):
    saved = run_ranks(2, running_means, tmp_path, True)
    assert saved[0] != saved[1]
    assert run_ranks(3, running_means, tmp_path, False) == [saved[0]] * 3
    copies = [name for name in Checkpoint(tmp_path).tensors if name.startswith("replicas/")]
    assert "replicas/buffer/body.1.running_mean" in copies and "replicas/buffer/mask" not in copies


def save_uneven_buffers(folder):
    engine, rank = build(REGRESSION), torch.distributed.get_rank()
    if rank == 1:  # No other rank has any buffer.
        engine.model.register_buffer("late", torch.ones(2))
    engine.save(folder / "one")
    buffers = {
        "grown": torch.arange(2.0 + rank // 2),
        "cast": torch.tensor([2**40 + 1] if rank else [0.5]),
        "stacked": torch.tensor([rank]),
    }
    for name, buffer in buffers.items():
        engine.model.register_buffer(name, buffer)
    expected = {name: buffer.tolist() for name, buffer in engine.model.named_buffers()}
    engine.save(folder / "all")
    for buffer in engine.model.buffers():
        buffer.fill_(-1)
    engine.load(folder / "all")
    assert {name: buffer.tolist() for name, buffer in engine.model.named_buffers()} == expected


def test_replicas_get_their_own_buffers_back_though_presence_shape_or_dtype_differ(tmp_path):
    run_ranks(3, save_uneven_buffers, tmp_path)
    assert [name for name in Checkpoint(tmp_path / "one").tensors if "buffer/" in name] == [
        "replica/1/buffer/late"
    ]
    stacked = [name for name in Checkpoint(tmp_path / "all").tensors if name.startswith("replicas/")]
    assert stacked == ["replicas/buffer/stacked"]


def save_what_one_stage_made(folder):
    engine, stage = build(LM.using(pp=2)), torch.distributed.get_rank()
    layers = engine.model.model.layers
    for layer in layers:
        layer.register_buffer("late", None)
        layer.register_buffer("grown", torch.zeros(1))
    layers[-stage].late, layers[-stage].grown = torch.full((3,), 1.0 + stage), torch.ones(2 + stage)
    engine.save(folder)
    engine.load(folder)
    return [(layers[at].late.tolist(), layers[at].grown.tolist()) for at in (0, -1)]


def test_a_buffer_that_a_block_made_or_resized_on_its_own_stage_is_saved(tmp_path):
    expected = [([1.0] * 3, [1.0] * 2), ([2.0] * 3, [1.0] * 3)]
    assert run_ranks(2, save_what_one_stage_made, tmp_path) == [expected] * 2


ON_A_GPU = {"odd": ODD, "bf16": REGRESSION.using(precision="bf16")}
ON_A_GPU["bf16-offload"] = ON_A_GPU["bf16"].using(offload=True)
ON_A_GPU |= {name: replace(REGRESSION, optimizer=optimizer) for name, optimizer in STOCK.items()}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "wait"), [(name, at % 2 == 0) for at, name in enumerate(ON_A_GPU)])
def test_a_gpu_resumes_bit_for_bit(tmp_path, name, wait):
    assert_resumed(resume(replace(ON_A_GPU[name], device="cuda"), tmp_path / "saved", wait=wait))


@pytest.mark.gpu
def test_a_checkpoint_moves_between_the_host_and_a_gpu(tmp_path):
    legs = [replace(LM, device=device) for device in ("cpu", "cuda", "cpu")]
    for (*_, saved), (_, loaded, *_) in itertools.pairwise(run_ranks(1, relay, legs, tmp_path, 0)[0]):
        assert_same(loaded, saved)
