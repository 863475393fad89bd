"""The labels' log-probabilities with what trainers log beside them, from one sweep over the head."""

from collections.abc import Collection
from typing import Any

import torch

from maingrad.comm.autograd import Collective, apply
from maingrad.kernels.cross_entropy import head_log_probs
from maingrad.kernels.head import Head, Transform, in_blocks, sweep
from maingrad.kernels.triton_support import runs_triton

SCORES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def head_scores(
    hidden: torch.Tensor, head: Head, transform: Transform, targets: torch.Tensor, wanted: Collection[str]
) -> dict[str, torch.Tensor]:
    """The `wanted` of `SCORES`, in FP32 for each row of `hidden`. The first two have gradients."""
    if not set(wanted).intersection(SCORES[1:]):
        return {"log_probs": head_log_probs(hidden, head, transform, targets)}
    sums = hidden.new_empty(4, len(hidden), dtype=torch.float32)
    normalisers, columns = torch.empty_like(sums[0]), targets - head.first
    kernel: Any = moments
    if runs_triton(hidden.device):
        from maingrad.kernels.triton_cross_entropy import moments as kernel

    def observe(rows: slice, logits: torch.Tensor, normaliser: torch.Tensor, chosen: torch.Tensor) -> None:
        sums[:, rows], normalisers[rows] = (
            kernel(logits, columns[rows], normaliser, chosen, transform),
            normaliser,
        )

    log_probs = head_log_probs(hidden, head, transform, targets, observe)
    head.group.all_reduce(sums).wait()
    entropy = apply(_Entropy, hidden, head.weight, head.bias, head, transform, normalisers, sums[0])
    values = log_probs, entropy, sums[1].log(), sums[2] / head.vocabulary, (sums[3] == 0).float()
    return {name: value for name, value in zip(SCORES, values, strict=True) if name in {*wanted, SCORES[0]}}


def moments(
    logits: torch.Tensor,
    columns: torch.Tensor,
    normaliser: torch.Tensor,
    chosen: torch.Tensor,
    transform: Transform,
) -> torch.Tensor:
    """Four sums over these columns: of ``-p log p``, of p squared, of the logits, and of the target's rivals.

    Only whether there is a rival counts. Of equal logits the first is the highest, as in ``argmax``.
    """
    found = []
    for block, column, shift, target in in_blocks(logits, columns, normaliser[:, None], chosen):
        values = transform.of(block)
        total, top = values.sum(1), values.amax(1)
        beaten = top > target
        if len(level := (top == target).nonzero()[:, 0]):
            beaten[level] = values[level].argmax(1) < column[level]
        shares = values.sub_(shift).exp()
        found.append(torch.stack([-values.mul_(shares).sum(1), shares.square_().sum(1), total, beaten]))
    return torch.cat(found, 1)


class _Entropy(Collective):
    """Its value is known. Few losses use it, and only those pay for its sweep in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any
    ) -> torch.Tensor:
        ctx.head, ctx.transform, normaliser, entropy = rest
        ctx.save_for_backward(hidden, normaliser, entropy)
        result: torch.Tensor = entropy.clone()
        return result

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, normaliser, entropy), (scale, cap) = ctx.saved_tensors, ctx.transform

        def overwrite(rows: slice, logits: torch.Tensor) -> None:
            by_token = (one[rows, None] for one in (normaliser, entropy, upstream))
            for block, shift, mean, factor in in_blocks(logits, *by_token):
                values = ctx.transform.of(block)
                slope = scale if cap is None else scale * (cap - values.square() / cap)
                block.copy_(values.sub_(shift).exp().mul_(values.add_(mean)).mul_(-factor * slope))

        return *sweep(hidden, ctx.head, overwrite, ctx.needs_input_grad[:3]), *[None] * 4
