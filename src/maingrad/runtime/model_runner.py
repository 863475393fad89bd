"""The Engine's front end to the executor: micro-batches, the loss, the pipeline and CUDA graphs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from maingrad.comm.same_batches import SameBatches
from maingrad.compat import sequence_number, tree_leaves
from maingrad.errors import MaingradError
from maingrad.loss.head import DeferringHead
from maingrad.loss.objective import Loss, MicroBatch, Objective
from maingrad.optim.stepper import LossSums
from maingrad.plan.comm_order import Pass
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.plan.schedule import Action
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.executor import Executor
from maingrad.runtime.pipeline_runner import OneStage
from maingrad.transforms.precision import Precision, cast
from maingrad.transforms.wrap import Wrapper


class ModelRunner(Wrapper):
    """It is also the outermost wrapper of the model's forward, whoever calls that."""

    def __init__(
        self,
        model: nn.Module,
        plan: ModelPlan,
        mesh: Mesh,
        executor: Executor,
        objective: Objective,
        precision: Precision,
        head: DeferringHead | None,
        pipeline: OneStage,
        graphs: Graphs | None,
    ) -> None:
        self.objective, self.head, self.pipeline, self.graphs = objective, head, pipeline, graphs
        self.driving = False
        """Whether the engine, and not the user's loop, is calling the model."""
        self._model, self._executor, self._precision = model, executor, precision
        self._store, self._stepper = executor.store, executor.stepper
        self._scale = torch.ones((), dtype=torch.float32, device=precision.device)
        self._scale_value = 1.0
        self._same = SameBatches(mesh, self._store.world)
        if plan.core is not None:
            _WithDefaults(model.get_submodule(plan.core), plan, self)
        super().__init__(model)

    def train(self, batches: Sequence[MicroBatch], *, last: bool) -> None:
        executor, sums = self._executor, self._stepper.sums
        self._refresh_scale()
        if self.graphs is None:
            self._run(batches, sums, train=True, last=last, longest=self._longest(batches))
            return
        # No collective can start within a graph, so the backward that the reduction overlaps is not replayed.
        alone = batches[:-1] if last and self._store.comms.overlaps else batches
        self.graphs.prepare(alone, self._warm_up, executor.key(training=True))
        for batch in alone:
            with self._store.world.phases("forward and backward"):
                fits = batch.highest < self.objective.vocabulary
                replayed = fits and self.graphs.replay(batch, executor.key(training=True))
            if replayed:
                executor.forwards[True, 0] += 1
            else:
                self._run([batch], sums, train=True, last=False)
        self._run(batches[len(alone) :], sums, train=True, last=last)

    def evaluate(self, batches: Iterable[MicroBatch], sums: LossSums) -> None:
        remaining = iter(batches)
        # The empty window at the end is compared too: another rank may have more.
        while longest := self._longest(window := list(islice(remaining, self.pipeline.window))):
            self._run(window, sums, train=False, last=False, longest=longest)

    def backward(self, loss: Loss, *, last: bool) -> None:
        """Of a loss that the user's loop computed."""
        node: Any = loss.root.grad_fn
        if node is not None and sequence_number(node) < self._executor.first_node:
            raise MaingradError("this loss was computed before the last step, with weights that are gone")
        loss, action = self.objective.once(loss), Action(Pass.LAST_BACKWARD if last else Pass.BACKWARD, 0)
        self._refresh_scale()
        root = _as_root(loss.root)
        with self._executor.backward_pass(root, action):
            self._backward(root, action)
        self._stepper.sums.add(loss.root, loss.count)

    def _warm_up(self, batch: MicroBatch) -> None:
        """Runs it as the next micro-batch, and shifts no dropout mask."""
        forwards = self._executor.forwards.copy()
        try:
            self._run([batch], self._stepper.sums, train=True, last=False)
        finally:
            self._executor.forwards = forwards

    def _longest(self, batches: Sequence[MicroBatch]) -> int:
        return self._same.longest([batch.digest for batch in batches])

    def _run(
        self, batches: Sequence[MicroBatch], sums: LossSums, *, train: bool, last: bool, longest: int = 0
    ) -> None:
        with torch.set_grad_enabled(train):
            self._executor.run(
                self.pipeline.passes(batches, longest or len(batches), train=train, last=last),
                lambda action: self._forward(batches[action.micro_batch], sums, action),
                self._backward,
                self.pipeline.root,
            )

    def _forward(self, batch: MicroBatch, sums: LossSums, action: Action) -> torch.Tensor | None:
        """None for a pipeline chunk that ends before the loss."""
        with self._driving(), self.pipeline.turn(action):
            output = self._model(*batch.args, **batch.kwargs)
            loss = self.objective.loss(output, batch, sums.loss)
            if torch.is_grad_enabled() and not loss.root.requires_grad and loss.count:
                raise MaingradError("the loss has no gradient: it is detached, or all that it uses is frozen")
            sums.add(loss.root, loss.count)
            return _as_root(loss.root)
        return None  # `turn` has ended the forward early

    def _backward(self, root: torch.Tensor, action: Action) -> None:
        if root.requires_grad:
            # Given a tensor, backward would set the precision's mode aside.
            edge = get_gradient_edge(root)
            with self.pipeline.turn(action), self._precision.backward():
                torch.autograd.backward([edge], [self._scale])

    def _refresh_scale(self) -> None:
        if self._scale_value != self._stepper.scaler.scale:
            self._scale_value = self._stepper.scaler.scale
            self._scale.fill_(self._scale_value)

    @contextmanager
    def _driving(self) -> Iterator[None]:
        self.driving = True
        if self.head is not None:
            self.head.deferring = self.objective.loss_fn is None
        try:
            yield
        finally:
            self.driving = False
            if self.head is not None:
                self.head.deferring = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._store.comms.kind is Pass.NOTHING:
            self.pipeline.allow_own_loop()
            self._store.check()
            with self._executor.forward_pass():
                return self._guard_backward(self(*args, **kwargs))
        dtype = self._precision.compute
        kwargs = {key: value if key == "labels" else cast(value, dtype) for key, value in kwargs.items()}
        with self._precision.forward():
            return self.__wrapped__(*cast(args, dtype), **kwargs)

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


def _as_root(loss: torch.Tensor) -> torch.Tensor:
    """An FP32 scalar, as the loss scale is."""
    with torch.enable_grad():
        return loss.reshape(()).float()


class _WithDefaults(Wrapper):
    """Training's defaults. Generation, which runs without gradients, keeps the model's own."""

    def __init__(self, core: nn.Module, plan: ModelPlan, runner: ModelRunner) -> None:
        super().__init__(core)
        self._defaults, self._runner = plan.call_defaults, runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or self._runner.driving:
            kwargs |= {key: value for key, value in self._defaults.items() if kwargs.get(key) is None}
        return self.__wrapped__(*args, **kwargs)
