"""`maingrad.verify`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from typing import Any

import torch
from torch import nn

from maingrad.comm.group import default_variable
from maingrad.errors import MaingradError
from maingrad.hf.model_info import copy_of
from maingrad.loss.objective import LossFunction
from maingrad.optim.groups import as_list
from maingrad.options import AnyPath
from maingrad.runtime.specs import check_model
from maingrad.strategy import Strategy
from maingrad.train.reference import Reference
from maingrad.transforms.precision import Precision
from maingrad.verification.bits import same_bits
from maingrad.verification.compare import Comparison, rounds_differently
from maingrad.verification.inputs import materialize, random_steps, usual_micro_batches, without_dropout
from maingrad.verification.plain import Plain
from maingrad.verification.report import Check, Report
from maingrad.verification.watched import ObservedEngine

STEPS = 3
LEARNING_RATE = 1e-4
"""A wrong update stands out from the weights' rounding, and a pretrained model does not diverge."""
_NOT_EVALUATED = "The evaluation was not checked, since plain PyTorch cannot evaluate this model either: {}"
_NO_DROPOUT = "Dropout was turned off: plain PyTorch would draw other masks."


def verify(
    model: nn.Module,
    strategy: Strategy | None = None,
    batches: Sequence[Sequence[Any]] | None = None,
    *,
    optimizer: Callable[[nn.Module], Any] | None = None,
    loss_fn: LossFunction | None = None,
    max_grad_norm: float | None = 1.0,
    seed: int = 0,
    device: str | torch.device | None = None,
    weights: AnyPath | None = None,
    timeout: float | None = None,
    router_aux_loss_coef: float | None = None,
) -> Report:
    """Trains a copy of `model` for a few steps on this layout, and compares each with plain PyTorch.

    Every rank calls it with the same arguments. Those not named here are the Engine's.

    Args:
        batches: for each step, the micro-batches of all replicas together. The default is three steps of
            random tokens.
        optimizer: makes the optimizer, or a list of them, for a copy of the model. The default is AdamW.
    """
    settings: dict[str, Any] = {"loss_fn": loss_fn, "max_grad_norm": max_grad_norm, "seed": seed}
    settings |= {"device": device, "weights": weights, "timeout": timeout}
    return compare_run(
        model, strategy, batches, optimizer, router_aux_loss_coef=router_aux_loss_coef, **settings
    )


def compare_run(
    model: nn.Module,
    strategy: Strategy | None,
    batches: Sequence[Sequence[Any]] | None,
    optimizer: Callable[[nn.Module], Any] | None,
    reference: Reference | None = None,
    **settings: Any,
) -> Report:
    """`settings` are the Engine's. With a `reference`, the loss is that of its run's objective."""
    seed, coefficient = settings["seed"], settings["router_aux_loss_coef"]
    check_model(model)
    _check(batches, optimizer)
    make = optimizer or (lambda one: torch.optim.AdamW(one.parameters(), LEARNING_RATE, weight_decay=0.1))
    given, training = model, model.training
    model, had_dropout = without_dropout(model)
    trained = copy.deepcopy(model).train(training)
    engine = ObservedEngine(trained, make(trained), strategy, reference=reference, **settings)
    # A model's own code may run at a change of mode, and undo what the engine has done to it.
    trained.eval()
    trained.train()
    world, strategy = engine.world, engine.strategy
    precision = Precision.of(strategy, world.device)
    if batches is None:
        batches = random_steps(model, STEPS, usual_micro_batches(engine.dp_size, strategy.pp), seed)

    comparison, results, unevaluated = None, [], None
    before = engine.full_parameters()
    with world.together():
        if world.rank == 0:
            materialize(model, engine.weights, seed, world.device)
            plain = Plain(model, settings.get("loss_fn"), coefficient=coefficient)
            if reference is not None:
                frozen = copy_of(model if reference.model is None else reference.model)
                if reference.model is not None:
                    materialize(frozen, reference.weights, seed, world.device)
                plain.against(Plain(frozen, None), reference.arguments)
            comparison = Comparison(
                plain, as_list(make(model)), strategy, settings["max_grad_norm"], reference
            )
            comparison.start(before)
            unevaluated = plain.why_not_evaluated(batches[-1][0])
    unevaluated = world.first(unevaluated)
    with _deterministic(world.device, bitwise=precision.name != "fp32" and not rounds_differently(strategy)):
        for number, step in enumerate(map(list, batches)):
            own = step[engine.dp_rank :: engine.dp_size]
            # After an update where there is one, and before another, which shows what it has left behind.
            if number == len(batches) - 1 and not unevaluated:
                results.append(astuple(evaluated := engine.evaluate(engine.prepared(own))))
                with world.together():
                    if comparison is not None:
                        comparison.evaluation(step, before, evaluated, trained)
            # The two ways to call the engine reduce at different moments.
            seen = engine.observe(own, overlapped=number % 2 == 0)
            after = engine.full_parameters()
            results.append(astuple(seen.result))
            with world.together():
                if comparison is not None:
                    if not number:
                        plain.check_repeatable(step[0])
                    comparison.step(step, before, seen, after)
            before = after

    def build(kind: type[ObservedEngine], layout: Strategy) -> ObservedEngine:
        fresh, pinned = copy_of(given), {"device": world.device, "weights": engine.weights}
        return kind(fresh, make(fresh), layout, reference=reference, **settings | pinned)

    bits = [same_bits(build, strategy, batches)] if strategy.reproducible else []
    by_rank = world.host.exchange(repr(results))
    agreement = {"": sum(other != by_rank[0] for other in by_rank) / len(by_rank)}
    paths, report = engine.paths(), None
    if comparison is not None:
        sizes = " or ".join(map(str, sorted({len(step) for step in batches})))
        report = Report(
            engine.describe() | {"steps": f"{len(batches)} of {sizes} micro-batch(es) over all replicas"},
            [
                *comparison.checks(),
                Check("all ranks", "the first rank's loss, norm and count", 0.0, agreement),
                *bits,
            ],
            *paths,
            comparison.worst("bf16 accumulation"),
            comparison.lost_updates,
            [
                *comparison.notes(),
                *[_NO_DROPOUT] * had_dropout,
                *[_NOT_EVALUATED.format(unevaluated)] * bool(unevaluated),
            ],
        )
    first: Report = world.first(report)
    return first


def _check(batches: Any, optimizer: Any) -> None:
    if optimizer is not None and not callable(optimizer):
        raise MaingradError(
            "verify trains copies of the model, so optimizer must be a function that makes one, such as "
            "lambda model: torch.optim.AdamW(model.parameters())"
        )

    def holds_batches(step: Any) -> bool:
        return (
            isinstance(step, list | tuple)
            and bool(step)
            and all(isinstance(batch, Mapping | tuple | list) for batch in step)
        )

    if batches is not None and not (
        isinstance(batches, list | tuple) and batches and all(map(holds_batches, batches))
    ):
        raise MaingradError(
            "batches must be a list of steps, each a list of one or more micro-batches: [[batch, ...], ...]"
        )


@contextmanager
def _deterministic(device: torch.device, *, bitwise: bool) -> Iterator[None]:
    """On a GPU: no TF32 in convolutions, and with `bitwise`, a deterministic attention backward."""
    if device.type != "cuda":
        yield
        return
    try:
        with ExitStack() as restore, torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
            if bitwise:
                restore.enter_context(default_variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
                was = torch.are_deterministic_algorithms_enabled()
                warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
                restore.callback(torch.use_deterministic_algorithms, was, warn_only=warn_only)
                torch.use_deterministic_algorithms(True)
            yield
    except RuntimeError as error:
        if "deterministic implementation" not in str(error):
            raise
        raise MaingradError(
            f"{str(error).split()[0]} has no deterministic GPU kernel, so two 16-bit runs of this model "
            "differ by more than the bound: verify it with precision fp32, or on device cpu"
        ) from error
