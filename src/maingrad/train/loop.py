"""The training loop: steps, and the evaluations, logs and saves between them. It works on any layout."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from maingrad.checkpoint.saver import await_writers
from maingrad.data import StepBatches
from maingrad.errors import DivergenceError, MaingradError
from maingrad.state.whole import weights_hash
from maingrad.train.arguments import interval
from maingrad.train.callbacks import Control, overrides
from maingrad.train.evaluation import track_best
from maingrad.train.health import Health
from maingrad.train.metrics import Step
from maingrad.train.mixing import source_metrics
from maingrad.train.output import OutputFolder
from maingrad.train.progress import Display
from maingrad.train.saving import Checkpoints
from maingrad.train.signals import exit_for_signal
from maingrad.train.state import RunState
from maingrad.train.throughput import FlopCounter, Utilisation, peak_flops, peak_memory
from maingrad.transforms.precision import DTYPES, Precision

# A callback with any of these may read a step's result as soon as the step is over.
_STEP_EVENTS = """on_epoch_begin on_step_begin on_optimizer_begin on_optimizer_end on_step_end on_epoch_end
    on_save"""


@dataclass
class Loop:
    """All ranks make one. The learning rate that is logged is that of `optimizer`'s first group."""

    run: RunState
    batches: StepBatches
    optimizer: torch.optim.Optimizer
    evaluate: Callable[[], dict[str, float]] | None
    flops: FlopCounter
    checkpoints: Checkpoints
    output: OutputFolder

    def __post_init__(self) -> None:
        engine, callbacks, given_peak = self.run.engine, self.run.host.callbacks, self.run.args.peak_tflops
        dtype = DTYPES[Precision.of(engine.strategy, engine.device).name]
        own_peak = given_peak * 1e12 if given_peak else peak_flops(engine.device, dtype)
        # A user may give callbacks to one rank only, and all ranks must still run the same collectives.
        own = [own_peak, overrides(callbacks, "on_optimizer_begin"), len(callbacks)]
        sums = torch.tensor(own, dtype=torch.float64, device="cpu")
        self.run.world.host.all_reduce(sums).wait()
        peak, self._splits_step, self._any_callbacks = sums.tolist()
        self._utilisation = Utilisation(peak, given=bool(given_peak))
        self._runs_ahead = engine.device.type == "cuda" and not overrides(callbacks, *_STEP_EVENTS.split())
        self.display = Display(quiet=self.run.world.rank != 0, plain=self.run.args.disable_tqdm)
        self._health, self._owes_save = Health(self.run), False
        self._own_signal = self._signal = self._memory = 0
        # Reads the last step's result, while a GPU may still be running that step.
        self._unread: Callable[[], Step] | None = None
        self._counted_until = 0.0

    def train(self) -> None:
        """Returns when the last step is done and its save is complete. After a signal it saves and raises."""
        try:
            while not (self._over or self._signal):
                self._step()
                self._after_step()
            self._count_step()
        except DivergenceError as error:
            self._count_step()
            # Every rank raises it, so the save in progress can still be completed.
            self.checkpoints.finish()
            raise DivergenceError(f"{error}{self._way_back()}") from None
        except MaingradError:
            # Perhaps only this rank raised it. Leaving the job now would break the other ranks' writers.
            await_writers(self.run.args.timeout)
            raise

        self.run.watch.enter("finishing the last save")
        self.display.doing("saving")
        ruined = self._health.ruined()
        if not ruined and not self._health.bad_steps:
            self.checkpoints.prove()
        self.checkpoints.finish()
        if ruined or (self._over and self._health.bad_steps):
            self._give_up(ruined)
        if not self._over:
            step = self.run.progress.global_step
            self.display.say(
                f"\nStopped by {signal.Signals(self._signal).name} after step {step}, which is "
                f"in {self.checkpoints.path(step)}. Go on with --resume_from_checkpoint auto"
            )
            exit_for_signal(self._signal)

    def _give_up(self, ruined: bool) -> None:
        step = self.run.progress.global_step
        cause, kept = f"the weights have overflowed by step {step}", "Lower the learning rate"
        if not ruined:
            # The data may be to blame. Under this name it replaces nothing, and `auto` passes it over.
            self.checkpoints.save(path := Path(self.run.args.output_dir, f"not-finite-{step}"))
            self.checkpoints.finish()
            cause = f"the last {self._health.bad_steps} step(s) were not finite"
            kept = f"If the data was to blame, run `maingrad export {path} FOLDER`"
        raise DivergenceError(f"{cause}, so these weights are not exported. {kept}{self._way_back()}")

    def _way_back(self) -> str:
        proven = self.checkpoints.proven
        return f". The last checkpoint that gave a finite step is {proven}" if proven else ""

    def defer_signal(self, number: int, frame: object) -> None:
        """A signal waits until the step is finished and saved. A second Ctrl-C acts at once."""
        # A second SIGTERM is normal: a job scheduler sends one to every process, and the launcher another.
        if number == self._own_signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._own_signal = number

    @property
    def _over(self) -> bool:
        progress = self.run.progress
        return progress.global_step >= progress.max_steps or progress.stopped_early

    def _step(self) -> None:
        run, engine = self.run, self.run.engine
        start, number = time.perf_counter(), run.progress.global_step + 1
        with self._phase("data", f"step {number} (loading data)"):
            if run.order.position % run.order.size == 0:
                run.notify("on_epoch_begin")
            run.notify("on_step_begin")
            micro_batches = self.batches.take()
        # Read now: the step advances both the schedule and the loss scale.
        rate, scale = float(self.optimizer.param_groups[0]["lr"]), float(engine.loss_scale)
        self.flops.add(micro_batches)
        run.watch.enter(f"step {number}")
        if run.loss.token_loss_fn is not None:
            with self._phase("reference", f"step {number}"):
                [micro_batches] = run.loss.prepare([micro_batches])
        tokens = run.loss.tokens
        with engine._world.phases.recording() as phases:
            if self._splits_step:
                engine.accumulate(micro_batches)
                run.notify("on_optimizer_begin")
                result = engine.step()
            else:
                result = engine.train_step(micro_batches)
        if (previous := self._count_step()) is not None and previous.skipped:
            rate = previous.learning_rate  # the schedule was rewound after `rate` was read

        def read() -> Step:
            outcome: dict[str, Any] = asdict(result) | {"tokens": tokens}
            outcome["expert_imbalance"] = outcome.pop("_imbalance")
            run.meter.add_times(phases())
            since, self._counted_until = max(start, self._counted_until), time.perf_counter()
            return Step(**outcome, learning_rate=rate, loss_scale=scale, seconds=self._counted_until - since)

        self._unread = read
        run.progress.global_step, run.progress.epoch = number, run.order.epoch
        if not self._runs_ahead:
            self._count_step()

    def _count_step(self) -> Step | None:
        """Waits for the last launched step, and records it. Launching the next first keeps a GPU busy."""
        read, self._unread = self._unread, None
        if read is None:
            return None
        self.run.host.last_step = step = read()
        self.run.progress.num_tokens += step.targets
        self.run.meter.add(step)
        self._health.add(step)
        self.display.on_step(step)
        return step

    def _after_step(self) -> None:
        run, args = self.run, self.run.args
        number, epoch_over = run.progress.global_step, run.order.position % run.order.size == 0

        def due(every: float | str | None) -> bool:
            if every is None or self._over:
                return every is not None
            total = run.progress.max_steps
            return epoch_over if isinstance(every, str) else number % interval(every, total) == 0

        run.watch.enter(f"step {number} (callbacks and logging)")
        run.notify("on_optimizer_end")
        run.notify("on_step_end")
        if epoch_over:
            run.notify("on_epoch_end")
        asked = self._share_requests()
        if self.checkpoints.unproven:
            self._count_step()
            if self._health.vouches:
                self.checkpoints.prove()
        scores = self._evaluate() if asked.should_evaluate or due(args.eval_steps) else {}
        if logs := bool(scores or asked.should_log or due(args.logging_steps)):
            self._log(scores)
        saves = asked.should_save or (args.load_best_model_at_end and run.progress.best_step == number)
        if logs and self._any_callbacks:
            saves |= self._share_requests(keep=True).should_save
        # If the last step were not saved, `auto` would resume from an older one and replace the final model.
        self._owes_save |= due(args.save_steps) or (self._over and self.checkpoints.any_saved())
        if saves or self._signal or self._owes_save:
            self._count_step()
            # A regular save waits for a finite step, so that `auto` finds a sound checkpoint.
            urgent = saves or (self._signal and not self._over)
            if (urgent or not self._health.bad_steps) and not self._health.ruined():
                self._save()
                return
        self.checkpoints.finish(wait=False)

    def _save(self) -> None:
        self._count_step()
        self._owes_save = False
        with self._phase("save", f"step {self.run.progress.global_step} (saving)"):
            if self.run.world.rank == 0:
                self.output.sync()
            self.checkpoints.save()

    def _share_requests(self, *, keep: bool = False) -> Control:
        """All-reduces the callbacks' requests and any signal: the only collective that the loop adds to a
        step. With `keep`, requests other than a save stay set for the next step.
        """
        run = self.run
        own = [*astuple(run.host.control), self._own_signal, peak_memory(run.engine.device)]
        *flags, self._signal, self._memory = run.world.host.maximum(torch.tensor(own)).tolist()
        asked = Control(*map(bool, flags))
        run.host.control = replace(asked, should_save=False) if keep else Control()
        run.progress.stopped_early |= asked.should_training_stop
        return asked

    def _evaluate(self) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        run, step = self.run, self.run.progress.global_step
        self._count_step()
        self.display.doing("evaluating")
        with self._phase("evaluation", f"step {step} (evaluation)"):
            scores = self.evaluate()
            run.notify("on_evaluate", scores)
        if self._any_callbacks:
            # A callback may have added scores on one rank only, and all ranks must decide alike.
            scores = run.world.first({name: float(value) for name, value in scores.items()})
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        try:
            track_best(run.progress, scores, run.args)
        except MaingradError as error:
            # All ranks have the same scores, so all raise, and can save together.
            self._log(finite)
            self._save()
            self.checkpoints.finish()
            raise MaingradError(
                f"{error}. The run is saved in {self.checkpoints.path(step)}: "
                "name one of those, and go on with --resume_from_checkpoint auto"
            ) from None
        return finite

    def _log(self, scores: dict[str, float]) -> None:
        self._count_step()
        run, seconds = self.run, self.run.meter.seconds
        # Every rank of a replica has counted that replica's micro-batches.
        flops = torch.tensor([self.flops.take() * run.engine.dp_size / run.world.size], dtype=torch.float64)
        run.world.host.all_reduce(flops).wait()
        run.gather_scores()
        means, run.meter.scores = run.loss.means(run.meter.scores), {}
        record = {
            "step": run.progress.global_step,
            "epoch": run.progress.epoch,
            "num_tokens": run.progress.num_tokens,
            **source_metrics(run),
            **run.meter.record(),
            **{name: value for name, value in means.items() if math.isfinite(value)},
            **({"mfu": self._utilisation.of(flops.item(), seconds)} if flops.item() else {}),
            "peak_memory_gib": self._memory / 2**30,
            **({"weights_hash": weights_hash(run.engine._store)} if run.engine.strategy.reproducible else {}),
            **scores,
        }
        run.progress.log_history.append(dict(record))
        self.display.on_log(record)
        if run.world.rank == 0:
            self.output.append(record)
        run.notify("on_log", record)

    @contextmanager
    def _phase(self, name: str, where: str) -> Iterator[None]:
        self.run.watch.enter(where)
        start = time.perf_counter()
        yield
        self.run.meter.add_times({name: time.perf_counter() - start})
