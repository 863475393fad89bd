"""What the user sees: the opening table, then a live bar on a terminal and plain lines elsewhere."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from maingrad.errors import printable
from maingrad.train.metrics import NOT_FINITE, Step

_REWARDS = {"rewards/margins": "margin", "rewards/accuracies": "accuracy"}


class Display:
    """Shows one run. With `quiet`, as on every rank but 0, it shows nothing."""

    def __init__(self, *, quiet: bool = False, plain: bool = False) -> None:
        # Paths and names are the user's text: no markup, and no line breaks put into them.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self.live = self._console.is_interactive and not quiet and not plain
        self._step = self._total = self._lines = 0
        # A short window, so that the first steps, which compile, soon leave the estimate.
        self._recent: deque[Step] = deque(maxlen=10)
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            transient=True,
        )
        self._task = self._bar.add_task("starting")

    def start(self, step: int, total: int) -> None:
        self._step, self._total = step, total
        self._bar.update(self._task, completed=step, total=total)
        if self.live:
            self._bar.start()

    def stop(self) -> None:
        if self.live:
            self._bar.stop()

    def say(self, text: str) -> None:
        # A file name or a locale may hold what the stream cannot encode.
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding))

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        self.say("".join(f"{name:<{width}}  {value}\n" for name, value in rows.items()))

    def doing(self, what: str) -> None:
        self._bar.update(self._task, description=what)

    def on_step(self, step: Step) -> None:
        self._step += 1
        self._recent.append(step)
        if self.live:
            speed = sum(one.targets for one in self._recent) / sum(one.seconds for one in self._recent)
            text = f"loss {step.loss:.4f}  {speed:,.0f} tokens/s  {self._time_left()} left"
            self._bar.update(self._task, completed=self._step, description=text + " (skipped)" * step.skipped)

    def on_log(self, record: Mapping[str, float]) -> None:
        step = f"step {self._step:>{len(str(self._total))}}/{self._total}"
        # The bar keeps no history, so a terminal also gets the first line and one for each tenth.
        lines = 1 + 10 * self._step // self._total
        if not self.live or lines > self._lines:
            self._lines = lines
            self.say(
                f"{step}  loss {_measured(record['loss'])}  grad_norm {_measured(record['grad_norm'])}"
                f"  lr {record['learning_rate']:.2e}  {record['tokens_per_second']:,.0f} tokens/s"
                f"  {self._time_left()} left"
                + "".join(f"  {word} {record[name]:.3f}" for name, word in _REWARDS.items() if name in record)
                + (f"  aux_loss {record['aux_loss']:.4f}" if "aux_loss" in record else "")
                + (f"  imbalance {record['expert_imbalance']:.2f}" if "expert_imbalance" in record else "")
                + (f"  ({record['skipped']} skipped)" if record["skipped"] else "")
            )
        scores = {name: value for name, value in record.items() if name.startswith("eval_")}
        if "eval_count" in scores:
            scores = {name: value for name, value in scores.items() if not name.endswith("_count")}
            self.say("  ".join([step, *(f"{name} {_measured(value)}" for name, value in scores.items())]))

    def _time_left(self) -> timedelta:
        seconds = (self._total - self._step) * fmean(step.seconds for step in self._recent)
        return timedelta(seconds=round(seconds))


def _measured(value: float) -> str:
    return "not finite" if value == NOT_FINITE else f"{value:.4f}"
