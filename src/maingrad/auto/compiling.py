"""What ``torch.compile`` needs to trace a model whose graph breaks at every change of mesh."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.meta_utils import MetaConverter
from torch.distributed.tensor import DTensor

from maingrad.errors import MaingradError
from maingrad.parallel.compile import prefer_oldest_graph

# A model on several meshes brings the same few frames to the compiler under many placements.
_LIMITS = {"recompile_limit": 1024, "accumulated_recompile_limit": 8192}


class Compiler:
    def __init__(self, backend: Any) -> None:
        try:
            self._backend = torch._dynamo.lookup_backend(backend)
        except torch._dynamo.exc.InvalidBackend:
            raise MaingradError(f"torch.compile has no backend {backend!r}") from None
        prefer_oldest_graph()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # DTensor's rules are for fixed shapes.
        return torch.compile(function, backend=self._lower, dynamic=False)

    @staticmethod
    @contextmanager
    def running() -> Iterator[None]:
        """Around a step, whose backward may run compiled blocks again."""
        with torch._dynamo.config.patch(_LIMITS), _faking_absent_tensors():
            yield

    def _lower(self, module: torch.fx.GraphModule, examples: Any) -> Any:
        """A graph cannot return a view of a DTensor, so it returns a copy."""
        graph, output = module.graph, module.graph.output_node()
        for node in output.all_input_nodes:
            value = node.meta.get("example_value")
            if isinstance(value, DTensor) and value._is_view():
                with graph.inserting_before(output):
                    copy = graph.call_method("clone", (node,))
                copy.meta = dict(node.meta)
                output.replace_input_with(node, copy)
        module.recompile()
        return self._backend(module, examples)


@contextmanager
def _faking_absent_tensors() -> Iterator[None]:
    """The compiler gives its stand-in for an activation a history, by an operation on it. On a mesh that
    lacks this rank, DTensor answers any operation with a real empty tensor, which the compiler then refuses.
    """
    original = vars(MetaConverter)["_backward_error"]

    def with_history(cls: Any, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = original.__func__(cls, tensor)
        if isinstance(tensor, DTensor) and isinstance(result, DTensor):
            result._local_tensor = tensor._local_tensor
        return result

    MetaConverter._backward_error = classmethod(with_history)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        MetaConverter._backward_error = original  # type: ignore[method-assign]
