"""Every `triton.jit` kernel runs on the device through Triton's interpreter."""

import functools
import importlib

import torch
import triton.language as tl
from torch.utils import _pytree
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from maingrad.kernels.masters import Remainder
from simcuda.launching import launch, plainly, tensors_in
from simcuda.state import settings

# Under `settings.host_kernels`: the launchers in `maingrad.kernels.triton_X` for which `X` has a twin.
_TWINS = {
    "adamw": ["adamw"],
    "cross_entropy": ["statistics", "differentiate"],
    "grouped": ["multiply", "write_outers"],
}
# These write only their first operand. Another stream may be reading the others.
_ONE_OUTPUT = ("_multiply", "_write_outers")


class _InPlace(interpreter.GridExecutor):
    """The stock executor copies whole storages there and back, over what a collective is writing."""

    def _init_args_hst(self, args, kwargs):
        return args, kwargs

    def _restore_args_dev(self, *args):
        pass


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(kernel, grid, *args, **kwargs):
    # Triton's own functions, such as `tl.sum`, reach the language through `tl.core`.
    scope = interpreter._patch_lang(tl.standard.sum.fn)
    try:
        _InPlace(_rewritten(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)
    finally:
        scope.restore()


def _launch(name, function, args, kwargs):
    """Where it is not known which operands a kernel writes, it counts as writing them all."""
    tensors = tensors_in((args, kwargs))
    if not all(tensor.is_cuda for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return launch(f"triton {name}", function, args, kwargs, tensors[:1] if name in _ONE_OUTPUT else tensors)


@plainly
def _run(kernel, *args, grid, warmup, **kwargs):
    _launch(kernel.fn.__name__, functools.partial(_interpret, kernel, grid), args, kwargs)


def _with_twin(launcher, host, name):
    @plainly
    @functools.wraps(launcher)
    def call(*args, **kwargs):
        if settings.host_kernels:
            return _launch(f"_{name}", twin, args, kwargs)
        return launcher(*args, **kwargs)

    def twin(first, *args, **kwargs):
        if name == "adamw":  # Triton's only reads the gradient, and the host's divides it in place
            first = first._replace(grad=first.grad.clone())
        return getattr(host, name)(first, *args, **kwargs)

    return call


def _teach_bf16(builder):
    """The interpreter multiplies the bits of bf16 as if they were integers, and its cast truncates."""
    dot, cast = builder.create_dot, builder.cast_impl

    def rounded(self, source, kind):
        if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, kind)
        bits = torch.tensor(source.data, device="cpu").bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    def multiplied(self, left, right, *rest):
        if left.dtype.scalar == tl.bfloat16:
            left, right = cast(self, left, tl.float32), cast(self, right, tl.float32)
        return dot(self, left, right, *rest)

    builder.create_dot, builder.cast_impl = multiplied, rounded


def install():
    _teach_bf16(interpreter.InterpreterBuilder)
    _pytree.register_dataclass(Remainder)  # so that `launch` finds its tensors
    JITFunction.run = _run
    JITFunction.__call__ = lambda kernel, *args, **kwargs: _rewritten(kernel.fn)(*args, **kwargs)
    for module, names in _TWINS.items():
        host = importlib.import_module(f"maingrad.kernels.{module}")
        launchers = importlib.import_module(f"maingrad.kernels.triton_{module}")
        for name in names:
            setattr(launchers, name, _with_twin(getattr(launchers, name), host, name))
