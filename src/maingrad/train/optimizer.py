"""The optimizers and the rate schedule that the arguments describe."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from maingrad.errors import MaingradError
from maingrad.train.arguments import TrainingArguments

# warmup_stable_decay holds the peak for this share of the steps after the warm-up.
_STABLE = 0.8
_FROM_ARGUMENTS = ("initial_lr", "weight_decay", "betas", "eps")


def build_optimizers(model: nn.Module, arguments: TrainingArguments, rate: float) -> list[Optimizer]:
    """AdamW, after Muon if that takes the hidden matrices."""
    ends = _ends(model) if arguments.optim == "muon" else None
    hidden: list[nn.Parameter] = []
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        # The shape alone would miss per-head norms (Cohere) and per-expert biases.
        norm = "norm" in type(model.get_submodule(owner)).__name__.lower()
        if not parameter.requires_grad:
            continue
        if parameter.ndim < 2 or norm or leaf.endswith("bias"):
            spared.append(parameter)
        elif ends is not None and parameter.ndim == 2 and id(parameter) not in ends:
            hidden.append(parameter)
        else:
            decayed.append(parameter)
    if not (hidden or decayed or spared):
        raise MaingradError("the model has no parameter that requires a gradient")
    if ends is not None and not hidden:
        raise MaingradError("optim=muon finds no hidden matrix in this model: use adamw")

    optimizers: list[Optimizer] = []
    decay = arguments.weight_decay
    if hidden:
        # Scaled so that one rate and one decay suit both optimizers.
        optimizers.append(torch.optim.Muon(hidden, rate, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))
    if groups := [{"params": p, "weight_decay": d} for p, d in ((decayed, decay), (spared, 0.0)) if p]:
        betas = (arguments.adam_beta1, arguments.adam_beta2)
        optimizers.append(torch.optim.AdamW(groups, rate, betas, arguments.adam_epsilon))
    return optimizers


def _ends(model: nn.Module) -> set[int]:
    """The weights of the embeddings, and of the last linear layer, which is the head."""
    modules = list(model.modules())
    ends: list[nn.Module] = [module for module in modules if isinstance(module, nn.Embedding)]
    ends += [module for module in modules if isinstance(module, nn.Linear)][-1:]
    return {id(parameter) for module in ends for parameter in module.parameters()}


class Schedule:
    """A scheduler for each optimizer. `total_steps` is asked late, for a checkpoint can change it."""

    def __init__(
        self, optimizers: list[Optimizer], arguments: TrainingArguments, total_steps: Callable[[], int]
    ) -> None:
        peak = float(optimizers[0].param_groups[0]["lr"])
        if arguments.min_learning_rate > peak:
            raise MaingradError(
                f"min_learning_rate={arguments.min_learning_rate:g} is above the learning rate of {peak:g}"
            )
        floor = arguments.min_learning_rate / peak if peak else 0.0

        def factor(step: int) -> float:
            return _factor(arguments, step, total_steps(), floor)

        self._factor = factor
        self.schedulers = [LambdaLR(optimizer, factor) for optimizer in optimizers]
        self._settings = [
            [{key: group[key] for key in _FROM_ARGUMENTS if key in group} for group in optimizer.param_groups]
            for optimizer in optimizers
        ]

    def apply(self) -> None:
        """Set this step's rate. The settings that a checkpoint brings must not hide changed arguments."""
        for scheduler, settings in zip(self.schedulers, self._settings, strict=True):
            scheduler.base_lrs = [one["initial_lr"] for one in settings]
            for group, one in zip(scheduler.optimizer.param_groups, settings, strict=True):
                group.update(one, lr=one["initial_lr"] * self._factor(scheduler.last_epoch))


def _factor(arguments: TrainingArguments, step: int, total: int, floor: float) -> float:
    warmup, kind = arguments.total_warmup_steps(total), arguments.lr_scheduler_type
    if step < warmup:
        return math.log(step + 1, max(2, warmup)) if arguments.warmup_type == "log" else step / warmup
    if kind == "constant":
        return 1.0
    if kind == "inverse_sqrt":
        scale = warmup or 10_000
        return max(floor, math.sqrt(scale / (step + scale - warmup)))
    done = (step - warmup) / max(1, (arguments.decay_steps or total) - warmup)
    if done >= 1:
        return floor
    if kind == "warmup_stable_decay":
        left = min(1.0, (1 - done) / (1 - _STABLE))
    elif kind.startswith("cosine"):
        left = (1 + math.cos(math.pi * (done * arguments.num_cycles % 1))) / 2
    else:
        left = (1 - done) ** arguments.power
    return floor + (1 - floor) * left
