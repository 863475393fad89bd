"""Compares any layout with its reference, by the bounds of docs/reference/numerics.md.

Each step's gradients are compared at the weights that the engine had before that step, and its update with
what the plain optimizer makes of the engine's gradients. So no error hides behind Adam, and none piles up.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
import zoo
from ranks import close_groups, run_ranks
from routers import balancing_loss, router_calls

import maingrad
from maingrad.hf.model_info import config_of
from maingrad.verification.watched import observe_step

NUMERIC_OPTIONS = ("precision", "amp_level", "keep_fp32", "compile", "initial_loss_scale", "blocks")


@dataclass(frozen=True)
class Case:
    """`batches(step)` gives the step's micro-batches for all replicas: replica r takes every dp-th from r."""

    strategy: dict = field(default_factory=dict)
    model: Callable = zoo.causal_lm
    batches: Callable = zoo.token_batches
    loss_fn: Callable | None = None
    optimizer: Callable = zoo.adamw
    steps: int = 2
    max_grad_norm: float | None = 0.5
    random: bool = False
    """With dropout only the engine on one rank can be the reference."""
    device: str = "cpu"
    balancing: dict = field(default_factory=dict)
    """The Engine's options for the routers."""
    token_loss_fn: Callable | None = None

    def using(self, **strategy):
        return replace(self, strategy=self.strategy | strategy)

    def engine(self, **arguments):
        model = self.model()
        strategy = maingrad.Strategy(**{"precision": "fp32", "compile": False} | self.strategy)
        arguments = (
            {"loss_fn": self.loss_fn, "max_grad_norm": self.max_grad_norm} | self.balancing | arguments
        )
        arguments = {"token_loss_fn": self.token_loss_fn} | arguments
        return maingrad.Engine(model, self.optimizer(model), strategy, device=self.device, **arguments)

    def share(self, engine, step):
        return self.batches(step)[engine.dp_rank :: engine.dp_size]


REGRESSION = Case(model=zoo.mlp, batches=zoo.vector_batches, loss_fn=zoo.squared_error)


@dataclass
class Record:
    before: dict
    gradients: dict
    result: object
    after: dict


def observed_step(engine, batches, *, overlapped):
    """One step's mean gradients and its result. `train_step`'s are read as `maingrad verify` reads them."""
    if not overlapped:
        engine.accumulate(batches)
        return engine.full_gradients(), engine.step()
    seen = observe_step(engine, batches, overlapped=True)
    return seen.outcome().gradients, seen.result


def record(case):
    engine = case.engine()
    records, weights = [], engine.full_parameters()
    for step in range(case.steps):
        gradients, result = observed_step(engine, case.share(engine, step), overlapped=step % 2 == 0)
        records.append(Record(weights, gradients, result, engine.full_parameters()))
        weights = records[-1].after
    return records


def record_all(cases, run=record):
    records = []
    for case in cases:
        try:
            records.append(run(case))
            close_groups()
        except Exception as error:
            raise AssertionError(f"in {case}") from error
    return records


def errors(found, expected):
    """Relative L2 error by tensor. One whose true value is zero is judged against the whole model's norm."""
    assert list(found) == list(expected)
    total = math.sqrt(sum(float(value.double().square().sum()) for value in expected.values()))
    result = {}
    for name, value in expected.items():
        norm = float(value.double().norm())
        error = float((found[name].double() - value.double()).norm())
        result[name] = error and error / (norm if norm > 1e-5 * total else total or 1)
    return result


def assert_close(found, expected, bound, context=""):
    by_name = errors(found, expected)
    bad = {name: error for name, error in by_name.items() if not error <= bound}
    assert not bad, f"above {bound:g}: {bad} {context}"
    return max(by_name.values())


def _load(model, weights):
    model.load_state_dict(weights, strict=False)


def plain_gradients(model, batches, loss_fn=None):
    """Plain PyTorch. Leaves the mean gradient in ``.grad``, and returns it, the mean loss and the count."""
    return plain_step(model, batches, loss_fn)[:3]


def plain_step(model, batches, loss_fn=None, coefficient=None, token_loss_fn=None):
    """Also returns the balancing loss, which is in the gradient and not in the mean loss."""
    model.zero_grad()
    total = count = balancing = weighted = 0
    for batch in batches:
        with router_calls(model) as calls:
            if token_loss_fn is None:
                loss, targets = _plain_loss(model, batch, loss_fn)
            else:
                loss, targets = token_loss_fn(plain_log_probs(model, batch), batch.get("extras"))
        if calls and targets and (coefficient or (coefficient is None and loss_fn is None)):
            weight, value = balancing_loss(model, batch, calls, coefficient)
            balancing, weighted = balancing + value * targets, weighted + weight * value * targets
        total, count = total + loss, count + targets
    ((total + weighted) / count).backward()
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in model.named_parameters()
    }
    return gradients, float(total.detach() / count), count, float(torch.as_tensor(balancing).detach() / count)


def plain_logits(model, batch):
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "extras")}
    return model(**inputs, use_cache=False).logits


def plain_log_probs(model, batch):
    labels = batch["labels"][:, 1:]
    found = (
        plain_logits(model, batch)[:, :-1].float().log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])
    )
    return found[..., 0].where(labels != -100, 0)


def plain_divergence(student, teacher, beta):
    """For each row of logits, the generalised Jensen-Shannon divergence, and a KL divergence at its ends."""
    p, q = student.softmax(-1), teacher.softmax(-1)

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    mixture = beta * q + (1 - beta) * p
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


def _plain_loss(model, batch, loss_fn):
    if not isinstance(batch, dict):
        return (loss_fn or zoo.next_token_loss)(model(batch[0]), batch[1])
    if loss_fn is None and hasattr(model, "config"):  # transformers' own loss
        asks = getattr(config_of(model), "output_router_logits", False)
        batch = batch | {"output_router_logits": False} if asks or "output_router_logits" in batch else batch
        targets = int((batch["labels"][:, 1:] != -100).sum())
        return model(**batch, use_cache=False).loss * targets if targets else 0, targets
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return (loss_fn or zoo.next_token_loss)(model(**inputs), batch["labels"])


def assert_matches(case, records):
    """Returns the worst gradient error."""
    half = case.strategy.get("precision", "fp32") != "fp32"
    rounds_differently = half and any(case.strategy.get(axis, 1) > 1 for axis in ("tp", "cp", "ep"))
    plain = case.model()
    optimizers = case.optimizer(plain)
    assert_close(records[0].before, {name: value.detach() for name, value in plain.named_parameters()}, 0)
    alone = None
    if half or case.random:
        options = {key: value for key, value in case.strategy.items() if key in NUMERIC_OPTIONS}
        alone = replace(case, strategy=options).engine()

    worst = 0.0
    for step, seen in enumerate(records):
        context, batches = f"at step {step} of {case}", case.batches(step)
        _load(plain, seen.before)
        coefficient = case.balancing.get("router_aux_loss_coef")
        exact, loss, count, aux_loss = plain_step(
            plain, batches, case.loss_fn, coefficient, case.token_loss_fn
        )
        expected, bound = exact, 1e-5
        if alone is not None:
            _load(alone.model, seen.before)
            single, result = observed_step(alone, batches, overlapped=False)
            if rounds_differently:
                bound = 1.5 * max(errors(single, exact).values())
            else:
                expected, loss, aux_loss, bound = single, result.loss, result.aux_loss, 1e-6
        worst = max(worst, assert_close(seen.gradients, expected, bound, context))
        assert (seen.result.count, seen.result.skipped) == (count, False), context
        assert seen.result.loss == pytest.approx(loss, rel=bound), context
        assert seen.result.aux_loss == pytest.approx(aux_loss, rel=bound), context

        used = [
            (name, parameter) for name, parameter in plain.named_parameters() if parameter.grad is not None
        ]
        for name, parameter in used:
            parameter.grad = seen.gradients[name].clone()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), case.max_grad_norm or math.inf)
        assert seen.result.grad_norm == pytest.approx(float(norm), rel=1e-5), context
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
        assert_close(seen.after, {name: p.detach() for name, p in plain.named_parameters()}, 1e-5, context)
    return worst


def assert_ranks_match(case, ranks):
    """All ranks agree exactly, and match the reference."""
    first, *others = ranks
    for other in others:
        assert [seen.result for seen in other] == [seen.result for seen in first]
        assert_close(other[-1].after, first[-1].after, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in no optimizer")
        assert_matches(case, first)


def check(world, case, timeout=120):
    """Runs the case on `world` real ranks. For several cases there is `spawns.each`."""
    assert_ranks_match(case, run_ranks(world, record, case, timeout=timeout) if world > 1 else [record(case)])
