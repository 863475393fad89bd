"""What ``torch.compile`` needs to trace a model whose graph breaks at every change of mesh."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from maingrad.compat import (
    InvalidBackend,
    dynamo_settings,
    faking_absent_tensors,
    is_view,
    lookup_backend,
    oldest_graph_first,
)
from maingrad.errors import MaingradError

# A model on several meshes brings the same few frames to the compiler under many placements.
_LIMITS = {"recompile_limit": 1024, "accumulated_recompile_limit": 8192}


class StepCompiler:
    def __init__(self, backend: Any) -> None:
        try:
            self._backend = lookup_backend(backend)
        except InvalidBackend:
            raise MaingradError(f"torch.compile has no backend {backend!r}") from None

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # DTensor's rules are for fixed shapes.
        return torch.compile(function, backend=self._lower, dynamic=False)

    @staticmethod
    @contextmanager
    def running() -> Iterator[None]:
        """Around a step, whose backward may run compiled blocks again."""
        with dynamo_settings(_LIMITS), faking_absent_tensors(), oldest_graph_first():
            yield

    def _lower(self, module: torch.fx.GraphModule, examples: Any) -> Any:
        """A graph cannot return a view of a DTensor, so it returns a copy."""
        graph, output = module.graph, module.graph.output_node()
        for node in output.all_input_nodes:
            value = node.meta.get("example_value")
            if isinstance(value, DTensor) and is_view(value):
                with graph.inserting_before(output):
                    copy = graph.call_method("clone", (node,))
                copy.meta = dict(node.meta)
                output.replace_input_with(node, copy)
        module.recompile()
        return self._backend(module, examples)
