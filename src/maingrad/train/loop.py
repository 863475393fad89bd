"""The training loop. It never asks which layout it runs."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from maingrad.checkpoint.adapters import check_adapter_folder
from maingrad.checkpoint.saver import await_writers
from maingrad.comm.world import World
from maingrad.data import SampleOrder, StepBatches
from maingrad.errors import DivergenceError, MaingradError
from maingrad.hf.model_info import is_peft_model
from maingrad.optim.results import StepResult
from maingrad.train.callbacks import Callback, Control
from maingrad.train.evaluation import check_criterion, foreseen_metrics, track_best
from maingrad.train.job import Job
from maingrad.train.metrics import Meter, Step
from maingrad.train.output import METRICS, OutputFolder
from maingrad.train.progress import Display
from maingrad.train.saving import Checkpoints, Progress
from maingrad.train.signals import Interruption, resume_signal
from maingrad.train.throughput import Utilisation, peak_flops, peak_memory
from maingrad.train.watch import Watch
from maingrad.transforms.precision import DTYPES, Precision

if TYPE_CHECKING:
    from maingrad.train.trainer import Trainer

# A callback with any of these may read a step's result as soon as the step is over.
_STEP_EVENTS = """on_epoch_begin on_step_begin on_optimizer_begin on_optimizer_end on_step_end on_epoch_end
    on_save"""


class _Launched(NamedTuple):
    """A step that a GPU may still be running."""

    result: StepResult
    phases: Callable[[], dict[str, float]]
    rate: float
    scale: float
    start: float


class Loop:
    """One call of `Trainer.train`. What it opens, `resources` closes."""

    def __init__(
        self, trainer: "Trainer", job: Job, world: World, watch: Watch, replicas: int, resources: ExitStack
    ) -> None:
        self._trainer, self._job, self._world, self._watch = trainer, job, world, watch
        self._args, self._state, self._resources = trainer.args, trainer.state, resources
        args, state = self._args, self._state
        self._meter = Meter()
        self._display = Display(quiet=not trainer.is_main, plain=args.disable_tqdm)
        self._output = resources.enter_context(
            OutputFolder(args.output_dir, resume=args.resume_from_checkpoint is not None)
        )
        self._checkpoints = Checkpoints(trainer, world)
        with world.together():
            if trainer.is_main:
                self._output.reserve()
                if is_peft_model(job.model) and not job.merges:
                    check_adapter_folder(Path(args.output_dir))
        # A callback, on any rank, may add metrics.
        adds_metrics = world.host.fold(self._overridden("on_evaluate"), max)
        if not adds_metrics and (names := foreseen_metrics(job.objective)) is not None:
            check_criterion(names, args)
        found = self._checkpoints.find()

        if found and args.global_batch_size:
            args = replace(args, gradient_accumulation_steps=None)
        self._micro, state.global_batch_size = args.batch_sizes(replicas, job.usual_micro_batch)
        self._order = SampleOrder(
            len(job.data.train),
            state.global_batch_size,
            args.seed,
            shuffle=args.shuffle,
            drop_last=args.dataloader_drop_last,
        )
        self._progress = Progress(trainer, job, self._order, self._meter)
        self._engine = engine = trainer.engine
        rows = dict(job.rows)
        if found:
            watch.enter("loading the checkpoint")
            rows["resumed"] = self._checkpoints.resume(found, self._progress)
        state.max_steps = args.total_steps(self._order.steps_per_epoch)
        job.set_rates()

        self._batches = resources.enter_context(
            StepBatches(
                job.data.train,
                self._order,
                job.data.collate,
                micro_batch_size=self._micro,
                dp_rank=engine.dp_rank,
                dp_size=engine.dp_size,
                workers=args.dataloader_num_workers,
            )
        )
        dtype = DTYPES[Precision.of(trainer.strategy, engine.device).name]
        own_peak = args.peak_tflops * 1e12 if args.peak_tflops else peak_flops(engine.device, dtype)
        splits = self._overridden("on_optimizer_begin")
        # A user may give callbacks to one rank only, and all must still make the same calls.
        sums = torch.tensor([own_peak, splits, len(trainer.callbacks)], dtype=torch.float64, device="cpu")
        world.host.all_reduce(sums).wait()
        peak, self._splits_step, self._any_callbacks = sums.tolist()
        self._utilisation = Utilisation(peak, given=bool(args.peak_tflops))
        self._interruption = Interruption()
        self._signal = self._memory = 0
        self._runs_ahead = engine.device.type == "cuda" and not any(
            map(self._overridden, _STEP_EVENTS.split())
        )
        self._launched: _Launched | None = None
        self._counted_until = 0.0
        self._open(rows)

    def _overridden(self, event: str) -> bool:
        plain = getattr(Callback, event)
        return any(
            getattr(getattr(one, event), "__func__", None) is not plain for one in self._trainer.callbacks
        )

    def _open(self, rows: dict[str, str]) -> None:
        trainer, state = self._trainer, self._state
        accumulation = math.ceil(state.global_batch_size / self._micro / self._engine.dp_size)
        rows["steps"] = (
            f"{state.max_steps:,} of {state.global_batch_size} samples: {accumulation} micro-batch(es) of "
            f"{self._micro} on each of {self._engine.dp_size} replica(s)"
        )
        rows["learning rate"] = self._job.describe_rate(state.max_steps)
        rows |= self._engine.describe()
        options = asdict(self._args) | asdict(trainer.strategy)
        with self._world.together():
            if trainer.is_main:
                run = {"maingrad": version("maingrad"), "summary": rows, "options": options}
                self._output.claim(run, state.global_step)
        self._checkpoints.prune([])
        self._resources.enter_context(self._interruption)
        self._resources.enter_context(self._watch.following(lambda: self._engine.phase))
        self._display.table(rows)

    def run(self) -> None:
        trainer, state, display = self._trainer, self._state, self._display
        for callback in trainer.callbacks:
            self._resources.callback(callback.close)
        with self._world.together():
            self._tell("on_train_begin")
        trainer.model.train()
        display.start(state.global_step, state.max_steps)
        self._resources.callback(display.stop)
        try:
            while not (self._over or self._signal):
                self._step()
                self._after_step()
            self._count_step()
        except DivergenceError:
            self._count_step()
            # It is raised on every rank, so the checkpoint to go back to can still be finished.
            self._checkpoints.finish()
            raise
        except MaingradError:
            # This rank may be alone with it. To leave the job now would cut the other ranks' writers off.
            await_writers(self._args.timeout)
            raise

        self._watch.enter("finishing the last save")
        display.doing("saving")
        self._checkpoints.finish()
        if not self._over:
            display.say(
                f"\nStopped by {signal.Signals(self._signal).name} after step {state.global_step}, which is "
                f"in {self._checkpoints.path(state.global_step)}. Go on with --resume_from_checkpoint auto"
            )
            resume_signal(self._signal)
        self._finish()

    @property
    def _over(self) -> bool:
        return self._state.global_step >= self._state.max_steps or self._state.stopped_early

    def _step(self) -> None:
        trainer, state, engine = self._trainer, self._state, self._engine
        start, number = time.perf_counter(), state.global_step + 1
        with self._phase("data", f"step {number} (loading data)"):
            if self._order.position % self._order.size == 0:
                self._tell("on_epoch_begin")
            self._tell("on_step_begin")
            micro_batches = self._batches.take()
        # Read before the step, which moves both on to the next one's.
        rate, scale = float(trainer.optimizers[0].param_groups[0]["lr"]), float(engine.loss_scale)
        self._job.flops.add(micro_batches)
        self._watch.enter(f"step {number}")
        with engine._world.phases.recording() as phases:
            if self._splits_step:
                engine.accumulate(micro_batches)
                self._tell("on_optimizer_begin")
                result = engine.step()
            else:
                result = engine.train_step(micro_batches)
        if (previous := self._count_step()) is not None and previous.skipped:
            rate = previous.learning_rate  # the schedule has been taken back since it was read
        self._launched = _Launched(result, phases, rate, scale, start)
        state.global_step, state.epoch = number, self._order.epoch
        if not self._runs_ahead:
            self._count_step()

    def _count_step(self) -> Step | None:
        """Waits for the last step's result. With the next step launched first, a GPU never runs dry."""
        launched, self._launched = self._launched, None
        if launched is None:
            return None
        result, phases = launched.result, launched.phases()
        start, self._counted_until = max(launched.start, self._counted_until), time.perf_counter()
        self._trainer.last_step = step = Step(
            loss=result.loss,
            grad_norm=result.grad_norm,
            count=result.count,
            skipped=result.skipped,
            learning_rate=launched.rate,
            loss_scale=launched.scale,
            seconds=self._counted_until - start,
        )
        self._state.num_tokens += step.count
        self._meter.add(step)
        self._meter.spend(phases)
        self._display.on_step(step)
        return step

    def _after_step(self) -> None:
        state, args = self._state, self._args
        number, epoch_over = state.global_step, self._order.position % self._order.size == 0

        def due(every: int | str | None) -> bool:
            return every is not None and (
                self._over or (number % every == 0 if isinstance(every, int) else epoch_over)
            )

        self._watch.enter(f"step {number} (callbacks and logging)")
        self._tell("on_optimizer_end")
        self._tell("on_step_end")
        if epoch_over:
            self._tell("on_epoch_end")
        asked = self._agree()
        scores: dict[str, float] = {}
        if self._job.data.evaluation is not None and (asked.should_evaluate or due(args.eval_steps)):
            scores = self._evaluate()
        if logs := bool(scores or asked.should_log or due(args.logging_steps)):
            self._log(scores)
        saves = asked.should_save or (args.load_best_model_at_end and state.best_step == number)
        if logs and self._any_callbacks:
            saves |= self._agree(keep_requests=True).should_save
        # Without one of the last step, the next `auto` run would go back, and replace the finished model.
        if saves or self._signal or due(args.save_steps) or (self._over and self._checkpoints.any_saved()):
            self._save()
        else:
            self._checkpoints.finish(wait=False)

    def _save(self) -> None:
        self._count_step()
        with self._phase("save", f"step {self._state.global_step} (saving)"):
            if self._trainer.is_main:
                self._output.sync()
            self._checkpoints.save(self._progress)

    def _agree(self, *, keep_requests: bool = False) -> Control:
        """Makes any rank's request, or signal, every rank's. It is the one exchange that a step adds."""
        trainer = self._trainer
        own = [*astuple(trainer.control), self._interruption.number, peak_memory(self._engine.device)]
        *flags, self._signal, self._memory = self._world.host.maximum(torch.tensor(own)).tolist()
        asked = Control(*map(bool, flags))
        trainer.control = replace(asked, should_save=False) if keep_requests else Control()
        self._state.stopped_early |= asked.should_training_stop
        return asked

    def _evaluate(self) -> dict[str, float]:
        self._count_step()
        self._display.doing("evaluating")
        with self._phase("evaluation", f"step {self._state.global_step} (evaluation)"):
            scores = self._trainer.evaluate()
            self._tell("on_evaluate", scores)
        if self._any_callbacks:
            # A callback may have added to them on one rank only, and all must take the same decisions.
            scores = self._world.first({name: float(value) for name, value in scores.items()})
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        try:
            track_best(self._state, scores, self._args)
        except MaingradError as error:
            # All ranks have the same scores, so all are here.
            self._log(finite)
            self._save()
            self._checkpoints.finish()
            raise MaingradError(
                f"{error}. The run is saved in {self._checkpoints.path(self._state.global_step)}: "
                "name one of those, and go on with --resume_from_checkpoint auto"
            ) from None
        return finite

    def _log(self, scores: dict[str, float]) -> None:
        self._count_step()
        state, engine, seconds = self._state, self._engine, self._meter.seconds
        # The ranks of one replica have all counted its micro-batches.
        flops = torch.tensor(
            [self._job.flops.take() * engine.dp_size / engine.world_size], dtype=torch.float64
        )
        self._world.host.all_reduce(flops).wait()
        record = {
            "step": state.global_step,
            "epoch": state.epoch,
            "num_tokens": state.num_tokens,
            **self._meter.record(),
            **({"mfu": self._utilisation.of(flops.item(), seconds)} if flops.item() else {}),
            "peak_memory_gib": self._memory / 2**30,
            **scores,
        }
        self._display.on_log(record)
        if self._trainer.is_main:
            self._output.append(record)
        self._tell("on_log", record)

    def _finish(self) -> None:
        trainer, state, args = self._trainer, self._state, self._args
        notes = [f"Stopped early, after step {state.global_step}."] * state.stopped_early
        self._watch.enter("exporting the model")
        self._display.doing("exporting")
        if args.load_best_model_at_end and state.best_step is not None:
            self._checkpoints.load_best()
            notes += [
                f"Step {state.best_step} had the best {args.metric_for_best_model}: {state.best_metric:.4f}."
            ]
        trainer.save_model()
        with self._world.together():
            if trainer.is_main:
                self._output.finish()
        self._display.stop()
        self._display.say("\n" + " ".join([*notes, f"The model and {METRICS} are in {args.output_dir}"]))
        self._tell("on_train_end")

    @contextmanager
    def _phase(self, name: str, where: str) -> Iterator[None]:
        self._watch.enter(where)
        start = time.perf_counter()
        yield
        self._meter.spend({name: time.perf_counter() - start})

    def _tell(self, event: str, *details: Any) -> None:
        for callback in self._trainer.callbacks:
            getattr(callback, event)(self._trainer, *details)
