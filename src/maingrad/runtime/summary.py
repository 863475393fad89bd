"""The layout in words, read from the buffers themselves."""

from collections.abc import Iterable

import torch

from maingrad.optim.stepper import Stepper
from maingrad.options import changed
from maingrad.parallel.splitting import what_stays_whole
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.state.store import Store
from maingrad.transforms.precision import DTYPES, Precision


def describe(store: Store, stepper: Stepper, engine_plan: EnginePlan, precision: Precision) -> dict[str, str]:
    mesh, policy, strategy = engine_plan.mesh, engine_plan.policy, engine_plan.strategy
    trained = [bucket for bucket in store.buckets if bucket.trainable]
    shards = f", sharded over {policy.shards} ranks" if policy.shards > 1 else ""
    host = ", on the host" if policy.offload_state else ""
    gradients = _names(bucket.grad_shard.dtype for bucket in trained)
    states = [
        value.dtype
        for updater in stepper.updaters
        for state in updater.optimizer.state.values()
        for value in state.values()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    ]
    masters = [bucket.masters.dtype for bucket in trained]
    axes = [f"dp {mesh.dp}"] + [
        f"{axis} {size}" for axis in ("tp", "cp", "pp") if (size := getattr(mesh, axis)) > 1
    ]
    compact = " (compact)" * any(bucket.masters.compact for bucket in trained)
    options = [f"ep {mesh.ep}"] * (mesh.ep > 1)
    options += [f"zero {strategy.zero}"] * bool(strategy.zero) + ["recompute"] * bool(strategy.recompute)
    options += changed(strategy, "recompute_modules", "offload_activations", "reproducible")
    optimizers = [type(u.optimizer).__name__ + (" (fused)" if u.fused else "") for u in stepper.updaters]
    rows = {
        "layout": f"{mesh.size} x {store.world.device.type}: " + ", ".join([" x ".join(axes), *options]),
        "weights": _names(bucket.weight.dtype for bucket in store.buckets)
        + (f" under {precision.name} autocast" if precision.autocast else "")
        + (shards if policy.shard_weights else "")
        + (host if policy.offload_weights else ""),
        "accumulation": f"{gradients} in {len(trained)} bucket(s)"
        + (shards if policy.shard_gradients else ""),
        "reduction": gradients if mesh.size > 1 else "none, on one rank",
        "optimizer state": f"{_names(masters + states)} masters{compact} and {', '.join(optimizers)}"
        + shards
        + host,
    }
    if not optimizers:
        rows |= dict.fromkeys(("accumulation", "reduction", "optimizer state"), "none: the model is frozen")
    return rows | engine_plan.stages.describe(len(engine_plan.plan.blocks)) | _describe_splits(engine_plan)


def _describe_splits(engine_plan: EnginePlan) -> dict[str, str]:
    choices = engine_plan.choices
    rows = {
        "split": "proved on a block of each kind" * choices.proved
        or (choices.unproved and f"not proved: {choices.unproved}"),
        "kept whole": what_stays_whole(choices, engine_plan.specs if engine_plan.mesh.tp > 1 else ()),
    }
    return {title: text for title, text in rows.items() if text}


def _names(dtypes: Iterable[torch.dtype]) -> str:
    names = {dtype: name for name, dtype in DTYPES.items()}
    return " and ".join(sorted({names.get(dtype, str(dtype)) for dtype in dtypes}))
