"""What ``reproducible=True`` refuses, because its result would depend on the layout."""

from collections.abc import Mapping, Sequence

from torch import nn

from maingrad.compat import NormBase
from maingrad.errors import MaingradError
from maingrad.plan.model import inside_any
from maingrad.plan.spec import ParamSpec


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
