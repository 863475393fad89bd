"""The one schedule loop: runs forward and backward passes over the Store, for every front end."""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from maingrad.compat import in_checkpoint, next_sequence_number
from maingrad.optim.results import StepResult
from maingrad.optim.stepper import Stepper
from maingrad.plan.comm_order import Pass
from maingrad.plan.schedule import Action
from maingrad.state.store import Store
from maingrad.transforms.rng import Key, keyed


class Executor:
    def __init__(self, store: Store, stepper: Stepper, seed: int, replica: tuple[int, int]) -> None:
        """`replica` is this rank's dp rank and the dp size: each replica numbers its own micro-batches."""
        self.store, self.stepper, self.seed = store, stepper, seed
        self.replica = replica
        self.restart()

    def restart(self) -> None:
        """At the start of a step."""
        self.forwards: Counter[tuple[bool, int]] = Counter()
        """So far in this step, by whether they had gradients, and by pipeline chunk."""
        self.first = 0
        """The number in the step of the first micro-batch that `forwards` counts, of those with gradients."""
        self.own_forwards = 0
        """Those with gradients that the user's loop has run, less its backward passes."""
        self.first_node = next_sequence_number()
        """Autograd's nodes with a lower number are of an earlier step."""

    def run(
        self,
        actions: Iterable[Action],
        forward: Callable[[Action], torch.Tensor | None],
        backward: Callable[[torch.Tensor, Action], None],
        root_of: Callable[[Action], torch.Tensor] | None = None,
    ) -> None:
        """`forward` returns the loss. For a pipeline chunk that has none, `root_of` gives backward's root."""
        losses: dict[tuple[int, int], torch.Tensor | None] = {}
        for action in actions:
            place = action.micro_batch, action.chunk
            if action.kind is Pass.FORWARD:
                with self.forward_pass(action.chunk):
                    losses[place] = forward(action)
                continue
            if (root := losses.pop(place)) is None:
                assert root_of is not None
                root = root_of(action)
            with self.backward_pass(root, action):
                backward(root, action)

    @contextmanager
    def forward_pass(self, chunk: int = 0) -> Iterator[None]:
        training, world = torch.is_grad_enabled(), self.store.world
        # The user's checkpoint repeats the forward within backward, from the generator's state before it.
        seeding = (
            nullcontext() if in_checkpoint() else keyed(world.device, self.key(chunk, training=training))
        )
        self.forwards[training, chunk] += 1
        hidden = self.store.gradients.hidden()
        with world.phases("forward"), self.store.running(Pass.FORWARD, chunk), seeding, hidden:
            yield

    @contextmanager
    def backward_pass(self, root: torch.Tensor, action: Action) -> Iterator[None]:
        with self.store.world.phases("backward"), self.store.running(action.kind, action.chunk, [root]):
            yield

    def key(self, chunk: int = 0, *, training: bool) -> Key:
        """Of the next forward. Those without gradients are counted apart: an evaluation shifts no mask."""
        replica, replicas = self.replica
        number = self.first * training + self.forwards[training, chunk] * replicas + replica
        return self.seed, self.stepper.steps, number, training

    def end_round(self) -> None:
        """The next micro-batches are numbered after all replicas' so far, as they are folded. Collective."""
        world = self.store.world
        own = max([self.forwards.pop(key) for key in list(self.forwards) if key[0]], default=0)
        self.first += world.host.fold(own, operator.add) * self.replica[1] // world.size

    def step(self) -> StepResult:
        if self.store.reproducible and self.own_forwards > 0:
            warnings.warn(
                "reproducible=True numbers random draws by forward, and this step had more forwards than "
                "backward passes. With dropout, its bits depend on the number of replicas: put all of a "
                "micro-batch's work into one call of the model",
                stacklevel=3,
            )
        try:
            return self.stepper.step()
        finally:
            self.restart()
