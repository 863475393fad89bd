"""Runs a schedule, and the passes of a hand-written loop."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from maingrad.comm.same_batches import SameBatches
from maingrad.compat import next_sequence_number, sequence_number, tree_leaves
from maingrad.errors import MaingradError
from maingrad.loss.head import DeferringHead
from maingrad.loss.objective import Loss, MicroBatch, Objective
from maingrad.optim.stepper import LossSums, Stepper
from maingrad.plan.comm_order import Pass
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.plan.schedule import Action
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.pipeline_runner import OneStage
from maingrad.state.store import Store
from maingrad.transforms.precision import Precision, cast
from maingrad.transforms.rng import Key, keyed
from maingrad.transforms.wrap import Wrapper


class Executor:
    def __init__(
        self,
        model: nn.Module,
        plan: ModelPlan,
        store: Store,
        stepper: Stepper,
        objective: Objective,
        precision: Precision,
        head: DeferringHead | None,
        pipeline: OneStage,
        *,
        mesh: Mesh,
        seed: int,
    ) -> None:
        self.seed, self.pipeline = seed, pipeline
        self.graphs: Graphs | None = None
        self.driving = False
        """Whether the engine, and not the user's loop, is calling the model."""
        self._model, self._store, self._stepper = model, store, stepper
        self._objective, self._precision, self._head = objective, precision, head
        self._replicas, self._replica = mesh.dp, mesh.place(store.world.rank).dp
        self._scale = torch.ones((), dtype=torch.float32, device=precision.device)
        self._scale_value = 1.0
        self._phase = store.world.phases
        self._same = SameBatches(mesh, store.world)
        self.restart()
        if plan.core is not None:
            _WithDefaults(model.get_submodule(plan.core), plan, self)
        _Call(model, self)

    def restart(self) -> None:
        """At the start of a step."""
        self._forwards: Counter[tuple[bool, int]] = Counter()
        self._first_node = next_sequence_number()

    def train(self, batches: Sequence[MicroBatch], *, last: bool) -> None:
        sums = self._stepper.sums
        if self.graphs is None:
            self._run(batches, sums, train=True, last=last, longest=self._longest(batches))
            return
        # No collective can start from within a graph, so the backward that hides the reduction is not one.
        alone = batches[:-1] if last and self._store.comms.overlaps else batches
        self._refresh_scale()
        self.graphs.prepare(alone, self._try_out, self._key(training=True))
        for batch in alone:
            with self._phase("forward and backward"):
                fits = batch.highest < self._objective.vocabulary
                replayed = fits and self.graphs.replay(batch, self._key(training=True))
            if replayed:
                self._forwards[True, 0] += 1
            else:
                self._run([batch], sums, train=True, last=False)
        self._run(batches[len(alone) :], sums, train=True, last=last)

    def _try_out(self, batch: MicroBatch) -> None:
        """Runs it as the next micro-batch, and shifts no dropout mask."""
        forwards = self._forwards.copy()
        try:
            self._run([batch], self._stepper.sums, train=True, last=False)
        finally:
            self._forwards = forwards

    def evaluate(self, batches: Iterable[MicroBatch], sums: LossSums) -> None:
        remaining = iter(batches)
        # The empty window at the end is compared too: another rank may have more.
        while longest := self._longest(window := list(islice(remaining, self.pipeline.window))):
            self._run(window, sums, train=False, last=False, longest=longest)

    def backward(self, loss: Loss, *, last: bool) -> None:
        """Of a loss that the user's loop computed."""
        node: Any = loss.root.grad_fn
        if node is not None and sequence_number(node) < self._first_node:
            raise MaingradError("this loss was computed before the last step, with weights that are gone")
        loss = self._objective.once(loss)
        self._backward(loss, Action(Pass.LAST_BACKWARD if last else Pass.BACKWARD, 0))
        self._stepper.sums.add(loss.root, loss.count)

    def _longest(self, batches: Sequence[MicroBatch]) -> int:
        return self._same.longest([batch.digest for batch in batches])

    def _run(
        self, batches: Sequence[MicroBatch], sums: LossSums, *, train: bool, last: bool, longest: int = 0
    ) -> None:
        longest = longest or len(batches)
        losses: dict[tuple[int, int], Loss | None] = {}
        with torch.set_grad_enabled(train):
            for action in self.pipeline.passes(batches, longest, train=train, last=last):
                place = action.micro_batch, action.chunk
                if action.kind is Pass.FORWARD:
                    losses[place] = self._forward(batches[action.micro_batch], sums, action)
                else:
                    self._backward(losses.pop(place) or Loss(self.pipeline.root(action), 0), action)

    def _backward(self, loss: Loss, action: Action) -> None:
        with torch.enable_grad():
            root = loss.root.reshape(()).float()
        self._refresh_scale()
        with self._phase("backward"), self._store.running(action.kind, action.chunk, [root]):
            if root.requires_grad:
                # Given a tensor, backward would set the precision's mode aside.
                edge = get_gradient_edge(root)
                with self.pipeline.turn(action), self._precision.backward():
                    torch.autograd.backward([edge], [self._scale])

    def _refresh_scale(self) -> None:
        if self._scale_value != self._stepper.scaler.scale:
            self._scale_value = self._stepper.scaler.scale
            self._scale.fill_(self._scale_value)

    def _forward(self, batch: MicroBatch, sums: LossSums, action: Action) -> Loss | None:
        """None for a pipeline chunk that ends before the loss."""
        loss = None
        with self._pass(action.chunk), self._driving(), self.pipeline.turn(action):
            output = self._model(*batch.args, **batch.kwargs)
            loss = self._objective.loss(output, batch, sums.loss)
            if torch.is_grad_enabled() and not loss.root.requires_grad and loss.count:
                raise MaingradError("the loss has no gradient: it is detached, or all that it uses is frozen")
            sums.add(loss.root, loss.count)
        return loss

    @contextmanager
    def _driving(self) -> Iterator[None]:
        self.driving = True
        if self._head is not None:
            self._head.deferring = self._objective.loss_fn is None
        try:
            yield
        finally:
            self.driving = False
            if self._head is not None:
                self._head.deferring = False

    @contextmanager
    def _pass(self, chunk: int = 0) -> Iterator[None]:
        training, device = torch.is_grad_enabled(), self._precision.device
        key = self._key(chunk, training=training)
        self._forwards[training, chunk] += 1
        with self._phase("forward"), self._store.running(Pass.FORWARD, chunk), keyed(device, key):
            yield

    def _key(self, chunk: int = 0, *, training: bool) -> Key:
        """Of the next forward. Those without gradients are counted apart: an evaluation shifts no mask."""
        place = self._forwards[training, chunk] * self._replicas + self._replica
        return self.seed, self._stepper.steps, place, training

    def call(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's forward, whoever calls it."""
        if self._store.comms.kind is Pass.NOTHING:
            self.pipeline.allow_own_loop()
            self._store.check()
            with self._pass():
                return self._guard_backward(self.call(forward, args, kwargs))
        dtype = self._precision.compute
        kwargs = {key: value if key == "labels" else cast(value, dtype) for key, value in kwargs.items()}
        with self._precision.forward():
            return forward(*cast(args, dtype), **kwargs)

    def _guard_backward(self, output: Any) -> Any:
        """A plain backward would read weights that have no memory, before any hook could refuse it."""

        def check(_: Any) -> None:
            if not self._store.gradients.collecting:
                raise MaingradError(
                    "under zero 3 only engine.backward(loss_sum, count) can run a backward: it gathers "
                    "the weights"
                )

        if self._store.weights.cycles or self._store.comms.pinned:
            for leaf in tree_leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.grad_fn.register_prehook(check)
        return output


class _Call(Wrapper):
    def __init__(self, model: nn.Module, executor: Executor) -> None:
        super().__init__(model)
        self._executor = executor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._executor.call(self.__wrapped__, args, kwargs)


class _WithDefaults(Wrapper):
    """Training's defaults. Generation, which runs without gradients, keeps the model's own."""

    def __init__(self, core: nn.Module, plan: ModelPlan, executor: Executor) -> None:
        super().__init__(core)
        self._defaults, self._executor = plan.call_defaults, executor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or self._executor.driving:
            kwargs |= {key: value for key, value in self._defaults.items() if kwargs.get(key) is None}
        return self.__wrapped__(*args, **kwargs)
