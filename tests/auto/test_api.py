"""maingrad.auto, function by function. Each test asserts on every one of its real ranks."""

import copy
import gc
import itertools
import math
import pickle

import placed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from maingrad import MaingradError, Strategy, auto
from maingrad.auto import Partial, ProcessMesh, Replicate, Shard
from maingrad.auto import unshard_dtensor as whole
from maingrad.auto.pipeline import find_stages


def both():
    return ProcessMesh([0, 1], ["dp"])


def refused(match):
    return pytest.raises(MaingradError, match=match)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def staged(meshes=None):
    model = mlp()
    for layer, mesh in zip(model[::2], meshes or (both()[0], both()[1]), strict=True):
        auto.shard_layer(layer, mesh, input_fn=lambda inputs, mesh: auto.reshard(inputs[0], mesh, []))
    return model


def rows(count=4, seed=1):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def test_a_mesh_is_a_value():
    mesh = ProcessMesh([[2, 3, 4], [5, 6, 7]], dim_names=["x", "y"])
    assert (mesh.shape, mesh.ndim, mesh.process_ids, mesh.get_dim_size("y")) == ([2, 3], 2, [*range(2, 8)], 3)
    assert mesh[1] == ProcessMesh([5, 6, 7], ["y"]) != ProcessMesh([5, 6, 7], ["x"])
    assert mesh[:, 0] == mesh.get_mesh_with_dim("y", 0) == ProcessMesh([2, 5], ["x"])
    assert mesh[:1, 1:] == ProcessMesh([[3, 4]], ["x", "y"])
    assert mesh[1, 2].process_ids == [7]
    assert len({mesh, mesh[:], pickle.loads(pickle.dumps(mesh)), mesh[0]}) == 2


@pytest.mark.parametrize(
    "arguments",
    [([],), ([0, 0],), ([-1],), ([0.5],), ([[0, 1], [2]],), (3,), ([0, 1], ["x", "y"]), ([[0]], ["x", "x"])],
)
def test_bad_meshes(arguments):
    with refused("mesh"):
        ProcessMesh(*arguments)


def test_only_a_flow_that_never_turns_back_is_pipelined():
    a, b, c = (frozenset(ranks) for ranks in ({0, 1}, {2, 3}, {4}))
    assert find_stages({(a, b), (b, c), (a, c)}, [(0, 1)]) == {0: 0, 1: 0, 2: 1, 3: 1, 4: 2}
    assert not find_stages({(a, b), (b, a)}, [])
    assert not find_stages({(a, b), (a | b, c)}, [])
    assert not find_stages({(a, b)}, [(1, 2)])


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 1))

    def forward(self, x):
        return x @ self.weight


@on_ranks(2)
def test_partial_gradients_are_summed_in_fp32_and_once():
    makers = (Product, lambda: nn.Linear(1, 1, bias=False))
    for make, place, level in itertools.product(makers, (True, False), ("O1", "O2")):
        layer = auto.shard_layer(make(), both()) if place else make()
        layer, optimizer = auto.decorate(layer, sgd(layer), "bf16", amp_level=level)
        assert layer.weight.dtype == (torch.bfloat16 if level == "O2" else torch.float32)
        x, counts = auto.shard_tensor([[256.0], [1.0]], both(), [Shard(0)]), []
        layer(x)  # makes the buckets
        for accumulation in (1, 2, 5):
            losses = [layer(x).sum() for _ in range(accumulation)]
            with CommDebugMode() as backwards:
                for loss in losses:
                    loss.backward()
            assert backwards.get_total_counts() == 0
            assert (layer.weight.grad.placements, layer.weight.grad.dtype) == ((Partial(),), torch.float32)
            assert whole(layer.weight.main_grad).item() == 257 * accumulation
            with CommDebugMode() as step:
                optimizer.step()
            counts.append(step.get_total_counts())
            assert whole(layer.weight.grad).item() == 257 * accumulation
            optimizer.zero_grad()
            assert layer.weight.grad is None
        assert counts == [2, 2, 2]  # the bucket, and the norm


class Twice(Product):
    def forward(self, x):
        return x[:, :1] @ self.weight + x[:, 1:] @ self.weight


@on_ranks(2)
def test_a_compiled_graph_sums_the_uses_of_a_weight_in_fp32():
    layer = auto.shard_layer(Twice(), both())
    strategy = Strategy(precision="bf16")
    static = auto.to_static(layer, None, lambda y, _: y.sum(), sgd(layer), strategy, backend="aot_eager")
    static(auto.shard_tensor([[256.0, 1.0], [512.0, 2.0]], both(), [Shard(0)]), None)
    assert whole(layer.weight.grad).item() == 771


class Split(nn.Module):
    """Both ways, one rank's term is 257, which bf16 lacks, and the other's is 1. One rank has all `idle`."""

    def __init__(self, fetch, product=F.linear):
        super().__init__()
        self.product = product

        def split(values, dim):
            return auto.shard_tensor(nn.Parameter(torch.tensor(values)), both(), [Shard(dim)])

        self.up, self.down = split([[256.0], [1.0], [1.0], [0.0]], 0), split([[1.0] * 4], 1)
        self.idle, self.fetch = nn.ParameterList([split([[1.0]], 0), split([[1.0]], 1)]), fetch

    def forward(self, x):
        for weight in (self.up, self.down, self.idle[0], self.idle[1]):  # torch 2.11 cannot trace *
            x = self.product(x, self.fetch(weight))
        return x


@on_ranks(2)
def test_the_terms_of_a_split_product_are_summed_in_fp32():
    fetches = (lambda weight: weight, torch.clone)
    wanted = [torch.ones(4, 1), torch.tensor([[256.0, 1, 1, 0]]), *torch.full((2, 1, 1), 258.0)]
    products = (F.linear, lambda x, weight: x @ weight.t())
    for fetch, product, level in itertools.product(fetches, products, ("O1", "O2")):
        layer = Split(fetch, product)
        auto.decorate(layer, sgd(layer), "bf16", amp_level=level)
        y = layer(x := auto.shard_tensor(torch.ones(1, 1, requires_grad=True), both(), []))
        y.sum().backward()
        assert (y.dtype, whole(y).item(), whole(x.grad).item()) == (torch.bfloat16, 258, 258)
        assert_close(list(auto.full_gradients(layer).values()), wanted, rtol=0, atol=0)
    for fetch in fetches:  # a rank with an empty shard must compile the same collectives
        layer, strategy = Split(fetch), Strategy(precision="bf16")
        static = auto.to_static(layer, None, lambda y, _: y.sum(), sgd(layer), strategy, backend="aot_eager")
        assert static(auto.shard_tensor([[1.0]], both(), []), None) == 258
        assert_close(list(auto.full_gradients(layer).values()), wanted, rtol=0, atol=0)


class Squashed(Product):
    def forward(self, x):
        return x * (self.weight - 1).tanh()


@on_ranks(4)
def test_a_sum_that_dtensor_makes_in_backward_is_in_fp32():
    """In bf16, 256 + 1 is 256. No order of 16-bit additions gives 258 for all turns of the terms."""
    mesh, stock = ProcessMesh([0, 1, 2, 3]), Partial._reduce_value
    for compiled in (False, True):
        layer, strategy = auto.shard_layer(Squashed(), mesh), Strategy(precision="bf16", compile=compiled)
        static = auto.to_static(
            layer,
            None,
            lambda y, _: y.sum(),
            torch.optim.SGD(layer.parameters(), 0.0),
            strategy,
            backend="aot_eager",
        )
        for turn in range(4):
            static(
                auto.shard_tensor(torch.tensor([[256.0], [1], [1], [0]]).roll(turn, 0), mesh, [Shard(0)]),
                None,
            )
            assert auto.full_gradients(layer)["weight"].item() == 258
    assert Partial._reduce_value is not stock


@on_ranks(2)
def test_dtensor_is_stock_again_once_the_model_is_gone():
    stock, layer = Partial._reduce_value, auto.shard_layer(Squashed(), both())
    auto.decorate(layer, sgd(layer))[0](rows()).sum().backward()
    assert Partial._reduce_value is not stock
    del layer
    gc.collect()
    gc.collect()
    assert Partial._reduce_value is stock


@on_ranks(2)
def test_a_step_keeps_the_gradients_without_a_copy():
    for make, stage in itertools.product((sgd, lambda m: torch.optim.AdamW(m.parameters())), placed.STAGES):
        model = auto.shard_layer(mlp(), both())
        optimizer = auto.shard_optimizer(make(model), stage and stage("dp"), max_grad_norm=0.01)
        for _ in range(2):  # the first makes the optimizer's state
            model(auto.shard_tensor(rows(), both(), [Shard(0)])).sum().backward()
            before = auto.full_gradients(model)
            with torch.profiler.profile(record_shapes=True) as profile:
                optimizer.step()
            assert_close(auto.full_gradients(model), before)
        (shard,) = {len(bucket.grad_shard) for bucket in vars(optimizer)["_maingrad"].store.buckets[:1]}
        assert [shard] not in [
            event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"
        ]


def normed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.GroupNorm(2, 6), nn.PReLU(6), nn.GroupNorm(3, 6, affine=False), nn.PReLU())
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


@on_ranks(2)
def test_group_norm_and_prelu_take_any_placement():
    plain, images = normed(), rows(3 * 6).view(3, 6, 2, 2).requires_grad_()
    wanted = plain(images)
    wanted.pow(3).sum().backward()
    for mesh, placement in [
        *((both(), one) for one in (Shard(0), Shard(1), Replicate())),
        (both()[1], Shard(0)),
    ]:
        model = auto.shard_layer(normed(), mesh)
        auto.decorate(model, sgd(model), "fp32")
        found = model(x := auto.shard_tensor(images, mesh, [placement]))
        found.pow(3).sum().backward()
        assert_close((whole(found), whole(x.grad)), (wanted, images.grad))
        assert placed.worst(auto.full_gradients(model), gradients(plain)) <= 1e-5
    with refused("6 channels into 4 groups"):
        F.group_norm(x, 4)
    for level in ("O1", "O2"):  # the weights' sums stay pending, and so are made in FP32
        model = auto.shard_layer(normed(), both())
        auto.decorate(model, sgd(model), "bf16", amp_level=level)
        found = model(auto.shard_tensor(images.detach(), both(), [Shard(0)]))
        with CommDebugMode() as backward:
            found.backward(found.detach())
        assert (found.dtype, backward.get_total_counts()) == (torch.bfloat16, 0)


@on_ranks(2)
def test_a_mean_is_over_all_ranks_rows():
    labels, shares = torch.tensor([0, -100, -100, 1, 3]), rows(5, seed=2).softmax(-1)
    for loss, target, options in [
        (F.cross_entropy, labels, {"weight": torch.arange(1.0, 5), "label_smoothing": 0.1}),
        (F.nll_loss, labels, {"weight": torch.arange(1.0, 5)}),
        (F.cross_entropy, shares, {}),
        (F.mse_loss, shares, {}),
        (nn.SmoothL1Loss(beta=0.5), shares, {}),
        (F.huber_loss, shares, {}),
        (F.soft_margin_loss, shares, {}),
        (nn.BCEWithLogitsLoss(torch.arange(1.0, 5)), shares, {}),
        (nn.BCEWithLogitsLoss(reduction="sum", pos_weight=torch.arange(1.0, 5)), shares, {}),
        (lambda x, y: nn.BCEWithLogitsLoss(reduction="none")(40 * x.relu(), y).square().sum(), shares, {}),
        (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y), shares, {}),
    ]:
        plain = rows(5).requires_grad_()
        x, y = (auto.shard_tensor(tensor, both(), [Shard(0)]) for tensor in (plain, target))
        found, wanted = loss(x, y, **options), loss(plain, target, **options)
        found.backward()
        wanted.backward()
        assert_close((whole(found), whole(x.grad)), (wanted, plain.grad))
    with refused("targets of the shape"):
        F.binary_cross_entropy_with_logits(x, y[:, :1])


@on_ranks(4)
def test_reshard_keeps_values_and_gradients():
    grid = ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
    places = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(0), Shard(0)]),
        (grid, [Partial(), Shard(-1)]),
        (grid[0], [Shard(1)]),
        (grid[1], [Partial()]),
        (grid[:, 1], [Shard(0)]),
        (grid[1, 1], []),
    ]
    for source, target in itertools.product(places, repeat=2):
        x = auto.shard_tensor(rows(3).requires_grad_(), *source)
        y = auto.reshard(x, *target)
        assert y.process_mesh == target[0]
        assert_close(whole(y), rows(3))
        (y * rows(3, seed=2)).sum().backward()
        assert_close(whole(x.grad), rows(3, seed=2))


@on_ranks(2)
def test_misuse_is_refused_on_every_rank():
    with refused("too many placements"):
        auto.shard_tensor(rows(), both(), [Shard(0), Shard(1)])
    with refused(r"Shard\(2\)"):
        auto.shard_tensor(rows(), both(), [Shard(2)])
    with refused("rank 2, outside a world of 2"):
        ProcessMesh([1, 2])
    with refused("must rise"):
        auto.shard_tensor(rows(), ProcessMesh([1, 0]), [])
    here, there = (auto.shard_tensor(rows(), both()[at], []) for at in range(2))
    for operation in (torch.add, torch.matmul, F.mse_loss, lambda *pair: torch.cat(pair)):
        with refused("different meshes"):
            operation(here, there)
    model = mlp()
    early = sgd(model)
    auto.shard_layer(model, both()[0])
    with refused("build the optimizer after"):
        auto.decorate(model, early)
    model, optimizer = auto.decorate(model, sgd(model))
    for match, call in {
        "no dimension 'tp'": lambda: auto.shard_optimizer(optimizer, auto.ShardingStage1("tp")),
        "shard_fn must be": lambda: auto.shard_optimizer(optimizer, print),
        "at least 1": lambda: auto.shard_optimizer(optimizer, None, 0),
        "already decorated": lambda: auto.decorate(model, optimizer),
        "other dtypes": lambda: auto.to_static(model, strategy=Strategy(precision="fp16")),
        "tp has no effect": lambda: auto.to_static(model, strategy=Strategy(tp=2)),
        "pp_cuts has no effect": lambda: auto.to_static(model, strategy=Strategy(pp=2, pp_cuts=[1])),
        "needs the Engine": lambda: auto.to_static(model, strategy=Strategy(compact_masters=True)),
        "no micro-batch": lambda: auto.to_static(model, strategy=Strategy(reproducible=True)),
        "different meshes": lambda: model(there),
        "must come before": lambda: auto.shard_optimizer(optimizer),
        "use shard_scaler": lambda: stepped_by(torch.amp.GradScaler("cpu"), optimizer),
        "save_state_dict": lambda: pickle.dumps(optimizer.state_dict()),
    }.items():
        with refused(match):
            call()
    model = nn.Linear(2, 2 + dist.get_rank())
    with refused("the ranks differ"):
        auto.decorate(model, sgd(model))[0](torch.ones(2))


def stepped_by(scaler, optimizer):
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)


@on_ranks(2)
def test_shard_layer_calls_its_functions_and_keeps_ties():
    model, names = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    model[1].weight = model[0].weight

    def split(name, layer, mesh):
        names.append(name)
        if name == "1":
            layer.weight = auto.shard_tensor(layer.weight, mesh, [Shard(0)])

    place = lambda inputs, mesh: [auto.shard_tensor(inputs[0], mesh, [Shard(0)])]  # noqa: E731
    assert auto.shard_layer(model, both(), split, place, lambda output, mesh: whole(output)) is model
    assert names == ["", "0", "1"] and model[0].weight is model[1].weight
    assert (model[0].weight.placements, model[0].bias.placements) == ((Shard(0),), (Replicate(),))
    weight, first, second = map(whole, model.parameters())
    assert_close(model(rows()), F.linear(F.linear(rows(), weight, first), weight, second))


@on_ranks(4)
def test_loaders_place_inputs_first_and_labels_last():
    first, last = ProcessMesh([[0, 1], [2, 3]], ["pp", "dp"])
    torch.manual_seed(dist.get_rank())  # the shuffles must agree all the same
    loader = DataLoader(TensorDataset(torch.arange(7), -torch.arange(7)), 4, shuffle=True)
    seen = []
    for x, y in auto.shard_dataloader(loader, [first, last], shard_dims="dp"):
        assert (x.process_mesh, y.process_mesh, x.placements) == (first, last, (Shard(0),))
        assert_close(whole(x), -whole(y))
        seen += whole(x).tolist()
    assert sorted(seen) == list(range(7)) != seen
    batch = {"y": rows(), "a": rows(), "b": rows(), "text": "kept"}
    (got,) = auto.shard_dataloader([batch], [first, last], input_keys=["a", "b", "y"])
    assert [got[key].process_mesh for key in "aby"] == [first, first, last] and got["text"] == "kept"
    own = [(torch.tensor([dist.get_rank()]),) * 2]
    ((x, y),) = auto.shard_dataloader(own, [first, last], "dp", is_dataset_splitted=True)
    assert (whole(x).tolist(), whole(y).tolist()) == ([0, 1], [2, 3])
    with refused("different batches"):
        list(auto.shard_dataloader(own, first))
    with refused("must be alike"):
        list(auto.shard_dataloader(own * dist.get_rank(), first, is_dataset_splitted=True))


@on_ranks(2)
def test_an_overflow_on_one_mesh_skips_all():
    model = staged()
    model, optimizer = auto.decorate(model, torch.optim.AdamW(model.parameters()), "fp16")
    scaler = auto.shard_scaler(torch.amp.GradScaler("cpu", 64.0, 4.0, 0.25, growth_interval=2))
    scales = []
    for spoilt in (True, False, False):
        before = auto.full_parameters(model)
        hook = model[0].weight.register_hook(lambda grad, spoilt=spoilt: grad * (math.inf if spoilt else 1))
        loss = model(rows()).float().square().mean()
        assert math.isnan(loss.item()) == (dist.get_rank() == 0)
        scaler.scale(loss).backward()
        scaled = auto.full_gradients(model)["2.bias"]
        scaler.unscale_(optimizer)
        assert_close(whole(model[2].bias.grad) * scaler.get_scale(), scaled)
        assert scaler.step(optimizer).skipped == spoilt
        scaler.update()
        optimizer.zero_grad()
        hook.remove()
        assert [torch.equal(before[k], v) for k, v in auto.full_parameters(model).items()] == [spoilt] * 4
        scales.append(scaler.get_scale())
    assert scales == [16, 16, 64]


def awkward_loop(model, optimizer, place):
    """What plain PyTorch allows. The second step keeps the gradients of the first."""
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model(place(rows(seed=5))).sum().backward()
    model.zero_grad()
    for step in range(3):
        x = place(rows(5, step))
        penalty = model[0].weight.square().sum() / 10
        ((model(x) + model(x * 2) - rows(5)).square().mean()).backward()
        penalty.backward()
        checkpoint(model[0], x, use_reentrant=False).square().mean().backward()
        torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x)
        optimizer.step()
        scheduler.step()
        if step:
            optimizer.zero_grad(set_to_none=step == 1)


@on_ranks(2)
def test_the_loop_is_plain_pytorch():
    reference = mlp()
    awkward_loop(reference, sgd(reference), lambda x: x)
    for stage, decorated, placed_too in itertools.product(placed.STAGES, (True, False), (True, False)):
        model = auto.shard_layer(mlp(), both()) if placed_too else mlp()
        optimizer = auto.shard_optimizer(sgd(model), stage and stage("dp", both()), 1 + decorated)
        if decorated:
            auto.decorate(model, optimizer, "fp32")
        awkward_loop(model, optimizer, lambda x: auto.shard_tensor(x, both(), [Shard(0)]))
        assert_close(auto.full_parameters(model), weights(reference))
        assert_close({name: whole(p).detach() for name, p in model.named_parameters()}, weights(reference))


@on_ranks(2)
def test_gradients_may_be_edited_and_clipped():
    found = []
    for model in (mlp(), auto.shard_layer(mlp(), both())):
        optimizer = auto.decorate(model, sgd(model), "fp32")[1] if found else sgd(model)
        model(auto.shard_tensor(rows(), both(), [Shard(0)]) if found else rows()).square().sum().backward()
        model[0].weight.grad = model[0].weight.grad * 2
        model[0].bias.grad = None
        model[2].bias.grad.mul_(3)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        found.append({name: whole(p).detach() for name, p in model.named_parameters()})
    assert_close(*found)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.qkv = nn.Embedding(5, 4, padding_idx=3), nn.Linear(4, 12)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.gain, self.scalar = nn.Parameter(torch.rand(4)), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.rand(4))

    def forward(self, ids):
        x = self.table(ids) * (1 + self.gain) + self.shift + torch.arange(4)
        q, k, v = self.qkv(self.frozen(x).relu_()).chunk(3, -1)
        return (q @ k.transpose(1, 2)).softmax(-1) @ v * self.scalar


@on_ranks(4)
def test_odd_parameters_and_a_rank_on_no_mesh():
    mesh, ids, found = ProcessMesh([1, 2, 3], ["dp"]), torch.arange(12).view(4, 3) % 5, []
    for dim in ("one process", None, 0, 1):
        model, x = Attending(), ids
        if dim in (0, 1):
            model.table.weight = auto.shard_tensor(model.table.weight, mesh, [Shard(dim)])
            model.qkv.weight = auto.shard_tensor(model.qkv.weight, mesh, [Shard(dim)])
            model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
        if found:
            auto.decorate(model, optimizer, "fp32", zero=2)
            x = auto.shard_tensor(ids, mesh, [Shard(0)])
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(auto.full_parameters(model) if found else weights(model))
        assert_close(found[-1], found[0])


@on_ranks(2)
def test_an_undecorated_model_resumes(folder):
    def start():
        model = auto.shard_layer(mlp(), both())
        return model, auto.shard_optimizer(sgd(model), auto.ShardingStage3("dp"))

    def step(model, optimizer):
        model(rows()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    runs = [start(), start()]
    step(*runs[0])
    for (model, optimizer), action in zip(runs, (auto.save_state_dict, auto.load_state_dict), strict=True):
        action({**model.state_dict(), **optimizer.state_dict()}, folder / "undecorated")
        step(model, optimizer)
    assert_close(*(auto.full_parameters(model) for model, _ in runs), rtol=0, atol=0)


@on_ranks(2)
def test_each_stage_holds_less():
    for stage, make in enumerate(placed.STAGES):
        model = auto.shard_layer(nn.Sequential(nn.Linear(64, 64, bias=False)), both())
        optimizer = auto.shard_optimizer(auto.decorate(model, sgd(model))[1], make and make("dp"))
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()
        (state,) = optimizer.state.values()
        assert state["momentum_buffer"].numel() == (2048 if stage else 4096)
        assert hasattr(model[0].weight.grad, "placements") == (stage < 2)
        assert bool(model[0].weight._local_tensor.untyped_storage().nbytes()) == (stage < 3)


@on_ranks(2)
def test_two_models_share_nothing():
    models = [staged(), mlp(), staged()]
    optimizers = [auto.decorate(model, sgd(model), "bf16")[1] for model in models]
    twin = copy.deepcopy(models[1])
    models[0](rows()).sum().backward()
    (models[1](rows()).sum() * math.inf).backward()
    assert [optimizer.step().skipped for optimizer in optimizers] == [False, True, False]
    start, found = weights(mlp()), [auto.full_parameters(model) for model in models]
    assert [torch.equal(one["0.weight"], start["0.weight"]) for one in found] == [False, True, True]
    twin(rows().bfloat16()).sum().backward()
    assert twin[0].weight.grad is not None and models[2][0].weight.grad is None


@on_ranks(2)
def test_static_modes_and_uneven_batches():
    def summed(output, labels):
        return F.cross_entropy(output, labels, reduction="sum"), (labels != -100).sum()

    x, labels = rows(7), torch.tensor([0, -100, -100, 1, 2, 3, 1])
    back_again = (both()[1], both()[0])
    for meshes, loss, steps in [
        ((both(),) * 2, summed, 3),
        ((both(),) * 2, F.cross_entropy, 1),
        (back_again, summed, 3),
    ]:
        reference, model = mlp(), staged(meshes)
        optimizer = auto.shard_optimizer(sgd(model), None, steps)
        loader = auto.shard_dataloader([{"input": x, "labels": labels}], [meshes[1]], "dp")
        static = auto.to_static(model, loader, loss, optimizer, Strategy(precision="fp32", compile=False))
        (batch,) = loader
        wanted = F.cross_entropy(reference(x), labels)
        wanted.backward()
        assert_close(static.predict()(batch["input"]), reference(x))
        assert_close(static.eval()(batch), wanted)
        assert not model.training
        assert_close(static.train()(batch), wanted)
        assert_close(auto.full_gradients(model), gradients(reference))
    with refused("needs a loss"):
        auto.to_static(mlp(), strategy=Strategy(compile=False)).eval()


@on_ranks(2)
def test_stages_work_on_different_micro_batches_at_once():
    model, events = staged(), []

    def note(module, inputs, output):
        events.append("F")
        output.register_hook(lambda grad: events.append("B"))

    model[2 * dist.get_rank()].register_forward_hook(note)
    optimizer = auto.shard_optimizer(sgd(model), gradient_accumulation_steps=4)
    auto.to_static(model, None, F.mse_loss, optimizer, Strategy(precision="fp32", compile=False))(
        rows(), rows()
    )
    assert "".join(events) == ["FFBFBFBB", "FBFBFBFB"][dist.get_rank()]


def resumable(shape, stage, name):
    model = placed.placed_model(shape)
    model, optimizer = auto.decorate(model, placed.optimizer_of(model, name), "bf16")
    auto.shard_optimizer(optimizer, stage and stage("dp"))

    def step():
        ids, labels = next(iter(auto.shard_dataloader(placed.batches(), placed.meshes(shape), "dp")))
        placed.mean_loss(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step, lambda **more: {"model": model.state_dict(), "opt": optimizer.state_dict(), **more}


@on_ranks(4)
def test_checkpoints_reshard(folder):
    grid = ProcessMesh([[0, 1], [2, 3]])
    for name in ("AdamW", "SGD"):
        first = ((1, 2, 2), auto.ShardingStage3, name)
        model, step, state = resumable(*first)
        step()
        auto.save_state_dict(
            state(step=7, x=auto.shard_tensor(rows(3), grid, [Partial(), Shard(0)])), folder / "a"
        )
        masters = auto.full_parameters(model)
        step()
        # Through another layout and back: the next step is the same only if no bit was lost.
        other, _, between = resumable((2, 2, 1), auto.ShardingStage1, name)
        loaded = between(step=0, x=auto.shard_tensor(torch.zeros(3, 4), grid[1], [Shard(1)]))
        auto.load_state_dict(loaded, folder / "a")
        assert loaded["step"] == 7 and torch.equal(whole(loaded["x"]), rows(3))
        assert_close(auto.full_parameters(other), masters, rtol=0, atol=0)
        auto.save_state_dict(between(), folder / "b")
        again, step, state = resumable(*first)
        with refused("no tensor missing"):
            auto.load_state_dict(state(missing=rows()), folder / "b")
        assert_close(auto.full_parameters(again), weights(placed.Model()), rtol=0, atol=0)
        auto.load_state_dict(state(), folder / "b")
        step()
        assert_close(auto.full_parameters(again), auto.full_parameters(model), rtol=0, atol=0)
    again.load_state_dict(placed.Model().state_dict())
    assert_close(auto.full_parameters(again), weights(placed.Model()), rtol=0, atol=0)
