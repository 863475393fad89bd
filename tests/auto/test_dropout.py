"""Dropout under maingrad.auto is keyed: no placement, schedule, recomputation or resume changes a mask."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from maingrad import Strategy, auto
from maingrad.auto import Partial, ProcessMesh, Replicate, Shard

ROWS = torch.randn(8, 6, generator=torch.Generator().manual_seed(1))


def both():
    return ProcessMesh([0, 1], ["dp"])


def dropping(meshes, placement):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5)) for _ in meshes))
    for block, mesh in zip(model, meshes, strict=True):
        auto.shard_layer(block, mesh, input_fn=lambda x, mesh: auto.reshard(x[0], mesh, [placement]))
    torch.manual_seed(100 * dist.get_rank() + 7)  # rank 0's seed is the job's
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer, call=None):
    for half in ROWS.chunk(2):
        ((call or model)(half).square().mean() / 2).backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(meshes, placement, *, static=False, **options):
    model, optimizer = dropping(meshes, placement)
    auto.decorate(model, optimizer, "fp32", **options)
    if static:
        auto.shard_optimizer(optimizer, gradient_accumulation_steps=2)
        whole_step = auto.to_static(
            model, None, lambda y, _: y.square().mean(), optimizer, Strategy(compile=False)
        )
    for _ in range(2):
        whole_step(ROWS, None) if static else step(model, optimizer)
    return auto.full_parameters(model)


@on_ranks(2)
def test_every_layout_trains_with_the_masks_of_one_rank():
    alone, together, staged = [both()[0]] * 2, [both()] * 2, [both()[0], both()[1]]
    wanted = trained(alone, Replicate())
    for placement in (Replicate(), Shard(0), Shard(1)):
        assert_close(trained(together, placement), wanted)
    assert_close(trained(together, Shard(0), zero=3, recompute=True), wanted)
    assert_close(trained(staged, Replicate()), wanted)
    assert_close(trained(staged, Replicate(), static=True), wanted)


@on_ranks(2)
def test_each_forward_has_new_masks_and_leaves_the_users_generator_alone():
    model, optimizer = dropping([both()], Shard(0))
    auto.decorate(model, optimizer, "fp32")
    state, masks = torch.get_rng_state(), []
    for _ in range(2):
        masks += [auto.unshard_dtensor(model(ROWS)) == 0 for _ in range(2)]
        optimizer.step()
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == 4
    assert torch.equal(state, torch.get_rng_state())


@on_ranks(2)
def test_a_resumed_run_goes_on_with_the_same_masks(folder):
    runs = [dropping([both()], Shard(0)) for _ in range(2)]
    for seed, ((model, optimizer), action) in enumerate(
        zip(runs, (auto.save_state_dict, auto.load_state_dict), strict=True)
    ):
        torch.manual_seed(seed)
        auto.decorate(model, optimizer, "fp32")
        if action is auto.save_state_dict:
            step(model, optimizer)
        action({"model": model.state_dict(), **optimizer.state_dict()}, folder / "saved")
        step(model, optimizer)
    assert_close(*(auto.full_parameters(model) for model, _ in runs), rtol=0, atol=0)


@on_ranks(2)
def test_a_checkpoint_around_the_whole_model_repeats_its_masks():
    for reentrant in (False, True):
        model, optimizer = dropping([both()], Shard(0))
        auto.decorate(model, optimizer, "fp32")
        torch.manual_seed(3)
        x = auto.shard_tensor(ROWS.clone().requires_grad_(), both(), [Shard(0)])
        y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
        kept = auto.unshard_dtensor(y.detach()) != 0
        assert_close(auto.full_gradients(model)["0.0.bias"], 2.0 * kept.sum(0))


@on_ranks(2)
def test_a_compiled_step_is_one_graph_whose_backward_has_the_forwards_masks():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    model = auto.shard_layer(nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout(0.5)), both())
    model.load_state_dict({"0.weight": torch.ones(64, 1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    static = auto.to_static(model, None, lambda y, _: y.sum(), optimizer, backend=backend)
    x, found = auto.shard_tensor(torch.ones(2, 1), both(), [Shard(0)]), []
    for _ in range(2):
        loss = static(x, None)
        found.append(auto.full_gradients(model)["0.weight"])
        assert found[-1].sum() == loss and set(found[-1].flatten().tolist()) == {0, 2, 4}
    assert len(graphs) == 1 and not torch.equal(*found)


@on_ranks(1)
def test_masks_drop_their_share_with_no_pattern():
    torch.manual_seed(0)
    for p in (0.1, 0.5):
        y = F.dropout(auto.shard_tensor(torch.ones(8, 64, 512), ProcessMesh([0]), []), p).to_local()
        assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
        noise = ((y == 0).float() - p) / (p * (1 - p)) ** 0.5
        corners = noise[:, ::2, ::2] * noise[:, 1::2, ::2] * noise[:, ::2, 1::2] * noise[:, 1::2, 1::2]
        # Each is a mean of values with variance 1, and is held to 5 standard errors.
        for values in (noise, corners, *(noise * noise.roll(1, dim) for dim in range(3))):
            assert values.mean().abs() < 5 / values.numel() ** 0.5


@on_ranks(2)
def test_every_placement_and_shape_has_the_same_mask_in_place_or_not():
    def dropped(values, mesh, placement, inplace):
        leaf = auto.shard_tensor(values.clone().requires_grad_(), both(), [])
        x = auto.reshard(leaf, mesh, [placement]).clone()
        torch.manual_seed(0)
        y = F.dropout(x, 0.5, inplace=inplace)
        y.sum().backward()
        return auto.unshard_dtensor((x if inplace else y).detach()), auto.unshard_dtensor(leaf.grad)

    for values in (ROWS[:3], ROWS[:1], ROWS[:0], ROWS[0, 0]):
        wanted = dropped(values, both(), Replicate(), False)
        assert_close(wanted[0], values * wanted[1])
        placements = [Partial(), *map(Shard, range(values.ndim))]
        for case in itertools.product((both(), both()[1]), placements, (False, True)):
            assert_close(dropped(values, *case), wanted, msg=lambda text, case=case: f"{case}: {text}")
