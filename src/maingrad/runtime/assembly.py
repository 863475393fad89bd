"""The assembly that every front end shares: from specs to buckets, optimizer and executor, and the blocks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from maingrad.comm.world import World
from maingrad.optim.loads import Loads
from maingrad.optim.scaler import LossScaler
from maingrad.optim.stepper import LossSums, Stepper
from maingrad.optim.updater import Updater
from maingrad.plan.layout import plan_layout
from maingrad.plan.mesh import Mesh
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.spec import ParamSpec, WeightSource
from maingrad.runtime.executor import Executor
from maingrad.state.placed import PlacedParameter
from maingrad.state.store import Store, make_buckets
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Method, Wrapper


def assemble(
    specs: Sequence[ParamSpec],
    parameters: Sequence[nn.Parameter],
    optimizers: Sequence[torch.optim.Optimizer],
    strategy: Strategy,
    policy: ShardPolicy,
    world: World,
    *,
    source: WeightSource,
    source_dtypes: Mapping[str, torch.dtype],
    block_members: Sequence[Iterable[int]],
    max_grad_norm: float | None,
    seed: int,
    schedulers: Sequence[Any] = (),
    scales_loss: bool = False,
    mesh: Mesh | None = None,
    placed: Sequence[PlacedParameter] = (),
    loads: Loads | None = None,
) -> Executor:
    """Moves the parameters into buckets, and points the optimizers at the masters.

    Without a `mesh`, all ranks run one program, and `placed` has the model's own parameters.
    """
    place = Mesh().place(0) if mesh is None else mesh.place(world.rank)
    replicas = None if mesh is None else world.group(mesh.along("dp", "cp"), "host")
    layouts = plan_layout(specs, policy, rank=world.rank, bucket_mb=strategy.bucket_mb)
    exact = {spec.name for spec in specs if spec.dtype in (source_dtypes[spec.name], torch.float32)}
    store = Store(
        make_buckets(layouts, policy, world, exact),
        specs,
        parameters,
        source,
        policy,
        world,
        overlap=strategy.overlap,
        block_members=block_members,
        replicas=replicas,
        lockstep=mesh is not None and mesh.lockstep,
        placed=placed,
    )
    updaters = [Updater(optimizer, store) for optimizer in optimizers]
    scaler = LossScaler.of(strategy, dynamic=scales_loss)
    sums = LossSums(world.device, contributes=place.tp == 0, loads=loads, exact=policy.reproducible)
    stepper = Stepper(store, updaters, schedulers, scaler, sums, max_grad_norm, strategy.max_skipped_steps)
    return Executor(store, stepper, seed, (place.dp, 1 if mesh is None else mesh.dp))


def with_weights(module: nn.Module, gathered: Callable[[], AbstractContextManager[list[Any]]]) -> None:
    """It goes outside `Recomputed`, as do sends and seeding: those happen once."""

    def gathering(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        with gathered() as outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    Wrapper(module, gathering)
