"""The Engine's front end to the executor: micro-batches, the loss, the pipeline and CUDA graphs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from maingrad.comm.same_batches import SameBatches
from maingrad.compat import in_checkpoint, sequence_number, tree_leaves
from maingrad.errors import MaingradError
from maingrad.loss.head import DeferringHead
from maingrad.loss.objective import Loss, MicroBatch, Objective
from maingrad.optim.stepper import LossSums
from maingrad.parallel.expert.balance import Balancer
from maingrad.plan.comm_order import Pass
from maingrad.plan.schedule import Action
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.executor import Executor
from maingrad.runtime.pipeline_runner import OneStage
from maingrad.transforms.displaced import Installed
from maingrad.transforms.precision import Precision
from maingrad.transforms.wrap import Method, Wrapper


@dataclass(eq=False, repr=False)
class ModelRunner(Wrapper):
    """It is also the outermost wrapper of the model's forward, whoever calls that."""

    module: Any
    executor: Executor
    objective: Objective
    precision: Precision
    same: SameBatches
    head: DeferringHead | None
    pipeline: OneStage
    balancer: Balancer
    graphs: Graphs | None
    driving: bool = False
    """Whether the engine, and not the user's loop, is calling the model."""

    def __post_init__(self) -> None:
        self._store, self._stepper = self.executor.store, self.executor.stepper
        self._scale = torch.ones((), dtype=torch.float32, device=self.precision.device)
        self._scale_value = 1.0
        if (core := self.objective.plan.core) is not None:
            Wrapper(self.module.get_submodule(core), self._with_defaults)
        if self.head is not None:
            self.head.deferring = lambda: self.driving and not self.objective.needs_output
        super().__init__(self.module)
        self._installed = Installed(self.module, essential=self.objective.digests or self.same.lockstep)

    def train(self, batches: Sequence[MicroBatch], *, last: bool) -> None:
        executor, sums = self.executor, self._stepper.sums
        self._installed.restore()
        self._refresh_scale()
        if self.graphs is None:
            self._run_in_step(batches, sums, train=True, last=last)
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
        self._installed.restore()
        remaining = iter(batches)
        # The empty window at the end is compared too: another rank may have more.
        while self._run_in_step(list(islice(remaining, self.pipeline.window)), sums, train=False, last=False):
            pass

    def read(self, micro_batches: Iterable[Any], take: Callable[[Any], Any], *, outputs: bool) -> list[Any]:
        """What `take` makes of each one's output, or else of its `Tokens`. Only the last stage has them."""
        found: list[Any] = []
        usual = self.objective
        self.objective = replace(usual, reader=lambda one: found.append(take(one)), reads_output=outputs)
        try:
            batches = list(self.objective.prepare_each(micro_batches))
            self.evaluate(batches, LossSums(self.precision.device, contributes=False))
        finally:
            self.objective = usual
        return found[: len(batches)]  # the rest are stand-ins

    def backward(self, loss: Loss, *, last: bool) -> None:
        """Of a loss that the user's loop computed."""
        node: Any = loss.root.grad_fn
        if node is not None and sequence_number(node) < self.executor.first_node:
            raise MaingradError("this loss was computed before the last step, with weights that are gone")
        loss, action = self.objective.once(loss), Action(Pass.LAST_BACKWARD if last else Pass.BACKWARD, 0)
        self._installed.restore()  # for what is recomputed
        self._refresh_scale()
        with torch.enable_grad():
            root = _as_root(self.balancer.for_own_loop(loss.root, loss.count))
        self.executor.own_forwards -= 1
        with self.executor.backward_pass(root, action):
            self._backward(root, action)
        self._stepper.sums.add(loss.root, loss.count)

    def _warm_up(self, batch: MicroBatch) -> None:
        """Runs it as the next micro-batch, and shifts no dropout mask."""
        forwards = self.executor.forwards.copy()
        try:
            self._run([batch], self._stepper.sums, train=True, last=False)
        finally:
            self.executor.forwards = forwards

    def _run_in_step(self, batches: Sequence[MicroBatch], sums: LossSums, *, train: bool, last: bool) -> bool:
        """Returns whether this replica, or one in lockstep with it, had a micro-batch."""
        self._store.comms.align()
        fewest, most = self.same.counts([batch.digest for batch in batches])
        stand_ins = []
        if self.same.lockstep and fewest < most:
            stand_ins = [replace(self._spare(batches, fewest, most), stand_in=True)] * (most - len(batches))
        if most or train:
            self._run([*batches, *stand_ins], sums, train=train, last=last, longest=most)
        for key in self.executor.forwards:  # so that stand-ins shift no dropout mask
            self.executor.forwards[key] -= len(stand_ins) * (key[0] == train)
        return most > 0

    def _spare(self, batches: Sequence[MicroBatch], fewest: int, most: int) -> MicroBatch:
        """What a replica runs when it has no more micro-batches."""
        if self._store.reproducible:
            # Its tokens share the experts' GEMMs with real ones, so it is the same on every layout: the last.
            last = batches[-1].given if len(batches) == most else None
            return self.objective.prepare(self.same.lend(last, last=True))
        lent = None if fewest else self.same.lend(batches[0].given if batches else None, last=False)
        return batches[-1] if batches else self.objective.prepare(lent)

    def _run(
        self, batches: Sequence[MicroBatch], sums: LossSums, *, train: bool, last: bool, longest: int = 0
    ) -> None:
        with torch.set_grad_enabled(train):
            self.executor.run(
                self.pipeline.passes(batches, longest or len(batches), train=train, last=last),
                lambda action: self._forward(batches[action.micro_batch], sums, action),
                self._backward,
                self.pipeline.root,
            )

    def _forward(self, batch: MicroBatch, sums: LossSums, action: Action) -> torch.Tensor | None:
        """None for a pipeline chunk that ends before the loss."""
        with (
            self._driving(),
            self.balancer.driving(
                batch.labels, counts=not batch.stand_in, own_loss=self.objective.needs_output
            ) as routing,
            self.pipeline.turn(action, routing),
        ):
            output = self.module(*batch.args, **batch.kwargs)
            routing.offer(output)
            sums = LossSums(sums.loss.device, contributes=False) if batch.stand_in else sums
            loss = self.objective.loss(output, batch, sums.loss)
            root = loss.root
            if torch.is_grad_enabled() and not root.requires_grad:
                if loss.count:
                    raise MaingradError(
                        "the loss has no gradient: it is detached, or all that it uses is frozen"
                    )
                if self.same.lockstep:  # other replicas' tokens need this one's backward
                    root = root + 0 * sum(one.sum() for one in tree_leaves(output) if torch.is_tensor(one))
            sums.add(loss.root, loss.count)
            root = routing.added_to(root, 0 if batch.stand_in else loss.count, output)
            return _as_root(root * 0 if batch.stand_in else root)
        return None  # `turn` has ended the forward early

    def _backward(self, root: torch.Tensor, action: Action) -> None:
        if root.requires_grad:
            # Given a tensor, backward would set the precision's mode aside.
            edge = get_gradient_edge(root)
            with self.pipeline.turn(action), self.precision.emulating():
                torch.autograd.backward([edge], [self._scale])

    def _refresh_scale(self) -> None:
        if self._scale_value != self._stepper.scaler.scale:
            self._scale_value = self._stepper.scaler.scale
            self._scale.fill_(self._scale_value)

    @contextmanager
    def _driving(self) -> Iterator[None]:
        self.driving = True
        try:
            yield
        finally:
            self.driving = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._store.comms.in_pass():
            self.pipeline.allow_own_loop()
            self._store.check()
            self._installed.restore()
            self.executor.own_forwards += torch.is_grad_enabled() and not in_checkpoint()
            with self.executor.forward_pass(), self.balancer.in_own_loop(self.executor.first_node):
                return self._guard_backward(self(*args, **kwargs))
        args, kwargs = self.precision.cast_inputs(args, kwargs)
        with self.precision.emulating(), self.precision.autocasting():
            return self.__wrapped__(*args, **kwargs)

    def _with_defaults(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Training's defaults. Generation, which runs without gradients, keeps the model's own."""
        if torch.is_grad_enabled() or self.driving:
            kwargs |= {k: v for k, v in self.objective.plan.call_defaults.items() if kwargs.get(k) is None}
        return forward(*args, **kwargs)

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
