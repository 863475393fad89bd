"""DPO and KTO, as functions of the tokens' log-probabilities under the model and under its reference."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from maingrad.data.collate import IGNORED
from maingrad.train.losses import Sums, TaskLoss, next_token
from maingrad.train.objective_options import ObjectiveOptions
from maingrad.train.reference import Reference

_DISCOPOP_TAU = 0.05
# What each micro-batch adds to the metrics. A side's own name counts its answers.
_SUMS = "chosen rejected rewards/chosen rewards/rejected logps/chosen logps/rejected wins kl"


def pair_losses(name: str, ratios: Tensor, lengths: Tensor, beta: float, flipped: float) -> Tensor:
    """Each pair's loss. `ratios` (log model / reference) and `lengths` have a row for each side."""
    chosen, rejected = (beta * (ratios / lengths if name in ("ipo", "sigmoid_norm") else ratios)).unbind()
    margin = chosen - rejected
    right, wrong = logsigmoid(margin), logsigmoid(-margin)
    match name:
        case "hinge":
            return (1 - margin).relu()
        case "ipo":
            return ((margin - 0.5) / beta).square()
        case "exo_pair":
            return right.exp() * (right - math.log1p(-flipped)) + wrong.exp() * (wrong - math.log(flipped))
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "robust":
            return (flipped * wrong - (1 - flipped) * right) / (1 - 2 * flipped)
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5).square() + (rejected + 0.5).square()) / beta**2
        case "apo_zero":
            return (-chosen).sigmoid() + rejected.sigmoid()
        case "apo_down":
            return chosen.sigmoid() + (-margin).sigmoid()
        case "discopop":
            return torch.lerp(-right, (-margin).exp(), (margin / _DISCOPOP_TAU).sigmoid())
        case "udpo" if flipped:
            root = math.sqrt(flipped / (1 - flipped))
            return torch.logaddexp(right, wrong + 2 * math.log(root)) * (root + 1) / (root - 1)
    return -right


def _addable(values: Tensor) -> Tensor:
    """On a grid where float64 sums are exact, so that they have the same bits in any order."""
    return (values * 2**26).round() / 2**26


class PreferenceLoss(TaskLoss):
    """What depends on more than one sample is taken over the whole step, or over the whole evaluation set:
    KTO's KL term, and the tokens that the `sft` loss is a mean over. So no layout changes it.
    """

    def __init__(self, options: ObjectiveOptions, reference: Reference) -> None:
        super().__init__(next_token, None, causal=True)
        self.token_loss_fn = self._pairs if options.objective == "dpo" else self._labelled
        self._options, self._reference = options, reference
        self._beta, self._losses = options.effective_beta, options.weighted_losses()
        self._totals: dict[bool, Tensor] = {}
        """On the device, for the evaluation and for training."""

    def metric_names(self) -> list[str]:
        sums: Sums = dict.fromkeys(_SUMS.split(), 1.0)
        return ["loss", *self.means(sums), "count"]

    def prepare(self, calls: Iterable[list[Any]]) -> Iterator[list[Any]]:
        calls, reference = list(calls), self._reference
        shared = self._count(calls) | {"kl": self._kl(calls)}
        for call in calls:
            inputs = [{key: value for key, value in batch.items() if key != "extras"} for batch in call]
            for batch, given, values in zip(inputs, call, reference.log_probs(inputs), strict=True):
                own = {"reference": values, "targets": batch["labels"][:, 1:] != IGNORED}
                batch["extras"] = shared | own | {"desirable": given.get("extras", {}).get("desirable")}
            yield inputs

    def _count(self, calls: list[list[Any]]) -> dict[str, Any]:
        rows = [(batch["labels"][:, 1:] != IGNORED).sum(1).cpu() for call in calls for batch in call]
        own = [sum(int(one.sum()) for one in rows), sum(int(one[: len(one) // 2].sum()) for one in rows)]
        counts = torch.tensor([*own, sum(map(len, rows))], dtype=torch.float64, device="cpu")
        self._reference.world.host.all_reduce(counts).wait()
        tokens, chosen, answers = counts.tolist()
        self.tokens = round(tokens / self._reference.copies)
        return {"pairs_per_token": answers / 2 / (chosen or 1)}

    def _kl(self, calls: list[list[Any]]) -> Tensor | float:
        """The mean log-ratio of the mismatched answers. It stays on the device."""
        if self._losses[0][0] != "kto":
            return 0.0
        reference, world = self._reference, self._reference.world
        sums = torch.zeros(2, dtype=torch.float64, device=world.device)
        for call in calls:
            batches = [batch["extras"]["mismatched"] for batch in call]
            for own, base in zip(
                reference.trained.log_probs(batches), reference.log_probs(batches), strict=True
            ):
                sums[0] += _addable((own - base).sum(dtype=torch.float64))
                sums[1] += len(own)
        world.group(world.everyone, "objective").all_reduce(sums).wait()
        return (sums[0] / sums[1]).clamp(min=0).float()

    def _pairs(self, log_probs: Tensor, extras: dict[str, Any]) -> tuple[Tensor, int]:
        options, pairs = self._options, len(log_probs) // 2
        own, base, targets = (
            one.unflatten(0, (2, pairs)) for one in (log_probs, extras["reference"], extras["targets"])
        )
        lengths, likelihood = targets.sum(2), own[0].sum()
        if options.ld_alpha is not None:
            weights = torch.where(targets.cumsum(2) > lengths.amin(0)[:, None], options.ld_alpha, 1.0)
            own, base = own * weights, base * weights
        # Token by token, because the two sums are large and nearly equal.
        ratios, loss = (own - base).sum(2), own.new_zeros(())
        for name, weight in self._losses:
            if name == "sft":
                loss = loss - weight * extras["pairs_per_token"] * likelihood
            else:
                loss = (
                    loss
                    + weight * pair_losses(name, ratios, lengths, self._beta, options.label_smoothing).sum()
                )
        chosen = torch.arange(2 * pairs, device=own.device) < pairs
        self._add(extras, chosen, ratios.flatten(), own.sum(2).flatten(), (ratios[0] > ratios[1]).sum())
        return loss, pairs

    def _labelled(self, log_probs: Tensor, extras: dict[str, Any]) -> tuple[Tensor, int]:
        options, desirable = self._options, extras["desirable"]
        ratios = (log_probs - extras["reference"]).sum(1)
        gains = self._beta * (ratios - extras["kl"])
        losses = torch.where(
            desirable,
            options.desirable_weight * (-gains).sigmoid(),
            options.undesirable_weight * gains.sigmoid(),
        )
        self._add(extras, desirable, ratios, log_probs.sum(1), ratios.new_zeros(()))
        return losses.sum(), len(losses)

    @torch.no_grad()
    def _add(
        self, extras: dict[str, Any], chosen: Tensor, ratios: Tensor, logps: Tensor, wins: Tensor
    ) -> None:
        values = torch.stack([torch.ones_like(ratios), self._beta * ratios, logps])
        by_side = (values[:, None] * torch.stack([chosen, ~chosen])).sum(2, dtype=torch.float64)
        rest = torch.stack([wins.double(), by_side[0].sum() * extras["kl"]])
        training = self.sums is None
        self._totals[training] = _addable(torch.cat([by_side.flatten(), rest])) + self._totals.get(
            training, 0
        )

    def take(self) -> Sums:
        totals = self._totals.pop(self.sums is None, None)
        if totals is None:  # an earlier stage of a pipeline, or a replica without a micro-batch
            return {}
        strategy = self._reference.trained.strategy
        return {
            name: value / (strategy.tp * strategy.cp)
            for name, value in zip(_SUMS.split(), totals.tolist(), strict=True)
        }

    def means(self, sums: Sums) -> dict[str, float]:
        sides = [side for side in ("chosen", "rejected") if sums.get(side)]
        means = {
            f"{of}/{side}": sums[f"{of}/{side}"] / sums[side] for of in ("rewards", "logps") for side in sides
        }
        if len(sides) == 2:
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        if sides and self._options.objective == "dpo":
            means["rewards/accuracies"] = sums["wins"] / sums["chosen"]
        elif sides:
            means["kl"] = sums["kl"] / (sums["chosen"] + sums["rejected"])
        return means
