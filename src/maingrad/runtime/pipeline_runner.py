"""Gives the executor this rank's pipeline schedule, and sends activations and gradients between stages."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import apply
from maingrad.comm.group import Work
from maingrad.comm.p2p import PointToPoint, Strides, restride
from maingrad.comm.packing import pack, unpack
from maingrad.errors import MaingradError
from maingrad.loss.objective import MicroBatch
from maingrad.parallel.expert.balance import Routing
from maingrad.parallel.pipeline.apply import CALLED_DIRECTLY, Chunks, Form, Handover
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan, inside
from maingrad.plan.schedule import Action, Transfer, plan_schedule
from maingrad.plan.stages import PARTIAL_OUTPUTS, Stages
from maingrad.state.module_buffers import persistent_buffers, state_buffers
from maingrad.state.store import Store

# Micro-batches for each stage in one forward-only schedule: it idles for less than a seventeenth.
_EVALUATED_TOGETHER = 16


class OneStage:
    """What the executor asks of a pipeline, answered for a rank that has the whole model."""

    chunks: Chunks | None = None
    window = 1
    """An evaluation of any length is cut into schedules of this many micro-batches."""

    def passes(
        self, batches: Sequence[MicroBatch], longest: int, *, train: bool, last: bool
    ) -> Iterator[Action]:
        """The passes that there is something to compute in, each once its input has arrived.

        `longest` is the most micro-batches of any replica that keeps step with this one.
        """
        steps = plan_schedule(len(batches), train=train, last=last)
        return (step for step in steps if isinstance(step, Action))

    def turn(self, action: Action, routing: Routing | None = None) -> AbstractContextManager[None]:
        """Around the model's part in a pass. Only the chunk that has the loss gets to the body's end.

        A forward has a `routing`, whose sums go from each chunk to the next.
        """
        return nullcontext()

    def root(self, action: Action) -> torch.Tensor:
        """Where the backward of a chunk that has no loss starts."""
        raise AssertionError("the only chunk has the loss")

    def allow_own_loop(self) -> None:
        """Raises unless the user's loop can call the model."""

    def stage_of(self, name: str) -> int:
        """The stage whose copy of a module or a buffer is up to date, once the buffers are shared."""
        return 0

    def share_buffers(self) -> None:
        """Gives every stage the running statistics of the layers that other stages run."""

    def without_placeholders(self, output: Any) -> Any:
        """Within the last chunk's turn: the model's output, with None for what only an earlier one has."""
        return output

    def from_last_stage(self, values: list[Any]) -> list[Any]:
        """What the stage that has the loss has found, on every stage."""
        return values


@dataclass
class _InFlight:
    """One micro-batch in one chunk, from the arrival of its input until its input's gradient has left."""

    given: Handover | None = None
    given_forms: list[Form] = field(default_factory=list)
    handover: Handover | None = None
    handed_forms: list[Form] = field(default_factory=list)
    outgoing: list[torch.Tensor] = field(default_factory=list)
    incoming: list[torch.Tensor] = field(default_factory=list)
    arriving: Work = field(default_factory=Work)
    note: Callable[[], tuple[int, Strides]] | None = None
    ends: list[torch.Tensor] = field(default_factory=list)
    """For each tensor that was handed on and needs a gradient, a scalar root for its backward."""
    handed_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the tensor's place among those that need one."""
    given_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    carried: dict[int, torch.Tensor] = field(default_factory=dict)
    """As `Gradients.carried`. They travel behind the activations' gradients."""


class Pipeline(OneStage):
    """All replicas run the schedule of the longest, with empty passes where they have no micro-batch. So the
    ranks that share buckets are always in the same pass, and none waits for one that waits for a message.

    A stage that meets a user's mistake runs the rest empty too, and every rank raises it at the end.
    """

    chunks: Chunks

    def __init__(
        self, model: nn.Module, plan: ModelPlan, stages: Stages, mesh: Mesh, store: Store, overlap: bool
    ) -> None:
        world = self._world = store.world
        self._stages, self._pipe, self._store = stages, stages.pipe, store
        self.window = _EVALUATED_TOGETHER * mesh.pp
        self._stage = mesh.place(world.rank).pp
        self._hosts = world.group(mesh.along("pp"), "host")
        self._devices = world.group(mesh.along("pp"), "pipeline")
        self._partners = world.group(mesh.expert_groups(), "host")
        for group, device in ((self._hosts, torch.device("cpu")), (self._devices, world.device)):
            group.connect_neighbours(device, ring=self._pipe.chunks_per_stage > 1)
        self._p2p = PointToPoint(self._hosts, self._devices, overlap=overlap)
        self.chunks = Chunks(model, plan.blocks, stages, store)
        self._schedule = cache(partial(plan_schedule, pipe=self._pipe, stage=self._stage))
        self._flights: dict[tuple[int, int], _InFlight] = defaultdict(_InFlight)
        self._crossing = [
            {
                position: Form(spec.local_shape(world.rank), torch.float32, True, False)
                for position, spec in enumerate(store.specs)
                if store.reproducible and spec.trainable and spec.chunks[0] <= chunk < spec.chunks[-1]
            }
            for chunk in range(self._pipe.chunks)
        ]
        """For each chunk, the parameters whose gradients the next carries back to it."""
        self._failure: MaingradError | None = None
        self._stopped = False
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._model = model
        self._homes = {name: stages.chunk_of(block) % mesh.pp for block, name in enumerate(plan.blocks)}
        self._writes = torch.zeros(len(self._buffers_around()), dtype=torch.int64, device=world.device)
        """Which stage runs a layer outside the blocks shows only in who changes its buffers."""
        head = model.get_submodule(plan.head).parameters() if plan.head else ()
        in_head = set(map(id, head))
        for sink in store.gradients.sinks.values():
            # To defer the head's gradient would keep the whole logits, which the fused loss never makes.
            sink.never_deferred = id(sink.parameter) in in_head

    def passes(
        self, batches: Sequence[MicroBatch], longest: int, *, train: bool, last: bool
    ) -> Iterator[Action]:
        self._flights, self._failure = defaultdict(_InFlight), None
        if any(batch.kwargs.get(option) for batch in batches for option in self._stages.partial_outputs):
            self._failure = MaingradError(PARTIAL_OUTPUTS.format(", ".join(self._stages.partial_outputs)))
        self._stopped = self._failure is not None
        before = [buffer.clone() for buffer in self._buffers_around()]
        for step in self._schedule(longest, train=train, last=last):
            real = step.micro_batch < len(batches)
            if isinstance(step, Transfer):
                if real:
                    with self._world.phases("waiting"):
                        self._transfer(step, train)
                continue
            if real:
                self._await_input(step)
                # Ranks that share experts run a pass together or not at all.
                self._stopped = bool(self._partners.maximum(torch.tensor([self._stopped], device="cpu")))
            if real and not self._stopped and not step.kind.catches_up:
                if step.kind.backward:
                    self._store.gradients.carried = self._flights[step.micro_batch, step.chunk].carried
                yield step
            else:
                with (
                    self._world.phases("backward" if step.kind.backward else "forward"),
                    self._store.running(step.kind, step.chunk),
                ):
                    pass
            if self._store.weights.cycles:
                # Another replica may still ask for a gather that is not in the communication order.
                with self._world.phases("waiting"):
                    self._store.comms.settle()
        for at, (then, now) in enumerate(zip(before, self._buffers_around(), strict=True)):
            self._writes[at] |= (then != now).any()
        self._finish()

    @contextmanager
    def turn(self, action: Action, routing: Routing | None = None) -> Iterator[None]:
        flight = self._flights[action.micro_batch, action.chunk]
        try:
            if routing is None:
                yield
                return
            routing.arrived = received = self._attach(flight)
            with self.chunks.turn(action.chunk, flight.given, received) as turn:
                yield
            if turn.handover is not None:
                self._detach(
                    flight, turn.handover, turn.outgoing + ([routing.sums()] if routing.wanted else [])
                )
        except MaingradError as error:
            self._failure, self._stopped = error, True

    def root(self, action: Action) -> torch.Tensor:
        flight = self._flights[action.micro_batch, action.chunk]
        ends, flight.ends = flight.ends, []
        return sum((ends[place] for place in flight.handed_gradients), start=self._anchor.detach())

    def allow_own_loop(self) -> None:
        raise MaingradError(CALLED_DIRECTLY)

    def stage_of(self, name: str) -> int:
        return next((stage for block, stage in self._homes.items() if inside(name, block)), 0)

    def share_buffers(self) -> None:
        # A block may have made or resized a buffer as it ran, which only its own stage has seen.
        forms = {
            f"{block}.{name}": (stage, tuple(buffer.shape), buffer.dtype)
            for block, stage in self._homes.items()
            if stage == self._stage
            for name, buffer in persistent_buffers(self._model.get_submodule(block)).items()
        }
        owned = []
        for name, (stage, shape, dtype) in self._hosts.fold(
            forms, lambda lower, higher: lower | higher
        ).items():
            path, _, key = name.rpartition(".")
            module = self._model.get_submodule(path)
            buffer = state_buffers(module).get(key)
            if buffer is None or (buffer.shape, buffer.dtype) != (shape, dtype):
                buffer = torch.empty(shape, dtype=dtype, device=self._world.device)
                module.register_buffer(key, buffer)
            owned.append((stage, buffer))
        owners = self._hosts.maximum(self._writes.cpu() * (self._stage + 1)).tolist()
        owned += [(owner - 1, b) for owner, b in zip(owners, self._buffers_around(), strict=True) if owner]
        for stage, buffer in owned:
            sent = buffer.data.contiguous()
            self._devices.broadcast(sent, stage).wait()
            buffer.data.copy_(sent)

    def without_placeholders(self, output: Any) -> Any:
        return self.chunks.dependencies.valid(output)

    def from_last_stage(self, values: list[Any]) -> list[Any]:
        with self._world.together():
            note, tensors = pack(values)
        note, forms = self._hosts.fold((note, list(map(Form.of, tensors))), lambda _, later: later)
        last, device = self._devices.size - 1, self._world.device
        sent = [t.to(device).contiguous() for t in tensors] if self._stage == last else self._buffers(forms)
        for work in [self._devices.broadcast(tensor, last) for tensor in sent if tensor.numel()]:
            work.wait()
        arrived = [t.cpu() if form.on_host else t for t, form in zip(sent, forms, strict=True)]
        return values if self._stage == last else unpack(note, arrived)

    def _buffers_around(self) -> list[torch.Tensor]:
        return [buffer for module in self.chunks.around for buffer in state_buffers(module).values()]

    def _transfer(self, transfer: Transfer, train: bool) -> None:
        send, micro_batch, source, target = transfer
        own, other = (source, target) if send else (target, source)
        flight, peer, p2p = self._flights[micro_batch, own], other % self._pipe.stages, self._p2p
        if send and source < target:
            p2p.send(peer, (flight.handover, flight.handed_forms), flight.outgoing)
            flight.outgoing = []
        elif source < target:
            (flight.given, flight.given_forms), strides = p2p.expect_note(peer)()
            flight.incoming = self._buffers(flight.given_forms)
            restride(flight.incoming, strides)
            flight.arriving = p2p.expect_tensors(peer, flight.incoming)
            self._stopped |= flight.given is None
        elif send:
            # The receive was posted before anyone knew which gradients there would be, so all are sent.
            found, device = flight.given_gradients, self._world.device
            forms = [form for form in flight.given_forms if form.requires_grad]
            for position, form in self._crossing[target].items():
                if position in flight.carried:
                    found[len(forms)] = flight.carried.pop(position)
                forms.append(form)
            tensors = [
                found[at].to(device) if at in found else torch.zeros(f.shape, dtype=f.dtype, device=device)
                for at, f in enumerate(forms)
            ]
            p2p.send(peer, 0 if self._stopped else sum(1 << place for place in found), tensors)
            found.clear()
        else:
            flight.note = p2p.expect_note(peer)
            forms = [form for form in flight.handed_forms if form.requires_grad]
            flight.incoming = self._buffers([*forms, *self._crossing[target].values()])
            flight.arriving = p2p.expect_tensors(peer, flight.incoming)

    def _buffers(self, forms: Sequence[Form]) -> list[torch.Tensor]:
        return [torch.empty(form.shape, dtype=form.dtype, device=self._world.device) for form in forms]

    def _await_input(self, action: Action) -> None:
        flight = self._flights[action.micro_batch, action.chunk]
        with self._world.phases("waiting"):
            flight.arriving.wait()
            if flight.note is not None:
                present, strides = flight.note()
                restride(flight.incoming, strides)
                flight.handed_gradients |= {
                    at: t for at, t in enumerate(flight.incoming) if present >> at & 1
                }
                crossing = self._crossing[action.chunk]
                for at, position in enumerate(crossing, len(flight.incoming) - len(crossing)):
                    if at in flight.handed_gradients:
                        flight.carried[position] = flight.handed_gradients.pop(at)
                flight.note, flight.incoming = None, []

    def _attach(self, flight: _InFlight) -> list[torch.Tensor]:
        """Puts the tensors that have arrived into this chunk's graph."""
        forms = flight.given_forms
        tensors = [t.cpu() if form.on_host else t for t, form in zip(flight.incoming, forms, strict=True)]
        flight.incoming = []
        tracked = [tensor for tensor, form in zip(tensors, forms, strict=True) if form.requires_grad]
        attached = iter(apply(_Arrive, self._anchor, tracked, flight.given_gradients) if tracked else ())
        return [next(attached) if form.requires_grad else t for t, form in zip(tensors, forms, strict=True)]

    def _detach(self, flight: _InFlight, handover: Handover, tensors: list[torch.Tensor]) -> None:
        train = torch.is_grad_enabled()
        flight.handover = handover
        flight.handed_forms = [Form.of(t)._replace(requires_grad=train and t.requires_grad) for t in tensors]
        flight.outgoing = [tensor.detach().to(self._world.device) for tensor in tensors]
        tracked = [tensor for tensor in tensors if train and tensor.requires_grad]
        flight.ends = [apply(_Leave, t, place, flight.handed_gradients) for place, t in enumerate(tracked)]

    def _finish(self) -> None:
        self._flights.clear()
        with self._world.phases("waiting"):
            self._p2p.finish()
            failed = self._world.host.maximum(torch.tensor([int(self._failure is not None)], device="cpu"))
        if failed:
            with self._world.together():
                if self._failure is not None:
                    raise self._failure


class _Arrive(torch.autograd.Function):
    """Not leaves, which the model could not change in place, and whose gradient autograd might copy."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], gradients: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients.update((place, value) for place, value in enumerate(upstream) if value is not None)
        return None, None, None


class _Leave(torch.autograd.Function):
    """Keeps the graph that made a tensor, and not the tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, place: int, gradients: Any) -> torch.Tensor:
        ctx.place, ctx.gradients, ctx.device = place, gradients, tensor.device
        return torch.zeros((), dtype=torch.float32, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.gradients.pop(ctx.place).to(ctx.device), None, None
