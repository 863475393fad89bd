"""The user's choice of precision and layout. It imports no torch, so the command line can read it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from maingrad.errors import MaingradError
from maingrad.options import POSITIVE, Rule, check_options, option, require

_SIZE: Rule = ("a whole number of at least 1", lambda value: value >= 1)
_STAGE: Rule = ("one of 0, 1, 2, 3", lambda value: 0 <= value <= 3)
_SHARE: Rule = ("true, false or a fraction between 0 and 1", lambda value: 0 <= value <= 1)
_SCALE: Rule = ("a power of two", lambda value: math.frexp(value)[0] == 0.5)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to train: precision, sharding and parallel layout. Every field is also a command-line flag.

    A *module pattern* is a shell-style pattern for a module's full name (``"*.mlp.gate"``) or for the name
    of its class (``"*RMSNorm"``). A pattern that matches nothing is an error.
    """

    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "compute dtype; auto is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU"
    )
    amp_level: Literal["O1", "O2"] = option(
        "O2", "O2: 16-bit weights over FP32 masters; O1: FP32 weights under autocast"
    )
    keep_fp32: Sequence[str] = option((), "patterns of modules that compute in FP32, as BatchNorm does")
    compact_masters: bool = option(
        False, "with bf16 and AdamW, keep only the bits of a master that its weight lacks"
    )

    zero: int = option(0, "shard optimizer state (1), gradients too (2), weights too (3)", _STAGE)
    zero_group: int | None = option(None, "ranks that share one set of shards (default: all)", _SIZE)
    keep_whole: Sequence[str] = option((), "patterns of modules whose weights stay whole at zero 3")
    offload: bool = option(False, "keep masters and moments on the host, and update there")
    offload_weights: bool = option(False, "at zero 3 with offload, keep the weight shards on the host too")

    tp: int = option(1, "tensor-parallel size", _SIZE)
    sequence_parallel: bool = option(False, "under tp, split norms and residuals by sequence")
    tp_plan: Sequence[str] = option(
        (), "how tp splits modules, as pattern=style, on top of the model's own plan"
    )
    cp: int = option(1, "context-parallel size", _SIZE)
    ep: int = option(1, "expert-parallel size: how many of the dp x cp ranks share a layer's experts", _SIZE)
    pp: int = option(1, "pipeline stages", _SIZE)
    pp_schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = option("1f1b", "pipeline schedule")
    pp_chunks: int = option(1, "model chunks per pipeline rank", _SIZE)
    pp_cuts: Sequence[int] = option((), "the first block of each chunk but the first (default: balanced)")
    pp_shared: Sequence[str] = option((), "patterns of modules outside the blocks that every stage holds")

    blocks: Sequence[str] = option((), "patterns of the model's repeated blocks (default: found)")
    recompute: bool | float = option(
        False, "recompute each block in backward, or this fraction of them", _SHARE
    )
    recompute_modules: Sequence[str] = option((), "patterns of modules within the blocks to recompute")
    offload_activations: bool = option(False, "keep what blocks save for backward in host memory")
    overlap: bool = option(True, "overlap communication with compute")
    bucket_mb: float | None = option(
        None, "MiB of FP32 gradient per bucket (default: sized to the model)", POSITIVE
    )
    compile: bool | Literal["auto"] = option(
        "auto", "compile each block and capture CUDA graphs; auto means on a GPU"
    )
    reproducible: bool = option(False, "the same bits on any number of replicas, ZeRO stage and pipeline cut")

    initial_loss_scale: float = option(2.0**8, "fp16: the first loss scale, a power of two", _SCALE)
    min_loss_scale: float = option(2.0**-14, "fp16: the floor of the loss scale, a power of two", _SCALE)
    loss_scale_growth_interval: int = option(1000, "fp16: good steps in a row that double it", _SIZE)
    loss_scale_hysteresis: int = option(1, "fp16: overflows in a row that halve it", _SIZE)
    max_skipped_steps: int = option(
        10, "stop after this many non-finite steps in a row (in fp16, at the floor)", _SIZE
    )

    def __post_init__(self) -> None:
        if isinstance(self.tp_plan, Mapping):
            pairs = [f"{pattern}={style}" for pattern, style in self.tp_plan.items()]
            object.__setattr__(self, "tp_plan", pairs)
        check_options(self)
        self._check_combination()

    def _check_combination(self) -> None:
        interleaved = self.pp_schedule == "interleaved"
        scaling = "initial_loss_scale min_loss_scale loss_scale_growth_interval loss_scale_hysteresis"
        # Each row: options, whether they have any effect here, and the setting that they need.
        needs = [
            ("zero_group", self.zero > 0, "zero 1, 2 or 3"),
            ("keep_whole", self.zero == 3, "zero=3"),
            ("offload_weights", self.zero == 3 and self.offload, "zero=3 and offload"),
            ("recompute_modules", self.recompute < 1, "blocks that recompute does not take whole"),
            ("compact_masters", not self.offload, "masters on the device, without offload"),
            ("sequence_parallel tp_plan", self.tp > 1, "tp of 2 or more"),
            ("pp_schedule pp_cuts pp_shared", self.pp > 1, "pp of 2 or more"),
            ("pp_chunks", interleaved, "pp_schedule=interleaved"),
            (scaling, self.precision == "fp16", "precision=fp16"),
        ]
        for names, acts, remedy in needs:
            for name in names.split():
                require(self, name, acts, f"{remedy}. Set that, or leave {name} out")
        if interleaved and self.pp_chunks == 1:
            raise MaingradError(
                "pp_schedule='interleaved' with one chunk on each stage would be 1f1b: set pp_chunks=2 or "
                "more, or leave pp_schedule out"
            )
        if self.reproducible and self.compile is True and (self.recompute_modules or self.ep > 1):
            raise MaingradError(
                "reproducible=True cannot keep compile=True with recompute_modules, which changes what is "
                "fused, or with ep, whose kernels follow the first shapes that a rank meets. Leave "
                "compile out"
            )
        if self.initial_loss_scale < self.min_loss_scale:
            raise MaingradError(
                f"initial_loss_scale={self.initial_loss_scale} is below min_loss_scale={self.min_loss_scale}"
            )
