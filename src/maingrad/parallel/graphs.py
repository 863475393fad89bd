"""A micro-batch's whole forward and backward as one CUDA graph, which the host launches in microseconds."""

import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_flatten, tree_map_only

from maingrad.kernels.norm import sum_of_squares
from maingrad.optim.stepper import Stepper
from maingrad.parallel.compile import fall_back
from maingrad.parallel.objective import MicroBatch
from maingrad.parallel.replicas import persistent_buffers
from maingrad.parallel.rng import watching_draws
from maingrad.state.gradients import MainGrad
from maingrad.state.store import Store

_MOST_GRAPHS = 4
# Attention's backward is not deterministic. A graph that reads stale memory or skips work is far outside.
_TOLERANCE = 2e-3

Run = Callable[[MicroBatch], None]


class NotCapturable(Exception):
    pass


class CudaRecorder:
    """All that is particular to CUDA. Graphs run one after the other, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, run: Callable[[], None]) -> None:
        """Runs as a capture would, and refuses what would break one: a broken capture is hard to undo."""
        torch.cuda.empty_cache()
        before, mode = torch.cuda.memory_reserved(), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                run()
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            raise NotCapturable("the model waits for the GPU within its forward or backward") from error
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(self._stream)
        needed = torch.cuda.memory_reserved() - before
        torch.cuda.empty_cache()
        # The graph keeps its memory for good, and evaluation or another shape needs as much beside it.
        if torch.cuda.mem_get_info()[0] < 2.2 * needed:
            raise NotCapturable(f"its {needed / 2**30:.1f} GiB of activations would not fit twice")

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog and a prefetcher, go on calling CUDA.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # A broken capture raises before it has left its stream.
        with torch.cuda.stream(self._stream), capture:
            run()
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    batch: MicroBatch
    """What the graph reads. It keeps none of its inputs alive by itself."""
    used: list[MainGrad]


class Graphs:
    """Captures the shapes that keep coming. A graph is used only after it has repeated a plain run."""

    def __init__(self, model: nn.Module, store: Store, stepper: Stepper, recorder: CudaRecorder) -> None:
        self._modules, self._store, self._stepper = list(model.modules()), store, stepper
        self._recorder: CudaRecorder | None = recorder
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._state: Hashable = None

    def prepare(self, batches: Sequence[MicroBatch], run: Run) -> None:
        """Before a call's micro-batches. `run` is one's forward and backward, with no communication."""
        self._state = self._model_state()
        if self._recorder is None or self._state is None or len(self._graphs) >= _MOST_GRAPHS:
            return
        keys = [self._key(batch) for batch in batches]
        self._seen.update(keys)
        # Trying a graph out leaves gradients, which can be dropped only while there are no others.
        if self._store.gradients.any_used or not self._stepper.tally.empty:
            return
        for key, batch in zip(keys, batches, strict=True):
            often = self._seen[key] >= max(2, self._seen.total() / _MOST_GRAPHS)
            if often and key is not None and key not in self._graphs and batch.count:
                kept = [(buffer, buffer.clone()) for buffer in persistent_buffers(self._modules[0]).values()]
                self._capture(self._recorder, key, batch, run)
                for buffer, value in kept:
                    buffer.copy_(value)
                return

    def replay(self, batch: MicroBatch) -> bool:
        """Adds the micro-batch's gradients and loss, if there is a graph for it."""
        graph = self._graphs.get(self._key(batch))
        if graph is None or any(sink.bucket.sealed for sink in graph.used):
            return False
        self._launch(graph, batch)
        return True

    def _launch(self, graph: _Graph, batch: MicroBatch) -> None:
        self._store.weights.await_all()
        for static, given in zip(_leaves(graph.batch)[0], _leaves(batch)[0], strict=True):
            if isinstance(static, torch.Tensor):
                static.copy_(given)
        count: Any = graph.batch.count
        count.fill_(batch.count)
        graph.replay()
        self._stepper.tally.empty = False
        for sink in graph.used:
            sink.used = True

    def _capture(self, recorder: CudaRecorder, key: Hashable, batch: MicroBatch, run: Run) -> None:
        args, kwargs, labels = tree_map_only(
            torch.Tensor, torch.clone, (batch.args, batch.kwargs, batch.labels)
        )
        count = self._stepper.tally.loss.new_zeros(()).fill_(batch.count)
        static = replace(batch, args=args, kwargs=kwargs, labels=labels, count=count)
        try:
            run(static)  # compiles, which waits for the GPU and may draw random numbers
            first = self._outcome()
            if not all(map(math.isfinite, first)):
                return  # an overflow says nothing of the graph: a later step tries again
            gc.collect()
            with watching_draws() as draws:
                recorder.rehearse(lambda: run(static))
            if any(draws):
                raise NotCapturable(
                    "the model draws random numbers, as for dropout, which a graph cannot key"
                )
            used = [sink for sink in self._store.gradients.sinks.values() if sink.used]
            graph = _Graph(self._record(recorder, static, run), static, used)
            self._stepper.discard()
            self._launch(graph, batch)
            pairs = zip(self._outcome(), first, strict=True)
            if not all(math.isclose(again, value, rel_tol=_TOLERANCE) for again, value in pairs):
                raise NotCapturable("the graph did not repeat the loss and the gradients of a plain run")
            self._graphs[key] = graph
        except NotCapturable as reason:
            self._stepper.discard()
            self._recorder = None
            fall_back("CUDA graphs", reason)

    @staticmethod
    def _record(recorder: CudaRecorder, static: MicroBatch, run: Run) -> Callable[[], None]:
        try:
            return recorder.record(lambda: run(static))
        except RuntimeError as error:
            raise NotCapturable(str(error)) from error

    def _outcome(self) -> list[float]:
        """The loss and each bucket's gradient norm, which are then dropped."""
        device = self._store.world.device
        norms = [sum_of_squares([b.grad], device).sqrt() for b in self._store.buckets if b.grad is not None]
        outcome: list[float] = torch.stack([self._stepper.tally.loss, *norms]).tolist()
        self._stepper.discard()
        return outcome

    def _model_state(self) -> Hashable:
        """What Python decides in a forward, and a graph would freeze. None while a user's hook is there."""
        sinks = self._store.gradients.sinks.values()
        hooks = [
            modules._global_forward_hooks,
            modules._global_forward_pre_hooks,
            modules._global_backward_hooks,
            modules._global_backward_pre_hooks,
        ]
        hooked = any(hooks) or any(sink.hooked for sink in sinks)
        hooked = hooked or any(
            one._forward_hooks or one._forward_pre_hooks or one._backward_hooks or one._backward_pre_hooks
            for one in self._modules
        )
        if hooked:
            fall_back("CUDA graphs", "a graph would not call the hooks that are on the model now")
            return None
        return (
            bytes(module.training for module in self._modules),
            bytes(sink.parameter.requires_grad for sink in sinks),
            tuple(id(buffer) for module in self._modules for buffer in module._buffers.values()),
        )

    def _key(self, batch: MicroBatch) -> Hashable:
        leaves, structure = _leaves(batch)
        if self._state is None:
            return None
        if not all(map(_is_fixed, leaves)):
            fall_back("CUDA graphs", "a batch holds more than switches, text and tensors without gradients")
            return None
        forms = tuple((leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves)
        return self._state, str(structure), forms


def _is_fixed(leaf: object) -> bool:
    """A number is not: it may be another in every batch, as a count is."""
    return not leaf.requires_grad if isinstance(leaf, torch.Tensor) else isinstance(leaf, bool | str | None)


def _leaves(batch: MicroBatch) -> tuple[list[Any], Any]:
    return tree_flatten((batch.args, batch.kwargs, batch.labels))
