"""The optimizers and the rate schedule that the arguments describe."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from maingrad.errors import MaingradError
from maingrad.hf.experts import find_experts
from maingrad.hf.model_info import is_peft_model
from maingrad.optim.groups import as_list, check_optimizers
from maingrad.train.arguments import OptimizerOptions, ScheduleOptions, TrainingArguments
from maingrad.train.resumed import saved_optimizers

# warmup_stable_decay holds the peak for this share of the steps after the warm-up.
_STABLE = 0.8
_FROM_ARGUMENTS = ("initial_lr", "weight_decay", "betas", "eps")


def choose_optimizers(
    model: nn.Module, arguments: TrainingArguments, given: Any, *, pretrained: bool
) -> list[Optimizer]:
    """Those that the user has `given`, or else new ones."""
    if given is None:
        whole, adapters = (5e-5, 2e-4) if arguments.objective == "sft" else (1e-6, 1e-5)
        usual = adapters if is_peft_model(model) else whole if pretrained else 1e-3
        return build_optimizers(model, arguments, usual)
    remedy = "an optimizer that the Trainer builds, but one was passed"
    arguments.require(OptimizerOptions, False, remedy)
    arguments.require("lora_rank", False, remedy + ". Pass a PEFT model, and an optimizer made for it")
    check_optimizers(optimizers := as_list(given))
    return optimizers


def build_optimizers(model: nn.Module, arguments: TrainingArguments, usual_rate: float) -> list[Optimizer]:
    """AdamW, preceded by Muon for the hidden matrices if the arguments ask for it."""
    rate = usual_rate if arguments.learning_rate is None else arguments.learning_rate
    not_hidden = _embeddings_and_head(model) if arguments.optim == "muon" else None
    stacked = _stacked_experts(model, arguments) if arguments.optim == "muon" else set()
    hidden: list[nn.Parameter] = []
    stacks: list[nn.Parameter] = []
    decayed: list[nn.Parameter] = []
    undecayed: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        # The shape alone would miss per-head norms (Cohere) and per-expert biases.
        norm = "norm" in type(model.get_submodule(owner)).__name__.lower()
        if not parameter.requires_grad:
            continue
        if parameter.ndim < 2 or norm or leaf.endswith("bias"):
            undecayed.append(parameter)
        elif name in stacked:
            stacks.append(parameter)
        elif not_hidden is not None and parameter.ndim == 2 and id(parameter) not in not_hidden:
            hidden.append(parameter)
        else:
            decayed.append(parameter)
    if not (hidden or stacks or decayed or undecayed):
        raise MaingradError("the model has no parameter that requires a gradient")
    if not_hidden is not None and not (hidden or stacks):
        raise MaingradError("optim=muon finds no hidden matrix in this model: use adamw")

    optimizers: list[Optimizer] = []
    decay = arguments.weight_decay
    if hidden or stacks:
        # Scaled so that one rate and one decay suit both optimizers.
        muon = torch.optim.Muon(
            [{"params": hidden}], rate, weight_decay=decay, adjust_lr_fn="match_rms_adamw"
        )
        if stacks:  # which its constructor refuses
            muon.add_param_group({"params": stacks})
        optimizers.append(muon)
    if groups := [{"params": p, "weight_decay": d} for p, d in ((decayed, decay), (undecayed, 0.0)) if p]:
        betas = (arguments.adam_beta1, arguments.adam_beta2)
        optimizers.append(torch.optim.AdamW(groups, rate, betas, arguments.adam_epsilon))
    return optimizers


def _stacked_experts(model: nn.Module, arguments: TrainingArguments) -> set[str]:
    """The names of their weights, but for those that a resumed run has under AdamW."""
    experts = find_experts(model)
    saved = saved_optimizers(arguments) if experts else {}
    names = (f"{name}.{key}" for name, form in experts.items() for key in (form.first, "down_proj"))
    return {name for name in names if saved.get(name) != "AdamW"}


def _embeddings_and_head(model: nn.Module) -> set[int]:
    """The ids of their parameters. The last linear layer is taken for the head."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return {id(parameter) for module in (*embeddings, *linear[-1:]) for parameter in module.parameters()}


class Schedule:
    """The schedulers that the user has `given`, or else one for each optimizer.

    `total_steps` is a function, because a checkpoint can change the number.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        arguments: TrainingArguments,
        total_steps: Callable[[], int],
        given: Any = None,
    ) -> None:
        self._optimizer, self._arguments, self._total_steps = optimizers[0], arguments, total_steps
        self.schedulers, self._built = as_list(given), given is None
        arguments.require(
            ScheduleOptions, self._built, "a schedule that the Trainer builds, but one was passed"
        )
        peak = float(optimizers[0].param_groups[0]["lr"])
        if arguments.min_learning_rate > peak:
            raise MaingradError(
                f"min_learning_rate={arguments.min_learning_rate:g} is above the learning rate of {peak:g}"
            )
        floor = arguments.min_learning_rate / peak if peak else 0.0
        self._factor: Callable[[int], float] = lambda step: _factor(arguments, step, total_steps(), floor)
        if self._built:
            self.schedulers = [LambdaLR(optimizer, self._factor) for optimizer in optimizers]
        self._settings = [
            [{key: group[key] for key in _FROM_ARGUMENTS if key in group} for group in optimizer.param_groups]
            for optimizer in optimizers
        ]

    def apply(self) -> None:
        """Sets this step's rate. The settings that a checkpoint brings must not hide changed arguments."""
        if not self._built:
            return
        for scheduler, settings in zip(self.schedulers, self._settings, strict=True):
            scheduler.base_lrs = [one["initial_lr"] for one in settings]
            for group, one in zip(scheduler.optimizer.param_groups, settings, strict=True):
                group.update(one, lr=one["initial_lr"] * self._factor(scheduler.last_epoch))

    def describe(self) -> str:
        group = self._optimizer.param_groups[0]
        rate = f"{float(group.get('initial_lr', group['lr'])):g}"
        if not self._built:
            return f"{rate}, by {type(self.schedulers[0]).__name__}" if self.schedulers else rate
        warmup = self._arguments.total_warmup_steps(self._total_steps())
        return f"{rate}, {self._arguments.lr_scheduler_type} after {warmup} warm-up step(s)"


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
