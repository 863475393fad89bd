"""Everything that a run needs, made and checked before any weight is loaded or any file written."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from maingrad.checkpoint.adapters import Adapters
from maingrad.data.cache import Cache
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_peft_model
from maingrad.optim.groups import as_list, check_optimizers
from maingrad.train.arguments import EvaluationOptions, OptimizerOptions, ScheduleOptions, TrainingArguments
from maingrad.train.datasets import Collate, DataPreparer
from maingrad.train.lora import add_adapters
from maingrad.train.losses import LossFn, MetricsFn, choose_objective
from maingrad.train.model import load_model, load_tokenizer, usual_micro_batch
from maingrad.train.optimizer import Schedule, build_optimizers
from maingrad.train.throughput import FlopCounter


def _check_cache_folder(arguments: TrainingArguments) -> None:
    # Tokenising comes first, and the run would then find its folder in use.
    cache = Cache(arguments).folder
    if Path(os.path.realpath(cache)).is_relative_to(os.path.realpath(arguments.output_dir)):
        raise MaingradError(
            f"the token cache, {cache}, is inside output_dir {arguments.output_dir}, which may hold only "
            "what the run exports and saves. Name a folder outside it with --data_cache_dir"
        )


class Job:
    """What the user passed, and for the rest what the arguments describe."""

    def __init__(
        self,
        arguments: TrainingArguments,
        model: nn.Module | None,
        *,
        model_name: str | None,
        tokenizer: Any,
        train_dataset: Any,
        eval_dataset: Any,
        collate: Collate | None,
        loss_fn: LossFn | None,
        compute_metrics: MetricsFn | None,
        progress: bool,
        few_shapes: bool,
    ) -> None:
        if arguments.data_cache_dir or train_dataset is None:
            _check_cache_folder(arguments)
        self._arguments, self._model_name, self.tokenizer = arguments, model_name, tokenizer
        self.usual_micro_batch = usual_micro_batch(arguments, model)
        self.model, self.weights = self._model(model)
        name = self.weights or arguments.model_name_or_path or getattr(self.model, "name_or_path", None)
        loaded = model is not None and name and not any(p.is_meta for p in model.parameters())
        self.pretrained = bool(self.weights or loaded)
        kind = "small Llama" if model is None else type(model).__name__

        self.objective = choose_objective(self.model, loss_fn, compute_metrics)
        self.preparer = DataPreparer(
            arguments,
            self.model,
            self._need_tokenizer,
            collate,
            causal=self.objective.causal,
            progress=progress and not arguments.disable_tqdm,
            few_shapes=few_shapes,
        )
        if arguments.tokenizer_name_or_path:
            self._need_tokenizer()
        self.data = self.preparer.prepare(train_dataset, eval_dataset, getattr(tokenizer, "pad_token_id", 0))
        evaluates = self.data.evaluation is not None
        arguments.require(EvaluationOptions, evaluates, "eval_data or eval_fraction")

        if arguments.lora_rank:
            self.model = add_adapters(self.model, arguments)
        arguments.require("merge_lora", is_peft_model(self.model), "lora_rank")
        # Adapters alone would be useless: their base, made here from the seed, is stored nowhere.
        self.merges = arguments.merge_lora or bool(arguments.lora_rank and model is None and not self.weights)
        if self.merges:
            Adapters(self.model).check_mergeable()
        self.flops = FlopCounter(self.model, causal=self.objective.causal)

        total = sum(p.numel() for p in self.model.parameters())
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        origin = "pretrained" if self.pretrained else "from scratch"
        self.rows = {
            "model": f"{name or kind}, {origin}, {total:,} parameters"
            + f", {trained:,} of them trained" * (trained < total)
        }
        if self.tokenizer is not None and hasattr(self.tokenizer, "vocab_size"):
            self.rows["tokenizer"] = (
                f"{self.tokenizer.name_or_path or 'bytes'}, {len(self.tokenizer):,} tokens"
            )
        if is_peft_model(self.model):
            self.rows["export"] = "the model, with its adapters merged in" if self.merges else "the adapters"
        self.rows |= self.data.rows

    def _model(self, given: nn.Module | None) -> tuple[nn.Module, str | None]:
        arguments = self._arguments
        if given is None:
            return load_model(arguments, arguments.max_length)
        if not isinstance(given, nn.Module):
            raise MaingradError(
                f"model must be a torch.nn.Module, not a {type(given).__name__}. "
                "A name goes into TrainingArguments(model_name_or_path=...)"
            )
        empty = any(parameter.is_meta for parameter in given.parameters())
        remedy = "no model, or one on the meta device, but this one has its weights"
        arguments.require("model_name_or_path from_scratch", empty, remedy)
        return given, None if arguments.from_scratch else arguments.model_name_or_path

    def _need_tokenizer(self) -> Any:
        if self.tokenizer is None:
            self.tokenizer = load_tokenizer(
                self._arguments, self.model, pretrained=self.pretrained, model_name=self._model_name
            )
        return self.tokenizer

    def add_optimizers(self, optimizer: Any, scheduler: Any, total_steps: Callable[[], int]) -> None:
        arguments = self._arguments
        self.optimizers: list[Optimizer] = as_list(optimizer)
        self.schedulers: list[Any] = as_list(scheduler)
        if optimizer is not None:
            remedy = "an optimizer that the Trainer builds, but one was passed"
            arguments.require(OptimizerOptions, False, remedy)
            arguments.require(
                "lora_rank", False, remedy + ". Pass a PEFT model, and an optimizer made for it"
            )
            check_optimizers(self.optimizers)
        else:
            usual = 2e-4 if is_peft_model(self.model) else 5e-5 if self.pretrained else 1e-3
            rate = usual if arguments.learning_rate is None else arguments.learning_rate
            self.optimizers = build_optimizers(self.model, arguments, rate)
        self._schedule = None
        if scheduler is not None:
            arguments.require(
                ScheduleOptions, False, "a schedule that the Trainer builds, but one was passed"
            )
        else:
            self._schedule = Schedule(self.optimizers, arguments, total_steps)
            self.schedulers = self._schedule.schedulers

    def set_rates(self) -> None:
        """Once the length of the run is known, and a checkpoint is loaded."""
        if self._schedule is not None:
            self._schedule.apply()

    def describe_rate(self, total_steps: int) -> str:
        group, arguments = self.optimizers[0].param_groups[0], self._arguments
        rate = f"{float(group.get('initial_lr', group['lr'])):g}"
        if self._schedule is None:
            return f"{rate}, by {type(self.schedulers[0]).__name__}" if self.schedulers else rate
        warmup = arguments.total_warmup_steps(total_steps)
        return f"{rate}, {arguments.lr_scheduler_type} after {warmup} warm-up step(s)"
