"""What ``reproducible=True`` refuses, because its result would depend on the layout."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from maingrad.compat import NormBase, version_of
from maingrad.errors import MaingradError
from maingrad.plan.model import inside_any
from maingrad.plan.spec import ParamSpec
from maingrad.state.module_buffers import state_buffers
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Method, Wrapper

LAYOUT = """zero zero_group keep_whole offload offload_weights pp pp_schedule pp_chunks pp_cuts pp_shared
    recompute recompute_modules offload_activations overlap bucket_mb compact_masters max_skipped_steps"""
"""The fields of a `Strategy` that the bits do not depend on."""


def bits_depend_on(strategy: Strategy, precision: str, device: torch.device) -> dict[str, str]:
    kept = {name: value for name, value in asdict(strategy).items() if name not in LAYOUT.split()}
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    kept |= {"precision": precision, "compile": strategy.compile is True, "device": kind}
    return {name: str(value) for name, value in (kept | {"torch": torch.__version__}).items()}


def other_bits(then: Mapping[str, object], now: Mapping[str, str]) -> list[str]:
    """Where two results of `bits_depend_on` differ. A flag gives 256.0 where a config file gives 256."""
    return [
        f"{name} was {old}"
        for name, old in then.items()
        if name in now and str(old).removesuffix(".0") != now[name].removesuffix(".0")
    ]


def check_reproducible(model: nn.Module, blocks: Sequence[str], specs: Sequence[ParamSpec]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NormBase) and module.track_running_stats and module.training:
            raise MaingradError(
                f"reproducible=True cannot keep {name}, whose running statistics follow each replica's own "
                "micro-batches: put it in eval mode, use track_running_stats=False or GroupNorm, or leave "
                "reproducible out"
            )
        kinds = getattr(module, "rope_type", None)
        if "dynamic" in (kinds.values() if isinstance(kinds, Mapping) else [kinds]):
            raise MaingradError(
                f"reproducible=True cannot keep {name}, whose dynamic frequencies follow the longest "
                "sequence that each replica has met: use another rope_type, or leave reproducible out"
            )
    for spec in specs:
        in_block = any(inside_any(name, blocks) for name in (spec.name, *spec.aliases))
        if spec.trainable and len(spec.chunks) > 1 and in_block:
            raise MaingradError(
                f"reproducible=True cannot keep {spec.name}, which blocks in several pipeline chunks share: "
                "its gradient would be summed in another order. Keep them in one chunk with pp_cuts, or use "
                "pp=1"
            )


def guard_buffers(model: nn.Module) -> None:
    """Refuses a forward that changes a buffer of the state dict, which each replica would do by itself."""
    owners = {path: module for path, module in model.named_modules() if state_buffers(module)}

    def marks() -> dict[str, tuple[int, int]]:
        return {
            f"{path}.{key}".lstrip("."): (id(buffer), version_of(buffer))
            for path, module in owners.items()
            for key, buffer in state_buffers(module).items()
        }

    def guarding(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        before = marks()
        try:
            return forward(*args, **kwargs)
        finally:  # a pipeline chunk's forward ends with an exception
            if changed := [name for name, mark in marks().items() if before.get(name) != mark]:
                raise MaingradError(
                    f"reproducible=True cannot keep {changed[0]}, which the forward changes, and so follows "
                    "each replica's own micro-batches: put its module in eval mode, or leave reproducible out"
                )

    if owners:
        Wrapper(model, guarding)
