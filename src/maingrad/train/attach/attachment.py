"""Wires a trainer to its engines."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32

from maingrad.data.batches import generator_states, set_generators
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.parallel.tensor.direct_use import SplitWeight
from maingrad.plan.mesh import Mesh
from maingrad.state.whole import whole_parameters
from maingrad.strategy import Strategy
from maingrad.train.attach import arguments
from maingrad.train.attach.accelerator import EngineAccelerator, EngineOptimizer
from maingrad.train.attach.fused_head import FusedHeads, make_copyable
from maingrad.train.attach.generation import Generation
from maingrad.train.attach.replicas import ReplicaView, compare_inputs
from maingrad.train.attach.saves import Saves
from maingrad.transforms.wrap import Method, Wrapper, shadowed


class Attachment:
    """What `attach` returns."""

    def __init__(self, trainer: Any, strategy: Strategy) -> None:
        accelerator = trainer.accelerator
        if isinstance(accelerator, EngineAccelerator):
            raise MaingradError("this trainer is attached already: build a new one for another Strategy")
        if trainer.state.global_step or trainer.is_in_train:
            raise MaingradError("this trainer has begun to train: call attach before trainer.train()")
        arguments.check_trainer(trainer, strategy)
        self._trainer, self._strategy = trainer, arguments.merged_strategy(trainer, strategy)
        mesh = Mesh.of(self._strategy, accelerator.num_processes)
        view = self._view = ReplicaView(accelerator.process_index, mesh.size, mesh.size // mesh.dp)
        _count_generations_by_replica(trainer, view)

        self.engine: Engine | None = None
        """The Engine, once training or an evaluation has begun."""
        self._optimizer: EngineOptimizer | None = None
        self._reference: Engine | None = None
        self._heads = FusedHeads()
        self._guards: dict[int, SplitWeight] = {}
        view.renumber_generators(trainer.args.device)
        EngineAccelerator.take_over(trainer, view, self._start)
        Saves(trainer)
        Wrapper(trainer, self._running, "train")
        for name in ("evaluate", "predict"):
            Wrapper(trainer, self._evaluating, name)
        Wrapper(trainer, self._checking, "compute_loss")
        if hasattr(trainer.model, "num_parameters"):
            whole = trainer.model.num_parameters(exclude_embeddings=True)
            Wrapper(trainer, partial(self._share_of_flops, whole), "floating_point_ops")
        if hasattr(trainer, "maybe_activation_offload_context"):
            trainer.maybe_activation_offload_context = nullcontext()
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "sync_target_model"):
                Wrapper(callback, self._sync_reference, "sync_target_model")

    def _start(self) -> EngineOptimizer:
        trainer, args = self._trainer, self._trainer.args
        arguments.leave_checkpointing_to_engine(trainer.model)
        if (optimizer := self._optimizer) is None:
            states = generator_states(args.device)
            trainer.create_optimizer()
            arguments.check_optimizer(trainer.optimizer)
            self.engine = self._engine_for(trainer.model, trainer.optimizer)
            pairs = zip(trainer.model.parameters(), self.engine._engine_plan.specs, strict=True)
            self._guards = {id(one): SplitWeight.of(one, spec.name) for one, spec in pairs if spec.boxes}
            optimizer = self._optimizer = trainer.optimizer = EngineOptimizer(trainer.optimizer, self.engine)
            if isinstance(reference := getattr(trainer, "ref_model", None), torch.nn.Module):
                trainer.ref_model = reference = _bare(trainer, reference)
                self._reference = self._engine_for(reference, None)
            set_generators(states, args.device)
        if (trainer.optimizer, trainer.model) != (optimizer, optimizer.engine.model):
            raise MaingradError(
                "the trainer's model or optimizer was replaced after its Engine was built: build a new "
                "trainer, and attach that"
            )
        return optimizer

    def _engine_for(self, model: Any, optimizer: torch.optim.Optimizer | None) -> Engine:
        args = self._trainer.args
        make_copyable(_bare(self._trainer, model))
        engine = Engine(
            model, optimizer, self._strategy, seed=args.seed, device=args.device, timeout=args.ddp_timeout
        )
        if self._trainer.accelerator.mixed_precision != "no":  # as accelerate does, for losses and metrics
            model.register_forward_hook(_in_fp32)
        self._heads.add(engine)
        if hasattr(core := model.get_submodule(engine._engine_plan.plan.core or ""), "generate"):
            Generation(core, engine, gathers_once=getattr(args, "ds3_gather_for_generation", False))
        return engine

    def _running(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self._view.shown_to(self._trainer), self._heads.installed():
            return method(*args, **kwargs)

    def _evaluating(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._start()
        return self._running(method, *args, **kwargs)

    def _checking(self, compute_loss: Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A loss may be computed without gradients, so no backward would notice a split weight in it."""
        if (engine := self.engine) is None:
            return compute_loss(model, inputs, *args, **kwargs)
        if self._view.size > 1:
            compare_inputs(engine._runner.same, **inputs)
        listing = partial(self._guarded_parameters, engine.model.named_parameters)
        with shadowed(engine.model, {"named_parameters": listing} if self._guards else {}):
            return compute_loss(model, inputs, *args, **kwargs)

    def _guarded_parameters(self, named: Method, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return ((name, self._guards.get(id(one), one)) for name, one in named(*args, **kwargs))

    def _share_of_flops(self, parameters: int, count: Method, /, inputs: Any) -> Any:
        """The trainer counts this rank's parameters, and adds up all ranks."""
        with shadowed(self._trainer.model, {"num_parameters": lambda **_: parameters}):
            return count(inputs) / self._view.size

    def _sync_reference(self, _: Method, /, model: Any, reference: Any, alpha: float) -> None:
        """TRL's ``sync_ref_model``, a few whole parameters at a time: the two engines shard differently."""
        assert self.engine is not None and self._reference is not None
        store = self._reference._store
        store.rest()
        pairs = zip(whole_parameters(store), self.engine._state.whole_parameters(), strict=True)
        for position, (old, new) in enumerate(pairs):
            store.write(position, old[1].lerp(new[1], alpha).__getitem__)
        store.publish_all()


def _bare(trainer: Any, model: Any) -> Any:
    """Without the autocast and the compilation that accelerate has put around it."""
    model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    # With keep_fp32_wrapper=False, accelerate would unwrap TRL's forward too.
    if (forward := vars(model).pop("_original_forward", None)) is not None:
        model.forward = forward
    return model


def _in_fp32(model: Any, inputs: Any, output: Any) -> Any:
    return convert_to_fp32(output)


def _count_generations_by_replica(trainer: Any, view: ReplicaView) -> None:
    """GRPO's config has counted every rank as a replica."""
    args = trainer.args
    if view.size == 1 or not getattr(args, "generation_batch_size", None):
        return
    size = args.per_device_train_batch_size * view.count * args.steps_per_generation
    batches = {"per_device_train_batch_size or steps_per_generation": (size, args.num_generations)}
    if trainer.eval_dataset is not None:
        generations = getattr(args, "num_generations_eval", None) or args.num_generations
        batches["per_device_eval_batch_size"] = args.per_device_eval_batch_size * view.count, generations
    for option, (samples, generations) in batches.items():
        if samples % generations:
            raise MaingradError(
                f"the {view.count} replica(s) generate {samples} completions at once, which is no multiple "
                f"of the {generations} for each prompt: raise {option}"
            )
    if size != args.generation_batch_size and args.should_log:
        warnings.warn(
            f"generation_batch_size is {size}, not {args.generation_batch_size}: the {view.size} ranks of a "
            "replica share one batch. To generate more at once, raise steps_per_generation",
            stacklevel=1,
        )
    args.generation_batch_size = size
