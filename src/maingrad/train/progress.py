"""What the user sees: the opening table, then a live bar on a terminal and plain lines elsewhere."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from maingrad.train.metrics import NOT_FINITE, Step


class Display:
    """Shows one run. With `quiet`, as on every rank but the first, it shows nothing."""

    def __init__(self, total_steps: int, *, quiet: bool = False) -> None:
        # Paths and names are the user's text: no markup, and no line breaks put into them.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self._total = total_steps
        self._live = self._console.is_interactive and not quiet
        # Few enough to forget the first steps, which compile.
        self._recent: deque[Step] = deque(maxlen=10)
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=total_steps)

    def __enter__(self) -> "Display":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, text: str) -> None:
        # A file name or a locale may hold what the stream cannot encode.
        encoding = self._console.encoding
        self._console.print(text.encode(encoding, "backslashreplace").decode(encoding))

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        self.say("".join(f"{name:<{width}}  {value}\n" for name, value in rows.items()))

    def on_step(self, step: Step) -> None:
        self._recent.append(step)
        if self._live:
            speed = sum(one.count for one in self._recent) / sum(one.seconds for one in self._recent)
            text = f"loss {step.loss:.4f}  {speed:,.0f} tokens/s  {self._time_left()} left"
            self._bar.update(
                self._task, completed=step.number, description=text + " (skipped)" * step.skipped
            )

    def on_log(self, record: Mapping[str, float]) -> None:
        # The bar keeps no history, so a terminal also gets the first line and one for each tenth.
        step = int(record["step"])
        if self._live and step != 1 and step % max(1, self._total // 10):
            return
        self.say(
            f"step {step:>{len(str(self._total))}}/{self._total}  loss {_measured(record['loss'])}"
            f"  grad_norm {_measured(record['grad_norm'])}  lr {record['learning_rate']:.2e}"
            f"  {record['tokens_per_second']:,.0f} tokens/s  {self._time_left()} left"
            + (f"  ({record['skipped']} skipped)" if record["skipped"] else "")
        )

    def _time_left(self) -> timedelta:
        steps_left = self._total - self._recent[-1].number
        return timedelta(seconds=round(steps_left * fmean(step.seconds for step in self._recent)))


def _measured(value: float) -> str:
    return "not finite" if value == NOT_FINITE else f"{value:.4f}"
