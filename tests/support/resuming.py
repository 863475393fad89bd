"""For the tests of checkpoints: engines with every kind of state, and that state as plain values."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
import zoo
from reference import REGRESSION, Case
from torch import nn

import maingrad
from maingrad.checkpoint import parameters
from maingrad.checkpoint.disk import digest
from maingrad.plan.regions import regions


def frozen_lm(dtype=torch.float32, **changes):
    """Tied, with dropout, and with a frozen matrix and a frozen vector."""
    model = zoo.causal_lm(**{"tie_word_embeddings": True, "attention_dropout": 0.2} | changes)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.model.layers[1].mlp.up_proj.weight.requires_grad_(False)
    model.model.norm.weight.requires_grad_(False)
    return model


class Odd(nn.Module):
    """Running statistics, extra state, and parameters that are scalar, empty, 3-D and never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 70), nn.BatchNorm1d(70), nn.Dropout(0.3), nn.Linear(70, 3))
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.zeros(0, 3))
        self.cube, self.unused = nn.Parameter(torch.randn(5, 9, 3)), nn.Parameter(torch.randn(7))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.note = {"seen": (0, "µ")}

    def forward(self, inputs):
        return self.body(inputs) * self.gain + self.cube.mean((0, 1)) * self.mask

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def stock(name, model, **settings):
    return getattr(torch.optim, name)(model.parameters(), **{"lr": 1e-2} | settings)


def warm_cosine(optimizer):
    kinds = torch.optim.lr_scheduler
    phases = [kinds.LambdaLR(optimizer, lambda step: (step + 1) / 2), kinds.CosineAnnealingLR(optimizer, 9)]
    return kinds.SequentialLR(optimizer, phases, [1])


LM = Case(model=frozen_lm).using(bucket_mb=0.01)
LM_16 = replace(LM, model=partial(frozen_lm, torch.bfloat16)).using(precision="bf16")
ODD = replace(REGRESSION, model=Odd)


def build(case, schedule=warm_cosine, seed=3, scramble=False, **arguments):
    """`scramble` gives other initial values, so that whatever a load leaves out shows."""
    model = case.model()
    if scramble:
        for tensor in model.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.mul_(0.5).add_(0.25)
    optimizers = case.optimizer(model)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    return maingrad.Engine(
        model,
        optimizers,
        maingrad.Strategy(**{"precision": "fp32", "compile": False} | case.strategy),
        scheduler=[schedule(optimizer) for optimizer in optimizers] if schedule else None,
        loss_fn=case.loss_fn,
        max_grad_norm=case.max_grad_norm,
        seed=seed + scramble,
        device=case.device,
        **case.balancing | arguments,
    )


def train(engine, case, steps):
    return [engine.train_step(case.share(engine, step)) for step in steps]


def state(engine):
    """All that a checkpoint must hold, put together from the ranks' memory and not from any file."""
    found = {f"parameter {name}": value for name, value in engine.full_parameters().items()}
    stepper, own = engine._stepper, []
    for updater in stepper.updaters:
        for piece in updater.pieces:
            for key, value in updater.optimizer.state.get(piece.master, {}).items():
                name, value = f"{key} of {piece.spec.name}", value.cpu().clone()
                if value.shape != piece.master.shape:
                    own.append((name, value.shape, ..., value))
                    continue
                for region in regions(piece.spec, engine.rank, piece.span):
                    own.append((name, piece.spec.shape, region.index, region.view(value.view(-1))))
    for pieces in engine._world.host.exchange(own):
        for name, shape, index, value in pieces:
            found.setdefault(name, torch.full(shape, torch.nan))[index] = value
    groups = [group for updater in stepper.updaters for group in updater.optimizer.param_groups]
    found["groups"] = deepcopy([{key: one[key] for key in one if key != "params"} for one in groups])
    found["schedulers"] = repr([scheduler.state_dict() for scheduler in stepper.schedulers])
    found["step and seed"] = (stepper.steps, engine._executor.seed)
    return found


def local_state(engine):
    """With what only the same layout gets back."""
    buffers = {f"buffer {name}": buffer.cpu().clone() for name, buffer in engine.model.named_buffers()}
    weights = {f"shard {at}": one.weight_shard.cpu().clone() for at, one in enumerate(engine._store.buckets)}
    return state(engine) | buffers | weights | {"scaler": vars(engine._stepper.scaler).copy()}


def assert_same(found, expected, context=""):
    assert sorted(found) == sorted(expected), context
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert found[name].dtype == value.dtype and torch.equal(found[name], value), (name, context)
        else:
            assert found[name] == value, (name, context)


def resume(case, folder, *, wait=True):
    """Saves after two steps and resumes. Returns pairs of states, by what they are, that must be equal."""
    whole, resumed = build(case), build(case, scramble=True)
    train(whole, case, range(2))
    whole.save(folder, wait=wait, extra={"waited": wait})
    saved = local_state(whole)
    expected = train(whole, case, range(2, 4))
    whole.finish_save()

    pairs = {"extra": (resumed.load(folder), {"waited": wait}), "loaded": (local_state(resumed), saved)}
    pairs["results"] = {"steps": repr(train(resumed, case, range(2, 4)))}, {"steps": repr(expected)}
    pairs["trained on"] = local_state(resumed), local_state(whole)
    whole.load(folder)
    return pairs | {"loaded into an engine that has gone on": (local_state(whole), saved)}


def resume_each(cases, folder):
    """Every other save is a background one."""
    return {
        name: resume(case, folder / str(at), wait=at % 2 == 0)
        for at, (name, case) in enumerate(cases.items())
    }


def assert_resumed(pairs):
    for what, (found, expected) in pairs.items():
        assert_same(found, expected, what)


def relay(legs, folder, first):
    """Each layout loads what the one before saved, takes a step and saves. Returns its state at both ends."""
    parameters._LEAST_SHARE = 64  # so that replicas divide even these small shards among them
    seen = []
    for number, case in enumerate(legs, first):
        engine = build(case, scramble=number > 0)
        if number:
            engine.load(folder / str(number - 1))
        before = state(engine)
        result = train(engine, case, [number])[0]
        engine.save(folder / str(number))
        seen.append((case, before, result.loss, state(engine)))
    return seen


def rewrite_index(folder, change):
    """With a checksum that fits, as a faulty writer would leave it."""
    content = json.loads((folder / "index.json").read_bytes())
    del content["checksum"]
    change(content)
    (folder / "index.json").write_text(json.dumps(content | {"checksum": digest(content)}))
