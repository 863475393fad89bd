"""Every private torch name that maingrad uses, with the reason. tests/test_compat.py tests each one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter, methodcaller
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore as HashStore  # a store for one rank, with no port or file
from torch._C._dynamo import eval_frame
from torch._dynamo import exc
from torch._inductor import inductor_prims
from torch._subclasses.meta_utils import MetaConverter
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn._reduction import legacy_get_string as legacy_get_string  # a loss's `size_average` and `reduce`
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # has no public home

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])

# transformers registers its output classes with this pytree, not with the public one.
tree_flatten, tree_unflatten, tree_leaves = pytree.tree_flatten, pytree.tree_unflatten, pytree.tree_leaves
tree_map, tree_map_only = pytree.tree_map, pytree.tree_map_only

# A module's own tables. The public methods skip aliases and None, run hooks on a write, and are much slower.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# The per-module steps of state_dict and load_state_dict. Their public hooks cannot replace either.
SAVE_METHOD, LOAD_METHOD = "_save_to_state_dict", "_load_from_state_dict"
# What nn.MultiheadAttention and nn.Transformer have in place of reset_parameters.
PRIVATE_RESET = "_reset_parameters"
# The only attribute that identifies torch.compile's wrapper of a module, whose class is private too.
COMPILED_MODULE = "_orig_mod"
# What calling a module runs, hooks and all. Unlike `forward`, no wrapper and no library replaces it.
MODULE_CALL = "_call_impl"

# Base classes that also cover lazy, synchronised and third-party variants.
NormBase, BatchNormBase = nn.modules.batchnorm._NormBase, nn.modules.batchnorm._BatchNorm
ConvBase, DropoutBase = nn.modules.conv._ConvNd, nn.modules.dropout._DropoutNd

# Hooks can be registered, but not listed.
gradient_hooks: Callable[[torch.Tensor], Any] = attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[torch.Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hook_tables(modules: Sequence[nn.Module]) -> list[dict[int, Any]]:
    """The tables of all hooks that a call of these modules runs, the global ones included."""
    tables = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]
    return tables + [getattr(module, kind) for module in modules for kind in _HOOKS]


# The only way to notice an in-place write, or a view, without comparing values.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
is_view: Callable[[torch.Tensor], bool] = methodcaller("_is_view")
# Makes a Parameter of any subclass, whatever its constructor takes.
make_subclass = torch.Tensor._make_subclass
# An operator's argument names and defaults, and whether it writes in place.
schema_of: Callable[[Any], Any] = attrgetter("_schema")

# A tensor subclass or a mode must be able to use tensors without recursing into itself.
no_subclass_dispatch, no_torch_function = torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
# What ``__torch_function__`` receives for accesses that need no values, and for ``module.to``.
METADATA_ATTRIBUTES = ("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks")
shallow_copy_check = torch._has_compatible_shallow_copy_type


def set_function_modes(modes: Sequence[Any]) -> None:
    """The public API can remove only the innermost mode."""
    while torch._C._len_torch_function_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


# Autograd numbers its nodes as it makes them, which tells the block and the step that a node belongs to.
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
next_sequence_number = torch._C._autograd._get_sequence_nr
# On the node of a custom autograd Function, that Function. Nothing public leads back to it.
FUNCTION_OF_NODE = "_forward_cls"
# A plain backward() has no public hook: these tell which nodes it will reach, and when it has ended.
will_execute = torch._C._will_engine_execute_node
after_backward = torch.autograd.Variable._execution_engine.queue_callback
# False in a node's backward under ``torch.autograd.grad``, which must not touch accumulated gradients.
accumulates_gradients: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def in_backward() -> bool:
    """torch has no public test for this."""
    return bool(torch._C._current_graph_task_id() != -1)


def in_checkpoint() -> bool:
    """Whether a ``torch.utils.checkpoint`` will repeat the running code in backward."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return reentrant or getattr(hooks and hooks[0], "__module__", "") == "torch.utils.checkpoint"


# One launch for many tensors. torch.optim calls them, and offers them in no other way.
foreach_norm, foreach_zero, fused_adamw = torch._foreach_norm, torch._foreach_zero_, torch._fused_adamw_


# A scheduler warns unless it finds these marks: on ``optimizer.step``, and on an optimizer that has stepped.
STEP_IS_WRAPPED, HAS_STEPPED = "_wrapped_by_lr_sched", "_opt_called"
# Where SequentialLR and ChainedScheduler keep their parts. They have no accessor.
INNER_SCHEDULERS = "_schedulers"
# Makes GradScaler always call ``optimizer.step``; and the key of its state_dict that counts good steps.
STEP_HANDLES_SCALING, GROWTH_TRACKER = "_step_supports_amp_scaling", "_growth_tracker"


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """They can be registered, but not listed."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def stop_workers(loader_iterator: Any) -> None:
    """A DataLoader stops them only when it is exhausted or freed, and sends a stuck one only SIGTERM."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()
        worker.join()


def hide_worker() -> None:
    """In a DataLoader's worker, `get_worker_info` then gives None. torch has no setter for it."""
    torch.utils.data._utils.worker._worker_info = None


def cpu_has_bf16() -> bool:
    """oneDNN also says yes where it only emulates, and alone obeys ONEDNN_MAX_CPU_ISA, so both must agree."""
    onednn = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(onednn and torch.cpu._is_avx512_bf16_supported())


def default_store() -> Any:
    """The rendezvous store. It works while a collective hangs."""
    return dist.distributed_c10d._get_default_store()


def profiling() -> bool:
    """Lets a step skip its profiler labels, which cost time even when nothing records them."""
    return torch.autograd.profiler._is_profiler_enabled


@contextmanager
def unprofiled() -> Iterator[None]:
    """torch's profiler corrupts its own memory over gloo messages that stay in flight, and crashes later."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


# A backend of our own hands its graph on to Inductor, and must tell a failure from a request to trace again.
InvalidBackend, TracingError = exc.InvalidBackend, exc.TorchDynamoException
RETRACE = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)
dynamo_settings, autograd_compiler_settings = torch._dynamo.config.patch, torch._functorch.config.patch
inductor_settings, TooManyGraphs = torch._inductor.config.patch, exc.FailOnRecompileLimitHit
# Makes Inductor write a kernel's result in the layout that attention reads, where it would add a copy.
force_stride_order = inductor_prims.force_stride_order
# The operator that ``varlen_attn`` appears as in a traced graph.
VARLEN_OPERATOR = "_varlen_attn"


def expect_any_length(tensor: torch.Tensor) -> None:
    """Has torch.compile make its first graph for any size of the first dimension, where it would make two."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def lookup_backend(name: Any) -> Any:
    """Resolved at each call, so that tests and the simulated device can replace Inductor."""
    return torch._dynamo.lookup_backend(name)


def never_compile_alone(function: _Decorated) -> _Decorated:
    """For a `__torch_function__`. Compiled by itself, between two graphs, it takes ``.dtype`` for ``.shape``.

    A graph may still inline it, which ``torch.compiler.disable`` would forbid.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Within this, a shape keeps its first graph when a newer one fits it too. It does not nest.

    A recomputation must save what its forward saved, and a pipeline runs other shapes in between.
    """
    eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        eval_frame._set_lru_cache(True)  # type: ignore[attr-defined]


def new_dtensor(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> DTensor:
    """``from_local`` and ``to_local`` are autograd Functions, which cost more than a small operation does."""
    spec = DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """``to_local`` without its autograd Function. It waits for a collective that is still in flight."""
    local = tensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def set_dtensor_data(parameter: DTensor, new: DTensor) -> None:
    """Setting ``.data`` alone leaves the old local tensor in place."""
    parameter.data = new
    parameter._local_tensor, parameter._spec = new._local_tensor, new._spec


def _patch(owner: type, **methods: Any) -> object:
    """Lasts as long as the returned handle lives. All callers share it, and may let go in any order."""
    if (known := vars(owner).get("_maingrad_patch")) is not None:
        return known()
    handle = ExitStack()
    patch = mock.patch.multiple(owner, create=True, _maingrad_patch=weakref.ref(handle), **methods)
    patch.start()
    weakref.finalize(handle, patch.stop)
    return handle


def keep_absent_results_on_device() -> object:
    """Outside its mesh, DTensor makes empty results on the CPU, and autograd fails on the mix with a GPU's.

    Backward and compiled code make them too, where no mode would see them.
    """
    construct = DTensor.__new__

    def new(cls: type[DTensor], local_tensor: torch.Tensor, spec: Any, **options: Any) -> Any:
        if local_tensor.is_cpu and spec.mesh.get_coordinate() is None:
            local_tensor = torch.zeros_like(local_tensor, device=spec.mesh.device_type)
        return construct(cls, local_tensor, spec, **options)

    return _patch(DTensor, __new__=staticmethod(new))


def sum_partials_in_fp32() -> object:
    """DTensor completes a pending sum in the tensor's dtype, also in backward, where no mode would see it."""

    def in_fp32(reduce: Any) -> Any:
        def method(self: Partial, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.dtype not in (torch.bfloat16, torch.float16):
                return reduce(self, tensor, *args, **kwargs)
            return reduce(self, tensor.float(), *args, **kwargs).to(tensor.dtype)

        return method

    names = ("_reduce_value", "_reduce_shard_value")
    return _patch(Partial, **{name: in_fp32(getattr(Partial, name)) for name in names})


def faking_absent_tensors() -> AbstractContextManager[Any]:
    """The compiler gives a fake input a grad_fn by running an operation on it. Outside its mesh, DTensor
    returns a real empty tensor from any operation, which the compiler then rejects."""
    stock = vars(MetaConverter)["_backward_error"]

    def with_history(cls: Any, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = stock.__func__(cls, tensor)
        if isinstance(tensor, DTensor) and isinstance(result, DTensor):
            result._local_tensor = tensor._local_tensor
        return result

    return mock.patch.object(MetaConverter, "_backward_error", classmethod(with_history))
