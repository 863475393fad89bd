"""Makes the simulated GPU hollow, so that a step runs at its real shapes, and counts what the step does.

Device memory is zeros that nobody touches. An op on small tensors, such as a loss or a count, is computed.
One on large tensors only gets its results' shapes. Inductor generates its code for sm_90, and that code runs
with each kernel counted in place of its launch.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import re
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import JITFunction

from simcuda import inductor, kernels, triton_kernels
from simcuda.build import native
from simcuda.launching import plainly, tensors_in
from simcuda.streams import GPU, Event

aten, Tensor = torch.ops.aten, torch.Tensor
SMALL = 256
"""Elements."""
OVERWRITING = {"zero_", "fill_", "copy_", "_foreach_zero_", "_foreach_copy_"}


@dataclass
class Counts:
    launches: int = 0
    """By the host: a graph's replay is one."""
    kernels: Counter = field(default_factory=Counter)
    """By name, with those within graphs."""
    inductor: Counter = field(default_factory=Counter)
    """Bytes, by kernel."""
    touched: Counter = field(default_factory=Counter)
    """FP32 bytes read and written outside Inductor, by storage and kernel."""
    wire: Counter = field(default_factory=Counter)
    """Bytes that this rank sends, by collective."""
    queued: list = field(default_factory=list)
    """For each wait on an event, the kernels that were launched after it, and keep the device busy."""
    computed: list = field(default_factory=list)
    """Of a graph: its small ops with their results, which a replay computes again."""


state = SimpleNamespace(counts=Counts(), kernels=0, gradients=set(), serials=itertools.count())
memory = SimpleNamespace(now=0, peak=0)
"""The bytes of the large tensors, for torch's memory figures."""


@contextlib.contextmanager
def counting():
    outer, state.counts = state.counts, Counts()
    try:
        yield state.counts
    finally:
        state.counts = outer


def serial(tensor):
    """Of its storage. An address would come back once it is freed."""
    return vars(tensor.untyped_storage()).setdefault("serial", next(state.serials))


def mark_gradients(parameters):
    grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
    state.gradients |= {serial(getattr(grad, "_local_tensor", grad)) for grad in grads}


def _launched(name, accesses=()):
    state.kernels += 1
    state.counts.launches += 1
    state.counts.kernels[name] += 1
    for tensor, elements in accesses:
        if tensor.is_cuda and tensor.dtype == torch.float32:
            state.counts.touched[serial(tensor), name] += 4 * elements


# Memory and torch's ops.


def _account(change):
    memory.now += change
    memory.peak = max(memory.peak, memory.now)


def _allocate(size, stride, dtype):
    if 0 in size:
        return native.empty_strided(size, stride, dtype)
    elements = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    pages = mmap.mmap(-1, elements * dtype.itemsize, mmap.MAP_PRIVATE)  # the system gives pages only on use
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    storage = torch._C._construct_storage_from_data_pointer(start, GPU, len(pages))
    storage.memory = pages
    _account(len(pages))
    weakref.finalize(storage, _account, -len(pages))
    native.place(tensor := native.empty_strided([0], [1], dtype), storage, 0, size, stride)
    return tensor


def _uses(op, args, kwargs):
    """For each tensor among the arguments, the number of its elements that are read plus those written."""
    name = op._schema.name.removeprefix("aten::")
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    uses = {}
    for argument in op._schema.arguments:
        writes = bool(argument.alias_info and argument.alias_info.is_write)
        if name == "_fused_adamw_" and argument.name == "grads":
            writes = given.get("grad_scale") is not None
        ignored = argument.name == "self" and (name in OVERWRITING or given.get("beta") == 0)
        reads = not (ignored or argument.is_out)
        sparse = name == "index_add_" and argument.name == "self"
        uses[argument.name] = [
            (reads + writes) * (given["source"] if sparse else tensor).numel()
            for tensor in tensors_in(given.get(argument.name))
        ]
    return [elements for name in given for elements in uses[name]]


def _form(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else value


def _results(op, args, kwargs):
    """A function of these arguments, or others of their form, that gives the op's results without values."""
    returns, last = op._schema.returns, op._schema.arguments[-1]
    if len(returns) == 1 and returns[0].alias_info:
        out = last.is_out and last.name
        assert not out or kwargs[out].numel(), f"{op} would resize its result"
        return lambda args, kwargs: kwargs[out] if out else args[0]
    if not returns:
        return lambda *_: None
    args, kwargs = tree_map_only(
        Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        (args, kwargs),
    )
    shapes = op(*args, **kwargs)
    return lambda *_: tree_map_only(Tensor, lambda t: _allocate(t.shape, t.stride(), t.dtype), shapes)


def _kernel(op, simulated, known, *args, **kwargs):
    tensors, form = tensors_in((args, kwargs)), _form((args, list(kwargs.items())))
    small = simulated and all(tensor.numel() <= SMALL for tensor in tensors)
    if form not in known:
        known[form] = _uses(op, args, kwargs), small or _results(op, args, kwargs)
    uses, results = known[form]
    if small:
        result = simulated(*args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            state.counts.computed.append((partial(simulated, *args, **kwargs), result))
    else:
        result = results(args, kwargs)
        if op is aten.copy_.default and not all(tensor.is_cuda for tensor in tensors):
            # One element is enough for the device to say whether the host waits.
            simulated(*(tensor.as_strided((), ()) for tensor in tensors), *args[2:], **kwargs)
    made = [tensor for tensor in tensors_in(result) if not any(tensor is given for given in tensors)]
    if any(tensor.numel() for tensor in tensors + made):
        _launched(str(op.overloadpacket), zip(tensors + made, [*uses, *map(Tensor.numel, made)], strict=True))
    return result


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    """cuDNN's kernel, which an H100 takes. A CPU build of torch would spell the formula out."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    arguments = (query, key, value, attn_mask, True, dropout_p, is_causal)
    return aten._scaled_dot_product_cudnn_attention(*arguments, scale=scale)[0]


def _register(op, kernel, key="CUDA"):
    _library.impl(op, plainly(kernel) if key == "CUDA" else kernel, key, allow_override=True)


def _empty(size, *, dtype=None, memory_format=None, **_):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _allocate(size, stride, dtype or torch.get_default_dtype())


def _hollow_ops():
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        name, _, overload = name.partition(".")
        op = space == "aten" and getattr(getattr(aten, name, None), overload or "default", None)
        if (
            not op
            or op.is_view
            or re.fullmatch("empty|empty_strided|resize_|set_|is_set_to|record_stream", name)
        ):
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA"):
            simulated = kernels._copy if op is aten.copy_.default else partial(kernels.run, op)
        elif name.startswith(("_foreach_", "_scaled_dot_product_cudnn")):  # one kernel each, on a GPU
            simulated = None
        else:
            continue
        _register(op, partial(_kernel, op, simulated, {}))
    _register(aten.empty.memory_format, _empty)
    _register(
        aten.empty_strided.default,
        lambda size, stride, *, dtype=None, **_: _allocate(size, stride, dtype or torch.get_default_dtype()),
    )
    _register(aten.scaled_dot_product_attention.default, _attention, "AutogradCUDA")
    vars(torch.cuda).update(
        memory_allocated=lambda device=None: memory.now,
        max_memory_allocated=lambda device=None: memory.peak,
        reset_peak_memory_stats=lambda device=None: setattr(memory, "peak", memory.now),
    )
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda s, size: s if hasattr(s, "memory") else resize(s, size)


# Triton's kernels: the project's own, and Inductor's.


def _run_triton(kernel, *args, grid, warmup, **kwargs):
    accesses = []
    for at, tensor in enumerate(args):
        if isinstance(tensor, Tensor) and serial(tensor) in state.gradients:
            accesses.append((tensor, tensor.numel() * (1 + _changes(kernel, at, args, kwargs))))
    _launched(f"triton {kernel.fn.__name__}", accesses)


def _changes(kernel, at, args, kwargs, known={}):  # noqa: B006
    """Whether the kernel's first program, run on ones, changes this argument."""
    if "overwrite" in kwargs:  # the grouped weight gradient, whose strides would leave such small operands
        return not kwargs["overwrite"]
    key = kernel, at, tuple(item for item in kwargs.items() if isinstance(item[1], bool))
    if key not in known:
        ones = tree_map_only(Tensor, lambda t: torch.ones(min(t.numel(), 2**16), dtype=t.dtype), args)
        triton_kernels._interpret(kernel, (1,), *ones, **kwargs)
        known[key] = bool((ones[at] != 1).any())
    return known[key]


def _inductor_kernel(_, name, source, device_str="cuda"):
    moved = round(1e9 * float(re.search(r"'kernel_num_gb': ([\d.e-]+)", source)[1]))

    def run(*args, **kwargs):
        _launched(name)
        state.counts.inductor[name] += moved

    return SimpleNamespace(run=run)


def _bytes_of(kernel):
    """As Inductor's scheduler reckons: each index runs over the kernel's range, but not beyond its buffer."""
    size = V.graph.sizevars.optimization_hint
    elements, total = math.prod(map(size, kernel.numels.values())), 0
    accesses, in_place = kernel.features.buf_accesses(), kernel.args.inplace_buffers
    for name in kernel.args.python_argdefs()[1]:
        if name in accesses:
            indexes = {dep.index if hasattr(dep, "var_names") else dep for dep in accesses[name]}
            count = min(size(V.graph.get_numel(name)), len(indexes) * elements)
            total += int(count) * V.graph.get_dtype(name).itemsize * (1 + (name in in_place))
    return total


def _hollow_inductor():
    inductor.prepare()
    stock = torch._dynamo.lookup_backend = torch._dynamo.backends.registry.lookup_backend
    torch._TorchCompileInductorWrapper.__call__ = lambda _, *graph, **options: stock("inductor")(*graph)
    config.benchmark_combo_kernel = True  # writes each kernel's bytes into its source
    torch._C._dynamo.guards._empty_strided_cuda = _allocate
    AsyncCompile.triton, SIMDKernel.estimate_kernel_num_bytes = _inductor_kernel, _bytes_of
    JITFunction.run = _run_triton


# Graphs, events and collectives.


def _hollow_graphs():
    capture = torch.cuda.graph
    record, synchronize = Event.record, Event.synchronize

    @contextlib.contextmanager
    def counted_capture(graph, *args, **kwargs):
        with counting() as graph.counts, capture(graph, *args, **kwargs):
            yield

    def counted_replay(graph):
        state.kernels += graph.counts.kernels.total()
        state.counts.launches += 1
        for name in ("kernels", "inductor", "touched"):
            getattr(state.counts, name).update(getattr(graph.counts, name))
        for compute, results in graph.counts.computed:
            for result, value in zip(tensors_in(results), tensors_in(compute()), strict=True):
                native.on_host(result).copy_(native.on_host(value))

    def placed_record(event, *args):
        event.place = state.kernels
        record(event, *args)

    def noted_synchronize(event):
        state.counts.queued.append(state.kernels - event.place)
        synchronize(event)

    torch.cuda.graph, torch.cuda.CUDAGraph.replay = counted_capture, plainly(counted_replay)
    Event.record, Event.synchronize = placed_record, noted_synchronize


class _Done(dist.Work):
    def __init__(self, then=lambda: None):
        super().__init__()
        self._then = then

    def wait(self, timeout=None):
        self._then()
        return True


def _hollow_collectives():
    """For one rank of torch's fake group. Every other rank is taken to say what this one does."""
    sent = []

    def ring(name, passes, *tensors, group=None, async_op=False, **_):
        whole, ranks = max(tensors_in(tensors), key=Tensor.numel), dist.get_world_size(group)
        if whole.is_cuda:
            _launched(f"nccl {name}")
            state.counts.wire[name] += passes * whole.nbytes * (ranks - 1) // ranks
        return _Done() if async_op else None

    def collective(name, passes):
        return lambda *args, **kwargs: ring(name, passes, args, tensors_in(kwargs), **kwargs)

    for name in (
        "all_gather_single",
        "all_gather_into_tensor",
        "reduce_scatter_single",
        "reduce_scatter_tensor",
    ):
        setattr(dist, name, collective(name.rsplit("_", 1 + ("into" in name))[0], 1))
    for name, passes in {"all_reduce": 2, "broadcast": 1, "reduce": 1, "all_to_all_single": 1}.items():
        setattr(dist, name, collective(name, passes))

    def isend(tensor, **_):
        assert tensor.is_cpu, "a pipeline's sends are not counted"
        sent[:] = [tensor.clone()]
        return _Done()

    def all_gather_object(values, value, group=None):
        values[:] = [value] * len(values)

    dist.isend, dist.irecv = isend, lambda tensor, **_: _Done(lambda: tensor.copy_(sent[0]))
    dist.all_gather_object = all_gather_object


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    _hollow_ops()
_hollow_inductor()
_hollow_graphs()
_hollow_collectives()
