"""NCCL, with gloo to move the data.

Each communicator has a stream of its own, and only `wait` orders the caller's stream behind it. A group makes
its communicator at its first collective, and another for each peer at the first send or receive between the
two. That blocks the host until the peers have come.
"""

import functools
import inspect
import weakref
from collections import Counter, namedtuple

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.tensor import _collective_utils

from simcuda.build import native
from simcuda.launching import on_host, plainly
from simcuda.state import caller, launches, settings, traffic, wire
from simcuda.streams import Stream, current_stream, device

_STOCK = dict(vars(dist))
# The arguments that each reads and writes, and what a rank sends, in (ranks - 1) / ranks of its largest.
_COLLECTIVES = {
    "all_reduce": ([], ["tensor"], 2),
    "broadcast": ([], ["tensor"], 1),
    "reduce": ([], ["tensor"], 1),
    "reduce_scatter_single": (["input"], ["output"], 1),
    "reduce_scatter_tensor": (["input"], ["output"], 1),
    "all_gather_single": (["input_tensor"], ["output_tensor"], 1),
    "all_gather_into_tensor": (["input_tensor"], ["output_tensor"], 1),
    "all_to_all_single": (["input"], ["output"], 1),
    "isend": (["tensor"], [], None),
    "irecv": ([], ["tensor"], None),
}
P2POp = namedtuple("P2POp", "op tensor peer group tag group_peer", defaults=(None, None, 0, None))

groups = weakref.WeakKeyDictionary()
"""For each NCCL group, the streams of its communicators: by peer, and under None the group's own."""
_messages = Counter()
_in_flight = []
_functional, _dtensor = (torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor"))
_functional_ops = torch.ops._c10d_functional


class Work:
    def __init__(self, moving, done):
        self.moving, self._done = moving, done

    def finish(self):
        moving, self.moving = self.moving, None
        if moving is not None:
            moving.wait()

    def wait(self, timeout=None):
        self.finish()
        self._done.wait()
        return True


def _connect(group, peer=None):
    """Makes the communicator unless it is there, and returns whether it did."""
    if peer in groups[group]:
        return False
    if settings.strict:
        for work in _in_flight:
            work.finish()
    traffic["nccl connections"] += 1
    groups[group][peer] = Stream()
    return True


def _made(group, backend, eager):
    if isinstance(group, dist.ProcessGroup):
        traffic[f"groups of {backend}"] += 1
        if backend == "nccl":
            groups[group] = {}
            if eager:
                _connect(group)
                _STOCK["all_reduce"](torch.zeros(1), group=group)
    return group


def _for_gloo(options):
    return {name: value for name, value in options.items() if name not in ("device_id", "pg_options")}


def init_process_group(backend=None, *args, **options):
    if backend not in (None, "nccl", "cpu:gloo,cuda:nccl"):
        return _STOCK["init_process_group"](backend, *args, **options)
    _STOCK["init_process_group"]("gloo", *args, **_for_gloo(options))
    _made(dist.group.WORLD, "nccl", options.get("device_id") is not None)
    return None


def new_group(ranks=None, timeout=None, backend=None, **options):
    backend = backend or get_backend()
    if backend != "nccl":
        return _made(_STOCK["new_group"](ranks, timeout, backend, **options), backend, False)
    group = _STOCK["new_group"](ranks, timeout, "gloo", **_for_gloo(options))
    return _made(group, backend, options.get("device_id") is not None)


def get_backend(group=None):
    return (
        "nccl"
        if dist.is_initialized() and (group or dist.group.WORLD) in groups
        else _STOCK["get_backend"](group)
    )


def _peer(given, group):
    """The other end of a message, or a collective's root, as a rank of the group."""
    for name in ("src", "dst"):
        if given.get(f"group_{name}") is not None:
            return given[f"group_{name}"]
        if given.get(name) is not None:
            return dist.get_group_rank(group, given[name])
    return None


def _sent(size, share, group):
    return size * share * (group.size() - 1) // group.size()


def _call(name, given, *, batched=False):
    group = given.get("group") or dist.group.WORLD
    backend, (read, written, share) = get_backend(group), _COLLECTIVES[name]
    reads, writes = [given[key] for key in read], [given[key] for key in written]
    if backend != "fake" and any(tensor.is_cuda != (backend == "nccl") for tensor in reads + writes):
        raise RuntimeError(f"{name}: {backend} was given a tensor of another device")
    size = max(tensor.nbytes for tensor in reads + writes)
    traffic[f"{backend} {name}"] += 1
    if name != "irecv":
        wire[f"{backend} {name}"] += _sent(size, share, group) if share else size
    if backend != "nccl":
        return _STOCK[name](**on_host(given))
    assert not device.graph, "the simulated NCCL cannot be captured"

    peer = _peer(given, group)
    if name == "broadcast" and peer == group.rank():
        reads, writes = writes, []
    elif name.startswith("all_gather"):  # in place, this rank's part is only read
        writes = [part for part in writes[0].view(group.size(), -1) if part.data_ptr() != reads[0].data_ptr()]
    if share is None:
        # NCCL has no tags, and a pair's sends and receives share a stream: both ends must keep one order.
        pair = (group.group_name, peer, batched and (name == "isend") == (peer > group.rank()), batched)
        _messages[pair] += 1
        options = {"tag": 3 * _messages[pair] + pair[2] + pair[3]}
    else:
        options = {"async_op": True}
    key = peer if share is None and not batched else None
    connects, stream = _connect(group, key), groups[group][key]
    stream.wait_stream(current_stream())
    launches[f"nccl {name}"] += 1
    native.enqueue(f"{name} of {caller()}", stream.id, reads, writes)
    if name.startswith("all_gather"):  # NCCL looks only at the sizes, and gloo at the shapes too
        given = {**given, read[0]: reads[0].view(-1), written[0]: given[written[0]].view(-1)}
    work = Work(_STOCK[name](**on_host(given) | options), stream.record_event())
    _in_flight[:] = [*(earlier for earlier in _in_flight if earlier.moving), work]
    if connects and not batched:
        work.finish()
    if share is None or given.get("async_op"):
        return work
    work.wait()
    return None


def _collective(name):
    signature = inspect.signature(_STOCK[name])

    @functools.wraps(_STOCK[name])
    def call(*args, **kwargs):
        return _call(name, signature.bind(*args, **kwargs).arguments)

    return plainly(call)


@plainly
def batch_isend_irecv(ops):
    """A batch runs on the group's own communicator, in any order."""
    works = []
    for op in ops:
        name = op.op.__name__
        end = "dst" if name == "isend" else "src"
        given = {"tensor": op.tensor, "group": op.group, end: op.peer, f"group_{end}": op.group_peer}
        works.append(_call(name, given, batched=True))
    return works


def all_gather(tensor_list, tensor, group=None, async_op=False):
    """Into a list, as transformers' Trainer does it."""
    if async_op or not tensor.is_cuda:
        return _STOCK["all_gather"](tensor_list, tensor, group, async_op)
    whole = tensor.new_empty(len(tensor_list), *tensor.shape)
    dist.all_gather_single(whole.view(-1), tensor.reshape(-1), group=group)
    for part, values in zip(tensor_list, whole, strict=True):
        part.copy_(values)
    return None


def _blocking(op, share):
    """DTensor's own collectives, which here finish before they return."""
    name = op.__name__

    def kernel(tensor, *args):
        group = dist.distributed_c10d._resolve_process_group(args[-1])
        if group in groups:
            _connect(group)
        native.enqueue(name, native.current_stream(), [tensor], [])
        if name == "shard_dim_alltoall":  # gloo lacks it
            gathered = _functional_ops.all_gather_into_tensor(on_host(tensor)[None], group.size(), args[-1])
            whole = torch.cat(list(_functional_ops.wait_tensor(gathered)), args[0])
            result = whole.chunk(group.size(), args[1])[group.rank()].contiguous()
        else:
            result = _functional_ops.wait_tensor(op(on_host(tensor), *args))
        traffic[f"nccl {name}"] += 1
        wire[f"nccl {name}"] += _sent(max(tensor.nbytes, result.nbytes), share, group)
        return native.to_device(result)

    return plainly(kernel)


def _with_host_tensors(function):
    return plainly(lambda *args, **kwargs: function(*on_host(args), **on_host(kwargs)))


def install():
    vars(dist).update({name: _collective(name) for name in _COLLECTIVES})
    vars(dist).update(init_process_group=init_process_group, new_group=new_group, get_backend=get_backend)
    vars(dist).update(P2POp=P2POp, all_gather=all_gather, batch_isend_irecv=batch_isend_irecv)
    torch.cuda.nccl.version = lambda: (2, 28, 0)  # the profiler asks
    vars(device_mesh).update(init_process_group=init_process_group, new_group=new_group)
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast"):
        _functional.impl(name, _blocking(getattr(_functional_ops, name), 1), "CUDA")
    _functional.impl("all_reduce", _blocking(_functional_ops.all_reduce, 2), "CUDA")
    _dtensor.impl("shard_dim_alltoall", _blocking(torch.ops._dtensor.shard_dim_alltoall, 1), "CUDA")
    for name in ("broadcast", "scatter"):
        setattr(_collective_utils, name, _with_host_tensors(getattr(_collective_utils, name)))
