"""A CUDA kernel for each op of torch: the CPU's, on the same memory, with a GPU's checks and waits.

`device.cpp` runs the common case itself. The rest it hands to the kernels here, under a spare dispatch key.
"""

import functools
import math

import torch

from simcuda import generators
from simcuda.build import native
from simcuda.cuda_only import CUDA_ONLY
from simcuda.launching import launch, on_host, plainly, tensors_in
from simcuda.state import Race, caller, launches
from simcuda.streams import current_clock, device, host_waits, when_done

aten = torch.ops.aten

# The host needs a value, or the shape of the result.
_SYNCING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_", "index_put_"}
_library = torch.library.Library("aten", "IMPL")


def _name(op):
    return op._schema.name.removeprefix("aten::")


def run(op, *args, **kwargs):
    name, function, arguments = _name(op), CUDA_ONLY.get(op, op), op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    writes = tensors_in([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])
    if name in _INDEXING:
        waits = any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(given["indices"]))
    else:
        waits = name in _SYNCING
        if any(t.is_cpu for t in writes) or any(t.is_cpu and t.dim() for t in tensors_in(given)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({op})"
            )
    if waits:
        host_waits(current_clock(), name)
    numbers = (a for a in arguments if isinstance(given.get(a.name), int | float))
    if function is op and any(str(argument.type) == "Tensor" for argument in numbers):
        function = op.overloadpacket  # Python has unwrapped a number that torch had made a tensor
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if isinstance(out := kwargs.get("out"), torch.Tensor) and not out.numel():
        trial = torch.empty(0, dtype=out.dtype)
        function(*on_host(args), **on_host(kwargs) | {"out": trial})
        _resize(out, trial.shape)
    if torch.Tag.nondeterministic_seeded in op.tags and given.get("generator") is None:
        function = generators.drawing(function)
    return launch(name, function, args, kwargs, writes)


def _resize(tensor, size, *, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    return _set(tensor, tensor.untyped_storage(), tensor.storage_offset(), size)


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    stride = stride or torch.empty(size, device="meta").stride()
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if math.prod(size) and (needed := (offset + span) * tensor.itemsize) > storage.nbytes():
        native.resize(storage, needed)
    native.place(tensor, storage, offset, size, stride)
    return tensor


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    if target.is_cuda and source.is_cuda:
        return launch("copy_", torch.Tensor.copy_, (target, source), {}, [target])
    name, host_side = ("H2D", source) if target.is_cuda else ("D2H", target)
    launches[name] += 1
    native.enqueue(name, native.current_stream(), [source], [target])
    if not (non_blocking and host_side.is_pinned()):
        # A non-blocking copy of pageable memory waits too, but sync debug mode does not see it.
        host_waits(current_clock(), name, implicit=not non_blocking)
        on_host(target).copy_(on_host(source))
    elif device.graph:
        raise Race("a graph would copy from or to this host address for ever")
    elif target.is_cuda:
        _upload(target, source)
    else:
        _download(target, source)
    return target


class _HostUse:
    """A copy to or from pinned memory that the host has not yet waited for."""

    pending = []  # noqa: RUF012

    def __init__(self, host, arriving=None):
        self.host, self.arriving, self.stream = host, arriving, native.current_stream()
        self.time, self.first = current_clock()[self.stream], host.data_ptr()
        self.check = lambda: None
        self.earlier = [
            use
            for use in self.pending
            if use.first < self.first + host.nbytes and self.first < use.first + use.host.nbytes
            if host.is_contiguous() and use.host.is_contiguous()
            if arriving is not None or use.arriving is not None
        ]
        """Those on the same bytes, where one of the two writes."""
        if any(current_clock().get(use.stream, 0) < use.time for use in self.earlier):
            raise Race(f"the copy of {caller()} races with another stream's, on pinned memory")
        self.pending.append(self)
        when_done(self._finish)

    def _finish(self):
        self.pending.remove(self)
        self.earlier = []
        self.check()
        if self.arriving is not None:
            self.host.copy_(self.arriving)


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def _upload(target, source):
    """It reads what the downloads before it will have written."""
    use, sent, line = _HostUse(source), source.clone(), caller()
    for download in use.earlier:
        shift = download.first - use.first
        ours, theirs = _bytes(sent)[max(shift, 0) :], _bytes(download.arriving)[max(-shift, 0) :]
        ours[: len(theirs)] = theirs[: len(ours)]

    def check():
        if not ((source == sent) | (sent != sent)).all():
            raise Race(f"the host changed pinned memory that the upload of {line} still reads")

    on_host(target).copy_(sent)
    if not use.earlier:
        use.check = check


def _download(target, source):
    """The host sees rubbish until it has waited."""
    for use in _HostUse(target, torch.empty_like(target).copy_(on_host(source))).earlier:
        use.check()
        use.check = lambda: None
    target.fill_(math.nan if target.is_floating_point() else 77)


def _bytes_of(storage):
    return _set(native.empty_strided([0], [1], torch.uint8), storage)


def _resize_storage(storage, size):
    # The allocator hands the old memory to the next op of this stream.
    native.enqueue("freeing", native.current_stream(), [], [_bytes_of(storage)])
    native.resize(storage, size)
    return storage


def _for_device_storages(name, function):
    stock = getattr(torch.UntypedStorage, name)

    def method(storage, *args):
        return (function if storage.device.type == "cuda" else stock)(storage, *args)

    setattr(torch.UntypedStorage, name, method)


_OWN = {
    aten.copy_.default: _copy,
    aten.resize_.default: _resize,
    aten.set_.source_Storage: _set,
    aten.set_.source_Storage_storage_offset: _set,
}


def _register(op):
    name = _name(op)
    if op not in _OWN and (op.is_view or name in ("set_", "is_set_to")):
        native.add_view_kernel(op.name())
        return
    kernel = plainly(_OWN.get(op) or functools.partial(run, op))
    special = op in CUDA_ONLY or name in _SYNCING or name in _INDEXING or name in ("resize_", "set_")
    if special or torch.Tag.nondeterministic_seeded in op.tags:
        _library.impl(op, kernel, "CUDA")
    else:
        _library.impl(op, kernel, "PrivateUse3")
        native.add_common_kernel(op.name())


def install():
    ops = {*_OWN, *CUDA_ONLY}
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU"):
            name, _, overload = full.removeprefix("aten::").partition(".")
            ops.add(getattr(getattr(aten, name), overload or "default"))
    for op in ops - {aten.empty.memory_format, aten.empty_strided.default}:
        _register(op)
    _for_device_storages("resize_", _resize_storage)
    _for_device_storages("clone", lambda storage: _bytes_of(storage).clone().untyped_storage())
