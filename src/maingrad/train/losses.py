"""The loss of a model that is not a causal language model, and the user's metrics beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from maingrad.data.collate import IGNORED
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_transformers_model
from maingrad.train.model import without_adapters

LossFn = Callable[[Any, Any], tuple[torch.Tensor, Any]]
MetricsFn = Callable[[Any, Any], Mapping[str, Any]]

_LABELLING = ("Classification", "ForMaskedLM", "ForMultipleChoice")


class Scorer:
    """The engine's `loss_fn`. While `sums` is not None, it also adds up the metrics of what it sees."""

    def __init__(self, loss_fn: LossFn, compute_metrics: MetricsFn | None) -> None:
        self._loss_fn, self._compute_metrics = loss_fn, compute_metrics
        self.sums: dict[str | None, float] | None = None

    def __call__(self, output: Any, labels: Any) -> tuple[torch.Tensor, Any]:
        loss, count = self._loss_fn(output, labels)
        if self.sums is not None and self._compute_metrics is not None:
            for name, value in [(None, count), *self._compute_metrics(output, labels).items()]:
                self.sums[name] = self.sums.get(name, 0.0) + float(value)
        return loss, count

    @property
    def names(self) -> list[str] | None:
        """Of its metrics, or None if only running the user's function can tell."""
        if self._compute_metrics is None:
            return []
        return ["accuracy"] if self._compute_metrics is _accuracy else None

    @staticmethod
    def means(totals: dict[str | None, float]) -> dict[str, float]:
        """Ranks that see the same output add the same to a metric and to the count, which cancels."""
        count = totals.get(None, 0)
        return {name: value / count for name, value in totals.items() if name is not None and count}


@dataclass(frozen=True)
class TaskLoss:
    scorer: Scorer | None
    """None leaves the engine its own, fused next-token loss."""
    causal: bool
    perplexity: bool


def choose_objective(model: Any, loss_fn: LossFn | None, compute_metrics: MetricsFn | None) -> TaskLoss:
    """The user's loss, else the one that a Hugging Face model would compute for itself."""
    core = without_adapters(model)
    known = is_transformers_model(core)
    causal = known and core.can_generate() and not core.config.is_encoder_decoder
    if loss_fn is not None:
        return TaskLoss(Scorer(loss_fn, compute_metrics), causal, perplexity=False)
    if causal or not known:
        scorer = Scorer(_next_token, compute_metrics) if compute_metrics else None
        return TaskLoss(scorer, causal=True, perplexity=True)

    names = [kind.__name__ for kind in type(core).__mro__]
    problem = getattr(core.config, "problem_type", None)
    whole = any(name.endswith(("SequenceClassification", "ImageClassification")) for name in names)
    if whole and (problem == "regression" or (problem is None and core.config.num_labels == 1)):
        return TaskLoss(Scorer(_squared_error, compute_metrics), causal=False, perplexity=False)
    if whole and problem == "multi_label_classification":
        return TaskLoss(Scorer(_each_label, compute_metrics), causal=False, perplexity=False)
    if core.can_generate() or any(name.endswith(_LABELLING) for name in names):
        language = core.can_generate() or any(name.endswith("ForMaskedLM") for name in names)
        return TaskLoss(Scorer(_one_label, compute_metrics or _accuracy), causal=False, perplexity=language)
    raise MaingradError(
        f"there is no default loss for {names[0]}. Pass loss_fn(output, labels) -> (sum of losses, count)"
    )


def _logits(output: Any) -> torch.Tensor:
    logits: torch.Tensor = output if torch.is_tensor(output) else output["logits"]
    return logits.float()


def _one_label(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _logits(output)
    if labels.is_floating_point() or labels.numel() != logits[..., 0].numel():
        raise MaingradError(
            f"logits of shape {list(logits.shape)} need one whole number each, but the labels are "
            f"{labels.dtype} of shape {list(labels.shape)}. Set the config's problem_type, or pass loss_fn"
        )
    loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
    return loss, (labels != IGNORED).sum()


def _next_token(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _one_label(output, functional.pad(labels[..., 1:], (0, 1), value=IGNORED))


def _squared_error(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
    return (_logits(output).flatten() - labels.flatten()).square().sum(), labels.numel()


def _each_label(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
    loss = functional.binary_cross_entropy_with_logits(_logits(output), labels.float(), reduction="sum")
    return loss, labels.numel()


def _accuracy(output: Any, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"accuracy": (_logits(output).argmax(-1).flatten() == labels.flatten()).sum()}
