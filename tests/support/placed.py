"""A small language model for maingrad.auto, placed on a pp x dp x tp mesh, and its one-process references."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from spawns import on
from torch import nn

import maingrad
from maingrad import auto
from maingrad.auto import ProcessMesh, Replicate, Shard

VOCABULARY, WIDTH, ROWS, LENGTH, STEPS, MICRO = 11, 8, 8, 4, 3, 2
TARGETS = ROWS * LENGTH
SCALE = 128.0
STAGES = [None, auto.ShardingStage1, auto.ShardingStage2, auto.ShardingStage3]
PRECISIONS = [("fp32", "O2"), ("bf16", "O2"), ("bf16", "O1"), ("fp16", "O2"), ("fp16", "O1")]
DATA, TENSOR, PIPELINE, ALL = (1, 2, 1), (1, 1, 2), (2, 1, 1), (2, 2, 2)
UNCOMPILED = {"compile": False}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)
        self.mesh = None

    def forward(self, x):
        if self.mesh is not None:
            x = auto.reshard(x, self.mesh, [Shard(0), Replicate()])
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """Its embedding is tied to its head, on another mesh. `gain` and the last norm are never placed."""

    def __init__(self, fetch=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.rand(WIDTH) / 2)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.fetch = fetch
        """Brings the head's weight to the last stage. A weight that is used so goes through autograd."""

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x) * self.gain
        return self.head(x) if self.fetch is None else F.linear(x, self.fetch(self.head.weight))


def meshes(shape):
    mesh = ProcessMesh(np.arange(np.prod(shape)).reshape(shape), ["pp", "dp", "tp"])
    return mesh[0], mesh[-1]


def placed_model(shape):
    model, (first, last) = Model(), meshes(shape)
    splits = {"up": {"weight": 0, "bias": 0}, "down": {"weight": 1}, "": {"weight": 0}}

    def split(name, module, mesh):
        for key, dim in splits.get(name, {}).items() if not isinstance(module, Block) else ():
            setattr(module, key, auto.shard_tensor(getattr(module, key), mesh, [Replicate(), Shard(dim)]))

    auto.shard_layer(model.embedding, first, split)
    for block, mesh in zip(model.blocks, (first, last), strict=True):
        auto.shard_layer(block, mesh, split).mesh = mesh
    model.head.weight = model.embedding.weight
    if first != last:
        model.fetch = lambda weight: auto.reshard(weight, last, [Replicate(), Shard(0)])
    return model


def batches():
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randint(VOCABULARY, (2, ROWS, LENGTH), generator=generator)) for _ in range(STEPS)]


def mean_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def optimizer_of(model, name="SGD"):
    settings = {"SGD": {"lr": 0.1, "momentum": 0.9}, "AdamW": {"lr": 1e-2, "eps": 1e-3}}[name]
    return getattr(torch.optim, name)(model.parameters(), **settings)


@dataclass(frozen=True)
class Case:
    shape: tuple = (1, 2, 1)
    precision: str = "fp32"
    level: str = "O2"
    stage: int = 0
    static: bool = False
    optimizer: str = "SGD"
    options: dict = field(default_factory=dict)
    backend: str = "aot_eager"
    device: str = "cpu"
    """It follows from the job's backend."""


def every_precision(shape):
    """Eager and static, with the sharding stages in turn."""
    return [
        Case(shape, *precision, stage=(at + static) % 4, static=static, options=UNCOMPILED if static else {})
        for at, precision in enumerate(PRECISIONS)
        for static in (False, True)
    ]


@dataclass
class Outcome:
    gradients: dict = None
    """Of the first step."""
    weights: dict = None
    norms: list = field(default_factory=list)
    losses: list = field(default_factory=list)


def train(case):
    """On every rank."""
    model, outcome = placed_model(case.shape), Outcome()
    optimizer = optimizer_of(model, case.optimizer)
    loader = auto.shard_dataloader(batches(), meshes(case.shape), shard_dims="dp")
    stage = STAGES[case.stage]("dp") if case.stage else None
    auto.shard_optimizer(optimizer, stage, MICRO if case.static else 1, max_grad_norm=0.5)
    if case.static:
        scaling = {"initial_loss_scale": SCALE / MICRO} if case.precision == "fp16" else {}
        strategy = maingrad.Strategy(
            precision=case.precision, amp_level=case.level, **scaling, **case.options
        )
        static = auto.to_static(model, loader, mean_loss, optimizer, strategy, backend=case.backend)
    else:
        auto.decorate(model, optimizer, case.precision, amp_level=case.level, **case.options)
        scaler = auto.shard_scaler(torch.amp.GradScaler(case.device, SCALE, enabled=case.precision == "fp16"))
        halves = [(ids[at::MICRO], labels[at::MICRO]) for ids, labels in batches() for at in range(MICRO)]
        loader = iter(auto.shard_dataloader(halves, meshes(case.shape), shard_dims="dp"))
    for batch in loader if case.static else range(STEPS):
        if case.static:
            loss, result = static(*batch).item(), static.last_step
        else:
            optimizer.zero_grad()
            loss = 0
            for _ in range(MICRO):
                ids, labels = next(loader)
                part = mean_loss(model(ids), labels) / MICRO
                scaler.scale(part).backward()
                loss += auto.unshard_dtensor(part.detach()).item()
            result = scaler.step(optimizer)
            scaler.update()
        outcome.gradients = outcome.gradients or auto.full_gradients(model)
        outcome.losses.append(loss)
        outcome.norms.append(result.grad_norm)
    outcome.weights = auto.full_parameters(model)
    return outcome


def train_all(cases):
    return [train(case) for case in cases]


def placed_on(world, *cases, **options):
    return on(world, *cases, run_all=train_all, timeout=600, **options)


def judge_all_ranks(scenario):
    for outcome in scenario.result():
        judge(scenario.case, outcome)


@cache
def in_pytorch(optimizer_name):
    model, outcome = Model(), Outcome()
    optimizer = optimizer_of(model, optimizer_name)
    for ids, labels in batches():
        optimizer.zero_grad()
        loss = mean_loss(model(ids), labels)
        loss.backward()
        outcome.gradients = outcome.gradients or {
            name: p.grad.clone() for name, p in model.named_parameters()
        }
        outcome.losses.append(loss.item())
        outcome.norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
    outcome.weights = {name: p.detach() for name, p in model.named_parameters()}
    return outcome


@cache
def in_engine(precision, level, optimizer_name, shape, static, device):
    """One 16-bit process, on the micro-batches that the replicas get."""

    def loss_sum(logits, labels):
        return mean_loss(logits, labels) * labels.numel(), labels.numel()

    stages, replicas, _ = shape
    model, outcome = Model(fetch=(lambda weight: weight) if stages > 1 else None), Outcome()
    scaling = {"initial_loss_scale": SCALE / TARGETS} if precision == "fp16" else {}
    strategy = maingrad.Strategy(precision=precision, amp_level=level, compile=False, **scaling)
    optimizer = optimizer_of(model, optimizer_name)
    engine = maingrad.Engine(model, optimizer, strategy, max_grad_norm=0.5, loss_fn=loss_sum, device=device)
    rows = torch.arange(ROWS)
    rows = (
        rows.view(replicas * MICRO, -1) if static else rows.view(-1, MICRO).t().reshape(replicas * MICRO, -1)
    )
    for ids, labels in batches():
        engine.accumulate([(ids[own], labels[own]) for own in rows])
        outcome.gradients = outcome.gradients or engine.full_gradients()
        result = engine.step()
        outcome.losses.append(result.loss)
        outcome.norms.append(result.grad_norm)
    outcome.weights = engine.full_parameters()
    return outcome


def worst(found, wanted):
    assert found.keys() == wanted.keys()
    return max(((found[name] - wanted[name]).norm() / wanted[name].norm()).item() for name in wanted)


def judge(case, outcome):
    exact = reference = in_pytorch(case.optimizer)
    bound = 1e-5
    if case.precision != "fp32":
        reference, bound = (
            in_engine(case.precision, case.level, case.optimizer, case.shape, case.static, case.device),
            1e-6,
        )
    if case.precision != "fp32" and (case.shape[2] > 1 or case.backend == "inductor"):
        # Activations round differently, so the error against fp32 is held to that of one 16-bit process.
        bound = 1.5 * worst(reference.gradients, exact.gradients)
        assert worst(outcome.gradients, exact.gradients) <= bound, case
        assert worst(outcome.weights, exact.weights) <= 1.5 * worst(reference.weights, exact.weights), case
    else:
        assert worst(outcome.gradients, reference.gradients) <= bound, case
        assert worst(outcome.weights, reference.weights) <= bound, case
    assert np.allclose(outcome.losses, reference.losses, rtol=bound, atol=0), case
    assert np.allclose(outcome.norms, reference.norms, rtol=bound, atol=0), case
