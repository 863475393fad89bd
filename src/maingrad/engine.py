"""Engine: plans the layout, has it assembled, and has the public methods."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.source import ExportInfo
from maingrad.checkpoint.state import EngineState
from maingrad.comm.world import World, join
from maingrad.compat import NormBase
from maingrad.errors import MaingradError, check_type
from maingrad.hf.model_info import is_peft_model
from maingrad.hf.routers import without_router_logits
from maingrad.loading.hub import pin
from maingrad.loading.open import given_dtypes, open_weights
from maingrad.loss.distill import Distillation, Teaching
from maingrad.loss.objective import LossFunction, TokenLoss, checked_loss
from maingrad.loss.tokens import Tokens
from maingrad.optim.groups import as_list, check_clipping, check_optimizers, check_schedulers, memberships
from maingrad.optim.loads import Balancing, Loads
from maingrad.optim.results import EvalResult, StepResult, mean_loss
from maingrad.optim.stepper import LossSums
from maingrad.options import AnyPath
from maingrad.plan.policy import check_update_on_device
from maingrad.runtime import replicas
from maingrad.runtime.assembly import assemble
from maingrad.runtime.engine_plan import plan_engine
from maingrad.runtime.fast_paths import describe_paths
from maingrad.runtime.ownership import Ownership, Released, take_back
from maingrad.runtime.parallelize import parallelize, proved_choices
from maingrad.runtime.specs import Structure, check_model, members, upcast_kept_buffers
from maingrad.runtime.summary import describe
from maingrad.state.module_buffers import move_buffers
from maingrad.state.whole import whole_gradients
from maingrad.strategy import Strategy
from maingrad.transforms.precision import Precision


class Engine:
    """Trains `model`, which it changes in place, with FP32 master weights and gradients on any layout.

    Args:
        optimizer: a torch optimizer over the model's parameters, or a list of them. The engine keeps it,
            and reads the settings of its groups at every step. With None the model is frozen, and only its
            weights in the compute dtype are kept: a reference model, or a teacher.
        max_grad_norm: clips the global norm of the mean gradient.
        loss_fn: ``loss_fn(output, labels)`` returns ``(loss_sum, count)``. The default is next-token
            cross-entropy, with labels unshifted and -100 ignored.
        token_loss_fn: in the place of `loss_fn`, ``token_loss_fn(log_probs, extras)`` returns ``(loss_sum,
            count)``. It gets a micro-batch's `log_probs`, with gradients, and its ``"extras"``.
        scheduler: one or a list, stepped after each step that was not skipped.
        seed: keys dropout, and the initial values of a model that is on the meta device.
        device: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``; by default this rank's GPU if there is one.
        weights: a Hugging Face name or folder from which each rank reads its own part of the weights.
        timeout: the seconds that a collective may take.
        router_aux_loss_coef: the weight of the experts' balancing loss; by default as in transformers.
        router_bias_update_rate: how far a step moves each router's bias towards even loads.

    All ranks call the engine's methods in the same order. A model that an earlier engine has trained passes
    to this one with its masters, and that engine ends.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
        strategy: Strategy | None = None,
        *,
        max_grad_norm: float | None = None,
        loss_fn: LossFunction | None = None,
        token_loss_fn: TokenLoss | None = None,
        scheduler: Any = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        weights: AnyPath | None = None,
        timeout: float | None = None,
        router_aux_loss_coef: float | None = None,
        router_bias_update_rate: float = 0.0,
    ) -> None:
        strategy = Strategy() if strategy is None else strategy
        optimizers, schedulers = as_list(optimizer), as_list(scheduler)
        world = self._world = self._join(device, timeout)
        self.model, self.strategy = model, strategy
        take_back(model)

        # Refuse, and plan. Nothing is changed yet.
        with world.together():
            check_type("strategy", strategy, Strategy, "a maingrad.Strategy")
            check_clipping(max_grad_norm)
            check_type("loss_fn", loss_fn, Callable | None, "a function")
            check_type("token_loss_fn", token_loss_fn, Callable | Distillation | None, "a function")
            if loss_fn is not None and token_loss_fn is not None:
                raise MaingradError("give the Engine a loss_fn or a token_loss_fn, not both")
            if not isinstance(seed, int):
                raise MaingradError(f"seed must be a whole number, not {seed!r}")
            check_model(model)
            if optimizer is not None:
                check_optimizers(optimizers)
            elif max_grad_norm is not None or router_bias_update_rate or router_aux_loss_coef:
                raise MaingradError(
                    "clipping and balancing need an optimizer: without one, nothing is trained"
                )
            check_schedulers(schedulers, optimizers)
            precision = self._precision = Precision.of(strategy, world.device)
        same = {"precision": precision.name, "max_grad_norm": max_grad_norm, "seed": seed}
        balancing = self._balancing = Balancing(router_aux_loss_coef, router_bias_update_rate)
        replicas.agree(world, replicas.facts(model, optimizers, strategy, **same, **vars(balancing)))
        groups = memberships(optimizers, dict(model.named_parameters())) if optimizers else {}
        if strategy.reproducible and strategy.offload and world.device.type == "cuda":
            check_update_on_device(fused=all(one.fused for one in groups.values()))
        plan = partial(plan_engine, model, groups, strategy, world.size, precision.weights)
        engine_plan = plan()
        balancing.check(engine_plan.plan)

        # Fill the buckets, and change the model.
        export_info, mesh = ExportInfo.of(model), engine_plan.mesh
        self._ownership = Ownership(model)
        upcast_kept_buffers(model, precision.weights)
        loads = Loads(model, engine_plan.plan, balancing, world.device)
        replicas.copy_from_first(world, replicas.initial_tensors(model, optimizers))
        self._weights = pin(weights, world)
        with world.together():
            source = open_weights(model, self._weights, seed)
        if mesh.tp * mesh.cp > 1:  # only now, because the proof needs the values of the buffers
            with without_router_logits(model):
                choices = proved_choices(model, engine_plan, precision, world)
            engine_plan = plan(choices)
        engine_plan = self._engine_plan = replace(engine_plan, specs=loads.with_biases(engine_plan.specs))
        export_info.dtypes = given_dtypes(model, source) | dict.fromkeys(loads.parameters, torch.float32)
        if not optimizers:  # no master keeps what the compute dtype rounds away
            export_info.dtypes |= {spec.name: spec.dtype for spec in engine_plan.specs}
        executor = self._executor = assemble(
            engine_plan.specs,
            list(model.parameters()),
            optimizers,
            strategy,
            engine_plan.policy,
            world,
            source=source.read,
            source_dtypes=export_info.dtypes,
            block_members=members(model, engine_plan.plan.blocks),
            max_grad_norm=max_grad_norm,
            seed=seed,
            schedulers=schedulers,
            scales_loss=precision.name == "fp16",
            mesh=mesh,
            loads=loads if engine_plan.plan.routers or engine_plan.plan.auxiliary_coefficient else None,
        )
        self._store, self._stepper = executor.store, executor.stepper
        move_buffers(model, world.device)
        self._runner, self._paths = parallelize(
            model, engine_plan, precision, executor, loss_fn, token_loss_fn, loads
        )
        self._objective, self._pipeline = self._runner.objective, self._runner.pipeline
        self._structure = Structure(model)
        self._failed = False
        self._state = EngineState(model, export_info, executor, self._pipeline, mesh, self._weights)
        self._ownership.claim(self._release)

    def _release(self) -> None:
        with self._world.together():
            self._ownership.check()
        self._state.finish_save(wait=True)
        self._store.check()
        self._stepper.settle()
        self._store.rest()
        self._stepper.discard()
        self._pipeline.share_buffers()
        self._ownership.restore(self._state.whole_parameters(), self._state.source.dtypes)
        self._store.gradients.close()
        vars(self).clear()
        self.__class__ = Released  # type: ignore[assignment]

    def _join(self, device: str | torch.device | None, timeout: float | None) -> World:
        return join(device, timeout)

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def dp_rank(self) -> int:
        """Which replica this rank belongs to. The ranks of one replica pass the same micro-batches."""
        return self._engine_plan.mesh.place(self.rank).dp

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

    @contextmanager
    def timed(self) -> Iterator[dict[str, float]]:
        """Yields a dict that, when the block ends, has this rank's seconds in each phase within it.

        The phases are forward, backward, waiting (on a neighbouring stage), reduction and update.
        """
        seconds: dict[str, float] = {}
        with self._world.phases.recording() as read:
            yield seconds
        seconds.update(read())

    def train_step(self, micro_batches: Iterable[Any]) -> StepResult:
        """`accumulate`, then `step`, with the reduction overlapping the last backward."""
        batches = list(self._objective.prepare_each(micro_batches))
        with self._adding_gradients():
            self._runner.train(batches, last=True)
            self._store.comms.settle()
            self._store.check()  # a forward may have rebound a weight
        return self._executor.step()

    def accumulate(self, micro_batches: Iterable[Any]) -> None:
        """Adds the gradients of this replica's micro-batches, of which there may be any number or none."""
        batches = list(self._objective.prepare_each(micro_batches))
        with self._adding_gradients():
            self._runner.train(batches, last=False)
            self._store.rest()
            if self.strategy.reproducible:
                self._executor.end_round()
        self._store.gradients.expose()

    def backward(self, loss_sum: torch.Tensor, count: float | torch.Tensor, *, last: bool = False) -> None:
        """For a loop that calls the model itself: adds the gradient of a sum of losses over `count` targets.

        `last` promises that `step` comes next, so that the reduction can overlap this backward.
        """
        self._pipeline.allow_own_loop()
        loss = checked_loss(loss_sum, count)
        if not loss_sum.requires_grad and count:
            raise MaingradError("loss_sum has no gradient: was it detached, or computed under no_grad?")
        with self._adding_gradients():
            self._runner.backward(loss, last=last)
        self._store.gradients.expose()

    def step(self) -> StepResult:
        """Updates with the mean gradient over all targets since the last step, or skips on every rank."""
        self._check_trains()
        self._resume()
        return self._executor.step()

    def evaluate(self, micro_batches: Iterable[Any]) -> EvalResult:
        """The mean loss over all ranks' micro-batches, in eval mode. Training is not affected."""
        return self._evaluate([micro_batches])

    def _evaluate(self, calls: Iterable[Iterable[Any]]) -> EvalResult:
        """One mean over several lists, between which the engine is free for other work."""
        sums = LossSums(
            self.device, contributes=self._stepper.sums.contributes, exact=self.strategy.reproducible
        )
        for batches in map(self._objective.prepare_each, calls):
            with self._evaluating():
                self._runner.evaluate(batches, sums)
        return mean_loss(*sums.over_all_ranks(self._store).tolist())

    def log_probs(self, micro_batches: Iterable[Any]) -> list[torch.Tensor]:
        """For each micro-batch, FP32 [rows, length - 1]: each label's, given what is before it; 0 for -100.

        It runs in eval mode without gradients, and is the same on every rank of a replica.
        """
        return self._pipeline.from_last_stage(self._read(micro_batches, Tokens.log_probs, outputs=False))

    def predict(self, micro_batches: Iterable[Any]) -> list[Any]:
        """The model's output for each micro-batch, which needs no labels. It runs as `log_probs` does."""
        outputs = self._read(micro_batches, self._pipeline.without_placeholders, outputs=True)
        return self._pipeline.from_last_stage(outputs)

    def _read(self, micro_batches: Iterable[Any], take: Callable[[Any], Any], *, outputs: bool) -> list[Any]:
        with self._evaluating():
            return self._runner.read(micro_batches, take, outputs=outputs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._check_model()
        self._store.comms.settle()
        self._pipeline.share_buffers()
        # Running statistics differ between replicas, and the result must not depend on who gets a sample.
        statistics = [m for m in self.model.modules() if isinstance(m, NormBase)]
        replicas.copy_from_first(self._world, (buffer for m in statistics for buffer in m.buffers()))
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training
        self._store.rest()

    def full_gradients(self) -> dict[str, torch.Tensor]:
        """The mean gradient so far, unscaled and unclipped, as whole CPU tensors; zeros where unused."""
        self._resume()
        self._store.comms.settle()
        count = self._stepper.sums.over_all_ranks(self._store)[1].item()
        divisor = (count or 1) * self.loss_scale
        gradients = {name: gradient.div_(divisor) for name, gradient in whole_gradients(self._store)}
        self._store.gradients.expose()
        return gradients

    def full_parameters(self) -> dict[str, torch.Tensor]:
        """The FP32 masters as whole CPU tensors, keyed as the original model's ``named_parameters()``."""
        self._check_model()
        return dict(self._state.whole_parameters())

    def save(
        self,
        directory: AnyPath,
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

    def load(self, directory: AnyPath, *, weights_only: bool = False) -> Any:
        """Goes back to a checkpoint of any layout, and returns its `extra`. A refused load changes nothing.

        `weights_only` takes parameters and buffers, and leaves optimizers, schedulers and the step alone.
        """
        with self._between_steps():
            return self._state.load(directory, weights_only=weights_only)

    def export(
        self, directory: AnyPath, *, dtype: torch.dtype | None = None, merge_adapters: bool = False
    ) -> None:
        """Writes a folder that ``from_pretrained`` loads, in `dtype` or else as the weights were given.

        Of a PEFT model it writes the adapters, or with `merge_adapters` the model with them merged in.
        """
        self._check_model()
        self._balancing.check_export(adapters_alone=is_peft_model(self.model) and not merge_adapters)
        self._pipeline.share_buffers()
        self._state.export(directory, dtype, merge_adapters=merge_adapters)

    def describe(self) -> dict[str, str]:
        """For people: the layout, the dtypes that are really in use, and which fast paths are on."""
        rows = describe(self._store, self._stepper, self._engine_plan, self._precision)
        rows |= self._balancing.describe(self._engine_plan.plan, own_loss=self._objective.loss_fn is not None)
        return rows | describe_paths(self._paths, self._stepper.updaters)

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        self._resume()
        self._stepper.settle()
        try:
            yield
        except MaingradError:
            self._store.gradients.expose()
            raise

    @contextmanager
    def _adding_gradients(self) -> Iterator[None]:
        self._check_trains()
        self._resume()
        # If the body fails, the next call drops what it left: waiting for ranks now could hide the error.
        self._failed = True
        yield
        self._failed = False

    def _resume(self) -> None:
        """Takes over from the user's code."""
        self._check_model()
        if self._failed and self.world_size > 1:
            raise MaingradError(
                "a forward or backward failed on this rank, and the other ranks may have gone on without it: "
                "end the job, and resume from a checkpoint"
            )
        if self._failed:
            self._stepper.discard()
            self._failed = False
        had_gradients = self._store.gradients.any_used
        self._store.gradients.reclaim()
        if had_gradients and not self._store.gradients.any_used:
            self._stepper.sums.clear()  # zero_grad() dropped what these losses and counts belong to

    def _check_trains(self) -> None:
        if not self._stepper.updaters:
            raise MaingradError("this Engine has no optimizer: its model is frozen, and cannot be trained")

    def _check_model(self) -> None:
        self._state.finish_save(wait=False)
        self._structure.check()
        self._store.check()


def taught(teacher: Engine, micro_batches: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The micro-batches with the teacher's side, for a `Distillation` on the teacher's layout."""
    teaching = Teaching(copies=teacher._engine_plan.policy.shard_weights)
    found = teacher._read(micro_batches, teaching, outputs=False)
    return [{**batch, "extras": tokens} for batch, tokens in zip_longest(micro_batches, found)]
