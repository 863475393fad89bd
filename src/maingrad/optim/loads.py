"""A step's balancing loss and expert loads, and the routers' biases that move by those loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.kernels.exact import Sum
from maingrad.plan.model import ModelPlan
from maingrad.plan.spec import ParamSpec
from maingrad.state.store import Store


@dataclass(frozen=True)
class Balancing:
    """The Engine's two options."""

    router_aux_loss_coef: float | None = None
    router_bias_update_rate: float = 0.0

    def check(self, plan: ModelPlan) -> None:
        coefficient, rate = self.router_aux_loss_coef, self.router_bias_update_rate
        for name, value in zip(vars(self), (0 if coefficient is None else coefficient, rate), strict=True):
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise MaingradError(f"{name} must be a number that is 0 or more, not {value!r}")
            if value and (not plan.routers or plan.shifts_labels):
                raise MaingradError(
                    f"{name} needs a mixture of experts of one of transformers' decoder families, and finds "
                    "no such router in this model: leave it out"
                )
        if coefficient and len({router.experts for router in plan.routers.values()}) > 1:
            raise MaingradError(
                "router_aux_loss_coef averages over the layers, which here differ in their number of "
                "experts: leave it out"
            )
        if rate and not self.biases(plan):
            raise MaingradError(
                "router_bias_update_rate moves the routers' e_score_correction_bias or expert_bias, and this "
                "model has neither: use router_aux_loss_coef instead"
            )

    def weight(self, plan: ModelPlan, *, own_loss: bool) -> float:
        """What the engine multiplies the balancing loss by, in a batch that says nothing of it."""
        if self.router_aux_loss_coef is not None:
            return self.router_aux_loss_coef
        return 0.0 if own_loss else plan.auxiliary_coefficient * plan.outputs_router_logits

    def biases(self, plan: ModelPlan) -> dict[int, str]:
        """The names of those that move, by the router's number."""
        routers = enumerate(plan.routers.values()) if self.router_bias_update_rate else ()
        return {layer: router.bias for layer, router in routers if router.bias is not None}

    def check_export(self, *, adapters_alone: bool) -> None:
        if self.router_bias_update_rate and adapters_alone:
            raise MaingradError(
                "router_bias_update_rate changes the base model, which adapters alone do not hold: export "
                "the merged model, with merge_lora or merge_adapters"
            )

    def describe(self, plan: ModelPlan, *, own_loss: bool) -> dict[str, str]:
        rows = {}
        if weight := self.weight(plan, own_loss=own_loss):
            rows["balancing loss"] = f"added with a weight of {weight:g}"
        elif plan.auxiliary_coefficient and self.router_aux_loss_coef is None:
            state = "left to the loss_fn" if plan.outputs_router_logits else "off, as in transformers"
            rows["balancing loss"] = f"{state}; router_aux_loss_coef turns it on"
        if biases := self.biases(plan):
            rows["router bias"] = f"moves by {self.router_bias_update_rate:g} a step, in {len(biases)} layers"
        return rows


class Loads:
    """This rank's part of the sums. Loads are whole numbers in float64, so any order of adding is exact."""

    def __init__(self, model: nn.Module, plan: ModelPlan, options: Balancing, device: torch.device) -> None:
        self._model, self.options, self._biases = model, options, options.biases(plan)
        experts = [router.experts for router in plan.routers.values()] or [1]
        self.losses = Sum(device)
        """The balancing losses times their counts."""
        self.by_layer = torch.zeros(len(experts), max(experts), dtype=torch.float64, device=device)
        """Each expert's tokens."""
        self._experts = torch.tensor(experts, dtype=torch.float64, device=device)[:, None]
        moving = set(self._biases.values())
        self.parameters = {
            name: at for at, (name, _) in enumerate(model.named_parameters()) if name in moving
        }
        """The positions of the biases that are no buffers."""
        for buffer in map(model.get_buffer, moving - self.parameters.keys()):
            buffer.data = buffer.data.float()  # 16 bits would round the steps away

    def clear(self) -> None:
        self.losses.clear()
        self.by_layer.zero_()

    def with_biases(self, specs: Sequence[ParamSpec]) -> list[ParamSpec]:
        """A bias that is a parameter is held like a buffer: whole, untrained, and in FP32."""
        return [
            replace(spec, dtype=torch.float32, group=None, resident=True)
            if spec.name in self.parameters
            else spec
            for spec in specs
        ]

    @torch.no_grad()
    def finish(self, totals: torch.Tensor, stepped: torch.Tensor, store: Store) -> list[torch.Tensor]:
        """`totals` are all ranks' loss, then loads. Returns that loss, and the highest load over its mean."""
        loads = totals[1:].view_as(self.by_layer)
        tokens = loads.sum(1, keepdim=True)
        if self._biases:
            signs = (tokens - loads * self._experts).sign() * stepped
            changes = signs.float() * self.options.router_bias_update_rate
            for layer, name in self._biases.items():
                if (bias := self._held(name, store)) is not None:
                    bias += changes[layer, : bias.numel()]
        return [totals[0], (loads * self._experts / tokens.clamp(min=1)).max()]

    def _held(self, name: str, store: Store) -> torch.Tensor | None:
        if name not in self.parameters:
            return self._model.get_buffer(name)
        if (home := store.homes.get(self.parameters[name])) is None:  # on another pipeline stage
            return None
        bucket, slot = home
        return bucket.view(slot, slot.spec.shape)
