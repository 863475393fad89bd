"""Running a function of CPU tensors as one kernel of the device."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simcuda.build import native
from simcuda.state import launches
from simcuda.streams import device


def plainly(function):
    """Hides the function's own torch calls from torch.compile, from modes and from autograd."""

    @torch._dynamo.disable
    @functools.wraps(function)
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            return function(*args, **kwargs)

    return call


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def on_host(value):
    """With a CPU view of the same memory for each tensor of the device. No stream is waited for."""
    return tree_map_only(torch.Tensor, lambda t: native.on_host(t) if t.is_cuda else t, value)


def launch(name, function, args, kwargs, writes):
    """Calls `function` on CPU views of the operands, and returns its results on the device."""
    operands, graph = tensors_in((args, kwargs)), device.graph
    launches[name] += 1
    native.enqueue(name, native.current_stream(), operands, writes)
    if graph:
        graph.before_kernel(name, writes)
    views = {id(t): native.on_host(t) if t.is_cuda else t for t in operands}
    originals = {id(views[id(t)]): t for t in operands}
    host_args, host_kwargs = tree_map_only(torch.Tensor, lambda t: views[id(t)], (args, kwargs))
    result = tree_map_only(
        torch.Tensor,
        lambda t: originals[id(t)] if id(t) in originals else native.to_device(t),
        function(*host_args, **host_kwargs),
    )
    if graph:
        made = [
            t if isinstance(t, torch.Tensor) and id(t) not in views else None for t in tree_leaves(result)
        ]
        graph.add_kernel(name, function, args, kwargs, writes, made)
    return result
