"""Compares each step of a layout with its references. It runs on the first rank alone.

Gradients are compared at the weights that the layout had before the step, and the update starts from the
layout's own gradients. So Adam hides no error, and none is carried into the next step.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from maingrad.errors import MaingradError
from maingrad.parallel.precision import Precision
from maingrad.strategy import Strategy
from maingrad.verification.plain import LossFn, Outcome, Plain, Tensors
from maingrad.verification.report import Check
from maingrad.verification.watched import Alone, Observation

_FP32, _SAME_PRODUCTS, _MARGIN = 1e-5, 1e-6, 1.5
# Below this share of the whole norm, what FP32 finds of a gradient is the rounding of a true zero.
_ZERO = 1e-6
_NUMERIC = (
    "precision",
    "amp_level",
    "keep_fp32",
    "compile",
    "blocks",
    "min_loss_scale",
    "initial_loss_scale",
)

Errors = dict[str, float]


def rounds_differently(strategy: Strategy) -> bool:
    """Whether ranks add parts of an activation, or of its gradient, that one process makes in one product."""
    return strategy.tp * strategy.cp > 1


class Judge:
    def __init__(
        self,
        plain: Plain,
        optimizers: Sequence[torch.optim.Optimizer],
        strategy: Strategy,
        precision: Precision,
        loss_fn: LossFn | None,
        max_grad_norm: float | None,
    ) -> None:
        self._plain, self._optimizers, self._max_grad_norm = plain, optimizers, max_grad_norm
        self._name, self._apart = precision.name, rounds_differently(strategy)
        self._worst: dict[str, Errors] = defaultdict(dict)
        self._moved = self._lost = 0
        trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        for parameter in plain.parameters.values():
            parameter.requires_grad_(parameter.requires_grad and id(parameter) in trained)
        self._half: tuple[Plain, Alone] | None = None
        if precision.name != "fp32":
            model = copy.deepcopy(plain.model)
            numeric = replace(Strategy(), **{name: getattr(strategy, name) for name in _NUMERIC})
            still = torch.optim.SGD(model.parameters(), lr=0)
            self._half = (
                plain.in_16_bits(precision.compute, autocast=precision.autocast),
                Alone(model, still, numeric, loss_fn=loss_fn, device=precision.device),
            )

    def start(self, weights: Tensors) -> None:
        given = self._plain.weights()
        self._note("initial weights", _errors(weights, given, _norms(given)))

    def step(self, batches: Sequence[Any], before: Tensors, seen: Observation, after: Tensors) -> None:
        self._plain.load(before)
        in_bf16 = _RunningSum()
        exact, found = self._plain.run(batches, watch=in_bf16.add), seen.outcome()
        scales = _scales(exact.gradients, found.gradients)
        if not exact.count:
            raise MaingradError("a step's micro-batches have no target, so there is no gradient to compare")
        if not math.isfinite(_total(exact.gradients)):
            raise MaingradError(
                f"plain PyTorch in FP32 gets a gradient that is not finite (the loss is {exact.loss}), so "
                "nothing can be compared. Check the model and the batches, and lower the learning rate"
            )
        self._note("bf16 accumulation", _errors(in_bf16.means(exact.count), exact.gradients, scales))

        expected = exact
        if self._half is not None:
            plain, engine = self._half
            plain.load(before)
            self._note("plain", _errors(plain.run(batches, seen.scale).gradients, exact.gradients, scales))
            alone = engine.run(before, batches, seen.scale)
            self._note("one process", _errors(alone.gradients, exact.gradients, scales))
            expected = exact if self._apart else alone
        self._note("gradients", _errors(found.gradients, expected.gradients, scales))
        if seen.unreduced is not None:
            self._note("reduction", _errors(found.gradients, seen.unreduced, scales))
        self._note_scalars(seen, found, expected, exact)
        self._update(seen, exact.gradients, before, after)

    def _note_scalars(self, seen: Observation, found: Outcome, expected: Outcome, exact: Outcome) -> None:
        for name, ours, theirs in (
            ("targets", found.count, exact.count),
            ("loss", found.loss, expected.loss),
            ("gradient norm", seen.result.grad_norm, _total(expected.gradients)),
            ("clipping norm", seen.result.grad_norm, _total(found.gradients)),
        ):
            self._note(name, {"": abs(ours - theirs) / (abs(theirs) or 1)})

    def _update(self, seen: Observation, used: Iterable[str], before: Tensors, after: Tensors) -> None:
        # One division, by the norm that was checked above: Muon would magnify a last bit of the gradient.
        clip = max((seen.result.grad_norm + 1e-6) / (self._max_grad_norm or math.inf), 1)
        divisor = torch.tensor(seen.result.count * seen.scale * clip, dtype=torch.float32)
        if not seen.result.skipped:
            for name in used:
                parameter = self._plain.parameters[name]
                parameter.grad = (seen.sums[name] / divisor).to(parameter.device)
            for optimizer in self._optimizers:
                optimizer.step()
            self._plain.model.zero_grad()
        expected = self._plain.weights()
        sizes = {name: max(_norm(value), _norm(before[name])) for name, value in expected.items()}
        self._note("updated weights", _errors(after, expected, sizes))
        for name, value in expected.items():
            change, rounded = value - before[name], before[name].bfloat16()
            self._moved += int(change.count_nonzero())
            self._lost += int((change.ne(0) & (rounded + change).bfloat16().eq(rounded)).sum())

    def checks(self) -> list[Check]:
        fp32, single = "plain PyTorch in fp32", f"maingrad in {self._name} in one process"
        against, bound = fp32, _FP32
        if self._half is not None and self._apart:
            against = f"{fp32}; the bound is {_MARGIN} x the worst tensor of one process"
            bound = _MARGIN * max(self._worst["one process"].values())
        elif self._half is not None:
            against, bound = single, _SAME_PRODUCTS
        rows = [
            ("initial weights", "the model as given", 0.0),
            ("targets", "plain PyTorch's count", _SAME_PRODUCTS),
            *((name, against, bound) for name in ("loss", "gradient norm", "gradients")),
            (
                "one process",
                f"{fp32}; the bound is {_MARGIN} x the worst tensor of plain {self._name}",
                _MARGIN * max(self._worst.get("plain", {}).values(), default=0),
            ),
            ("reduction", "the FP32 sum of the ranks' gradients", _SAME_PRODUCTS),
            ("clipping norm", "the norm of the layout's own gradients", _FP32),
            ("updated weights", "the plain optimizer, given the layout's gradients", _FP32),
        ]
        return [Check(*row, self.worst(row[0])) for row in rows if row[0] in self._worst]

    def worst(self, name: str) -> Errors:
        return dict(sorted(self._worst[name].items(), key=lambda item: -item[1]))

    @property
    def lost_updates(self) -> float:
        return self._lost / (self._moved or 1)

    def _note(self, name: str, errors: Errors) -> None:
        worst = self._worst[name]
        for key, error in errors.items():
            worst[key] = max(worst.get(key, 0.0), math.inf if math.isnan(error) else error)


class _RunningSum:
    """As ``.grad`` adds up in a bf16 model."""

    def __init__(self) -> None:
        self._sums: Tensors = {}

    def add(self, gradients: Tensors) -> None:
        for name, gradient in gradients.items():
            self._sums[name] = gradient.bfloat16() + self._sums.get(name, 0)

    def means(self, count: float) -> Tensors:
        return {name: value.cpu().float() / count for name, value in self._sums.items()}


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _norms(tensors: Tensors) -> Errors:
    return {name: _norm(value) for name, value in tensors.items()}


def _total(tensors: Tensors) -> float:
    return math.hypot(*_norms(tensors).values())


def _scales(exact: Tensors, names: Iterable[str]) -> Errors:
    """What each tensor's error is divided by: its true norm, or the model's where that is zero."""
    norms, total = _norms(exact), _total(exact)
    return {name: norms[name] if norms.get(name, 0) > _ZERO * total else total for name in names}


def _errors(found: Tensors, expected: Tensors, scales: Mapping[str, float]) -> Errors:
    """A tensor that is left out is zero."""
    zero = torch.zeros(())
    return {
        name: _norm(found.get(name, zero) - expected.get(name, zero)) / (scale or 1)
        for name, scale in scales.items()
    }
