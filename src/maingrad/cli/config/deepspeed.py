"""Translates a DeepSpeed JSON. Its nested keys are spelt with dots: `zero_optimization.stage`."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from maingrad.cli.config.files import ConfigValue, Text
from maingrad.cli.config.foreign_keys import ALWAYS_FP32, COMMUNICATION, RECOMPUTE
from maingrad.cli.config.translation import FILE, FLAG, Settings, Translation

_DEEPSPEED = "DeepSpeed's default"
_ZERO = "zero_optimization"
_HALVES = ("bf16", "fp16")
_NEVER = 2**62


def _under(section: str, keys: str) -> str:
    return " ".join(f"{section}.{key}" for key in keys.split()) + " "


_NEEDLESS = {
    ALWAYS_FP32: """data_types.grad_accum_dtype communication_data_type fp32_allreduce prescale_gradients
        gradient_predivide_factor bf16.immediate_grad_update""",
    COMMUNICATION: _under(
        _ZERO,
        """allgather_partitions allgather_bucket_size reduce_scatter reduce_bucket_size contiguous_gradients
        round_robin_gradients sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold
        stage3_max_live_parameters stage3_max_reuse_distance ignore_unused_parameters
        memory_efficient_linear use_multi_rank_bucket_allreduce zero_hpz_partition_size
        mics_hierarchical_params_gather offload_optimizer.pin_memory offload_optimizer.buffer_count
        offload_optimizer.fast_init offload_optimizer.ratio offload_param.pin_memory
        offload_param.buffer_count offload_param.buffer_size offload_param.max_in_cpu""",
    )
    + "sparse_gradients disable_allgather fp16.auto_cast",
    "the whole model is always exported": _under(
        _ZERO, "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save"
    ),
    "one optimizer serves every stage": """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        optimizer.params.torch_adam""",
    "metrics.jsonl has time, memory and MFU": """steps_per_print wall_clock_breakdown memory_breakdown
        dump_state""",
    "overflows are counted in a row, and always checked for": """fp16.consecutive_hysteresis
        bf16.check_grad_overflow""",
}
_NEEDLESS_SECTIONS = {
    "activation_checkpointing": RECOMPUTE + ", when --recompute is given",
    "flops_profiler": "metrics.jsonl has time, memory and MFU",
    "comms_logger": "metrics.jsonl has time, memory and MFU",
    "csv_monitor": "metrics.jsonl has time, memory and MFU",
    "checkpoint": "every checkpoint loads on any layout",
    "aio": COMMUNICATION,
    "tensorboard": "logs go to output_dir",
    "wandb": "wandb reads its settings from the environment",
}
_LACKING = {
    "nothing is quantised for communication. Turn it off": (
        _under(_ZERO, "zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights"),
        "false",
    ),
    "master weights and gradients are always FP32. Turn it off": (
        "fp16.fp16_master_weights_and_grads",
        "false",
    ),
    "there is no such feature here. Turn it off": (
        """amp.enabled curriculum_learning.enabled progressive_layer_drop.enabled data_efficiency.enabled
        elasticity.enabled autotuning.enabled hybrid_engine.enabled optimizer.params.amsgrad""",
        "false",
    ),
    "AdamW always corrects its bias. Leave it out": ("optimizer.params.bias_correction", "true"),
    "the warm-up starts from 0. Leave it out": (
        _under("scheduler.params", "warmup_min_lr warmup_min_ratio"),
        "0",
    ),
    "the schedule starts at step 0. Leave it out": ("scheduler.params.last_batch_iteration", "-1"),
}
_RENAMED = {
    "train_batch_size": ("global_batch_size", int),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", int),
    "gradient_clipping": ("max_grad_norm", float),
    f"{_ZERO}.stage": ("zero", int),
    f"{_ZERO}.overlap_comm": ("overlap", bool),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.params.warmup_num_steps": ("warmup_steps", int),
    "scheduler.params.warmup_type": ("warmup_type", Literal["linear", "log"]),
}
_SCALER = _under("fp16", "loss_scale initial_scale_power min_loss_scale loss_scale_window hysteresis")
_OTHERS = f"""{_SCALER} fp16.enabled bf16.enabled torch_autocast.enabled optimizer.type
    optimizer.params.lr optimizer.params.betas optimizer.params.adam_w_mode
    scheduler.type {_under("scheduler.params", "warmup_max_lr total_num_steps cos_min_ratio")}
    {_under(_ZERO, "offload_optimizer.device offload_param.device cpu_offload mics_shard_size")}"""
_KNOWN = " ".join([_OTHERS, *_RENAMED, *_NEEDLESS.values(), *(keys for keys, _ in _LACKING.values())]).split()


def translate(config: dict[str, Text], file: str, settings: Settings) -> str:
    """Add the file's settings to the others, and say what became of its keys."""
    entries = {key: ConfigValue(text, file) for key, text in _flattened(config)}
    keys = Translation(entries, settings)
    for key, entry in entries.items():
        if entry.text == "auto" and key in _KNOWN:
            keys.needless(key, '"auto", so the flags and their defaults decide')
    if settings.strength("global_batch_size") == FLAG:
        keys.pass_over({"it follows from --global_batch_size": "gradient_accumulation_steps"})
    for key, (name, hint) in _RENAMED.items():
        keys.rename(key, name, hint)
    _precision(
        keys, open_choice=any(entries.get(f"{p}.enabled") == ConfigValue("auto", file) for p in _HALVES)
    )
    _zero(keys)
    _optimizer(keys, entries)
    _scheduler(keys)
    for logger in ("tensorboard", "wandb"):
        if keys.take(f"{logger}.enabled", bool):
            loggers = [*settings.get("report_to", ()), logger]
            if settings.strength("report_to") != FLAG:
                settings.remove("report_to")
            keys.set(f"{logger}.enabled", report_to=loggers)
    keys.pass_over(_NEEDLESS)
    keys.refuse_unless_off(_LACKING)
    for key in filter(keys.has, entries):
        section = key.partition(".")[0]
        if section in _NEEDLESS_SECTIONS:
            keys.needless(key, _NEEDLESS_SECTIONS[section])
        elif entries.get(f"{section}.enabled") == ConfigValue("false", file) and section not in _HALVES:
            keys.needless(key, "it is off")
    return keys.finish(os.path.basename(file), _KNOWN)


def _flattened(config: dict[str, Text], prefix: str = "") -> Iterator[tuple[str, Text]]:
    for key, value in config.items():
        name = prefix + {"bfloat16": "bf16"}.get(key, key)
        if isinstance(value, dict):
            yield from _flattened(value, name + ".")
        else:
            yield name, value


def _precision(keys: Translation, *, open_choice: bool) -> None:
    settings = keys.settings
    for half in _HALVES:
        key = f"{half}.enabled"
        if on := keys.take(key, bool):
            keys.set(key, precision=half)
        elif on is not None and settings.get("precision") == half and settings.strength("precision") == FILE:
            keys.refuse(key, f"the other config asks for {half}. Give only one")
        elif on is not None:
            keys.needless(key, "it is off")
    if keys.take("torch_autocast.enabled", bool):
        keys.set("torch_autocast.enabled", amp_level="O1")
        dtype = keys.take("torch_autocast.dtype", Literal["bfloat16", "float16"]) or "float16"
        keys.default("torch_autocast.dtype", precision="bf16" if dtype == "bfloat16" else "fp16")
    if not open_choice:
        keys.default("neither bf16 nor fp16 is enabled", precision="fp32")
    if settings.get("precision") != "fp16":
        keys.pass_over({"only fp16 scales the loss": _SCALER})
        return

    static = _positive(keys, "fp16.loss_scale", "0 means a dynamic scale")
    if static:
        scale = keys.loss_scale(static)
        fixed: dict[str, Any] = {"min_loss_scale": scale, "loss_scale_growth_interval": _NEVER}
        keys.set("fp16.loss_scale", initial_loss_scale=scale, **fixed)
        keys.pass_over({"the scale is static": _SCALER})
    if (power := keys.take("fp16.initial_scale_power", int)) is not None:
        keys.set(
            "fp16.initial_scale_power", initial_loss_scale=keys.loss_scale(2.0 ** max(-64, min(power, 64)))
        )
    if floor := _positive(keys, "fp16.min_loss_scale", "it is off"):
        keys.set("fp16.min_loss_scale", min_loss_scale=keys.loss_scale(floor))
    keys.rename("fp16.loss_scale_window", "loss_scale_growth_interval", int)
    keys.rename("fp16.hysteresis", "loss_scale_hysteresis", int)


def _positive(keys: Translation, key: str, if_zero: str) -> float | None:
    value: float | None = keys.take(key, float)
    if value is None or 0 < value < math.inf:
        return value
    if value == 0:
        keys.needless(key, if_zero)
    else:
        keys.refuse(key, "it must be zero or a positive number")
    return None


def _zero(keys: Translation) -> None:
    settings = keys.settings
    keys.rename(f"{_ZERO}.cpu_offload", "offload", bool)
    for part, name in (("offload_optimizer", "offload"), ("offload_param", "offload_weights")):
        key = f"{_ZERO}.{part}.device"
        device = keys.take(key, Literal["cpu", "nvme", "none"])
        if device == "nvme":
            keys.refuse(key, "state is offloaded to host memory only. Use cpu")
            keys.pass_over({"it is off": f"{_ZERO}.{part}.nvme_path"})
        elif device == "none":
            keys.needless(key, "it is off")
        elif device and name == "offload":
            keys.set(key, offload=True)
        elif device and settings.get("zero") == 3 and settings.get("offload", True):
            # The weight shards can live on the host only beside their masters.
            keys.set(key, offload=True, offload_weights=True)
        elif device:
            keys.needless(key, "weights are offloaded only at stage 3 with offload")
    if (size := keys.take(f"{_ZERO}.mics_shard_size", int)) is not None:
        if size > 0 and settings.get("zero"):
            keys.set(f"{_ZERO}.mics_shard_size", zero_group=size)
        else:
            keys.needless(f"{_ZERO}.mics_shard_size", "it is off")


def _optimizer(keys: Translation, entries: dict[str, ConfigValue]) -> None:
    if (kind := keys.take("optimizer.type", str)) is None:
        return
    if kind.lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
        keys.refuse("optimizer.type", "flags give AdamW or Muon. Pass another optimizer to maingrad.Trainer")
        keys.pass_over({"": " ".join(key for key in entries if key.startswith("optimizer."))})
        return
    keys.set("optimizer.type", optim="adamw")
    # DeepSpeed's Adam decouples its decay unless told otherwise.
    key = "optimizer.params.adam_w_mode"
    if (decoupled := keys.take(key, bool)) is not None:
        if not decoupled and kind.lower() != "adamw" and keys.settings.get("weight_decay"):
            keys.refuse(key, "weight decay is always decoupled. Leave it out")
        else:
            keys.needless(key, "weight decay is always decoupled")
    if (betas := keys.take("optimizer.params.betas", Sequence[float])) is not None:
        if len(betas) == 2:
            keys.set("optimizer.params.betas", adam_beta1=betas[0], adam_beta2=betas[1])
        else:
            keys.refuse("optimizer.params.betas", "it takes two numbers")
    if keys.has("scheduler.params.warmup_max_lr"):
        keys.pass_over({"the scheduler sets the rate": "optimizer.params.lr"})
    keys.rename("optimizer.params.lr", "learning_rate", float)


def _scheduler(keys: Translation) -> None:
    decays = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
    if (kind := keys.take("scheduler.type", str)) is None:
        return
    if kind not in decays:
        keys.refuse("scheduler.type", f"use {', '.join(decays)}, or pass a scheduler to maingrad.Trainer")
        return
    keys.set("scheduler.type", lr_scheduler_type=decays[kind])
    keys.rename("scheduler.params.warmup_max_lr", "learning_rate", float)
    keys.default(_DEEPSPEED, warmup_type="log")
    if keys.settings.get("lr_scheduler_type") == "constant":
        keys.pass_over(
            {"the rate does not decay": _under("scheduler.params", "total_num_steps cos_min_ratio")}
        )
    keys.rename("scheduler.params.total_num_steps", "decay_steps", int)
    key = "scheduler.params.cos_min_ratio"
    if (ratio := keys.take(key, float)) is not None:
        if (rate := keys.settings.get("learning_rate")) is None:
            keys.refuse(key, "it is a share of the peak rate: give --learning_rate")
        else:
            keys.set(key, min_learning_rate=ratio * rate)
