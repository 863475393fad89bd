"""The default loss for each kind of Hugging Face head, and the metrics that are computed with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from maingrad.data.collate import IGNORED
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_transformers_model
from maingrad.loss.objective import LossFunction, TokenLoss
from maingrad.train.model import without_adapters

MetricsFn = Callable[[Any, Any], Mapping[str, Any]]
Sums = dict[str | None, float]

_LABELLING = ("Classification", "ForMaskedLM", "ForMultipleChoice")


@dataclass(eq=False)
class TaskLoss:
    """The engine's `loss_fn`, which during an evaluation also sums the metrics."""

    loss_fn: LossFunction
    compute_metrics: MetricsFn | None
    causal: bool = False
    perplexity: bool = False
    sums: Sums | None = None
    """Set during an evaluation: each metric's sum by its name, and the count under None."""
    token_loss_fn: TokenLoss | None = None
    """The engine's, for an objective that scores the next tokens in another way."""
    tokens: int | None = None
    """The targets in the last step that was prepared, if the loss counts something else."""

    def for_engine(self) -> LossFunction | None:
        """None selects the engine's fused next-token loss, which has no whole logits for a metric."""
        return None if self.predicts_tokens and self.compute_metrics is None else self

    @property
    def predicts_tokens(self) -> bool:
        """Whether it is the engine's default loss, even if it runs as a `loss_fn`."""
        return self.loss_fn is next_token

    def __call__(self, output: Any, labels: Any) -> tuple[torch.Tensor, Any]:
        loss, count = self.loss_fn(output, labels)
        if self.sums is not None and self.compute_metrics is not None:
            for name, value in [(None, count), *self.compute_metrics(output, labels).items()]:
                self.sums[name] = self.sums.get(name, 0.0) + float(value)
        return loss, count

    def prepare(self, calls: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """Adds what the loss needs to the micro-batches of one step, or of one evaluation set. Collective."""
        return iter(calls)

    def take(self) -> Sums:
        """This rank's sums: of the evaluation that is running, else of the steps since the last call."""
        return self.sums or {}

    def means(self, sums: Sums) -> dict[str, float]:
        """Ranks that see the same output add the same to a metric and to the count, which cancels."""
        count = sums.get(None)
        return {name: value / count for name, value in sums.items() if name is not None} if count else {}

    def metric_names(self) -> list[str] | None:
        """The metrics of an evaluation, or None if only running the user's function can tell."""
        if self.compute_metrics not in (None, _accuracy):
            return None
        more = ["perplexity"] * self.perplexity + ["accuracy"] * (self.compute_metrics is _accuracy)
        return ["loss", *more, "count"]


def choose_loss(model: Any, loss_fn: LossFunction | None, compute_metrics: MetricsFn | None) -> TaskLoss:
    """The user's loss, else the one that a Hugging Face model would compute for itself."""
    core = without_adapters(model)
    known = is_transformers_model(core)
    causal = known and core.can_generate() and not core.config.is_encoder_decoder
    if loss_fn is not None:
        return TaskLoss(loss_fn, compute_metrics, causal)
    if causal or not known:
        return TaskLoss(next_token, compute_metrics, causal=True, perplexity=True)

    names = [kind.__name__ for kind in type(core).__mro__]
    problem = getattr(core.config, "problem_type", None)
    whole = any(name.endswith(("SequenceClassification", "ImageClassification")) for name in names)
    if whole and (problem == "regression" or (problem is None and core.config.num_labels == 1)):
        return TaskLoss(_squared_error, compute_metrics)
    if whole and problem == "multi_label_classification":
        return TaskLoss(_binary_cross_entropy, compute_metrics)
    if core.can_generate() or any(name.endswith(_LABELLING) for name in names):
        language = core.can_generate() or any(name.endswith("ForMaskedLM") for name in names)
        return TaskLoss(_cross_entropy, compute_metrics or _accuracy, perplexity=language)
    raise MaingradError(
        f"there is no default loss for {names[0]}. Pass loss_fn(output, labels) -> (sum of losses, count)"
    )


def _logits(output: Any) -> torch.Tensor:
    logits: torch.Tensor = output if torch.is_tensor(output) else output["logits"]
    return logits.float()


def _cross_entropy(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _logits(output)
    if labels.is_floating_point() or labels.numel() != logits[..., 0].numel():
        raise MaingradError(
            f"logits of shape {list(logits.shape)} need one whole number each, but the labels are "
            f"{labels.dtype} of shape {list(labels.shape)}. Set the config's problem_type, or pass loss_fn"
        )
    loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
    return loss, (labels != IGNORED).sum()


def next_token(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _cross_entropy(output, functional.pad(labels[..., 1:], (0, 1), value=IGNORED))


def _squared_error(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
    return (_logits(output).flatten() - labels.flatten()).square().sum(), labels.numel()


def _binary_cross_entropy(output: Any, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
    loss = functional.binary_cross_entropy_with_logits(_logits(output), labels.float(), reduction="sum")
    return loss, labels.numel()


def _accuracy(output: Any, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"accuracy": (_logits(output).argmax(-1).flatten() == labels.flatten()).sum()}
