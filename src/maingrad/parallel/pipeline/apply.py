"""Runs one pipeline chunk of an unmodified model.

Every chunk calls the model's own forward. Earlier chunks' blocks are replayed: they only return placeholders
of the shapes that they returned on their stage. The chunk's first block gets the arguments that the previous
chunk sent, and the first call of a later chunk's block ends the forward.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from maingrad.compat import version_of
from maingrad.errors import MaingradError
from maingrad.parallel.pipeline.dependencies import (
    Origin,
    StageDependencies,
    containers_in,
    entries,
    tensors_in,
)
from maingrad.plan.spec import ParamSpec
from maingrad.plan.stages import Stages
from maingrad.state.guards import guarded_class
from maingrad.state.module_buffers import state_buffers
from maingrad.state.store import Store
from maingrad.transforms.wrap import Method

CALLED_DIRECTLY = (
    "under pp each rank has only a part of the model, so the model cannot be called, nor engine.backward: "
    "use engine.train_step(micro_batches), or accumulate and step, and engine.evaluate"
)


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    on_host: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.is_cpu)


@dataclass(frozen=True)
class Handover:
    """The header of a message to the next chunk: first come the `carried` tensors, then `block`'s."""

    calls: list[tuple[int, bytes]]
    """Each block that has run, and its `_Effects`, pickled without their tensors."""
    carried: int
    block: int
    arguments: list[tuple[int, Any] | None]
    """For each tensor among the block's arguments that is sent, its place in the message. A slice comes as
    the whole tensor, with its key."""


class _Effects(NamedTuple):
    """All that the code around a block can see of its call."""

    output: Any
    attributes: list[tuple[str, str, torch.Tensor]]
    stored: list[tuple[Any, Any, Any]]
    """What it has put into the containers among its arguments: the container's path, a key and a value."""


class _Stop(BaseException):
    """Not an Exception, which the model's own code might catch."""


class ChunkForward:
    """The state of one chunk's forward for one micro-batch."""

    def __init__(
        self, chunk: int, dependencies: StageDependencies, given: Handover | None, tensors: list[torch.Tensor]
    ):
        self.chunk, self.dependencies, self.given, self.received = chunk, dependencies, given, tensors
        self.calls = list(given.calls) if given else []
        self.outgoing = tensors[: given.carried] if given else []
        self.replayed = 0
        self.handover: Handover | None = None
        self.buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.original_attributes: dict[nn.Module, dict[str, Any]] = {}
        """Of replayed layers, to be restored: this rank may really run them for another chunk."""
        dependencies.started = given is None
        dependencies.mark(tensors, Origin("the stage before", absent=False))


class Chunks:
    """Wraps the blocks of a model, after which the model runs only within `turn`."""

    def __init__(self, model: nn.Module, blocks: Sequence[str], stages: Stages, store: Store) -> None:
        self._model, self._blocks, self._stages, self._store = model, blocks, stages, store
        self._turn: ChunkForward | None = None
        self._members = [list(model.get_submodule(name).named_modules(prefix=name)) for name in blocks]
        self._modules = dict(model.named_modules())
        inner = {id(module) for members in self._members for _, module in members}
        self.around = [module for module in model.modules() if id(module) not in inner]
        """The modules outside the blocks."""
        self._parameters: dict[int, dict[int, Origin]] = {}
        for position, parameter in enumerate(store.parameters):
            if position not in store.homes:
                parameter.__class__ = guarded_class(self._guard(store.specs[position]))

    @contextmanager
    def turn(self, chunk: int, given: Handover | None, tensors: list[torch.Tensor]) -> Iterator[ChunkForward]:
        """Around the model's forward and the loss. Any chunk but the last leaves the body early."""
        turn = self._turn = ChunkForward(chunk, StageDependencies(self._origins(chunk)), given, tensors)
        if given is not None:
            turn.buffers = [(b, b.clone()) for module in self.around for b in state_buffers(module).values()]
        try:
            with turn.dependencies:
                yield turn
        except _Stop:
            return
        finally:
            self._turn = None
            for module, attributes in turn.original_attributes.items():
                vars(module).clear()
                vars(module).update(attributes)
        if not turn.dependencies.started or chunk < self._stages.pipe.chunks - 1:
            raise MaingradError(
                f"the model's forward ended without calling any of {self._blocks[self._stages.cuts[-1]]} and "
                "the blocks after it, which are the last pipeline chunk's: give that more with pp_cuts"
            )
        if turn.dependencies.pending_error is not None:
            raise turn.dependencies.pending_error

    @property
    def dependencies(self) -> StageDependencies:
        assert self._turn is not None
        return self._turn.dependencies

    def call(self, block: int, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        turn = self._turn
        if turn is None and self._store.comms.kind.backward:
            raise self._checkpointed(block)
        if turn is None:
            raise MaingradError(CALLED_DIRECTLY)
        owner = self._stages.chunk_of(block)
        with turn.dependencies.suspended():
            if owner < turn.chunk:
                return self._replay(turn, block, (args, kwargs))
            if not turn.dependencies.started:
                self._start(turn, block, tensors_in((args, kwargs)))
            args, kwargs = turn.dependencies.arguments((args, kwargs), self._blocks[block])
            if owner > turn.chunk:
                self._hand_over(turn, block, tensors_in((args, kwargs)))
                raise _Stop
            return self._record(turn, block, forward, args, kwargs)

    def _start(self, turn: ChunkForward, block: int, arguments: list[torch.Tensor]) -> None:
        given, dependencies = turn.given, turn.dependencies
        assert given is not None
        if (block, turn.replayed) != (given.block, len(given.calls)):
            raise self._out_of_order(block)
        if not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in turn.received):
            raise self._checkpointed(block)
        if len(arguments) != len(given.arguments):
            raise MaingradError(
                f"{self._blocks[block]} is given {len(given.arguments)} tensors when the blocks before it "
                f"have run, and {len(arguments)} when not. Blocks that take values out of a container "
                "which they are passed cannot be on different stages: have them return what is left"
            )
        for local, sent in zip(arguments, given.arguments, strict=True):
            origin = dependencies.of(local)
            own_weight = isinstance(local, nn.Parameter) and origin is not None and not origin.absent
            if sent is None or own_weight:
                continue
            part = whole = turn.received[sent[0]]
            if (key := sent[1]) is not None:
                part = whole[key]
                dependencies.slices[id(part)] = part, whole, key
                if id(local) in dependencies.slices:
                    dependencies.replace(dependencies.slices[id(local)][1], whole)
            dependencies.replace(local, part)
        dependencies.started = True
        # The layers before this point only ran for their shapes, which must not update running statistics.
        for buffer, value in turn.buffers:
            buffer.data.copy_(value)

    def _hand_over(self, turn: ChunkForward, block: int, arguments: list[torch.Tensor]) -> None:
        carried, origin = len(turn.outgoing), turn.dependencies.of
        slices = [turn.dependencies.slices.get(id(t), (t, t, None)) for t in arguments]
        places = [(_place(whole, turn.outgoing), key) if origin(t) else None for t, whole, key in slices]
        turn.handover = Handover(turn.calls, carried, block, places)

    def _record(self, turn: ChunkForward, block: int, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if turn.chunk == self._stages.pipe.chunks - 1:
            return forward(*args, **kwargs)
        before = {(name, key): value for name, key, value in self._attributes(block)}
        versions = {id(tensor): (tensor, version_of(tensor)) for tensor in tensors_in((args, kwargs))}
        containers = [(path, own, entries(own)) for path, own in containers_in((args, kwargs))]
        output = forward(*args, **kwargs)
        stored = [
            (path, key, item)
            for path, own, earlier in containers
            for key, item in entries(own).items()
            if key not in earlier or earlier[key] is not item
        ]
        attributes = [entry for entry in self._attributes(block) if before.get(entry[:2]) is not entry[2]]
        effects = _Effects(output, attributes, stored)
        written = [
            t for t in tensors_in((args, kwargs)) if versions.get(id(t), (t, None))[1] != version_of(t)
        ]
        made = [t for t in tensors_in(effects) if id(t) not in versions]
        turn.dependencies.mark([made, written], Origin(self._blocks[block], absent=False))
        turn.calls.append((block, self._pickle(effects, turn.outgoing)))
        return output

    def _attributes(self, block: int) -> list[tuple[str, str, torch.Tensor]]:
        """Some layers leave an auxiliary loss on themselves, for the model or the loss to pick up."""
        return [
            (name, key, value)
            for name, module in self._members[block]
            for key, value in vars(module).items()
            if type(value) is torch.Tensor
        ]

    def _pickle(self, effects: _Effects, carried: list[torch.Tensor]) -> bytes:
        """Tensors of fewer dimensions than the main output, such as a loss, are sent to the last stage."""
        main = max((tensor.dim() for tensor in tensors_in(effects.output)[:1]), default=0)
        small = [t for t in tensors_in((effects.output, effects.attributes)) if t.dim() < main]
        stream = io.BytesIO()
        try:
            _Pickler(stream, small, carried).dump(effects)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise MaingradError(f"under pp, a block's results must be picklable: {error}") from error
        return stream.getvalue()

    def _replay(self, turn: ChunkForward, block: int, arguments: Any) -> Any:
        expected = turn.calls[turn.replayed : turn.replayed + 1]
        if turn.dependencies.started or not expected or expected[0][0] != block:
            raise self._out_of_order(block)
        turn.replayed += 1
        origin = Origin(f"the output of {self._blocks[block]}", absent=True)
        effects: _Effects = _Unpickler(expected[0][1], turn, origin, self._store.world.device).load()
        for name, key, value in effects.attributes:
            module = self._modules[name]
            turn.original_attributes.setdefault(module, dict(vars(module)))
            vars(module)[key] = value
        containers = dict(containers_in(arguments)) if effects.stored else {}
        for path, key, item in effects.stored:
            if isinstance(containers[path], list):
                containers[path][key : key + 1] = [item]
            else:
                containers[path][key] = item
        return effects.output

    def _checkpointed(self, block: int) -> MaingradError:
        return MaingradError(
            f"the model checkpoints {self._blocks[block]} itself, or calls it without gradients, which "
            "cannot cross pipeline stages: turn that off, and use Strategy(recompute=True)"
        )

    def _out_of_order(self, block: int) -> MaingradError:
        return MaingradError(
            f"{self._blocks[block]} was called out of turn. A pipeline needs a forward that calls the blocks "
            "in the order in which they are declared, and alike on every stage: keep blocks that repeat or "
            "swap places in one chunk, with pp_cuts or Strategy(blocks=...)"
        )

    def _origins(self, chunk: int) -> dict[int, Origin]:
        if chunk not in self._parameters:
            self._parameters[chunk] = {
                id(parameter): Origin(spec.name, absent=chunk not in spec.chunks)
                for parameter, spec in zip(self._store.parameters, self._store.specs, strict=True)
            }
        return self._parameters[chunk]

    def _guard(self, spec: ParamSpec) -> Callable[[nn.Parameter], None]:
        def check(_: nn.Parameter) -> None:
            if self._turn is None or not self._turn.dependencies.active:
                raise MaingradError(
                    f"{spec.name} lives on another pipeline stage. Read engine.full_parameters(), or if it "
                    "lies outside the blocks, name its module in Strategy(pp_shared=...)"
                )

        return check


class _Pickler(pickle.Pickler):
    """Writes a tensor that is `sent` as its index among the `carried`, and any other as its `Form`."""

    def __init__(self, stream: io.BytesIO, sent: list[torch.Tensor], carried: list[torch.Tensor]) -> None:
        super().__init__(stream)
        self._sent, self._carried = set(map(id, sent)), carried

    def persistent_id(self, value: Any) -> int | Form | None:
        if not isinstance(value, torch.Tensor):
            return None
        return _place(value, self._carried) if id(value) in self._sent else Form.of(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, turn: ChunkForward, origin: Origin, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._turn, self._origin, self._device = turn, origin, device

    def persistent_load(self, form: int | Form) -> torch.Tensor:
        if isinstance(form, int):
            return self._turn.received[form]
        make = torch.empty if form.dtype.is_floating_point else torch.zeros  # integers may become indices
        tensor = make(form.shape, dtype=form.dtype, device="cpu" if form.on_host else self._device)
        self._turn.dependencies.mark(tensor, self._origin)
        return tensor


def _place(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> int:
    """Adds the tensor if it is not there yet."""
    for place, other in enumerate(tensors):
        if other is tensor:
            return place
    tensors.append(tensor)
    return len(tensors) - 1
