"""Trainer: prepares the model, the data and the optimizers, and runs the loop on an engine."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maingrad.checkpoint.adapters import check_adapter_folder
from maingrad.comm.world import join
from maingrad.data import StepBatches, eval_batches
from maingrad.engine import Engine
from maingrad.errors import DivergenceError, MaingradError
from maingrad.hf.model_info import is_peft_model
from maingrad.hf.structure import plan_model
from maingrad.hf.towers import has_towers
from maingrad.loading.hub import pin
from maingrad.loss.objective import LossFunction
from maingrad.optim.loads import Balancing
from maingrad.plan.mesh import Mesh
from maingrad.runtime.ownership import take_back
from maingrad.runtime.replicas import agree
from maingrad.strategy import Strategy
from maingrad.train.arguments import EvaluationOptions, TrainingArguments
from maingrad.train.callbacks import Callback, Control, TrainerState, overrides
from maingrad.train.datasets import Collate, DataPreparer, check_cache_folder
from maingrad.train.evaluation import check_criterion, evaluate, full_name
from maingrad.train.foreign_names import knows_foreign_names
from maingrad.train.loggers import build_loggers
from maingrad.train.loop import Loop
from maingrad.train.losses import MetricsFn, choose_loss
from maingrad.train.metrics import Step
from maingrad.train.mixing import check_length, describe_repeats, last_step, order_of
from maingrad.train.model import pin_names, quiet_transformers, save_companions
from maingrad.train.model_setup import ModelSetup
from maingrad.train.objectives import choose_objective, describe_objective
from maingrad.train.optimizer import Schedule, choose_optimizers
from maingrad.train.output import METRICS, OutputFolder, writing
from maingrad.train.prediction import predict, warn_if_unaligned
from maingrad.train.saving import Checkpoints, find_checkpoints
from maingrad.train.signals import STOPS, handling
from maingrad.train.state import RunState, on_main
from maingrad.train.throughput import FlopCounter
from maingrad.train.watch import Watch
from maingrad.transforms.compile import compiles
from maingrad.transforms.precision import Precision

# The arguments that decide which samples a step has, and when the ranks run collectives.
_SAME_ON_ALL_RANKS = """seed shuffle dataloader_drop_last per_device_train_batch_size
    gradient_accumulation_steps global_batch_size per_device_eval_batch_size max_steps num_train_epochs
    logging_steps eval_steps save_steps metric_for_best_model greater_is_better load_best_model_at_end
    early_stopping_patience early_stopping_threshold objective beta loss_type"""


@knows_foreign_names
class Trainer:
    """Trains a model on any layout, with evaluation, checkpoints and logs. Every rank makes one.

    What is not passed comes from `args`, so ``Trainer(args=args).train()`` is `maingrad train`.

    Args:
        model: any module, a PEFT model too. One on the meta device reads `args.model_name_or_path`.
        train_dataset, eval_dataset: map-style or iterable data sets, torch's or Hugging Face's, the same on
            every rank. For a causal language model they may hold text or conversations, which are then
            tokenised. `eval_dataset` may be a mapping of several, each of which gets its `eval_NAME_loss`.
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
        loss_fn: LossFunction | None = None,
        compute_metrics: MetricsFn | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.args = args = TrainingArguments() if args is None else args
        self.strategy = Strategy() if strategy is None else strategy
        expected = [(args, TrainingArguments), (self.strategy, Strategy), *((c, Callback) for c in callbacks)]
        for given, kind in expected:
            if not isinstance(given, kind):
                found = f"{type(given).__module__}.{type(given).__name__}"
                raise MaingradError(f"expected a maingrad.{kind.__name__}, not a {found}")
        self._parts: dict[str, Any] = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        self._parts |= {
            "data_collator": data_collator,
            "loss_fn": loss_fn,
            "compute_metrics": compute_metrics,
        }
        self._own_optimizer = optimizer is not None
        self.state, self.control = TrainerState(), Control()
        self.last_step: Step | None = None
        self._world = world = join(args.device, args.timeout)
        self._watch = Watch(world.rank, world.size)
        self.is_main = world.rank == 0

        # Nothing here loads a weight or writes to the output folder, so a mistake costs little.
        with self._watch.guard(), quiet_transformers(world):
            self._watch.enter("preparing the model and the data")
            take_back(model)
            pinned = pin_names(args, world)
            # The model's own name leads to its tokenizer, and to a multimodal model's processor.
            unnamed = not args.model_name_or_path and (
                (tokenizer is None and not args.tokenizer_name_or_path) or has_towers(model)
            )
            model_name = pin(getattr(model, "name_or_path", None) if unnamed else None, world)
            with world.together():
                self._replicas = Mesh.of(self.strategy, world.size).dp
                self._loggers = build_loggers(args)
                self.callbacks = [*callbacks, *self._loggers]
                if args.data_cache_dir or train_dataset is None:
                    check_cache_folder(args)
                self._setup = setup = ModelSetup(pinned, model, tokenizer, model_name)
                self._loss = choose_loss(setup.model, loss_fn, compute_metrics)
                self._balancing = self._choose_balancing()
                self._preparer = DataPreparer(
                    pinned,
                    setup.model,
                    setup.load_tokenizer,
                    data_collator,
                    causal=self._loss.causal,
                    progress=self.is_main and not args.disable_tqdm,
                    few_shapes=compiles(self.strategy, world.device),
                )
                if args.tokenizer_name_or_path:
                    setup.load_tokenizer()
                pad_token_id = getattr(tokenizer, "pad_token_id", 0)
                self._data = data = self._preparer.prepare(train_dataset, eval_dataset, pad_token_id)
                args.require(EvaluationOptions, bool(data.evaluation), "eval_data or eval_fraction")
                setup.add_adapters()
                self._loss, self._reference = choose_objective(pinned, setup, self._loss)
                self._balancing.check_export(adapters_alone=is_peft_model(setup.model) and not setup.merges)
                self.optimizers = choose_optimizers(setup.model, args, optimizer, pretrained=setup.pretrained)
                self._schedule = Schedule(self.optimizers, args, lambda: self.state.max_steps, scheduler)
            self._compare_ranks()
        self.model: nn.Module = setup.model
        self.tokenizer, self.schedulers = setup.tokenizer, self._schedule.schedulers
        self._flops = FlopCounter(self.model, causal=self._loss.causal)
        self._rows = setup.describe() | data.rows | setup.stop_at(data.stop_tokens)
        self._rows |= describe_objective(args, self._reference)

    def _choose_balancing(self) -> Balancing:
        balancing = Balancing(self.args.router_aux_loss_coef, self.args.router_bias_update_rate)
        balancing.check(plan := plan_model(self._setup.model))
        # With `compute_metrics` the default loss is a loss_fn, and must still get the balancing loss.
        hidden = plan.routers and self._loss.predicts_tokens and self._loss.for_engine() is not None
        weight = balancing.weight(plan, own_loss=False)
        return replace(balancing, router_aux_loss_coef=weight) if hidden and weight else balancing

    def _compare_ranks(self) -> None:
        data, sets = self._data, self._data.evaluation
        facts = {
            "training samples": len(data.train),
            "evaluation samples": sum(map(len, sets.values())) or None,
            "the training data's fingerprint": data.fingerprint,
            "the evaluation data's fingerprint": [
                (name, getattr(one, "fingerprint", None)) for name, one in sets.items()
            ],
            **{name: getattr(self.args, name) for name in _SAME_ON_ALL_RANKS.split()},
        }
        try:
            agree(self._world, [f"{name} = {value}" for name, value in facts.items()])
        except MaingradError as error:
            raise MaingradError(f"{error}, and give each the same arguments and the whole data") from None

    @cached_property
    def engine(self) -> Engine:
        """Built on first use, which loads the weights and is collective."""
        self._watch.enter("loading the weights")
        with quiet_transformers(self._world):
            engine = Engine(
                self.model,
                self.optimizers,
                self.strategy,
                max_grad_norm=self.args.max_grad_norm or None,
                loss_fn=self._loss.for_engine(),
                token_loss_fn=self._loss.token_loss_fn,
                scheduler=self.schedulers,
                seed=self.args.seed,
                device=self.args.device,
                weights=self._setup.weights,
                timeout=self.args.timeout,
                **asdict(self._balancing),
            )
            if self._reference is not None:
                self._reference.start(engine, self._world)
        return engine

    @property
    def run_name(self) -> str:
        return self.args.run_name or Path(self.args.output_dir).absolute().name

    def train(self) -> TrainerState:
        """Train, and export the model to `args.output_dir`.

        On SIGTERM or Ctrl-C it finishes the step and saves, then raises SystemExit or KeyboardInterrupt.
        A second call is a new run with the same arguments, from the weights that the first has left.
        """
        if self.last_step is not None:
            self._begin_again()
        with ExitStack() as resources, self._watch.guard(), quiet_transformers(self._world):
            loop = self._start(resources)
            for callback in self.callbacks:
                resources.callback(callback.close)
            with self._world.together():
                loop.run.notify("on_train_begin")
            self.model.train()
            loop.display.start(self.state.global_step, self.state.max_steps)
            resources.callback(loop.display.stop)
            try:
                loop.train()
            except DivergenceError as error:
                if not self.args.load_best_model_at_end or self.state.best_step is None:
                    raise
                self._export(loop)
                raise DivergenceError(
                    f"{error}. The best step, {self.state.best_step}, is exported"
                ) from None
            self._finish(loop)
        return self.state

    def _begin_again(self) -> None:
        if self._own_optimizer:
            raise MaingradError("this Trainer has run. To go on, make a new one with a new optimizer")
        callbacks = [one for one in self.callbacks if one not in self._loggers]
        parts: dict[str, Any] = self._parts | {"tokenizer": self.tokenizer, "callbacks": callbacks}
        vars(self).pop("engine", None)
        Trainer.__init__(self, self.model, self.args, self.strategy, **parts)

    def _start(self, resources: ExitStack) -> Loop:
        """Loads the weights or a checkpoint, and claims the output folder. `resources` closes it all."""
        args, state, data, world = self.args, self.state, self._data, self._world
        output = resources.enter_context(closing(OutputFolder(args)))
        rows, folder = dict(self._rows), os.path.realpath(args.output_dir)
        reruns = world.first(folder in self._setup.folders) and args.resume_from_checkpoint is None
        if reruns and (aside := on_main(world, output.set_aside)):
            rows["earlier run"] = f"moved to {aside}"
        on_main(world, output.reserve)
        if is_peft_model(self.model) and not self._setup.merges:
            on_main(world, lambda: check_adapter_folder(Path(args.output_dir)))
        # A callback, on any rank, may add metrics.
        adds_metrics = world.host.fold(overrides(self.callbacks, "on_evaluate"), max)
        if not adds_metrics and (names := self._loss.metric_names()) is not None:
            check_criterion(
                [full_name(of, name) for of in ("", *filter(None, data.evaluation)) for name in names], args
            )
        found = on_main(world, lambda: find_checkpoints(args))

        sizes = replace(args, gradient_accumulation_steps=None) if found and args.global_batch_size else args
        if self.strategy.reproducible and not args.per_device_train_batch_size:
            # The usual size would follow the number of replicas, and the bits would follow that size.
            sizes = replace(sizes, per_device_train_batch_size=self._setup.usual_micro_batch)
        micro, state.global_batch_size = sizes.batch_sizes(self._replicas, self._setup.usual_micro_batch)
        check_length(data.train, args)
        order = order_of(data.train, state.global_batch_size, args)
        frozen = dict if self._reference is None else cache(self._reference.digest)
        run = RunState(args, state, order, micro, self.engine, world, self._watch, self, self._loss, frozen)
        checkpoints = Checkpoints(run, data, self._setup.processor)
        if found:
            self._watch.enter("loading the checkpoint")
            rows["resumed"] = checkpoints.resume(found)
        state.max_steps = last_step(order, state.global_step, args)
        self._schedule.apply()

        batches = StepBatches(
            data.train,
            order,
            data.collate,
            micro_batch_size=micro,
            dp_rank=run.engine.dp_rank,
            dp_size=run.engine.dp_size,
            workers=args.dataloader_num_workers,
        )
        resources.enter_context(batches)
        evaluator = self.evaluate if data.evaluation else None
        loop = Loop(run, batches, self.optimizers[0], evaluator, self._flops, checkpoints, output)

        rows |= describe_repeats(order, state.max_steps - state.global_step)
        accumulation = math.ceil(state.global_batch_size / micro / self._replicas)
        rows["steps"] = (
            f"{state.max_steps:,} of {state.global_batch_size} samples: {accumulation} micro-batch(es) of "
            f"{micro} on each of {self._replicas} replica(s)"
        )
        if self.strategy.reproducible and not (args.global_batch_size or found):
            same = f"--global_batch_size {state.global_batch_size}"
            rows["steps"] += f". For the same bits on another number of replicas, add {same}"
        rows |= {"learning rate": self._schedule.describe()} | run.engine.describe()
        about = {"summary": rows, "options": asdict(args) | asdict(self.strategy)}
        on_main(world, lambda: output.claim({"maingrad": version("maingrad")} | about, state.global_step))
        self._setup.folders.add(folder)
        checkpoints.prune()
        resources.enter_context(handling(STOPS, loop.defer_signal))
        resources.enter_context(self._watch.following(lambda: run.engine.phase))
        loop.display.table(rows)
        return loop

    def _finish(self, loop: Loop) -> None:
        state, args = self.state, self.args
        notes = [f"Stopped early, after step {state.global_step}."] * state.stopped_early
        if args.load_best_model_at_end and state.best_step is not None:
            best = f"{args.metric_for_best_model}: {state.best_metric:.4f}"
            notes.append(f"Step {state.best_step} had the best {best}.")
        self._export(loop)
        on_main(self._world, loop.output.finish)
        loop.display.stop()
        loop.display.say("\n" + " ".join([*notes, f"The model and {METRICS} are in {args.output_dir}"]))
        loop.run.notify("on_train_end")

    def _export(self, loop: Loop) -> None:
        self._watch.enter("exporting the model")
        loop.display.doing("exporting")
        if self.args.load_best_model_at_end and self.state.best_step is not None:
            loop.checkpoints.load_best()
        self.save_model()

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """`eval_loss`, `eval_count` and the other metrics, over each sample once, the same on every rank."""
        size = self.args.per_device_eval_batch_size or self.args.per_device_train_batch_size
        with self._watch.guard(), quiet_transformers(self._world):
            sets = self._data.evaluation if dataset is None else self._preparer.named(dataset)
            if not sets:
                raise MaingradError("there is nothing to evaluate on: pass a data set")
            sizes = {"dp_rank": self.engine.dp_rank, "dp_size": self.engine.dp_size}
            sizes["micro_batch_size"] = size or self._setup.usual_micro_batch
            calls = {name: eval_batches(one, self._data.collate, **sizes) for name, one in sets.items()}
            return evaluate(self.engine, self._world, self._loss, calls)

    def predict(self, dataset: Any) -> list[Tensor]:
        """Each sample's logits, without padding and in the data's order: FP32, on the CPU, on every rank."""
        if self.args.ranks_answers:
            raise MaingradError(
                f"objective={self.args.objective} reads ranked answers, which `predict` does not take. Give "
                "micro-batches to trainer.engine.predict or trainer.engine.log_probs"
            )
        size = self.args.per_device_eval_batch_size or self.args.per_device_train_batch_size
        with self._watch.guard(), quiet_transformers(self._world):
            samples, size = self._preparer.samples(dataset), size or self._setup.usual_micro_batch
            warn_if_unaligned(dataset, samples)
            return predict(self.engine, self._world, samples, self._data.collate, size)

    def save_model(self, folder: str | Path | None = None) -> None:
        """Export the model as it is now, with its tokenizer, by default to `args.output_dir`."""
        folder = self.args.output_dir if folder is None else os.path.expanduser(folder)
        with self._watch.guard(), quiet_transformers(self._world):
            # At the rates of post-training, rounding FP32 weights to 16 bits would undo most updates.
            in_fp32 = Precision.of(self.strategy, self._world.device).weights == torch.float32
            dtype = torch.float32 if in_fp32 and self.args.objective != "sft" else None
            self.engine.export(folder, dtype=dtype, merge_adapters=self._setup.merges)
            with self._world.together(), writing(folder):
                if self.is_main:
                    save_companions(folder, self.model, self.tokenizer, self._setup.processor)
