"""A verification's result, as text and as JSON."""

import json
import math
import re
from collections import Counter
from dataclasses import asdict, dataclass

_SHOWN = 3


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    bound: float
    errors: dict[str, float]
    """The largest relative error of any step, by tensor, worst first. A scalar has the one key ``""``."""

    @property
    def error(self) -> float:
        return next(iter(self.errors.values()), 0.0)

    @property
    def passed(self) -> bool:
        return self.error <= self.bound < math.inf


@dataclass(frozen=True)
class Report:
    """The same on every rank. It is true if every check passed, and prints as `maingrad verify` does."""

    summary: dict[str, str]
    checks: list[Check]
    fused: list[str]
    """The parameters whose gradient a kernel writes straight into FP32."""
    through_autograd: list[str]
    bf16_accumulation: dict[str, float]
    """By tensor, worst first: the error of adding the reference's micro-batch gradients in bf16."""
    bf16_lost_updates: float
    """The share of the updated elements that would not have moved as bf16 weights without masters."""
    notes: list[str]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> str:
        """What is not finite is null."""
        checks = [asdict(check) | {"error": check.error, "passed": check.passed} for check in self.checks]
        with_nans = json.dumps({"passed": self.passed} | asdict(self) | {"checks": checks})
        return json.dumps(json.loads(with_nans, parse_constant=lambda _: None), indent=2)

    def __str__(self) -> str:
        width = max(map(len, self.summary))
        lines = [f"{key:<{width}}  {value}" for key, value in self.summary.items()]
        names = max(len(check.name) for check in self.checks)
        lines += ["", f"{'':<6}{'':<{names}}  {'error':>7}  {'bound':>7}  against"]
        for check in self.checks:
            verdict = "ok" if check.passed else "FAIL"
            figures = f"{_number(check.error)}  {_number(check.bound)}"
            lines.append(f"{verdict:<6}{check.name:<{names}}  {figures}  {check.against}")
            worst = [(name, error) for name, error in check.errors.items() if name and error][:_SHOWN]
            lines += [f"{'':<{6 + names}}  {_number(error)}  {'':>7}    {name}" for name, error in worst]
        lines += ["", f"Fused into FP32: {_grouped(self.fused)}"]
        lines.append(f"Through autograd: {_grouped(self.through_autograd)}")
        for name, error in list(self.bf16_accumulation.items())[:1]:
            lines.append(
                f"Plain bf16 accumulation would have been off by up to {error:.1e} ({name}), and bf16 "
                f"weights without masters would have lost {self.bf16_lost_updates:.1%} of the updates."
            )
        failed = ", ".join(check.name for check in self.checks if not check.passed)
        return "\n".join([*lines, *self.notes, "", f"FAILED: {failed}" if failed else "PASSED"])


def _number(value: float) -> str:
    return f"{value:7.1e}" if value else f"{0:7}"


def _grouped(names: list[str]) -> str:
    """By the last two parts of their names, as in ``q_proj.weight x 30``."""
    ends = Counter(".".join(re.sub(r"\.(\d+|default)(?=\.)", "", name).split(".")[-2:]) for name in names)
    return ", ".join(end + f" x {count}" * (count > 1) for end, count in ends.items()) or "none"
