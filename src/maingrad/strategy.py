"""The user's choice of precision and layout. It imports no torch, so the command line can read it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from maingrad.errors import MaingradError


def _option(default: Any, help: str, *, choices: tuple[Any, ...] = (), least: int | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "least": least})


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to train: precision, sharding and parallel layout. Every field is also a command-line flag.

    A *module pattern* is a shell-style pattern for a module's full name (``"*.mlp.gate"``) or for the name
    of its class (``"*RMSNorm"``). A pattern that matches nothing is an error.
    """

    precision: Literal["auto", "bf16", "fp16", "fp32"] = _option(
        "auto",
        "compute dtype; auto is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    amp_level: Literal["O1", "O2"] = _option(
        "O2", "O2: 16-bit weights over FP32 masters; O1: FP32 weights under autocast", choices=("O1", "O2")
    )
    keep_fp32: Sequence[str] = _option((), "patterns of modules that compute in FP32, as BatchNorm does")
    compact_masters: bool = _option(
        False, "with bf16 and AdamW, keep only the bits of a master that its weight lacks"
    )

    zero: int = _option(
        0, "shard optimizer state (1), gradients too (2), weights too (3)", choices=(0, 1, 2, 3)
    )
    zero_group: int | None = _option(None, "ranks that share one set of shards (default: all)", least=1)
    keep_whole: Sequence[str] = _option((), "patterns of modules whose weights stay whole at zero 3")
    offload: bool = _option(False, "keep masters and moments on the host, and update there")
    offload_weights: bool = _option(False, "at zero 3 with offload, keep the weight shards on the host too")

    tp: int = _option(1, "tensor-parallel size", least=1)
    sequence_parallel: bool = _option(False, "under tp, split norms and residuals by sequence")
    tp_plan: Sequence[str] = _option(
        (), "how tp splits modules, as pattern=style, on top of the model's own plan"
    )
    cp: int = _option(1, "context-parallel size", least=1)
    pp: int = _option(1, "pipeline stages", least=1)
    pp_schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = _option(
        "1f1b", "pipeline schedule", choices=("gpipe", "1f1b", "interleaved", "zero_bubble")
    )
    pp_chunks: int = _option(1, "model chunks per pipeline rank", least=1)
    pp_cuts: Sequence[int] = _option((), "the first block of each chunk but the first (default: balanced)")
    pp_shared: Sequence[str] = _option((), "patterns of modules outside the blocks that every stage holds")

    blocks: Sequence[str] = _option((), "patterns of the model's repeated blocks (default: found)")
    recompute: bool | float = _option(False, "recompute each block in backward, or this fraction of them")
    overlap: bool = _option(True, "communicate behind compute")
    bucket_mb: float | None = _option(None, "MiB of FP32 gradient per bucket (default: sized to the model)")
    compile: bool | Literal["auto"] = _option(
        "auto", "compile each block and capture CUDA graphs; auto means on a GPU"
    )

    initial_loss_scale: float = _option(2.0**8, "fp16: the first loss scale, a power of two")
    min_loss_scale: float = _option(2.0**-14, "fp16: the floor of the loss scale, a power of two")
    loss_scale_growth_interval: int = _option(1000, "fp16: good steps in a row that double it", least=1)
    loss_scale_hysteresis: int = _option(1, "fp16: overflows in a row that halve it", least=1)
    max_skipped_steps: int = _option(
        10, "stop after this many non-finite steps in a row (in fp16, at the floor)", least=1
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.name == "pp_cuts":
                object.__setattr__(self, option.name, _cuts(value))
            elif option.default == ():
                object.__setattr__(self, option.name, _patterns(option.name, value))
            elif not (value is None and option.default is None):
                self._check_value(option.name, value, option.default, **option.metadata)
        self._check_combination()

    @staticmethod
    def _check_value(
        name: str, value: Any, default: Any, help: str, choices: tuple[Any, ...], least: int | None
    ) -> None:
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if choices:
            valid = any(value == choice and type(value) is type(choice) for choice in choices)
            wanted = "one of " + ", ".join(map(str, choices))
        elif least is not None:
            valid = number and isinstance(value, int) and value >= least
            wanted = f"a whole number of at least {least}"
        elif name == "recompute":
            valid = isinstance(value, bool) or (number and 0 <= value <= 1)
            wanted = "true, false or a fraction between 0 and 1"
        elif name == "compile":
            valid, wanted = isinstance(value, bool) or value == "auto", "true, false or auto"
        elif isinstance(default, bool):
            valid, wanted = isinstance(value, bool), "true or false"
        elif name.endswith("loss_scale"):
            valid, wanted = number and math.frexp(value)[0] == 0.5, "a power of two"
        else:
            valid, wanted = number and 0 < value < math.inf, "a positive number"
        if not valid:
            raise MaingradError(f"{name} must be {wanted}, not {value!r}")

    def _check_combination(self) -> None:
        interleaved = self.pp_schedule == "interleaved"
        # Each row: an option that was set, whether it can act, and what would let it.
        needs = [
            ("zero_group", self.zero > 0, "zero 1, 2 or 3"),
            ("keep_whole", self.zero == 3, "zero=3"),
            ("offload_weights", self.zero == 3 and self.offload, "zero=3 and offload"),
            ("compact_masters", not self.offload, "masters on the device, without offload"),
            ("sequence_parallel", self.tp > 1, "tp of 2 or more"),
            ("tp_plan", self.tp > 1, "tp of 2 or more"),
            ("pp_schedule", self.pp > 1, "pp of 2 or more"),
            ("pp_cuts", self.pp > 1, "pp of 2 or more"),
            ("pp_shared", self.pp > 1, "pp of 2 or more"),
            ("pp_chunks", interleaved, "pp_schedule=interleaved"),
        ]
        scaling = "initial_loss_scale min_loss_scale loss_scale_growth_interval loss_scale_hysteresis"
        needs += [(name, self.precision == "fp16", "precision=fp16") for name in scaling.split()]
        defaults = {option.name: option.default for option in fields(self)}
        for name, acts, remedy in needs:
            if getattr(self, name) != defaults[name] and not acts:
                raise MaingradError(
                    f"{name}={getattr(self, name)!r} would have no effect: it needs {remedy}. "
                    f"Set that, or leave {name} out"
                )
        if interleaved and self.pp_chunks == 1:
            raise MaingradError(
                "pp_schedule='interleaved' with one chunk on each stage would be 1f1b: set pp_chunks=2 or "
                "more, or leave pp_schedule out"
            )
        if self.initial_loss_scale < self.min_loss_scale:
            raise MaingradError(
                f"initial_loss_scale={self.initial_loss_scale} is below min_loss_scale={self.min_loss_scale}"
            )


def _cuts(value: Any) -> tuple[int, ...]:
    cuts = [value] if isinstance(value, int) else value
    if isinstance(cuts, Sequence) and all(type(cut) is int for cut in cuts):
        return tuple(cuts)
    raise MaingradError(f"pp_cuts must be a list of block numbers such as [10, 20], not {value!r}")


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Mapping) and name == "tp_plan":
        return tuple(f"{pattern}={style}" for pattern, style in value.items())
    if isinstance(value, Sequence) and all(isinstance(pattern, str) for pattern in value):
        return tuple(value)
    raise MaingradError(f"{name} must be a list of module patterns such as ['*.norm'], not {value!r}")
