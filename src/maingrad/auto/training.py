"""Training: one layer and its optimizer, from their placements to the shared assembly."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from maingrad.auto.blocks import GraphBoundary, Repeatable
from maingrad.auto.gradients import ExposedGradients
from maingrad.auto.layers import Scope, call_within
from maingrad.auto.leaf import Leaf, materialize
from maingrad.auto.mesh_groups import mesh_groups
from maingrad.auto.mixing import GuardedDistTensor, Mixing
from maingrad.auto.sharding import ShardingStage, rank_groups
from maingrad.auto.state_dicts import OptimizerState, guard_state_dict
from maingrad.auto.tensors import unshard_dtensor
from maingrad.comm.world import join
from maingrad.compat import (
    STEP_HANDLES_SCALING,
    STEP_IS_WRAPPED,
    in_backward,
    own_parameters,
    sum_partials_in_fp32,
)
from maingrad.errors import MaingradError, check_type, fall_back
from maingrad.hf.structure import plan_model
from maingrad.optim.groups import Membership, memberships
from maingrad.optim.results import StepResult
from maingrad.optim.scaler import LossScaler
from maingrad.optim.stepper import Stepper
from maingrad.plan.model import ModelPlan
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.spec import ParamSpec
from maingrad.runtime import replicas
from maingrad.runtime.assembly import assemble, with_weights
from maingrad.runtime.executor import Executor
from maingrad.runtime.specs import check_recompute, describe_parameters, fp32_members, members
from maingrad.state.guards import guarded_class
from maingrad.state.module_buffers import move_buffers
from maingrad.state.plain_backward import PlainBackward
from maingrad.state.store import Store
from maingrad.strategy import Strategy
from maingrad.transforms.precision import Precision, apply_precision, fp32_modules
from maingrad.transforms.recompute import Recomputed, recomputed_blocks
from maingrad.transforms.wrap import Method, Wrapper


class Training:
    """`decorate`, `shard_optimizer` and `to_static` may come in any order, and each adds settings. So the
    buckets are made only when they are first needed, and no state is ever allocated unsharded."""

    store: Store
    stepper: Stepper
    executor: Executor
    gradients: ExposedGradients
    plain_backward: PlainBackward

    def __init__(self) -> None:
        self.layer: nn.Module | None = None
        self.optimizer: torch.optim.Optimizer | None = None
        self.strategy = Strategy(precision="fp32")
        self.stage = ShardingStage()
        self.accumulation = 1
        self.max_grad_norm: float | None = None
        self.leaves: list[Leaf] = []
        self.built = False
        self.running = False
        """Whether the layer's forward is running."""
        self.compile: Callable[[Any], Any] | None = None
        """What compiles a function, under `to_static`."""
        self._in_fp32: list[str] = []
        self._own_step: Any = None

    @staticmethod
    def find(layer: nn.Module | None, optimizer: torch.optim.Optimizer | None) -> "Training":
        """The Training that these already belong to, or a new one."""
        check_type("layer", layer, nn.Module | None, "a torch.nn.Module")
        check_type("optimizer", optimizer, torch.optim.Optimizer | None, "a torch.optim.Optimizer")
        tensors = [*(layer.parameters() if layer is not None else ()), *_held(optimizer)]
        found: set[Training] = {leaf.owner for leaf in map(Leaf.of, tensors) if leaf is not None}
        if optimizer is not None and "_maingrad" in vars(optimizer):
            found.add(vars(optimizer)["_maingrad"])
        training = next(iter(found), None) or Training()
        pairs = ((training.layer, layer), (training.optimizer, optimizer))
        if len(found) > 1 or any(None not in pair and pair[0] is not pair[1] for pair in pairs):
            raise MaingradError(
                "these parameters already belong to another layer or optimizer: decorate each model once, "
                "as a whole and with one optimizer, which may have several groups"
            )
        return training

    @cached_property
    def precision(self) -> Precision:
        return Precision.of(self.strategy, mesh_groups().world.device)

    def check_open(self, caller: str) -> None:
        if self.built:
            raise MaingradError(f"{caller} must come before the first forward, step, save or load")

    def take_layer(self, layer: nn.Module, strategy: Strategy) -> None:
        """Casts the weights, and gives the modules their scopes."""
        self._in_fp32 = fp32_modules(layer, strategy.keep_fp32)
        self.precision = precision = Precision.of(strategy, mesh_groups().world.device)
        self._bind(dict(layer.named_parameters()))
        self.layer, self.strategy = layer, strategy
        fp32 = fp32_members(layer, self._in_fp32, precision.weights)
        for position, leaf in enumerate(self.leaves):
            leaf.cast(torch.float32 if position in fp32 else precision.weights)
            leaf.emulate = precision.emulate and position not in fp32
        if precision.compute != torch.float32:
            self._fp32_sums = sum_partials_in_fp32()  # until no 16-bit layer is left
        move_buffers(layer, precision.device)
        apply_precision(layer, precision, self._in_fp32, None)
        for module in layer.modules():
            Scope.on(module).owner = self
        Scope.on(layer).is_root = True
        guard_state_dict(layer)

    def take_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self.optimizer is None:
            self.optimizer, self._own_step = optimizer, vars(optimizer).get("step")
            if self.layer is None:
                self._bind(dict(self._holder().named_parameters()))
            self._take_over_methods()

    def build(self) -> None:
        if self.built:
            return
        layer = self._holder() if self.layer is None else self.layer
        world, strategy = join(mesh_groups().world.device), self.strategy
        optimizers = [] if self.optimizer is None else [self.optimizer]
        with world.together():
            named = dict(layer.named_parameters())
            if list(map(id, named.values())) != [id(leaf.parameter) for leaf in self.leaves]:
                raise MaingradError(
                    "the layer's parameters changed after decorate: place and tie them before"
                )
            groups = memberships(optimizers, named) if optimizers else {}
            plan = plan_model(layer, strategy.blocks)
            if self.layer is None:
                plan = replace(plan, blocks=())
            check_recompute(strategy, plan.blocks)
            specs = self._specs(layer, plan, groups, world.size)
            policy = ShardPolicy.of(strategy, max(spec.ranks.shards for spec in specs))
        placed = {leaf.name: (leaf.mesh, leaf.placements) for leaf in self.leaves}
        replicas.agree(
            world,
            replicas.facts(layer, optimizers, strategy, **{f"place of {k}": v for k, v in placed.items()}),
        )

        parts = {leaf.name: (leaf, leaf.first_master()) for leaf in self.leaves}
        replicas.copy_from_first(world, (part for leaf, part in parts.values() if leaf.plain))
        self._hand_locals_to_optimizer()
        executor = self.executor = assemble(
            specs,
            [leaf.local for leaf in self.leaves],
            optimizers,
            strategy,
            policy,
            world,
            source=lambda name, index: Leaf.read(*parts[name], index),
            source_dtypes={name: part.dtype for name, (_, part) in parts.items()},
            block_members=members(layer, plan.blocks),
            max_grad_norm=self.max_grad_norm,
            seed=world.first(torch.initial_seed()),
            placed=self.leaves,
        )
        store = self.store = executor.store
        self.stepper = executor.stepper
        for position, leaf in enumerate(self.leaves):
            leaf.sink = store.gradients.sinks.get(position)
            if optimizers and not specs[position].trainable:
                leaf.parameter.requires_grad_(False)
        self.gradients = ExposedGradients(self.leaves, store)
        last = self.accumulation if self.accumulation > 1 and strategy.overlap else None
        self.plain_backward = PlainBackward(store, self.reclaim, self.gradients.expose, last)
        for position, collected in store.gradients.placed_sources.items():
            self.leaves[position].own_hooks = collected.own_hooks
        self.built = True
        self._wrap_blocks(layer, plan.blocks, gathers=policy.shard_weights)
        Wrapper(layer, self._zero_layer_grad, "zero_grad")
        if optimizers:
            self._take_over_methods()

    def _wrap_blocks(self, layer: nn.Module, names: Sequence[str], *, gathers: bool) -> None:
        """Only where needed, since a wrapped block cuts the compiled step's graph."""
        recomputed = recomputed_blocks(len(names), float(self.strategy.recompute))
        for block, module in enumerate(map(layer.get_submodule, names)):
            if gathers or block in recomputed:
                Repeatable(module, self)
                if block in recomputed:
                    Recomputed(module)
                if gathers:
                    with_weights(module, partial(self.plain_backward.block, block))
                GraphBoundary(module).owner = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, scope: Scope, args: Any, kwargs: dict[str, Any], *, traced: bool) -> Any:
        """The outermost call of one of the layer's modules."""
        if traced:
            fall_back("torch.compile", "only to_static can compile a decorated layer")
        self.build()
        if scope.is_root:
            args, kwargs = self.precision.cast_inputs(args, kwargs)
        # A checkpoint restores the autocast that its part of the forward had.
        context = self.scope() if in_backward() and not scope.is_root else self.forward()
        outputs = call_within(context, scope.__wrapped__, args, kwargs)
        self.plain_backward.watch(outputs)
        return outputs

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around a forward that the user's loop makes, or that a checkpoint repeats."""
        with ExitStack() as stack:
            if not in_backward():
                self.check_parameters()
                self.plain_backward.recover()
                stack.enter_context(self.executor.forward_pass())
            with self.precision.autocasting(), self.scope():
                yield

    @contextmanager
    def scope(self) -> Iterator[None]:
        before, self.running = self.running, True
        try:
            with nullcontext() if Mixing.active() else Mixing():
                yield
        finally:
            self.running = before

    def step(self, scaler: LossScaler | None = None, *, counted: bool = False) -> StepResult:
        """`counted` divides by the loss sums' count. The gradients stay, unscaled, until cleared."""
        self.build()
        store, stepper = self.store, self.stepper
        self.plain_backward.recover()
        self.reclaim()
        if not counted:
            stepper.sums.add(None, int(store.world.rank == 0))
        stepper.scaler = scaler or LossScaler(hopeless_steps=stepper.scaler.hopeless_steps)
        scale = stepper.scaler.scale
        result = self.executor.step()
        stepper.settle()
        store.weights.await_all()
        divisor = scale * (result.count or 1)
        divided = not result.skipped and any(updater.divides_gradients for updater in stepper.updaters)
        store.gradients.carry_over(divisor / stepper.divisor if divided else divisor)
        self.plain_backward.count = 0
        self.gradients.expose()
        return result

    def reclaim(self) -> None:
        if self.gradients.reclaim():
            self.plain_backward.count = 0

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.built:
            self.discard_gradients()
            self.store.gradients.clear_stale()  # `main_grad` still shows the buckets
        else:
            for leaf in self.leaves:
                leaf.parameter.grad = None

    def _zero_layer_grad(self, original: Method, set_to_none: bool = True) -> None:
        """A backward that raised has not set ``.grad``, so the module's own method would clear nothing."""
        self.plain_backward.recover()
        original(set_to_none)

    def discard_gradients(self) -> None:
        self.plain_backward.recover()
        self.plain_backward.count = 0
        self.gradients.clear()

    def _bind(self, named: dict[str, nn.Parameter]) -> None:
        for name, parameter in named.items():
            if parameter.is_meta or nn.parameter.is_lazy(parameter) or not parameter.is_floating_point():
                raise MaingradError(f"{name} must be a floating-point parameter that has its values")
        guarded_plain = guarded_class(materialize)
        leaves = [
            Leaf(
                name, parameter, self, GuardedDistTensor if isinstance(parameter, DTensor) else guarded_plain
            )
            for name, parameter in named.items()
        ]
        if not leaves:
            raise MaingradError("the layer has no parameters")
        self.leaves = leaves
        for leaf in leaves:
            vars(leaf.parameter)["_maingrad"] = leaf

    def _holder(self) -> nn.Module:
        """A module of the optimizer's parameters, for `shard_optimizer` without `decorate`."""
        holder = nn.Module()
        for number, parameter in enumerate(_held(self.optimizer)):
            own_parameters(holder)[f"parameter {number}"] = parameter
        return holder

    def _specs(
        self, layer: nn.Module, plan: ModelPlan, groups: dict[str, Membership], size: int
    ) -> list[ParamSpec]:
        strategy, specs = self.strategy, []
        described = describe_parameters(
            layer,
            plan,
            groups,
            dtype=self.precision.weights,
            in_fp32=self._in_fp32,
            keep_whole=strategy.keep_whole,
        )
        rank_sets = rank_groups(self.leaves, self.stage, strategy.zero, size)
        for leaf, spec, ranks in zip(self.leaves, described, rank_sets, strict=True):
            if spec.indivisible and max(leaf.splits) >= 0:
                raise MaingradError(
                    f"{type(self.optimizer).__name__} may look at a whole matrix, and {leaf.name} is split: "
                    "replicate it, or use an optimizer that works element by element, such as AdamW"
                )
            boxes = () if leaf.plain else tuple((leaf.box(rank),) for rank in range(size))
            resident = spec.resident or (ranks.shards == 1 and not strategy.offload_weights)
            dtype = leaf.parameter.dtype if self.layer is None else spec.dtype
            specs.append(replace(spec, dtype=dtype, resident=resident, boxes=boxes, ranks=ranks))
        return specs

    def _hand_locals_to_optimizer(self) -> None:
        if (optimizer := self.optimizer) is None:
            return
        for group in optimizer.param_groups:
            for at, parameter in enumerate(group["params"]):
                local = group["params"][at] = vars(parameter)["_maingrad"].local
                if state := optimizer.state.pop(parameter, None):
                    optimizer.state[local] = {
                        key: unshard_dtensor(value) if isinstance(value, DTensor) else value
                        for key, value in state.items()
                    }
        del vars(optimizer)["step"]
        if self._own_step is not None:
            vars(optimizer)["step"] = self._own_step

    def _take_over_methods(self) -> None:
        def step(closure: Any = None) -> Any:
            if "found_inf" in vars(self.optimizer):
                raise MaingradError("a GradScaler cannot see the other meshes: use shard_scaler(scaler)")
            if closure is None:
                return replace(self.step(), loss=math.nan)
            with torch.enable_grad():
                loss = closure()
            self.step()
            return loss

        setattr(step, STEP_IS_WRAPPED, True)
        setattr(self.optimizer, STEP_HANDLES_SCALING, True)  # so that a plain GradScaler reaches the refusal
        state = OptimizerState(self)
        vars(self.optimizer).update(
            step=step,
            zero_grad=self.zero_grad,
            state_dict=state.as_dict,
            load_state_dict=state.accept,
            _maingrad=self,
        )

    def check_parameters(self) -> None:
        self.store.gradients.find_hooks()
        for leaf, spec in zip(self.leaves, self.store.specs, strict=True):
            leaf.find_hooks()
            parameter = leaf.parameter
            if parameter.dtype != spec.dtype:
                raise MaingradError(
                    f"{leaf.name} became {parameter.dtype}: choose with decorate(precision=...)"
                )
            if self.optimizer is not None and parameter.requires_grad and not spec.trainable:
                raise MaingradError(
                    f"{leaf.name} was frozen at the first forward, and has no gradient: start with it "
                    "trainable, and freeze it afterwards for as long as you like"
                )
            if leaf.plain and leaf.materialize is None and parameter.data_ptr() != leaf.local.data_ptr():
                leaf.point(leaf.local.data.copy_(parameter.data))


def _held(optimizer: torch.optim.Optimizer | None) -> list[Any]:
    return [] if optimizer is None else [p for group in optimizer.param_groups for p in group["params"]]
