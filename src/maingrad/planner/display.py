"""Formats a plan as a table or as JSON."""

import json
from dataclasses import asdict
from typing import Any

from maingrad.planner.command import Plan
from maingrad.planner.estimate import Estimate, as_flags, payloads
from maingrad.planner.hardware import GIB

_COLUMNS = "# dp tp cp ep pp zero weights gradients optimizer activations buffers total host sent idle step"


def as_json(plan: Plan, model: str) -> str:
    estimator = plan.estimator
    layouts = [
        {
            "flags": _flags(plan, one),
            "strategy": asdict(one.strategy),
            "dp": one.run.mesh.dp,
            "per_device_train_batch_size": one.run.rows,
            "micro_batches": one.run.micro_batches,
            "memory_bytes": one.memory._asdict() | {"total": one.memory.total},
            "sent_bytes": one.sent,
            "payload_bytes": payloads(one.flows),
            "idle_fraction": one.idle,
            "step_seconds": one.seconds,
        }
        for one in plan.layouts
    ]
    about: dict[str, Any] = {"model": model, "parameters": estimator.parameters}
    about |= {"world_size": estimator.workload.world_size, "precision": estimator.precision.name}
    about |= _batch(plan) | {
        "hardware": asdict(estimator.hardware),
        "layouts": layouts,
        "absent": plan.absent,
    }
    return json.dumps(about, indent=2)


def as_text(plan: Plan, model: str) -> str:
    estimator = plan.estimator
    (ranks, length, samples), hardware = estimator.workload, estimator.hardware
    rows = [_COLUMNS.split()]
    for number, one in enumerate(plan.layouts, 1):
        mesh, (*parts, host) = one.run.mesh, one.memory
        sizes = [_figure(size / GIB) for size in (*parts, one.memory.total, host, one.sent)]
        axes = map(str, (number, mesh.dp, mesh.tp, mesh.cp, mesh.ep, mesh.pp, one.strategy.zero))
        rows.append([*axes, *sizes, f"{one.idle:.0%}", _figure(one.seconds)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    figures = {name: f"{value:g}" for name, value in asdict(hardware).items()}
    return "\n".join(
        [
            f"model     {model}, {estimator.parameters:,} parameters, in {estimator.precision.name}",
            f"step      {samples:,} samples of {length:,} tokens on {ranks:,} rank(s)",
            f"hardware  {as_flags(figures)}",
            "",
            *("  ".join(map(str.rjust, row, widths)) for row in rows),
            "",
            f"Memory is GiB on the fullest rank, of {_figure(hardware.usable / GIB)} that can be used. "
            "Sent is GiB for each rank and step.",
            "Step is an estimate in seconds, from the hardware figures above. The flags for maingrad train:",
            "",
            *(f"{number:>{widths[0]}}  {_flags(plan, one)}" for number, one in enumerate(plan.layouts, 1)),
            *[""] * bool(plan.absent),
            *(f"No {axis}: {reason}" for axis, reason in plan.absent.items()),
        ]
    )


def _batch(plan: Plan) -> dict[str, int]:
    _, length, samples = plan.estimator.workload
    return {"global_batch_size": samples, "max_length": length}


def _flags(plan: Plan, layout: Estimate) -> str:
    return as_flags(layout.settings | plan.assumed | _batch(plan))


def _figure(value: float) -> str:
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"
