"""What a run optimises, under the names of TRL's DPO, KTO and distillation trainers. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from maingrad.data.options import RANKING
from maingrad.errors import MaingradError
from maingrad.options import NAME, NOT_NEGATIVE, option, require

PairLoss = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
    "sigmoid_norm",
    "udpo",
]
UnpairedLoss = Literal["kto", "apo_zero_unpaired"]
_SMOOTHED = ("robust", "exo_pair", "udpo")


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions:
    objective: Literal["sft", "dpo", "kto", "distill"] = option(
        "sft", "next-token prediction, preference pairs, answers with a label, or a teacher's distribution"
    )
    beta: float | None = option(
        None,
        "dpo, kto: a higher one keeps the model nearer to the reference (default: 0.1). "
        "distill: 0 is the forward KL, 1 the reverse (default: 1)",
        NOT_NEGATIVE,
    )
    loss_type: Sequence[PairLoss | UnpairedLoss] = option(
        (),
        "dpo adds up one or more (default: sigmoid); kto takes kto or apo_zero_unpaired",
        synonyms=dict.fromkeys(("nll", "chunked_nll", "none", "None", "false", "False", "no", "0", "-1")),
    )
    loss_weights: Sequence[float] = option((), "one for each loss_type (default: 1)", NOT_NEGATIVE)
    label_smoothing: float = option(
        0.0,
        f"the share of pairs that are the wrong way round, for loss_type {', '.join(_SMOOTHED)}",
        ("at least 0 and below 0.5", lambda value: 0 <= value < 0.5),
    )
    ld_alpha: float | None = option(
        None,
        "dpo: the weight of the tokens by which one answer is longer than the other",
        ("between 0 and 1", lambda value: 0 <= value <= 1),
    )
    desirable_weight: float = option(1.0, "kto: the weight of a desirable answer's loss", NOT_NEGATIVE)
    undesirable_weight: float = option(1.0, "kto: the weight of an undesirable answer's loss", NOT_NEGATIVE)
    ref_model_name_or_path: str | None = option(
        None,
        "dpo, kto: the reference (default: the model as it starts; with LoRA, its adapters off)",
        NAME,
        aliases=("ref_model",),
        path=True,
    )
    teacher_model_name_or_path: str | None = option(
        None, "distill: a model with the same vocabulary", NAME, aliases=("teacher_model",), path=True
    )
    teacher_model_revision: str = option("main", "the teacher's branch, tag or commit on the Hub", NAME)
    temperature: float = option(
        1.0, "distill: divides both models' logits", ("a positive number", lambda value: 0 < value < 1e6)
    )
    disable_dropout: bool | None = option(None, "train without dropout (default: under dpo and kto)")

    @property
    def ranks_answers(self) -> bool:
        return self.objective in RANKING

    @property
    def drops_out(self) -> bool:
        return not (self.ranks_answers if self.disable_dropout is None else self.disable_dropout)

    @property
    def effective_beta(self) -> float:
        return (0.1 if self.ranks_answers else 1.0) if self.beta is None else self.beta

    def weighted_losses(self) -> list[tuple[str, float]]:
        names = self.loss_type or ["sigmoid" if self.objective == "dpo" else "kto"]
        return list(zip(names, self.loss_weights or [1.0] * len(names), strict=True))

    def check_objective(self) -> None:
        objective = self.objective
        for names, objectives in {
            "beta": ("dpo", "kto", "distill"),
            "loss_type ref_model_name_or_path": RANKING,
            "loss_weights label_smoothing ld_alpha": ("dpo",),
            "desirable_weight undesirable_weight": ("kto",),
            "teacher_model_name_or_path teacher_model_revision temperature": ("distill",),
        }.items():
            require(self, names, objective in objectives, f"objective={' or '.join(objectives)}")
        allowed = get_args(PairLoss if objective == "dpo" else UnpairedLoss)
        if {*self.loss_type} - {*allowed} or (objective == "kto" and len(self.loss_type) > 1):
            given = " ".join(self.loss_type)
            raise MaingradError(
                f"objective={objective} has no loss_type {given}. It has: {', '.join(allowed)}"
            )
        if len(self.loss_weights) not in (0, len(self.loss_type) or 1):
            raise MaingradError(f"loss_weights needs one weight for each loss_type, not {self.loss_weights}")
        smoothed = not {*self.loss_type}.isdisjoint(_SMOOTHED)
        require(self, "label_smoothing", smoothed, f"loss_type={' or '.join(_SMOOTHED)}")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise MaingradError("loss_type=exo_pair needs a label_smoothing above 0, such as 0.001")
        if self.effective_beta > 1 and objective == "distill":
            raise MaingradError(f"beta must be between 0 and 1 for objective=distill, not {self.beta}")
        if self.beta == 0 and self.ranks_answers:
            raise MaingradError(f"beta must be a positive number for objective={objective}, such as 0.1")
