"""Runs the experts that this rank holds, as two grouped GEMMs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from maingrad.kernels.grouped import project_groups
from maingrad.kernels.linear import product_dtype
from maingrad.kernels.sink import Sink
from maingrad.parallel.expert.lora import Adapter
from maingrad.parallel.expert.routes import sorted_slots, to_rows, to_tokens
from maingrad.plan.model import Experts
from maingrad.transforms.fuse import FusedWeight, is_emulated
from maingrad.transforms.wrap import Wrapper


class FusedExperts(Wrapper):
    def __init__(
        self,
        module: nn.Module,
        form: Experts,
        sinks: Mapping[int, Sink],
        own: range,
        adapters: Mapping[str, Adapter],
        *,
        emulate: bool,
    ) -> None:
        """`own` are the numbers of this rank's experts. `sinks` is keyed by parameter id."""
        super().__init__(module)
        self.form, self.own, self._adapters, self._emulate = form, own, adapters, emulate
        self.adds_last_bias = True
        """False on all but one of the ranks whose results are summed."""
        weights = {key: module.get_parameter(key) for key in (form.first, "down_proj")}
        self.weights = {key: FusedWeight(weight, sinks.get(id(weight))) for key, weight in weights.items()}

    def __call__(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        order: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The index counts this rank's experts. `order` may leave out the slots of other ranks' experts."""
        module, (tokens, k) = self.module, top_k_index.shape
        order = sorted_slots(top_k_index) if order is None else order
        experts = top_k_index.flatten()[order]
        numbers = torch.arange(len(self.own), device=order.device, dtype=experts.dtype)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        inner = self._project(self.form.first, to_rows(hidden_states, order, k), ends, biased=True)
        rows = self._project("down_proj", self._activate(inner), ends, biased=self.adds_last_bias)
        if getattr(module, "has_post_expert_norm", False):  # whose weights are on every rank
            rows = module._apply_post_expert_norm(rows, experts + self.own.start)
        weights = to_rows(top_k_weights.reshape(-1, 1), order, 1)
        return to_tokens(rows * weights, order, k, tokens).to(hidden_states.dtype)

    def _project(self, key: str, rows: torch.Tensor, ends: torch.Tensor, *, biased: bool) -> torch.Tensor:
        weight = getattr(self.module, key)
        bias = getattr(self.module, f"{key}_bias", None) if biased else None
        reference, emulate = self.weights[key].reference(weight), is_emulated(weight, self._emulate)
        rows, transposed = rows.to(product_dtype(weight)), self.form.transposed
        result = project_groups(rows, weight, bias, ends, reference, transposed, emulate)
        if key in self._adapters:
            for first, second, scale in self._adapters[key].factors(self.own, transposed):
                narrow = project_groups(rows, first, None, ends, None, False, emulate) * scale
                result = result + project_groups(narrow, second, None, ends, None, False, emulate)
        return result

    def _activate(self, inner: torch.Tensor) -> Any:
        if self.form.first == "up_proj":
            return self.module.act_fn(inner)
        if self.form.dense_top_k:
            gate, up = inner.chunk(2, -1)
            return up * self.module.act_fn(gate)
        return self.module._apply_gate(inner)


class DenseRouting(Wrapper):
    """Llama 4 gives every expert every token, times a score that is 0 for all but k. Only those k are run."""

    def __init__(self, module: nn.Module, experts: int, k: int) -> None:
        super().__init__(module)
        self._experts, self._k = experts, k

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        tokens = hidden_states.shape[0] // self._experts
        sizes = hidden_states.detach().abs().amax(-1).view(self._experts, tokens)
        chosen = sizes.topk(self._k, dim=0).indices
        places = (chosen * tokens + torch.arange(tokens, device=chosen.device)).flatten()
        rows = hidden_states.index_select(0, places)
        rows = self.__wrapped__(rows, chosen.reshape(-1, 1), rows.new_ones(rows.shape[0], 1))
        return torch.zeros_like(hidden_states).index_copy(0, places, rows)
