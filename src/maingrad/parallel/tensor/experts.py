"""Tensor parallel for stacked experts: each rank has a part of every expert's inner width."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.compat import tree_map_only
from maingrad.parallel.expert.local import FusedExperts
from maingrad.parallel.expert.lora import dim_of_a
from maingrad.parallel.tensor.splits import Split, SplitPlan
from maingrad.plan.model import Experts
from maingrad.transforms.wrap import Wrapper, wrapper_of

# The grouped GEMM refuses rows that are not aligned to 16 bytes.
_GRAIN = 8


def plan_experts(name: str, model: nn.Module, form: Experts | None, ranks: int) -> SplitPlan | None:
    """None unless the module has stacked experts that the engine runs itself, wide enough to be split."""
    module = model.get_submodule(name)
    # Any other adapter, such as one on a bias, has the whole parameter's shape.
    if form is None or name.count(".base_layer") > len(form.adapters) or "forward" in vars(module):
        return None
    own, first = dict(module.named_parameters(recurse=False)), form.first
    outputs, inputs = (2, 1) if form.transposed else (1, 2)
    width = own["down_proj"].shape[inputs]
    grain = 1 if width % _GRAIN else _GRAIN
    if width < grain * ranks:
        return None
    spans = list(pairwise(width // grain * rank // ranks * grain for rank in range(ranks + 1)))
    halves = own[first].shape[outputs] // width
    if not form.interleaved:
        parts = tuple(tuple((a + half * width, b + half * width) for half in range(halves)) for a, b in spans)
    else:
        parts = tuple(((a * halves, b * halves),) for a, b in spans)
    splits = {
        first: Split(outputs, parts),
        f"{first}_bias": Split(1, parts),
        "down_proj": Split(inputs, tuple((span,) for span in spans)),
    }
    named = {f"{name}.{key}": split for key, split in splits.items()}
    for key, path in form.adapters.items():
        wrapper, (dim, shares) = model.get_submodule(path), (splits[key].dim, splits[key].parts)
        side, along = ("lora_A", 1) if dim == dim_of_a(wrapper) else ("lora_B", 0)
        factors = wrapper.get_submodule(side).named_parameters(f"{path}.{side}")
        named |= {factor: Split(along, shares) for factor, _ in factors}
    outermost = min([name, *form.adapters.values()], key=len)
    summed = frozenset(key for key, _ in model.get_submodule(outermost).named_parameters(outermost))
    return SplitPlan(splits=named, summed=summed, experts=(name,))


class SplitExperts(Wrapper):
    """Every rank sees all tokens with their routing, and the ranks' results are summed."""

    def __init__(self, module: nn.Module, group: Group, *, sliced: bool) -> None:
        """With `sliced`, under sequence parallel, the tokens come from all ranks and return to them."""
        super().__init__(module)
        self._group, self._sliced = group, sliced
        if (experts := wrapper_of(module, FusedExperts)) is not None:
            experts.adds_last_bias = group.rank == 0

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        args, kwargs = tree_map_only(torch.Tensor, self._replicated, (args, kwargs))
        terms = self.__wrapped__(*args, **kwargs)
        return self._cut(terms.shape[0]).sum(terms)

    def _replicated(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._sliced and not tensor.requires_grad:
            return tensor
        return self._cut(tensor.shape[0] * self._group.size).replicate(tensor)

    def _cut(self, tokens: int) -> Cut:
        return Cut.evenly(self._group, 0, tokens) if self._sliced else Cut(self._group)
