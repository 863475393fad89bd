"""Random draws under tensor parallel: alike on all ranks where they hold the same values, and else apart.

Uncompiled code switches the generators at each split layer. A compiler moves draws across such a switch, so a
graph runs apart from start to end, and the dropouts that must be alike take their masks from an ordered op.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from maingrad.comm.opaque import give_handle, handle_of, ordered, owner_of
from maingrad.compat import TorchDispatchMode, schema_of
from maingrad.errors import MaingradError
from maingrad.transforms.rng import draw_alike, draw_apart, keyed
from maingrad.transforms.wrap import uncompiled

_Run = Callable[..., Any]


class Streams:
    """One rank's generators. `active` says whether the engine has seeded them; else they are left alone."""

    def __init__(
        self, device: torch.device, rank: int, active: Callable[[], bool], *, compiled: bool
    ) -> None:
        self.device, self._rank, self._active, self._compiled = device, rank, active, compiled
        self.keys = count()
        """Of the running graph's masks that are alike."""
        give_handle(self)

    @uncompiled
    def switch(self, apart: bool) -> None:
        if self._active():
            (draw_apart if apart else draw_alike)(self.device, self._rank)

    def mark(self, apart: bool) -> None:
        """Leaves the switch in the graph, for `rewrite_dropout`. Another's torch.compile would not call that."""
        if self._compiled:
            _switch(handle_of(self), apart)
        else:
            self.switch(apart)


@torch.library.custom_op("maingrad::switch_streams", mutates_args=())
def _switch(handle: torch.Tensor, apart: bool) -> None:
    owner_of(handle).switch(apart)


_switch.register_fake(lambda handle, apart: None)


def rewrite_dropout(module: fx.GraphModule) -> Callable[[_Run], _Run]:
    """Rewrites a graph so that the order of its draws does not matter. Returns what must be put around it.

    If it raises, the graph is as it was, and right only uncompiled.
    """
    graph = module.graph
    switches = graph.find_nodes(op="call_function", target=torch.ops.maingrad.switch_streams.default)
    if not switches:
        return lambda run: run
    handle, ends_apart = switches[-1].args
    alike = _draws_alike(module, switches)
    for node in alike:
        if node.target is not F.dropout:
            name = getattr(node.target, "__name__", node.target)
            raise MaingradError(
                f"under tp all ranks must draw the same in {name}, which compiled code does only in dropout; "
                "sequence_parallel has no such limit"
            )
    for node in alike:
        node.target, node.args = _dropout_alike, (handle, *node.args)
    for node in switches:
        graph.erase_node(node)
    at = graph.find_nodes(op="placeholder").index(handle)

    def with_streams(run: _Run) -> _Run:
        def run_apart(*inputs: Any) -> Any:
            streams: Streams = owner_of(inputs[at])
            if alike:
                streams.switch(False)
                streams.keys = count(int(torch.randint(2**62, (), device="cpu")))
            streams.switch(True)
            outputs = run(*inputs)
            streams.switch(ends_apart)
            return outputs

        return run_apart

    return with_streams


def _draws_alike(module: fx.GraphModule, switches: Sequence[fx.Node]) -> list[fx.Node]:
    """Runs the graph on fake tensors: only the ops beneath a node tell whether it draws."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    found, apart, interpreter = [], False, fx.Interpreter(module)
    watch = _DrawDetector()  # type: ignore[no-untyped-call]
    interpreter.args_iter = iter(examples)
    with switches[0].all_input_nodes[0].meta["example_value"].fake_mode, watch, torch.no_grad():
        for node in module.graph.nodes:
            apart, watch.drew = node.args[1] if node in switches else apart, False
            interpreter.env[node] = interpreter.run_node(node)
            found += [node] * (watch.drew and not apart)
    return found


class _DrawDetector(TorchDispatchMode):
    supports_higher_order_operators = True
    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            values = {argument.name: argument.default_value for argument in schema_of(func).arguments}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            self.drew |= values.get("dropout_p") != 0  # attention has the tag even without dropout
        return func(*args, **(kwargs or {}))


def _dropout_alike(
    handle: torch.Tensor, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    result = input * _kept(handle, input.shape, input.device, float(p)) / (1 - p)
    return input.copy_(result) if inplace else result


@ordered(
    "Tensor streams, SymInt[] shape, Device device, float p",
    "Tensor",
    lambda streams, shape, device, p: torch.empty(shape, dtype=torch.bool, device=device),
)
def _kept(streams: Streams, shape: Sequence[int], device: torch.device, p: float) -> torch.Tensor:
    with keyed(streams.device, (next(streams.keys),)):
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - p)
