"""``torch.optim.Muon``'s update for each matrix of a stack, such as a layer's experts, as batched GEMMs."""

import math
from typing import Any

import torch

# Bounds the temporaries, which take about 10 bytes for each element.
_ELEMENTS = 2**26


@torch.no_grad()
def step_stacks(optimizer: torch.optim.Optimizer) -> None:
    """Updates the 3-D parameters and takes their gradients away, so that torch's own step skips them."""
    for group in optimizer.param_groups:
        for stack in group["params"]:
            if stack.grad is None or stack.dim() != 3:
                continue
            state = optimizer.state[stack]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(stack.grad)
            count = max(_ELEMENTS // stack[0].numel(), 1)
            tensors = stack, stack.grad, state["momentum_buffer"]
            for parts in zip(*(tensor.split(count) for tensor in tensors), strict=True):
                _update(group, *parts)
            stack.grad = None


def _update(group: dict[str, Any], stack: torch.Tensor, grad: torch.Tensor, momentum: torch.Tensor) -> None:
    rate, (_, rows, columns) = float(group["lr"]), stack.shape
    momentum.lerp_(grad, 1 - group["momentum"])
    update = (grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum).bfloat16()
    update = _orthogonalised(update.mT, group).mT if rows > columns else _orthogonalised(update, group)
    ratios = {
        "original": math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
    }
    stack.mul_(1 - rate * group["weight_decay"])
    stack.add_(update, alpha=-rate * ratios[group["adjust_lr_fn"] or "original"])


def _orthogonalised(wide: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """The Newton-Schulz iteration."""
    a, b, c = group["ns_coefficients"]
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide
