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

from maingrad.compat import hook_tables, own_buffers, tree_flatten, tree_map_only
from maingrad.errors import fall_back, first_line
from maingrad.kernels.norm import sum_of_squares
from maingrad.loss.objective import MicroBatch
from maingrad.optim.stepper import Stepper
from maingrad.state.bucket import GRAPHS_AWAIT_GATHERS
from maingrad.state.main_grad import MainGrad
from maingrad.state.module_buffers import persistent_buffers
from maingrad.state.store import Store
from maingrad.transforms.rng import GraphRng, Key

_MOST_GRAPHS = 4
# Attention's backward is not deterministic. A graph that reads stale memory or skips work is far outside.
_TOLERANCE = 2e-3

Run = Callable[[MicroBatch], None]
Replay = Callable[[], None]


class NotCapturable(Exception):
    pass


class CudaRecorder:
    """Warm-up and capture on a side stream. Graphs never run concurrently, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, run: Callable[[], None]) -> None:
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
        # The graph never frees its memory, and evaluation or another shape needs as much again.
        if torch.cuda.mem_get_info()[0] < 2.2 * needed:
            raise NotCapturable(f"its {needed / 2**30:.1f} GiB of activations would not fit twice")

    def record(self, run: Callable[[], None], rng: GraphRng) -> Replay:
        graph = torch.cuda.CUDAGraph()
        for generator in rng.generators.values():
            graph.register_generator_state(generator)
        # Other threads, such as NCCL's watchdog and a prefetcher, go on calling CUDA.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            # A broken capture raises before it has left its stream.
            with torch.cuda.stream(self._stream), capture:
                run()
        except RuntimeError as error:
            raise NotCapturable(str(error)) from error
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    first: Replay
    """For a step's first micro-batch. It overwrites the gradients, and waits for each gather of weights."""
    later: Replay
    batch: MicroBatch
    """The static inputs, which a graph does not keep alive by itself."""
    rng: GraphRng
    used: list[MainGrad]
    state: Hashable


class Graphs:
    """Captures the frequent batch shapes. A graph is used only after it has reproduced an eager run."""

    def __init__(self, model: nn.Module, store: Store, stepper: Stepper) -> None:
        self.refusal: str | None = None
        """Why no more graphs are captured."""
        self._modules, self._store, self._stepper = list(model.modules()), store, stepper
        self._settings = [
            (vars(module), name)
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, int | float)
        ]
        """Flags and numbers, such as `training` and a dropout's rate."""
        self._recorder = CudaRecorder(store.world.device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._state: Hashable = None

    def prepare(self, batches: Sequence[MicroBatch], run: Run, key: Key) -> None:
        """Before a call's micro-batches. `run` is one's forward and backward, on this rank alone."""
        self._state = self._model_state()
        if self.refusal or self._state is None:
            return
        if len(self._graphs) >= _MOST_GRAPHS:
            if all(graph.state != self._state for graph in self._graphs.values()):
                self._refuse("the model's settings, such as a dropout's rate, keep changing")
            return
        signatures = [self._signature(batch) for batch in batches]
        self._seen.update(signatures)
        # Validating a graph leaves gradients, which can be discarded only while there are no others.
        if self._store.gradients.any_used or not self._stepper.sums.empty:
            return
        for signature, batch in zip(signatures, batches, strict=True):
            often = self._seen[signature] >= max(2, self._seen.total() / _MOST_GRAPHS)
            if often and signature is not None and signature not in self._graphs and batch.count:
                kept = {name: buffer.clone() for name, buffer in persistent_buffers(self._modules[0]).items()}
                try:
                    self._capture(batch, run, key)
                except NotCapturable as reason:
                    self._stepper.discard()
                    self._refuse(reason)
                for name, buffer in persistent_buffers(self._modules[0]).items():
                    buffer.copy_(kept.get(name, buffer))
                return

    def _refuse(self, reason: object) -> None:
        self.refusal = first_line(reason)
        fall_back("CUDA graphs", reason)

    def replay(self, batch: MicroBatch, key: Key) -> bool:
        """Adds the micro-batch's gradients and loss, if there is a graph for it."""
        graph = self._graphs.get(self._signature(batch))
        if graph is None or any(sink.bucket.sealed for sink in graph.used):
            return False
        self._launch(graph, batch, key)
        return True

    def _launch(self, graph: _Graph, batch: MicroBatch, key: Key) -> None:
        for static, given in zip(_leaves(graph.batch)[0], _leaves(batch)[0], strict=True):
            if isinstance(static, torch.Tensor):
                static.copy_(given)
        count: Any = graph.batch.count
        count.fill_(batch.count)
        graph.rng.seed(key)
        if not GRAPHS_AWAIT_GATHERS:
            self._store.weights.await_all()
        if all(sink.stale for sink in graph.used):
            graph.first()
            for sink in graph.used:
                sink.bucket.overwritten([sink.slot])
            self._store.weights.await_all()
        else:
            for sink in graph.used:
                if sink.stale:
                    sink.bucket.clear_stale([sink.slot])
            self._store.weights.await_all()
            graph.later()
        self._stepper.sums.empty = False
        for sink in graph.used:
            sink.used = True

    def _capture(self, batch: MicroBatch, run: Run, key: Key) -> None:
        inputs = batch.args, batch.kwargs, batch.labels
        args, kwargs, labels = tree_map_only(torch.Tensor, torch.clone, inputs)
        count = self._stepper.sums.loss.new_zeros(()).fill_(batch.count)
        static = replace(batch, args=args, kwargs=kwargs, labels=labels, count=count)
        run(static)  # compiles, which waits for the GPU and may draw random numbers
        plain = self._outcome()
        if not all(map(math.isfinite, plain)):
            return  # an overflow says nothing of the graph: a later step tries again
        gc.collect()
        rng = GraphRng(self._store.world.device)

        def tracked() -> None:
            with rng.tracking():
                run(static)

        self._warm_up(tracked, rng)
        used = [sink for sink in self._store.gradients.sinks.values() if sink.used]
        self._stepper.discard()
        if GRAPHS_AWAIT_GATHERS:
            self._store.weights.expect_published()
        first = self._recorder.record(tracked, rng)
        self._store.weights.await_all()
        graph = _Graph(first, self._recorder.record(tracked, rng), static, rng, used, self._state)
        self._stepper.discard()
        for _ in range(2):
            self._launch(graph, batch, key)
        pairs = zip(self._outcome(), plain, strict=True)
        if not all(math.isclose(twice, 2 * once, rel_tol=_TOLERANCE) for twice, once in pairs):
            raise NotCapturable("the graph did not repeat the loss and the gradients of a plain run")
        self._graphs[self._signature(batch)] = graph

    def _warm_up(self, run: Callable[[], None], rng: GraphRng) -> None:
        # A first forward may set things up, but the second must leave the model as it was.
        self._state, buffers = self._model_state(), list(self._modules[0].buffers())
        self._recorder.warm_up(run)
        rebound = any(old is not new for old, new in zip(buffers, self._modules[0].buffers(), strict=False))
        if self._state is None or self._state != self._model_state() or rebound:
            raise NotCapturable(
                "a forward changes the model's buffers or settings, which a graph would freeze"
            )
        if rng.on_host:
            raise NotCapturable("the model draws random numbers on the host, which a graph would freeze")
        if rng.generators and any(getattr(one, "gradient_checkpointing", False) for one in self._modules):
            raise NotCapturable(
                "the model's own gradient checkpointing cannot repeat dropout there; use recompute instead"
            )

    def _outcome(self) -> list[float]:
        """The loss and each bucket's gradient norm, which are then dropped."""
        device = self._store.world.device
        self._store.gradients.clear_stale()
        norms = [sum_of_squares([b.grad], device).sqrt() for b in self._store.buckets if b.grad is not None]
        outcome: list[float] = torch.stack([self._stepper.sums.loss, *norms]).tolist()
        self._stepper.discard()
        return outcome

    def _model_state(self) -> Hashable:
        """What Python decides in a forward, and a graph would freeze. None while a user's hook is there."""
        sinks = self._store.gradients.sinks.values()
        hooks = (hook for table in hook_tables(self._modules) if table for hook in table.values())
        # transformers' own hooks, such as those that collect the routers' outputs, act within one forward.
        foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        if foreign or any(sink.hooked for sink in sinks):
            fall_back("CUDA graphs", "a graph would not call the hooks that are on the model now")
            return None
        return (
            tuple(settings.get(name) for settings, name in self._settings),
            bytes(sink.parameter.requires_grad for sink in sinks),
            tuple(id(buffer) for module in self._modules for buffer in own_buffers(module).values()),
        )

    def _signature(self, batch: MicroBatch) -> Hashable:
        """The key of the graph for this batch, or None if it cannot have one."""
        leaves, structure = _leaves(batch)
        if self._state is None:
            return None
        if not all(map(_is_fixed, leaves)):
            fall_back("CUDA graphs", "a batch holds more than switches, text and tensors without gradients")
            return None
        signatures = tuple((leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves)
        return self._state, str(structure), signatures


def _is_fixed(leaf: object) -> bool:
    """A Python number is not: it may differ in every batch, as a token count does."""
    return not leaf.requires_grad if isinstance(leaf, torch.Tensor) else isinstance(leaf, bool | str | None)


def _leaves(batch: MicroBatch) -> tuple[list[Any], Any]:
    return tree_flatten((batch.args, batch.kwargs, batch.labels))
