"""Engine: applies the transforms in order, and has the public methods."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.source import ExportInfo
from maingrad.checkpoint.state import EngineState
from maingrad.comm.world import World, join
from maingrad.compat import NormBase
from maingrad.errors import MaingradError, fall_back
from maingrad.hf.structure import install_host_masks, why_no_graph
from maingrad.loading.hub import pin
from maingrad.loading.open import given_dtypes, open_weights
from maingrad.loss.head import defer_head
from maingrad.loss.objective import LossFunction, Objective, checked_loss
from maingrad.optim.groups import as_list, check_clipping, check_optimizers, check_schedulers, memberships
from maingrad.optim.results import EvalResult, StepResult, mean_loss
from maingrad.optim.scaler import LossScaler
from maingrad.optim.stepper import LossSums, Stepper
from maingrad.plan.comm_order import Pass
from maingrad.runtime import replicas
from maingrad.runtime.blocks import wrap_blocks
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.engine_plan import plan_engine
from maingrad.runtime.executor import Executor
from maingrad.runtime.fast_paths import NO_GPU, describe_paths
from maingrad.runtime.pipeline_runner import make_pipeline
from maingrad.runtime.specs import Structure, check_model, members
from maingrad.runtime.splitting import Splitter
from maingrad.runtime.summary import describe
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.module_buffers import move_buffers
from maingrad.state.store import Store, make_buckets
from maingrad.state.whole import whole_gradients
from maingrad.strategy import Strategy
from maingrad.transforms.compile import compiles
from maingrad.transforms.fuse import fuse
from maingrad.transforms.precision import Precision, apply_precision
from maingrad.transforms.state_dict import guard_state_dict


class Engine:
    """Trains `model`, which it changes in place, with FP32 master weights and gradients on any layout.

    Args:
        optimizer: a torch optimizer over the model's parameters, or a list of them. The engine keeps it,
            and reads the settings of its groups at every step.
        max_grad_norm: clips the global norm of the mean gradient.
        loss_fn: ``loss_fn(output, labels)`` returns ``(loss_sum, count)``. The default is next-token
            cross-entropy, with labels unshifted and -100 ignored.
        scheduler: one or a list, stepped after each step that was not skipped.
        seed: keys dropout, and the initial values of a model that is on the meta device.
        device: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``; by default this rank's GPU if there is one.
        weights: a Hugging Face name or folder from which each rank reads its own part of the weights.
        timeout: the seconds that a collective may take.

    All ranks call the engine's methods in the same order.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        strategy: Strategy | None = None,
        *,
        max_grad_norm: float | None = None,
        loss_fn: LossFunction | None = None,
        scheduler: Any = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        weights: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        strategy = Strategy() if strategy is None else strategy
        optimizers, schedulers = as_list(optimizer), as_list(scheduler)
        world = self._world = self._join(device, timeout)
        self.model, self.strategy = model, strategy

        # Refuse, and plan. Nothing is changed yet.
        with world.together():
            _check_arguments(strategy, max_grad_norm, loss_fn, seed)
            check_model(model)
            check_optimizers(optimizers)
            check_schedulers(schedulers, optimizers)
            precision = self._precision = Precision.of(strategy, world.device)
        same = {"precision": precision.name, "max_grad_norm": max_grad_norm, "seed": seed}
        replicas.agree(world, replicas.facts(model, optimizers, strategy, **same))
        groups = memberships(optimizers, dict(model.named_parameters()))
        engine_plan = self._engine_plan = plan_engine(model, groups, strategy, world.size, precision.weights)
        self._place = engine_plan.mesh.place(world.rank)

        self._source = ExportInfo.of(model)
        replicas.copy_from_first(world, replicas.initial_tensors(model, optimizers))
        self._store = self._fill_buckets(pin(weights, world), seed)
        self._store.weights.replicas = world.group(engine_plan.mesh.along("dp", "cp"), "host")
        move_buffers(model, world.device)
        self._stepper = Stepper(
            self._store,
            optimizers,
            schedulers,
            LossScaler.of(strategy, dynamic=precision.name == "fp16"),
            self._new_sums(),
            max_grad_norm=max_grad_norm,
            max_skipped_steps=strategy.max_skipped_steps,
        )
        self._splitter = Splitter(
            model, engine_plan.splits, engine_plan.specs, engine_plan.mesh, world, strategy
        )
        digests = engine_plan.mesh.size > engine_plan.mesh.dp
        self._objective = Objective(engine_plan.plan, loss_fn, world.device, self._splitter, digests=digests)
        self._executor = self._transform(seed)
        self._no_graphs = self._why_no_graphs()
        if self._no_graphs is None:
            self._executor.graphs = Graphs(model, self._store, self._stepper)
        elif world.device.type == "cuda" and compiles(strategy, world.device) and self.rank == 0:
            fall_back("CUDA graphs", self._no_graphs)
        self._structure = Structure(model)
        self._spoilt = False
        self._state = EngineState(
            model, self._source, self._store, self._stepper, self._executor, engine_plan.mesh
        )

    def _join(self, device: str | torch.device | None, timeout: float | None) -> World:
        return join(device, timeout)

    def _fill_buckets(self, weights: str | os.PathLike[str] | None, seed: int) -> Store:
        model, world, engine_plan = self.model, self._world, self._engine_plan
        specs, policy, mesh = engine_plan.specs, engine_plan.policy, engine_plan.mesh
        with world.together():
            source = open_weights(model, weights, seed)
        given = self._source.dtypes = given_dtypes(model, source)
        exact = {spec.name for spec in specs if spec.dtype in (given[spec.name], torch.float32)}
        buckets = make_buckets(engine_plan.layouts(self._place.tp), specs, policy, mesh, world, exact)
        data_ranks = world.group(mesh.along("dp", "cp"), "host")
        return Store(
            buckets,
            specs,
            list(model.parameters()),
            source,
            CommScheduler(buckets, policy, data_ranks, overlap=self.strategy.overlap),
            world,
            tp_rank=self._place.tp,
            block_members=members(model, engine_plan.plan.blocks),
        )

    def _transform(self, seed: int) -> Executor:
        """Changes the model's modules, from the inside out."""
        model, store, precision, engine_plan = self.model, self._store, self._precision, self._engine_plan
        plan = engine_plan.plan
        sinks = {id(sink.parameter): sink for sink in store.gradients.sinks.values()}
        self._fused = fuse(model, plan, sinks, emulate=precision.emulate)
        self._splitter.split(self._fused, lambda: store.comms.kind is not Pass.NOTHING)
        head = self._head = defer_head(
            plan, self._fused, engine_plan.in_fp32, self._splitter.rows_of(plan.head)
        )
        apply_precision(model, precision, engine_plan.in_fp32, plan.head)
        pipeline = make_pipeline(
            model, plan, engine_plan.stages, engine_plan.mesh, store, self.strategy.overlap
        )
        self._compiler = wrap_blocks(model, plan, self.strategy, store, pipeline.chunks)
        self._splitter.cut_at_entry()
        guard_state_dict(model, store)
        self._objective.annotate = install_host_masks(model, plan)
        return Executor(
            model,
            plan,
            store,
            self._stepper,
            self._objective,
            precision,
            head,
            pipeline,
            mesh=engine_plan.mesh,
            seed=seed,
        )

    def _why_no_graphs(self) -> str | None:
        mesh, policy = self._engine_plan.mesh, self._engine_plan.policy
        if self.device.type != "cuda":
            return NO_GPU
        if not compiles(self.strategy, self.device):
            return "compile is off"
        if mesh.size > mesh.dp or policy.shard_gradients or policy.shard_weights:
            return "on this layout every micro-batch communicates"
        if self._objective.loss_fn is not None:
            return "a graph would freeze the Python in loss_fn"
        return why_no_graph(self.model)

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def dp_rank(self) -> int:
        """Which replica this rank belongs to. The ranks of one replica pass the same micro-batches."""
        return self._place.dp

    @property
    def dp_size(self) -> int:
        return self._engine_plan.mesh.dp

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def loss_scale(self) -> float:
        return self._stepper.scaler.scale

    @property
    def phase(self) -> str | None:
        """What this rank is doing within the engine, or was doing when an exception left it."""
        return self._world.phases.current

    def timed(self) -> AbstractContextManager[dict[str, float]]:
        """Yields a dict that, when the block ends, has this rank's seconds in each phase within it.

        The phases are forward, backward, waiting (on a neighbouring stage), reduction and update.
        """
        return self._world.phases.timed()

    def train_step(self, micro_batches: Iterable[Any]) -> StepResult:
        """`accumulate`, then `step`, with the reduction behind the last backward."""
        batches = list(self._objective.prepare_each(micro_batches))
        with self._adding_gradients():
            self._executor.train(batches, last=True)
            self._store.comms.settle()
            self._store.check()  # a forward may have rebound a weight
        return self._step()

    def accumulate(self, micro_batches: Iterable[Any]) -> None:
        """Adds the gradients of this replica's micro-batches, of which there may be any number or none."""
        batches = list(self._objective.prepare_each(micro_batches))
        with self._adding_gradients():
            self._executor.train(batches, last=False)
            self._store.rest()
        self._store.gradients.lend()

    def backward(self, loss_sum: torch.Tensor, count: float | torch.Tensor, *, last: bool = False) -> None:
        """For a loop that calls the model itself: adds the gradient of a sum of losses over `count` targets.

        `last` promises that `step` comes next, so that the reduction can run behind this backward.
        """
        self._executor.pipeline.allow_own_loop()
        loss = checked_loss(loss_sum, count)
        if not loss_sum.requires_grad and count:
            raise MaingradError("loss_sum has no gradient: was it detached, or computed under no_grad?")
        with self._adding_gradients():
            self._executor.backward(loss, last=last)
        self._store.gradients.lend()

    def step(self) -> StepResult:
        """Updates with the mean gradient over all targets since the last step, or skips on every rank."""
        self._resume()
        return self._step()

    def evaluate(self, micro_batches: Iterable[Any]) -> EvalResult:
        """The mean loss over all ranks' micro-batches, in eval mode. Training is not affected."""
        batches = self._objective.prepare_each(micro_batches)
        self._check_model()
        self._store.comms.settle()
        self._executor.pipeline.share_buffers()
        modes = [(module, module.training) for module in self.model.modules()]
        # Running statistics differ between replicas, and the result must not depend on who gets a sample.
        statistics = [m for m in self.model.modules() if isinstance(m, NormBase)]
        replicas.copy_from_first(self._world, (buffer for m in statistics for buffer in m.buffers()))
        sums = self._new_sums()
        try:
            self.model.eval()
            self._executor.evaluate(batches, sums)
        finally:
            for module, training in modes:
                module.training = training
        self._store.rest()
        return mean_loss(*sums.over_all_ranks(self._store).tolist())

    def full_gradients(self) -> dict[str, torch.Tensor]:
        """The mean gradient so far, unscaled and unclipped, as whole CPU tensors; zeros where unused."""
        self._resume()
        self._store.comms.settle()
        count = self._stepper.sums.over_all_ranks(self._store)[1].item()
        divisor = (count or 1) * self.loss_scale
        gradients = {name: gradient.div_(divisor) for name, gradient in whole_gradients(self._store)}
        self._store.gradients.lend()
        return gradients

    def full_parameters(self) -> dict[str, torch.Tensor]:
        """The FP32 masters as whole CPU tensors, keyed as the original model's ``named_parameters()``."""
        self._check_model()
        return dict(self._state.whole_parameters())

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        wait: bool = True,
        extra: Any = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Writes a checkpoint that loads on any layout, and returns once it is durable.

        With `wait=False` it returns once the state is copied to the host: see `finish_save`. `load` returns
        rank 0's `extra`, and ``maingrad export`` writes its `files`, such as a tokenizer's, with the weights.
        """
        with self._between_steps():
            self._state.save(directory, extra, files, wait=wait)

    def finish_save(self, *, wait: bool = True) -> bool:
        """Whether the last save is over. If it failed, this or the engine's next call raises its error."""
        return self._state.finish_save(wait=wait)

    def load(self, directory: str | os.PathLike[str], *, weights_only: bool = False) -> Any:
        """Goes back to a checkpoint of any layout, and returns its `extra`. A refused load changes nothing.

        `weights_only` takes parameters and buffers, and leaves optimizers, schedulers and the step alone.
        """
        with self._between_steps():
            return self._state.load(directory, weights_only=weights_only)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        merge_adapters: bool = False,
    ) -> None:
        """Writes a folder that ``from_pretrained`` loads, in `dtype` or else as the weights were given.

        Of a PEFT model it writes the adapters, or with `merge_adapters` the model with them merged in.
        """
        self._check_model()
        self._executor.pipeline.share_buffers()
        self._state.export(directory, dtype, merge_adapters=merge_adapters)

    def describe(self) -> dict[str, str]:
        """For people: the layout, the dtypes that are really in use, and which fast paths are on."""
        mesh, policy = self._engine_plan.mesh, self._engine_plan.policy
        rows = describe(self._store, self._stepper, mesh, policy, self._precision, self.strategy)
        rows |= self._engine_plan.stages.describe(len(self._engine_plan.plan.blocks))
        graphs = self._executor.graphs
        return rows | describe_paths(
            self.model,
            self.strategy,
            self._precision,
            self._engine_plan.plan,
            layers=self._fused.values(),
            has_head=self._head is not None,
            objective=self._objective,
            updaters=self._stepper.updaters,
            compiler=self._compiler,
            no_graphs=self._no_graphs if graphs is None else graphs.refusal,
        )

    def _new_sums(self) -> LossSums:
        return LossSums(self.device, contributes=self._place.tp == 0)

    def _step(self) -> StepResult:
        try:
            return self._stepper.step()
        finally:
            self._executor.restart()

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        self._resume()
        self._stepper.settle()
        try:
            yield
        except MaingradError:
            self._store.gradients.lend()
            raise

    @contextmanager
    def _adding_gradients(self) -> Iterator[None]:
        self._resume()
        # If the body fails, the next call drops what it left: waiting for ranks now could hide the error.
        self._spoilt = True
        yield
        self._spoilt = False

    def _resume(self) -> None:
        """Takes over from the user's code."""
        self._check_model()
        if self._spoilt and self.world_size > 1:
            raise MaingradError(
                "a forward or backward failed on this rank, and the other ranks may have gone on without it: "
                "end the job, and resume from a checkpoint"
            )
        if self._spoilt:
            self._stepper.discard()
            self._spoilt = False
        had_gradients = self._store.gradients.any_used
        self._store.gradients.reclaim()
        if had_gradients and not self._store.gradients.any_used:
            self._stepper.sums.clear()  # zero_grad() dropped what these losses and counts belong to

    def _check_model(self) -> None:
        self._state.finish_save(wait=False)
        self._structure.check()
        self._store.check()


def _check_arguments(strategy: object, max_grad_norm: object, loss_fn: object, seed: object) -> None:
    if not isinstance(strategy, Strategy):
        raise MaingradError(f"strategy must be a maingrad.Strategy, not a {type(strategy).__name__}")
    check_clipping(max_grad_norm)
    if loss_fn is not None and not callable(loss_fn):
        raise MaingradError(f"loss_fn must be a function, not a {type(loss_fn).__name__}")
    if not isinstance(seed, int):
        raise MaingradError(f"seed must be a whole number, not {seed!r}")
