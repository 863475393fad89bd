"""DPO, KTO and distillation from whole logits, as their papers write them. It shares no code with `train`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import softplus

from maingrad.train.objective_options import ObjectiveOptions

Logits = Callable[[Mapping[str, Any]], Tensor]
"""A model's, for a micro-batch."""


@dataclass
class PlainObjective:
    options: ObjectiveOptions
    frozen: Logits
    kl: float = 0.0
    pairs_per_token: float = 1.0

    @torch.no_grad()
    def begin(self, model: Logits, batches: Sequence[Any]) -> None:
        """Takes what the loss needs of the whole step."""
        if self.options.objective == "dpo":
            chosen = [batch["labels"].chunk(2)[0][:, 1:] for batch in batches]
            self.pairs_per_token = sum(map(len, chosen)) / sum(int(one.ne(-100).sum()) for one in chosen)
        elif self.options.objective == "kto" and "apo_zero_unpaired" not in self.options.loss_type:
            others = [batch["extras"]["mismatched"] for batch in batches]
            ratios = torch.cat([self._ratios(model(one), one).sum(1) for one in others])
            self.kl = max(float(ratios.mean()), 0.0)

    def loss(self, logits: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, int]:
        options, beta = self.options, self.options.effective_beta
        targets = batch["labels"][:, 1:].ne(-100)
        if options.objective == "distill":
            student, teacher = (
                (one[:, :-1][targets].float() / options.temperature).log_softmax(-1)
                for one in (logits, self.frozen(batch))
            )
            if beta in (0, 1):
                return _kl(student, teacher) if beta else _kl(teacher, student), len(student)
            mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
            return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture), len(student)
        ratios = self._ratios(logits, batch)
        if options.objective == "kto":
            values, good = sigmoid(beta * (ratios.sum(1) - self.kl)), batch["extras"]["desirable"]
            loss = options.desirable_weight * (1 - values[good]).sum()
            return loss + options.undesirable_weight * values[~good].sum(), len(values)
        lengths = targets.sum(1)
        if options.ld_alpha is not None:
            beyond = targets.cumsum(1) > torch.minimum(*lengths.chunk(2)).repeat(2)[:, None]
            ratios = torch.where(beyond, options.ld_alpha * ratios, ratios)
        sums = ratios.sum(1)
        (chosen, rejected), means = sums.chunk(2), (sums / lengths).chunk(2)
        losses = _pair_losses(chosen, rejected, means[0] - means[1], beta, options.label_smoothing)
        losses["sft"] = lambda: -self.pairs_per_token * _log_probs(logits, batch).chunk(2)[0]
        terms = [weight * losses[name]().sum() for name, weight in options.weighted_losses()]
        return torch.stack(terms).sum(), len(chosen)

    def _ratios(self, logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
        return _log_probs(logits, batch) - _log_probs(self.frozen(batch), batch)


def _log_probs(logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
    labels: Tensor = batch["labels"][:, 1:].to(logits.device)
    picked = logits[:, :-1].float().log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return picked * labels.ne(-100)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum()


def _pair_losses(
    w: Tensor, r: Tensor, mean: Tensor, beta: float, e: float
) -> dict[str, Callable[[], Tensor]]:
    """Of the chosen and the rejected log-ratios, and the difference of their means by token."""
    h, odds = beta * (w - r), e / (1 - e)
    p, q, mix = sigmoid(h), sigmoid(-h), sigmoid(h / 0.05)
    return {
        "sigmoid": lambda: softplus(-h),
        "sigmoid_norm": lambda: softplus(-beta * mean),
        "hinge": lambda: (1 - h).clamp(min=0),
        "ipo": lambda: (mean - 1 / (2 * beta)) ** 2,
        "exo_pair": lambda: -p * (softplus(-h) + math.log(1 - e)) - q * (softplus(h) + math.log(e)),
        "nca_pair": lambda: softplus(-beta * w) + softplus(beta * w) / 2 + softplus(beta * r) / 2,
        "robust": lambda: ((1 - e) * softplus(-h) - e * softplus(h)) / (1 - 2 * e),
        "bco_pair": lambda: softplus(-beta * w) + softplus(beta * r),
        "sppo_hard": lambda: (w - 0.5 / beta) ** 2 + (r + 0.5 / beta) ** 2,
        "apo_zero": lambda: 1 - sigmoid(beta * w) + sigmoid(beta * r),
        "apo_down": lambda: sigmoid(beta * w) + q,
        "discopop": lambda: (1 - mix) * softplus(-h) + mix * (-h).exp(),
        "udpo": lambda: -(p + odds * q).log() * (1 + odds**0.5) / (1 - odds**0.5),
    }
