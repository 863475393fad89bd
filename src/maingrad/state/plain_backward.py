"""Runs the user's own ``loss.backward()`` as a backward pass of the Store, from autograd's hooks."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from maingrad.compat import after_backward, in_backward, tree_leaves
from maingrad.plan.comm_order import Pass
from maingrad.state.store import Store


class PlainBackward:
    """The first hook that autograd runs begins the pass, and a callback at its end finishes it."""

    def __init__(
        self, store: Store, before: Callable[[], None], after: Callable[[], None], last: int | None = None
    ) -> None:
        """`before` takes the gradients away from ``.grad``, and `after` exposes them again.

        `last` is the number of backward calls in a step: the reduction overlaps that one.
        """
        self.count = 0
        """Backward calls so far in this step."""
        self._store, self._before, self._after, self._last = store, before, after, last
        self._running: ExitStack | None = None
        self._callback: Callable[[], object] = lambda: None
        """A weak reference to what autograd will call at the end of the running backward."""
        store.gradients.call_first(self._begin)

    def watch(self, outputs: Any) -> None:
        """Given a forward's outputs, so that the pass begins before any kernel writes a gradient."""
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(self._begin)

    @contextmanager
    def block(self, block: int) -> Iterator[list[Any]]:
        """As `Weights.block`. Backward gathers the block's weights when it first reads a saved tensor."""
        weights = self._store.weights

        def unpack(saved: torch.Tensor) -> torch.Tensor:
            self._begin()
            weights.enter_backward(block, None)
            return saved

        with weights.block(block) as outputs, saved_tensors_hooks(torch.Tensor.detach, unpack):
            yield outputs

    def recover(self) -> None:
        """Ends a backward that raised, whose callback autograd dropped. Its gradients stay, as in PyTorch."""
        if self._running is not None and (self._callback() is None or not in_backward()):
            stack, self._running = self._running, None
            stack.__exit__(InterruptedError, InterruptedError(), None)
            self._after()

    def _begin(self, _: Any = None) -> None:
        store = self._store
        self.recover()
        if store.gradients.collecting or not in_backward():
            return
        self._before()
        reaches = store.gradients.expect_from_autograd()
        self.count += reaches
        kind = Pass.LAST_BACKWARD if reaches and self.count == self._last else Pass.BACKWARD
        self._running = ExitStack()
        self._running.enter_context(store.running(kind, roots=None))
        after_backward(callback := partial(self._end))
        self._callback = weakref.ref(callback)

    def _end(self) -> None:
        stack, self._running = self._running, None
        if stack is not None:
            stack.close()
            self._after()
