"""CUDA graphs. A capture runs its kernels, records them, and then undoes what they wrote."""

import contextlib
import itertools
import weakref

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from simcuda import streams
from simcuda.build import native
from simcuda.generators import generator
from simcuda.launching import plainly
from simcuda.state import Race, launches
from simcuda.streams import Stream, device, on_stream, synchronize

_numbers = itertools.count(1)


class Address:
    """A tensor that a graph uses. A graph keeps alive only what its capture allocated."""

    def __init__(self, tensor, graph):
        storage = tensor.untyped_storage()
        self.pooled = native.on_host(tensor) if native.capture_of(storage) == graph.number else None
        self._storage, self._pointer = weakref.ref(storage), storage.data_ptr()
        self._dtype, self._place = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def on_device(self):
        storage = self._storage()
        if storage is None or storage.data_ptr() != self._pointer:
            raise Race(f"a graph uses memory that was freed: {self._dtype} {list(self._place[1])}")
        tensor = native.empty_strided([0], [1], self._dtype)
        native.place(tensor, storage, *self._place)
        return tensor

    def on_host(self):
        return native.on_host(self.on_device()) if self.pooled is None else self.pooled


class Event(streams.Event):
    """In a capture, waiting for an `external` event adds a node: a replay waits for the latest record."""

    def __init__(self, *args, external=False, **kwargs):
        super().__init__(*args, **kwargs)
        self._external = external

    def wait(self, stream=None):
        if not device.graph:
            super().wait(stream)
        elif self._external:
            device.graph.add_wait(self)
        else:
            raise RuntimeError("CUDA error: dependency created on uncaptured work in another stream")


class Graph:
    def __init__(self):
        self.number, self.stream = next(_numbers), None
        self._kernels, self._overwritten = [], []
        self._stretches = [(None, [], [])]
        """For each event that it waits for, what the kernels up to the next one read and write."""
        self._generators = {}

    def register_generator_state(self, generator):
        self._generators[generator.state] = generator.get_state()

    def before_draw(self, state):
        if state not in self._generators:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")

    def add_wait(self, event):
        self._stretches.append((event, [], []))

    def before_kernel(self, name, writes):
        if native.current_stream() != self.stream.id:
            raise RuntimeError(f"CUDA error: {name} ran on stream {native.current_stream()} during a capture")
        self._overwritten += [(view, view.clone()) for view in map(native.on_host, writes)]

    def add_kernel(self, name, function, args, kwargs, writes, made):
        """`made` has the tensors that the kernel allocated, with None for its other results."""
        leaves, structure = tree_flatten((args, kwargs))
        operands = [self._recorded(leaf) for leaf in leaves]
        for leaf, operand in zip(leaves, operands, strict=True):
            if isinstance(operand, Address) and operand.pooled is None:
                self._stretches[-1][2 if any(leaf is tensor for tensor in writes) else 1].append(operand)
        self._kernels.append((function, operands, structure, [self._recorded(tensor) for tensor in made]))

    def _recorded(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return Address(value, self) if value.is_cuda else value.clone()  # a host scalar is baked in

    def undo(self):
        while self._overwritten:
            view, before = self._overwritten.pop()
            view.copy_(before)
        for state, before in self._generators.items():
            state.set_state(before)

    @plainly
    def replay(self):
        launches["graph"] += 1
        for event, *used in self._stretches:
            if event is not None:
                event.wait()
            reads, writes = ([address.on_device() for address in addresses] for addresses in used)
            native.enqueue("a graph", native.current_stream(), reads, writes)
        for function, operands, structure, made in self._kernels:
            leaves = [value.on_host() if isinstance(value, Address) else value for value in operands]
            args, kwargs = tree_unflatten(leaves, structure)
            for address, value in zip(made, tree_leaves(function(*args, **kwargs)), strict=True):
                if address is not None:
                    address.on_host().copy_(value)


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    graph.stream = stream or Stream()
    graph.register_generator_state(generator)
    device.graph = graph
    native.set_capture(graph.number)
    try:
        with on_stream(graph.stream):
            yield
    finally:
        device.graph = None
        native.set_capture(0)
        graph.undo()
        native.learn(native.HOST, native.clock(graph.stream.id))  # on a GPU nothing ran


def install():
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        Event=Event,
        graph=capture,
        graph_pool_handle=lambda: 0,
        is_current_stream_capturing=lambda: device.graph is not None,
    )
