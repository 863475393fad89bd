"""Trainer: puts a job on an engine, and runs it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer

from maingrad.comm.world import join
from maingrad.data import eval_batches
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.plan.mesh import Mesh
from maingrad.runtime.replicas import agree
from maingrad.strategy import Strategy
from maingrad.train.arguments import TrainingArguments
from maingrad.train.callbacks import Callback, Control, TrainerState
from maingrad.train.datasets import Collate
from maingrad.train.evaluation import evaluate
from maingrad.train.job import Job
from maingrad.train.loggers import build_loggers
from maingrad.train.loop import Loop
from maingrad.train.losses import LossFn, MetricsFn
from maingrad.train.metrics import Step
from maingrad.train.model import pin_model_name, pin_names, save_companions
from maingrad.train.output import writing
from maingrad.train.watch import Watch
from maingrad.transforms.compile import compiles

# The arguments that decide which samples a step has, and when the ranks meet.
_SAME_ON_ALL_RANKS = """seed shuffle dataloader_drop_last per_device_train_batch_size
    gradient_accumulation_steps global_batch_size per_device_eval_batch_size max_steps num_train_epochs
    logging_steps eval_steps save_steps metric_for_best_model greater_is_better load_best_model_at_end
    early_stopping_patience early_stopping_threshold"""


class Trainer:
    """Trains a model on any layout, with evaluation, checkpoints and logs. Every rank makes one.

    What is not passed comes from `args`, so ``Trainer(args=args).train()`` is `maingrad train`.

    Args:
        model: any module, a PEFT model too. One on the meta device reads `args.model_name_or_path`.
        train_dataset, eval_dataset: map-style data sets, torch's or Hugging Face's, the same on every rank.
            For a causal language model they may hold text or conversations, which are then tokenised.
        data_collator: makes a micro-batch of a list of samples. The default pads on the right.
        tokenizer: tokenises text, and is exported with the model.
        optimizer, scheduler: the user's own, one or a list of each.
        loss_fn: ``loss_fn(output, labels)`` returns ``(loss_sum, count)``. The default is the usual loss of
            a Hugging Face model's head, and next-token cross-entropy for any other module.
        compute_metrics: ``compute_metrics(output, labels)`` returns sums by name for a micro-batch of the
            evaluation. Each is added up and divided by the loss's count.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        strategy: Strategy | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        data_collator: Collate | None = None,
        tokenizer: Any = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: Any = None,
        loss_fn: LossFn | None = None,
        compute_metrics: MetricsFn | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.args = args = TrainingArguments() if args is None else args
        self.strategy = Strategy() if strategy is None else strategy
        for given, kind in (
            (args, TrainingArguments),
            (self.strategy, Strategy),
            *((c, Callback) for c in callbacks),
        ):
            if not isinstance(given, kind):
                found = f"{type(given).__module__}.{type(given).__name__}"
                raise MaingradError(f"expected a maingrad.{kind.__name__}, not a {found}")
        self.state, self.control = TrainerState(), Control()
        self.last_step: Step | None = None
        self._world = world = join(args.device, args.timeout)
        self._watch = Watch(world.rank, world.size)
        self.is_main = world.rank == 0
        if not self.is_main:
            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()

        with self._watch.guard():
            self._watch.enter("preparing the model and the data")
            pinned = pin_names(args, world)
            model_name = pin_model_name(args, model if tokenizer is None else None, world)
            with world.together():
                self._replicas = Mesh.of(self.strategy, world.size).dp
                self.callbacks = [*callbacks, *build_loggers(args)]
                self._job = job = Job(
                    pinned,
                    model,
                    model_name=model_name,
                    tokenizer=tokenizer,
                    train_dataset=train_dataset,
                    eval_dataset=eval_dataset,
                    collate=data_collator,
                    loss_fn=loss_fn,
                    compute_metrics=compute_metrics,
                    progress=self.is_main,
                    few_shapes=compiles(self.strategy, world.device),
                )
                job.add_optimizers(optimizer, scheduler, lambda: self.state.max_steps)
            self._compare_ranks()
        self.model, self.tokenizer = job.model, job.tokenizer
        self.optimizers, self.schedulers = job.optimizers, job.schedulers

    def _compare_ranks(self) -> None:
        data = self._job.data
        facts = {
            "training samples": len(data.train),
            "evaluation samples": None if data.evaluation is None else len(data.evaluation),
            "the training data's fingerprint": data.fingerprint,
            "the evaluation data's fingerprint": getattr(data.evaluation, "fingerprint", None),
            **{name: getattr(self.args, name) for name in _SAME_ON_ALL_RANKS.split()},
        }
        try:
            agree(self._world, [f"{name} = {value}" for name, value in facts.items()])
        except MaingradError as error:
            raise MaingradError(f"{error}, and give each the same arguments and the whole data") from None

    @cached_property
    def engine(self) -> Engine:
        """Made, and the weights loaded, on first use. All ranks must be there."""
        self._watch.enter("loading the weights")
        return Engine(
            self.model,
            self.optimizers,
            self.strategy,
            max_grad_norm=self.args.max_grad_norm or None,
            loss_fn=self._job.objective.scorer,
            scheduler=self.schedulers,
            seed=self.args.seed,
            device=self.args.device,
            weights=self._job.weights,
            timeout=self.args.timeout,
        )

    @property
    def run_name(self) -> str:
        return self.args.run_name or Path(self.args.output_dir).absolute().name

    def train(self) -> TrainerState:
        """Train, and export the model to `args.output_dir`.

        On SIGTERM or Ctrl-C it finishes the step and saves, then raises SystemExit or KeyboardInterrupt.
        """
        if self.last_step is not None:
            raise MaingradError("this Trainer has run. To go on, make a new one with resume_from_checkpoint")
        with ExitStack() as resources, self._watch.guard():
            Loop(self, self._job, self._world, self._watch, self._replicas, resources).run()
        return self.state

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """`eval_loss`, `eval_count` and the other metrics, over each sample once, the same on every rank."""
        job, args = self._job, self.args
        with self._watch.guard():
            samples = job.data.evaluation if dataset is None else job.preparer.samples(dataset)
            if samples is None:
                raise MaingradError("there is nothing to evaluate on: pass a data set")
            size = (
                args.per_device_eval_batch_size or args.per_device_train_batch_size or job.usual_micro_batch
            )
            engine = self.engine
            calls = eval_batches(
                samples,
                job.data.collate,
                micro_batch_size=size,
                dp_rank=engine.dp_rank,
                dp_size=engine.dp_size,
            )
            return evaluate(engine, self._world, job.objective, calls)

    def save_model(self, folder: str | Path | None = None) -> None:
        """Export the model as it is now, with its tokenizer, by default to `args.output_dir`."""
        folder = self.args.output_dir if folder is None else os.path.expanduser(folder)
        with self._watch.guard():
            self.engine.export(folder, merge_adapters=self._job.merges)
            with self._world.together(), writing(folder):
                if self.is_main:
                    save_companions(folder, self.model, self.tokenizer)
