"""Compares each step of a layout with its references. It runs on rank 0 only.

Gradients are compared at the weights that the layout had before the step, and the update starts from the
layout's own gradients. So Adam hides no error, and none is carried into the next step.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.optim.muon import step_stacks
from maingrad.optim.results import EvalResult
from maingrad.state.module_buffers import state_buffers
from maingrad.strategy import Strategy
from maingrad.train.reference import Reference
from maingrad.transforms.compile import compiles
from maingrad.transforms.precision import Precision
from maingrad.verification.plain import Outcome, Plain, Tensors
from maingrad.verification.report import Check
from maingrad.verification.routing import experts, record_routing, rerouted
from maingrad.verification.watched import Observation, SingleProcessEngine

_FP32, _SAME_GEMMS, _MARGIN = 1e-5, 1e-6, 1.5
# Under a bound above this, a wrong gradient could pass.
_LOOSEST_USEFUL = 0.25
# Below this share of the whole norm, an FP32 gradient is the rounding error of a true zero.
_ZERO = 1e-6
# Where FP32 cannot reach its bound, a layout may be this many times as far from float64 as plain FP32 is.
_FP32_MARGIN = 3
# Two results that are each this far from float64 can miss the bound against each other.
_OUT_OF_REACH = _FP32 / 2
# A tensor that plain FP32 gets this well keeps the bound, since the margin would allow it no more.
_WITHIN_REACH = _FP32 / (1 + _FP32_MARGIN)
# A 16-bit loss may be off by one rounding, plus this many times a micro-batch's error in plain 16 bits.
_LOSS_MARGIN = 3
_NUMERIC = "precision amp_level keep_fp32 compile blocks min_loss_scale initial_loss_scale reproducible"

Errors = dict[str, float]


def rounds_differently(strategy: Strategy) -> bool:
    """Whether ranks sum parts of an activation, or of its gradient, that one process gets from one GEMM."""
    return strategy.tp * strategy.cp * strategy.ep > 1


class Comparison:
    def __init__(
        self,
        plain: Plain,
        optimizers: Sequence[Any],
        strategy: Strategy,
        max_grad_norm: float | None,
        reference: Reference | None = None,
    ) -> None:
        precision = Precision.of(strategy, plain.device)
        self._plain, self._optimizers, self._max_grad_norm = plain, optimizers, max_grad_norm
        self._name, self._rounds_differently = precision.name, rounds_differently(strategy)
        self._rounding = torch.finfo(precision.compute).eps / 2
        self._worst: dict[str, Errors] = defaultdict(dict)
        self._moved = self._lost = 0
        self._no_float64: str | None = None
        self._rerouted: Counter[str] = Counter()
        # A hook would make the one process compile other code than the layout does.
        self._may_hook = not compiles(strategy, precision.device)
        trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        for parameter in plain.parameters.values():
            parameter.requires_grad_(parameter.requires_grad and id(parameter) in trained)
        self._half: tuple[Plain, SingleProcessEngine] | None = None
        if precision.name != "fp32":
            model = copy.deepcopy(plain.model)
            names = _NUMERIC.split()
            if strategy.recompute_modules and compiles(strategy, precision.device):
                # Recomputing a part of a block changes what is fused, and so where values are rounded.
                names += ["recompute", "recompute_modules"]
            numeric = Strategy(**{name: getattr(strategy, name) for name in names})
            still = torch.optim.SGD(model.parameters(), lr=0)
            same: dict[str, Any] = {"loss_fn": plain.loss_fn, "router_aux_loss_coef": plain.coefficient}
            self._half = (
                plain.in_16_bits(precision.compute, autocast=precision.autocast),
                SingleProcessEngine(
                    model, still, numeric, device=precision.device, reference=reference, **same
                ),
            )

    def start(self, weights: Tensors) -> None:
        given = self._plain.weights()
        self._record("initial weights", _errors(weights, given, _norms(given)))

    def step(self, batches: Sequence[Any], before: Tensors, seen: Observation, after: Tensors) -> None:
        self._plain.load(before)
        in_bf16: Tensors = {}

        def accumulate_in_bf16(gradients: Tensors) -> None:
            for name, gradient in gradients.items():
                in_bf16[name] = gradient.bfloat16() + in_bf16.get(name, 0)

        with record_routing(self._plain.model) as choices:
            exact, found = self._plain.run(batches, observe=accumulate_in_bf16), seen.outcome()
        scales = _scales(exact.gradients, found.gradients)
        if not exact.count:
            raise MaingradError("a step's micro-batches have no target, so there is no gradient to compare")
        if not math.isfinite(_total(exact.gradients)):
            raise MaingradError(
                f"plain PyTorch in FP32 gets a gradient that is not finite (the loss is {exact.loss}), so "
                "nothing can be compared. Check the model and the batches, and lower the learning rate"
            )
        means = {name: value.cpu().float() / exact.count for name, value in in_bf16.items()}
        self._record("bf16 accumulation", _errors(means, exact.gradients, scales))

        expected, loss = exact, exact.loss
        if self._half is not None:
            plain, engine = self._half
            plain.load(before)
            with (
                record_routing(plain.model) as theirs,
                record_routing(engine.model, enabled=self._may_hook) as ours,
            ):
                rounded, alone = plain.run(batches, seen.scale), engine.run(before, batches, seen.scale)
            self._record("plain", _errors(rounded.gradients, exact.gradients, scales))
            self._record("one process", _errors(alone.gradients, exact.gradients, scales))
            # Rounding can undo a small update of every weight at once, which moves the loss by percents.
            self._plain.load(engine.rounded(before))
            with torch.no_grad():
                held = self._plain.run(batches)
            self._plain.load(before)
            self._record("plain loss", _loss_noise(rounded, held))
            self._record("loss, one process", _error(alone.loss, held.loss))
            if ours:
                self._rerouted.update(ours=rerouted(ours, choices), theirs=rerouted(theirs, choices))
            expected, loss = (exact, held.loss) if self._rounds_differently else (alone, alone.loss)
        self._record("targets", _error(found.count, exact.count))
        self._record("loss", _error(found.loss, loss))
        if (found.aux_loss or expected.aux_loss) and not (self._half and self._rounds_differently):
            self._record("balancing loss", _error(found.aux_loss, expected.aux_loss))
        self._record("clipping norm", _error(seen.result.grad_norm, _total(found.gradients)))
        if seen.unreduced is not None:
            self._record("reduction", _errors(found.gradients, seen.unreduced, scales))
        errors = _gradient_errors(found.gradients, seen.result.grad_norm, expected.gradients, scales)
        if self._half is None and any(error > _FP32 for error in errors.values()):
            errors = self._recheck_in_float64(
                batches, errors, found.gradients, seen.result.grad_norm, exact.gradients
            )
        self._record_gradients("", errors)
        self._update(seen, exact.gradients, before, after)

    def evaluation(
        self, batches: Sequence[Any], weights: Tensors, found: EvalResult, model: nn.Module
    ) -> None:
        """`model` is the layout's. Its running statistics are of the first replica's samples alone."""
        outcomes, weights = [], weights if self._half is None else self._half[1].rounded(weights)
        for plain in (self._plain, *(self._half or ())[:1]):
            plain.load(weights)
            for name, module in plain.model.named_modules():
                for key, buffer in state_buffers(module).items():
                    theirs = model.get_submodule(name).get_buffer(key)
                    if (theirs.dtype, theirs.shape) == (buffer.dtype, buffer.shape):
                        buffer.copy_(theirs)
            outcomes.append(plain.evaluate(batches))
        self._record("targets", _error(found.count, outcomes[0].count))
        self._record("evaluation", _error(found.loss, outcomes[0].loss))
        self._record("plain loss", _loss_noise(outcomes[-1], outcomes[0]))

    def _recheck_in_float64(
        self, batches: Sequence[Any], errors: Errors, found: Tensors, norm: float, plain: Tensors
    ) -> Errors:
        """Checks against float64 the misses that FP32's own rounding can explain, and returns the rest."""
        try:
            true = self._plain.in_float64().run(batches).gradients
        except RuntimeError as error:  # no float64 kernel, or no room
            self._no_float64 = str(error).partition("\n")[0]
            return errors
        scales = _scales(true, found)
        own = _errors(plain, true, scales)
        if not max(own.values()) > _OUT_OF_REACH:
            return errors
        # The norm has no error of its own: it is as far off as the tensors allow.
        moved = [key for key, error in errors.items() if error > _FP32 and own.get(key, 1) > _WITHIN_REACH]
        if moved:
            ours = _gradient_errors(found, norm, true, scales)
            self._record("plain fp32", own)
            self._record("missed", {key: errors[key] for key in moved})
            self._record_gradients(", float64", {key: ours[key] for key in moved})
        return {key: error for key, error in errors.items() if key not in moved}

    def _record_gradients(self, suffix: str, errors: Errors) -> None:
        for key, error in errors.items():
            self._record(("gradients" if key else "gradient norm") + suffix, {key: error})

    def _update(self, seen: Observation, used: Iterable[str], before: Tensors, after: Tensors) -> None:
        # One division, by the norm that was checked above: Muon would magnify a last bit of the gradient.
        clip = max((seen.result.grad_norm + 1e-6) / (self._max_grad_norm or math.inf), 1)
        divisor = torch.tensor(seen.result.count * seen.scale * clip, dtype=torch.float32)
        if not seen.result.skipped:
            for name in used:
                parameter = self._plain.parameters[name]
                parameter.grad = (seen.sums[name] / divisor).to(parameter.device)
            for optimizer in self._optimizers:
                if type(optimizer) is torch.optim.Muon:
                    step_stacks(optimizer)
                optimizer.step()
            self._plain.model.zero_grad()
        expected = self._plain.weights()
        sizes = {name: max(_norm(value), _norm(before[name])) for name, value in expected.items()}
        self._record("updated weights", _errors(after, expected, sizes))
        for name, value in expected.items():
            change, rounded = value - before[name], before[name].bfloat16()
            self._moved += int(change.count_nonzero())
            self._lost += int((change.ne(0) & (rounded + change).bfloat16().eq(rounded)).sum())

    def checks(self) -> list[Check]:
        fp32, single = "plain PyTorch in fp32", f"maingrad in {self._name} in one process"
        limit = f"the bound is {_MARGIN} x the worst tensor of"
        in_float64 = (
            f"plain PyTorch in float64; the bound is {_FP32_MARGIN} x the worst tensor of plain fp32",
            _FP32_MARGIN * self._max("plain fp32"),
        )
        against, bound = of_loss = fp32, _FP32
        if self._half is not None:
            of_loss = (
                f"{fp32}, weights rounded; the bound is a rounding + {_LOSS_MARGIN} x plain {self._name}'s",
                self._rounding + _LOSS_MARGIN * self._max("plain loss"),
            )
        if self._half is not None and self._rounds_differently:
            against, bound = f"{fp32}; {limit} one process", _MARGIN * self._max("one process")
        elif self._half is not None:
            against, bound = single, _SAME_GEMMS
        rows = [
            ("initial weights", "the model as given", 0.0),
            ("targets", "plain PyTorch's count", _SAME_GEMMS),
            ("loss", *(of_loss if self._rounds_differently else (against, bound))),
            *((name, against, bound) for name in ("balancing loss", "gradient norm", "gradients")),
            *((f"{name}, float64", *in_float64) for name in ("gradient norm", "gradients")),
            ("one process", f"{fp32}; {limit} plain {self._name}", _MARGIN * self._max("plain")),
            *((name, *of_loss) for name in ("loss, one process", "evaluation")),
            ("reduction", "the FP32 sum of the ranks' gradients", _SAME_GEMMS),
            ("clipping norm", "the norm of the layout's own gradients", _FP32),
            ("updated weights", "the plain optimizer, given the layout's gradients", _FP32),
        ]
        return [Check(*row, self.worst(row[0])) for row in rows if row[0] in self._worst]

    def notes(self) -> Iterator[str]:
        if missed := self._worst.get("missed"):
            what = [f"{len(missed.keys() - {''})} tensor(s)", *["the gradient norm"] * ("" in missed)]
            yield (
                f"The float64 yardstick was used: {' and '.join(what)} missed {_FP32:g} against plain fp32, "
                f"by up to {self._max('missed'):.1e}, where fp32 cannot reach that. Against float64, plain "
                f"fp32 is itself off by up to {self._max('plain fp32'):.1e}, and this layout by "
                f"{self._max('gradients, float64', 'gradient norm, float64'):.1e}."
            )
        if self._no_float64 is not None:
            yield (
                f"Whether fp32 can reach {_FP32:g} on this model is not known, since it does not run in "
                f"float64: {self._no_float64}"
            )

        if not self._moved:
            yield "No weight moved, so the update was not put to the test: is the learning rate too low?"
        checks = self.checks()
        if (loosest := max(check.bound for check in checks)) > _LOOSEST_USEFUL:
            yield (
                f"A bound of {loosest:.2g} shows little: this model amplifies rounding on these batches, "
                "even in one process. Try one step or a lower learning rate"
                + (", and verify the layout in fp32 too." if self._half else ".")
            )
        failed = [check for check in checks if not check.passed]
        noisy = {"one process", *["gradients"] * (self._rounds_differently and self._half is not None)}
        if failed and all(check.name in noisy and check.error < 2 * check.bound for check in failed):
            yield (
                f"A {_MARGIN} x bound compares two samples of rounding noise, and on a small model with few "
                "tokens a sound run now and then just exceeds it. A fault fails every time: run again with "
                "another seed and more tokens."
            )
        if self._half is not None and experts(self._plain.model):
            yield from self._routing_notes({check.name for check in failed})

    def _routing_notes(self, failed: set[str]) -> Iterator[str]:
        if self._rerouted.total():
            yield (
                f"The routing differed from fp32's: maingrad in {self._name} sent {self._rerouted['ours']} "
                f"token(s) of a layer to other experts, and plain {self._name} sent "
                f"{self._rerouted['theirs']}. A last bit can do that. The {_MARGIN} x bounds then compare "
                "such jumps, and can fail a sound layout or pass a wrong one: verify it in fp32 too."
            )
        # Where the routing was not recorded, as it never is on the layout's own ranks.
        elif ("one process" in failed and not self._rerouted) or (
            "gradients" in failed and self._rounds_differently
        ):
            yield "In 16 bits a last bit can send a token to another expert: verify this layout in fp32 too."

    def worst(self, name: str) -> Errors:
        return dict(sorted(self._worst[name].items(), key=lambda item: -item[1]))

    @property
    def lost_updates(self) -> float:
        return self._lost / (self._moved or 1)

    def _max(self, *names: str) -> float:
        return max((error for name in names for error in self._worst.get(name, {}).values()), default=0.0)

    def _record(self, name: str, errors: Errors) -> None:
        worst = self._worst[name]
        for key, error in errors.items():
            worst[key] = max(worst.get(key, 0.0), math.inf if math.isnan(error) else error)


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


def _error(found: float, expected: float) -> Errors:
    return {"": abs(found - expected) / (abs(expected) or 1)}


def _loss_noise(found: Outcome, expected: Outcome) -> Errors:
    """The root mean square of the micro-batches' errors. Unlike the step's error, it cannot cancel."""
    pairs = zip(found.parts, expected.parts, strict=True)
    squares = sum((ours - theirs) ** 2 / count for (ours, _), (theirs, count) in pairs if count)
    return {"": math.sqrt(squares / (expected.count or 1)) / (abs(expected.loss) or 1)}


def _gradient_errors(found: Tensors, norm: float, expected: Tensors, scales: Mapping[str, float]) -> Errors:
    """By tensor, and under the key "" that of the `norm`."""
    return _error(norm, _total(expected)) | _errors(found, expected, scales)


def _errors(found: Tensors, expected: Tensors, scales: Mapping[str, float]) -> Errors:
    """A tensor that is left out is zero."""
    zero = torch.zeros(())
    return {
        name: _norm(found.get(name, zero) - expected.get(name, zero)) / (scale or 1)
        for name, scale in scales.items()
    }
