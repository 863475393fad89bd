"""maingrad.auto over NCCL, against one process on the CPU."""

import sys
from dataclasses import replace

import pytest
import torch
from placed import (
    ALL,
    DATA,
    PIPELINE,
    TENSOR,
    UNCOMPILED,
    Case,
    batches,
    every_precision,
    judge_all_ranks,
    mean_loss,
    meshes,
    optimizer_of,
    placed_model,
    placed_on,
)
from ranks import run_ranks
from spawns import each

import maingrad
from maingrad import auto
from maingrad.auto import Shard

pytestmark = pytest.mark.gpu


def over_nccl(world, *cases):
    return placed_on(world, *(replace(case, device="cuda") for case in cases), backend="nccl")


@each(
    over_nccl(
        2,
        Case(PIPELINE),
        Case(PIPELINE, static=True, options=UNCOMPILED),
        Case(PIPELINE, "fp16"),
        Case(PIPELINE, "bf16", "O1", options={"recompute": True}),
        Case(PIPELINE, "bf16", static=True, options={"pp": 2, "pp_schedule": "gpipe", **UNCOMPILED}),
    )
)
def test_two_meshes_eager_and_static(scenario, host_kernels):
    judge_all_ranks(scenario)


@each(
    over_nccl(
        2,
        Case(DATA, "bf16", stage=1, optimizer="AdamW"),
        Case(DATA, stage=3, optimizer="AdamW", options={"zero": 3, "offload": True, "offload_weights": True}),
        Case(TENSOR, "bf16", static=True, options=UNCOMPILED),
    )
)
def test_one_mesh(scenario, host_kernels):
    judge_all_ranks(scenario)


@each(over_nccl(4, Case((2, 2, 1), stage=3, static=True, options=UNCOMPILED), Case((2, 1, 2))))
def test_two_meshes_of_two_ranks(scenario, host_kernels):
    judge_all_ranks(scenario)


@pytest.mark.slow
@each(over_nccl(2, Case(PIPELINE, static=True)))
def test_two_meshes_compiled(scenario, host_kernels):
    judge_all_ranks(scenario)


@pytest.mark.slow
@each(
    *(over_nccl(2, *every_precision(shape)) for shape in (DATA, TENSOR, PIPELINE)),
    over_nccl(8, *every_precision(ALL)),
)
def test_every_precision(scenario, host_kernels):
    judge_all_ranks(scenario)


def _gradients_around_a_step():
    model = placed_model(DATA)
    model, optimizer = auto.decorate(model, optimizer_of(model, "AdamW"), "bf16", max_grad_norm=0.01)
    ids, labels = next(iter(auto.shard_dataloader(batches(), meshes(DATA), shard_dims="dp")))
    mean_loss(model(ids), labels).backward()
    before = auto.full_gradients(model)
    optimizer.step()
    torch.testing.assert_close(auto.full_gradients(model), before)


def test_the_gradients_stay_after_a_step_of_the_triton_adamw():
    run_ranks(2, _gradients_around_a_step, backend="nccl")


def _dropout_masks():
    mesh, masks = auto.ProcessMesh([0, 1]), []
    for placements in ([], [Shard(0)], [Shard(1)]):
        torch.manual_seed(0)
        dropped = torch.nn.functional.dropout(auto.shard_tensor(torch.ones(16, 16), mesh, placements))
        masks.append(auto.unshard_dtensor(dropped).tolist())
    assert masks[0] == masks[1] == masks[2] and 200 < sum(map(sum, masks[0])) < 312


def test_a_dropout_mask_does_not_depend_on_the_placement():
    run_ranks(2, _dropout_masks, backend="nccl")


def _devices_of_results():
    mesh = auto.ProcessMesh([0], ["dp"])
    placed = auto.shard_tensor(torch.ones(4, 3).requires_grad_(), mesh, [Shard(0)])
    results = [placed * 2, placed.sum(), *placed.chunk(2, 1), placed.max(1).indices]
    results.append(torch.autograd.grad(placed.exp().sum(), placed)[0])
    return {(result.device.type, result.to_local().device.type) for result in results}


def test_results_are_on_the_gpu_on_a_rank_outside_the_mesh_too():
    assert run_ranks(2, _devices_of_results, backend="nccl") == [{("cuda", "cuda")}] * 2


def _connections_after_the_first_forward(shape):
    traffic, seen = sys.modules["simcuda"].traffic, []
    model = placed_model(shape)
    model.register_forward_hook(lambda *_: seen.append(traffic["nccl connections"]))
    optimizer = auto.shard_optimizer(optimizer_of(model), auto.ShardingStage2("dp"), 4, max_grad_norm=0.5)
    loader = auto.shard_dataloader(batches(), meshes(shape), shard_dims="dp")
    static = auto.to_static(
        model, loader, mean_loss, optimizer, maingrad.Strategy(precision="bf16", compile=False)
    )
    static(*next(iter(loader)))
    assert seen[0] > 0
    return traffic["nccl connections"] - seen[0]


def test_nothing_connects_once_a_pipeline_has_made_its_first_forward(simulated, host_kernels):
    assert run_ranks(4, _connections_after_the_first_forward, (2, 2, 1), backend="nccl") == [0] * 4
