"""Tensor parallel for stacked experts: each rank has a part of every expert's inner width."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.compat import tree_map_only
from maingrad.parallel.tensor.splits import Split, SplitPlan
from maingrad.transforms.wrap import Wrapper, shadowed, uncompiled

# The grouped GEMM refuses rows that are not aligned to 16 bytes.
_GRAIN = 8
_LAST_BIAS = "down_proj_bias"


def plan_experts(name: str, module: nn.Module, ranks: int) -> SplitPlan | None:
    """None unless the module has transformers' stacked weights, wide enough to be split."""
    own = dict(module.named_parameters(recurse=False))
    first = "gate_up_proj" if "gate_up_proj" in own else "up_proj"
    # An adapter on a stacked weight has the whole one's shape.
    if first not in own or "down_proj" not in own or own[first].dim() != 3 or name.endswith("base_layer"):
        return None
    transposed = getattr(module, "is_transposed", own[first].shape[2] == 2 * own["down_proj"].shape[1])
    outputs, inputs = (2, 1) if transposed else (1, 2)
    width = own["down_proj"].shape[inputs]
    grain = 1 if width % _GRAIN else _GRAIN
    if width < grain * ranks:
        return None
    spans = list(pairwise(width // grain * rank // ranks * grain for rank in range(ranks + 1)))
    halves = own[first].shape[outputs] // width
    if getattr(module, "is_concatenated", True):
        parts = tuple(tuple((a + half * width, b + half * width) for half in range(halves)) for a, b in spans)
    else:
        parts = tuple(((a * halves, b * halves),) for a, b in spans)
    splits = {
        first: Split(outputs, parts),
        f"{first}_bias": Split(1, parts),
        "down_proj": Split(inputs, tuple((span,) for span in spans)),
    }
    return SplitPlan(
        splits={f"{name}.{key}": split for key, split in splits.items()},
        summed=frozenset(f"{name}.{key}" for key in own),
        experts=(name,),
    )


class SplitExperts(Wrapper):
    """Every rank sees all tokens with their routing, and the ranks' results are summed."""

    def __init__(self, module: nn.Module, group: Group, *, sliced: bool) -> None:
        """With `sliced`, under sequence parallel, the tokens come from all ranks and return to them."""
        super().__init__(module)
        self._group, self._sliced = group, sliced
        self._has_bias = getattr(module, _LAST_BIAS, None) is not None

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        args, kwargs = tree_map_only(torch.Tensor, self._replicated, (args, kwargs))
        terms = (self._with_one_bias if self._has_bias else self.__wrapped__)(*args, **kwargs)
        return self._cut(terms.shape[0]).sum(terms)

    def _replicated(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._sliced and not tensor.requires_grad:
            return tensor
        return self._cut(tensor.shape[0] * self._group.size).replicate(tensor)

    def _cut(self, tokens: int) -> Cut:
        return Cut.evenly(self._group, 0, tokens) if self._sliced else Cut(self._group)

    @uncompiled
    def _with_one_bias(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self.module, {_LAST_BIAS: getattr(self.module, _LAST_BIAS) * (self._group.rank == 0)}):
            return self.__wrapped__(*args, **kwargs)
