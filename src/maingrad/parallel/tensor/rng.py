"""Dropout under tensor parallel: one RNG stream for replicated activations, and one per rank for shards.

Eager code switches streams at each sharded layer. A compiler may move random ops across such a switch, so a
graph runs on the rank's own stream throughout, and replicated dropouts get their masks from an ordered op.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from maingrad.comm.opaque import new_handle, ordered, owner_of
from maingrad.compat import TorchDispatchMode, schema_of
from maingrad.errors import MaingradError
from maingrad.transforms.compile import Run
from maingrad.transforms.rng import draw_alike, draw_apart, keyed
from maingrad.transforms.wrap import uncompiled


class TensorRng:
    """Switches one rank's generators, but only while `active` says that the engine has seeded them."""

    def __init__(self, device: torch.device, rank: int, active: Callable[[], bool], compiled: bool) -> None:
        self.device, self._rank, self.active, self._compiled = device, rank, active, compiled
        self.keys = count()
        """The keys for the running graph's replicated masks."""
        self.handle = new_handle(self)

    @uncompiled
    def switch(self, per_rank: bool) -> None:
        if self.active():
            (draw_apart if per_rank else draw_alike)(self.device, self._rank)

    def mark(self, per_rank: bool) -> None:
        """Leaves the switch in the graph for `rewrite_dropout`, which a user's torch.compile never calls."""
        if self._compiled:
            _switch(self.handle, per_rank)
        else:
            self.switch(per_rank)


@torch.library.custom_op("maingrad::switch_streams", mutates_args=())
def _switch(handle: torch.Tensor, per_rank: bool) -> None:
    owner_of(handle).switch(per_rank)


_switch.register_fake(lambda handle, per_rank: None)


def rewrite_dropout(module: fx.GraphModule) -> Callable[[Run], Run]:
    """A `GraphPass` after which the order of the graph's random ops does not matter.

    If it raises, the graph is unchanged, and correct only if it runs eagerly.
    """
    graph = module.graph
    switches = graph.find_nodes(op="call_function", target=torch.ops.maingrad.switch_streams.default)
    if not switches:
        return lambda run: run
    handle, ends_per_rank = switches[-1].args
    replicated = _replicated_random_ops(module, switches)
    for node in replicated:
        if node.target is not F.dropout:
            name = getattr(node.target, "__name__", node.target)
            raise MaingradError(
                f"under tp all ranks must draw the same in {name}, which compiled code does only in dropout; "
                "sequence_parallel has no such limit"
            )
    for node in replicated:
        node.target, node.args = _replicated_dropout, (handle, *node.args)
    for node in switches:
        graph.erase_node(node)
    at = graph.find_nodes(op="placeholder").index(handle)

    def run_per_rank(run: Run, *inputs: Any) -> Any:
        rng: TensorRng = owner_of(inputs[at])
        if replicated:
            rng.switch(False)
            rng.keys = count(int(torch.randint(2**62, (), device="cpu")))
        rng.switch(True)
        outputs = run(*inputs)
        rng.switch(ends_per_rank)
        return outputs

    return lambda run: lambda *inputs: run_per_rank(run, *inputs)


def _replicated_random_ops(module: fx.GraphModule, switches: Sequence[fx.Node]) -> list[fx.Node]:
    """Runs the graph on fake tensors: only the ATen ops beneath a node tell whether it is random."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    found, per_rank, interpreter = [], False, fx.Interpreter(module)
    detector = _RandomOpDetector()  # type: ignore[no-untyped-call]
    interpreter.args_iter = iter(examples)
    with switches[0].all_input_nodes[0].meta["example_value"].fake_mode, detector, torch.no_grad():
        for node in module.graph.nodes:
            per_rank, detector.found = node.args[1] if node in switches else per_rank, False
            interpreter.env[node] = interpreter.run_node(node)
            found += [node] * (detector.found and not per_rank)
    return found


class _RandomOpDetector(TorchDispatchMode):
    supports_higher_order_operators = True
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            values = {argument.name: argument.default_value for argument in schema_of(func).arguments}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            self.found |= values.get("dropout_p") != 0  # attention has the tag even without dropout
        return func(*args, **(kwargs or {}))


def _replicated_dropout(
    handle: torch.Tensor, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    result = input * _keep_mask(handle, input.shape, input.device, float(p)) / (1 - p)
    return input.copy_(result) if inplace else result


@ordered(
    "Tensor rng, SymInt[] shape, Device device, float p",
    "Tensor",
    lambda rng, shape, device, p: torch.empty(shape, dtype=torch.bool, device=device),
)
def _keep_mask(rng: TensorRng, shape: Sequence[int], device: torch.device, p: float) -> torch.Tensor:
    with keyed(rng.device, (next(rng.keys),)):
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - p)
