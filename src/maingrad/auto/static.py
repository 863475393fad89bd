"""DistModel: a whole step in one call, compiled, with its micro-batches flowing across the meshes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from maingrad.auto.api import BUILD_OPTIONS, adopt
from maingrad.auto.compiling import StepCompiler
from maingrad.auto.loader import ShardDataloader
from maingrad.auto.mesh_groups import MeshTransfers, mesh_groups
from maingrad.auto.mixing import DistTensor, bare
from maingrad.auto.pipeline import find_stages, micro_batches
from maingrad.auto.placements import addend
from maingrad.auto.sharding import ShardingStage
from maingrad.auto.tensors import unshard_dtensor
from maingrad.auto.training import Training
from maingrad.compat import own_buffers, own_parameters, tree_map_only
from maingrad.errors import MaingradError, check_type
from maingrad.optim.results import StepResult, mean_loss
from maingrad.optim.scaler import LossScaler
from maingrad.optim.stepper import LossSums
from maingrad.plan.comm_order import Pass
from maingrad.plan.schedule import Action, Pipe, plan_schedule
from maingrad.strategy import Strategy
from maingrad.transforms.precision import Precision, cast

Mode = Literal["train", "eval", "predict"]


def to_static(
    layer: nn.Module,
    loader: Any = None,
    loss: Callable[..., Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    strategy: Strategy | None = None,
    *,
    backend: Any = "inductor",
) -> "DistModel":
    """A DistModel: in train mode if it has a loss and an optimizer, else in eval mode, else in predict mode.

    Args:
        loader: tells which of a dict's items are the labels, and along which dimension ``zero`` shards.
        loss: ``loss(output, labels)`` returns a mean over the rows, or ``(loss_sum, count)``.
        strategy: by default, what `decorate` was given, or else fp32.
        backend: of ``torch.compile``.
    """
    training = Training.find(layer, optimizer)
    check_type("loss", loss, Callable | None, "a function or a module")
    if optimizer is not None and loss is None:
        raise MaingradError("to_static was given an optimizer but no loss to train with")
    check_type("strategy", strategy, Strategy | None, "a maingrad.Strategy")
    if strategy is not None and strategy.pp_schedule not in ("1f1b", "gpipe"):
        raise MaingradError(f"pp_schedule={strategy.pp_schedule} needs the Engine: use 1f1b or gpipe here")
    adopt(training, layer, optimizer, _merged(training, strategy))
    if isinstance(loader, ShardDataloader) and not training.stage.zero and not training.built:
        mesh, axis = loader.meshes[0], loader.axes[0]
        training.stage = ShardingStage(None if axis is None else mesh.dim_names[axis], mesh)
    return DistModel(training, loader, loss, optimizer is not None, backend)


class DistModel:
    """Call it with a batch, as ``model(inputs, labels)`` or ``model(batch)``; to predict, without labels.

    On every rank it returns the batch's mean loss as a scalar tensor, or the whole outputs.
    """

    def __init__(
        self, training: Training, loader: Any, loss: Callable[..., Any] | None, trains: bool, backend: Any
    ) -> None:
        assert training.layer is not None
        self.layer = training.layer
        self.last_step: StepResult | None = None
        self._training, self._loader, self._loss, self._trains = training, loader, loss, trains
        self._scaler = LossScaler.of(training.strategy, dynamic=training.precision.name == "fp16")
        self._run: Callable[..., Any] = self._forward
        self._compiler: StepCompiler | None = None
        if training.strategy.compile is not False:
            self._compiler = StepCompiler(backend)
            self._run = self._compiler(self._forward)
            _make_bare(training)
        self._set_mode("train" if trains else "predict" if loss is None else "eval")

    @property
    def mode(self) -> Mode:
        return self._mode

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale

    def train(self) -> "DistModel":
        if not self._trains:
            raise MaingradError("train() needs a loss and an optimizer: give them to to_static")
        return self._set_mode("train")

    def eval(self) -> "DistModel":
        if self._loss is None:
            raise MaingradError("eval() needs a loss: give one to to_static")
        return self._set_mode("eval")

    def predict(self) -> "DistModel":
        return self._set_mode("predict")

    def state_dict(self, mode: Literal["all", "param", "opt"] = "all") -> dict[str, Any]:
        """For `save_state_dict` and `load_state_dict`: the layer's items, the optimizer's, or both."""
        if mode not in ("all", "param", "opt"):
            raise MaingradError(f"mode must be one of all, param, opt, not {mode!r}")
        state = {} if mode == "opt" else dict(self.layer.state_dict())
        if mode != "param" and self._trains and self._training.optimizer is not None:
            state["optimizer state"] = self._training.optimizer.state_dict()["optimizer"]
            if self._scaler.growth_interval is not None:
                state["loss scaler"] = vars(self._scaler)  # so it is loaded in place too
        return state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = self._training
        training.build()
        batch = tree_map_only(DTensor, bare, self._arguments(args, kwargs))
        training.check_parameters()
        # The compiler would look at the last step's gradients. Training overwrites their memory anyway.
        if self._mode == "train":
            training.discard_gradients()
        else:
            training.zero_grad()
        with self._compiling(), torch.set_grad_enabled(self._mode == "train"):
            if self._mode == "predict":
                with training.executor.forward_pass():
                    outputs = self._pass(batch)
                return tree_map_only(DTensor, unshard_dtensor, outputs)
            parts = micro_batches(batch, training.accumulation)
            if self._mode == "train":
                training.stepper.sums.clear()
                self._run_schedule(parts, training.stepper.sums)
                self.last_step = training.step(self._scaler, counted=True)
                return torch.tensor(self.last_step.loss, device="cpu")
            sums = LossSums(training.precision.device, contributes=True)
            self._run_schedule(parts, sums)
            return torch.tensor(mean_loss(*sums.over_all_ranks(training.store).tolist()).loss, device="cpu")

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Called by itself, the layer stays eager."""
        self._training.compile = self._compiler
        try:
            with nullcontext() if self._compiler is None else self._compiler.running():
                yield
        finally:
            self._training.compile = None

    def _set_mode(self, mode: Mode) -> "DistModel":
        self._mode = mode
        self.layer.train(mode == "train")
        return self

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        """The layer's positional and named inputs, and the loss's labels."""
        inputs = list(args)
        if len(inputs) == 1 and not kwargs and isinstance(inputs[0], Mapping):
            kwargs = dict(inputs.pop())
        elif len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = list(inputs[0])
        labels: Any = ()
        if self._mode != "predict":
            if len(inputs) + len(kwargs) < 2:
                raise MaingradError(f"in {self._mode} mode the model takes inputs and then labels")
            key = self._label_key(kwargs, len(inputs))
            labels = inputs.pop() if key is None else kwargs.pop(key)
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = list(inputs[0])
        return tuple(inputs), kwargs, tuple(labels) if isinstance(labels, list | tuple) else (labels,)

    def _label_key(self, kwargs: dict[str, Any], positional: int) -> str | None:
        given = getattr(self._loader, "input_keys", None) or ()
        last = list(kwargs)[-1:] if positional < 2 else []
        return next((key for key in (*given[-1:], "labels", "label", *last) if key in kwargs), None)

    def _forward(self, args: Any, kwargs: dict[str, Any], labels: Any) -> Any:
        output = self.layer(*args, **kwargs)
        # As autocast does for torch's losses: a sum over a batch in 16 bits would lose its digits.
        return (
            output if self._loss is None or not labels else self._loss(cast(output, torch.float32), *labels)
        )

    def _pass(self, batch: Any) -> Any:
        (args, kwargs, labels), precision = batch, self._training.precision
        with precision.autocasting(), self._training.scope():
            return self._run(*precision.cast_inputs(args, kwargs), labels)

    def _run_schedule(self, parts: list[tuple[Any, int]], sums: LossSums) -> None:
        def forward(action: Action) -> torch.Tensor:
            part, rows = parts[action.micro_batch]
            return self._count(sums, self._pass(part), rows / parts[0][1])

        def backward(loss: torch.Tensor, _: Action) -> None:
            if not loss.requires_grad:
                raise MaingradError("the loss depends on no trainable parameter")
            self._training.reclaim()  # a ``torch.autograd.grad`` within the forward may have set ``.grad``
            (loss * self._scaler.scale).backward()

        with mesh_groups().pipelining() as flow:
            self._training.executor.run(self._actions(len(parts), flow), forward, backward)

    def _actions(self, count: int, flow: MeshTransfers) -> Iterator[Action]:
        """Every schedule starts with this forward, which shows all ranks how the meshes follow each other."""
        yield Action(Pass.FORWARD, 0)
        if self._mode != "train":
            yield from (Action(Pass.FORWARD, index) for index in range(1, count))
            return
        training, strategy = self._training, self._training.strategy
        in_step = {group for ranks in {s.ranks for s in training.store.specs} for group in ranks.sharing}
        stages = find_stages(flow.edges, in_step)
        pipe = Pipe(strategy.pp_schedule, max(stages.values(), default=0) + 1)
        if strategy.pp not in (1, pipe.stages):
            raise MaingradError(f"pp={strategy.pp}, but the layer's meshes make {pipe.stages} stage(s)")
        stage = stages.get(mesh_groups().world.rank, 0)
        steps = plan_schedule(count, train=True, last=strategy.overlap, pipe=pipe, stage=stage)
        # Every rank runs the whole layer, so there is only one chunk.
        yield from [step._replace(chunk=0) for step in steps if isinstance(step, Action)][1:]

    def _count(self, sums: LossSums, result: Any, share: float) -> torch.Tensor:
        """Adds this rank's part of a micro-batch's loss and count, and returns the loss as a sum."""
        loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise MaingradError(f"loss must return one number as a tensor, or (loss_sum, count), not {found}")
        total = loss.float() if count is not None or share == 1 else loss.float() * share
        sums.add(_own_part(total), _own_part(torch.as_tensor(share if count is None else count)))
        return total


def _own_part(number: torch.Tensor) -> torch.Tensor:
    """What this rank adds to make a sum over the job."""
    number = number.detach()
    if isinstance(number, DTensor):
        part = addend(number, (Replicate(),) * len(number.placements))
    else:
        part = number if mesh_groups().world.rank == 0 else None
    return torch.zeros((), device="cpu") if part is None else part


def _merged(training: Training, given: Strategy | None) -> Strategy:
    """What `decorate` set stays, unless the strategy says otherwise and it is not too late."""
    old = training.strategy
    if given is None or training.layer is None:
        return given or old
    changes = {f.name: value for f in fields(given) if (value := getattr(given, f.name)) != f.default}
    new = replace(old, **changes)
    if Precision.of(new, training.precision.device) != training.precision or new.keep_fp32 != old.keep_fp32:
        raise MaingradError(
            f"the layer was decorated as {training.precision.name} {old.amp_level}, and the strategy asks "
            "for other dtypes: leave one of them out"
        )
    if odd := [name for name in BUILD_OPTIONS if getattr(new, name) != getattr(old, name)]:
        training.check_open(f"a strategy with {odd[0]}={getattr(new, odd[0])}")
    return new


def _make_bare(training: Training) -> None:
    """The compiler can trace only plain DTensors. Within the layer, `Mixing` applies the added rules."""
    assert training.layer is not None
    for module in training.layer.modules():
        for value in (
            *own_parameters(module).values(),
            *own_buffers(module).values(),
            *vars(module).values(),
        ):
            if type(value) is DistTensor:
                value.__class__ = DTensor  # type: ignore[assignment]
    for leaf in training.leaves:
        leaf.usual_class = leaf.usual_class if leaf.plain else DTensor
