"""The optimizer and the rate schedule that the arguments describe."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from maingrad.train.arguments import TrainingArguments


def build_optimizer(model: nn.Module, arguments: TrainingArguments, *, pretrained: bool) -> torch.optim.AdamW:
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        # The shape alone would miss per-head norms (Cohere) and per-expert biases.
        norm = "norm" in type(model.get_submodule(owner)).__name__.lower()
        (spared if parameter.ndim < 2 or norm or leaf.endswith("bias") else decayed).append(parameter)
    groups = [(decayed, arguments.weight_decay), (spared, 0.0)]
    usual_rate = 5e-5 if pretrained else 1e-3
    return torch.optim.AdamW(
        [{"params": parameters, "weight_decay": decay} for parameters, decay in groups if parameters],
        lr=usual_rate if arguments.learning_rate is None else arguments.learning_rate,
        betas=(arguments.adam_beta1, arguments.adam_beta2),
        eps=arguments.adam_epsilon,
    )


def build_scheduler(
    optimizer: torch.optim.Optimizer, arguments: TrainingArguments, steps: int
) -> LRScheduler:
    # transformers' own "constant" ignores the warm-up.
    kind = {"constant": "constant_with_warmup"}.get(arguments.lr_scheduler_type, arguments.lr_scheduler_type)
    scheduler: LRScheduler = get_scheduler(kind, optimizer, arguments.total_warmup_steps(steps), steps)
    return scheduler
