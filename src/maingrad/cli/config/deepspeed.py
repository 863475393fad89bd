"""Translates a DeepSpeed JSON. Nested keys are written with dots: `zero_optimization.stage`."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from maingrad.cli.config.files import ConfigValue, Value
from maingrad.cli.config.translation import FILE, FLAG, OFF, Settings, Translation
from maingrad.train.foreign_keys import ALWAYS_FP32, COMMUNICATION, RECOMPUTE, SPLIT_EXPERTS

_ZERO = "zero_optimization"
_PRECISIONS = ("bf16", "fp16")
_NEVER = 2**62
_METRICS = "metrics.jsonl has time, memory and MFU"


def _under(section: str, keys: str) -> str:
    return " ".join(f"{section}.{key}" for key in keys.split()) + " "


_IGNORED = {
    ALWAYS_FP32: """data_types.grad_accum_dtype communication_data_type fp32_allreduce prescale_gradients
        gradient_predivide_factor bf16.immediate_grad_update""",
    COMMUNICATION: _under(
        _ZERO,
        """allgather_partitions allgather_bucket_size reduce_scatter reduce_bucket_size contiguous_gradients
        round_robin_gradients sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold
        stage3_max_live_parameters stage3_max_reuse_distance prefetch_bucket_size param_persistence_threshold
        max_live_parameters max_reuse_distance stage3_model_persistence_threshold model_persistence_threshold
        ignore_unused_parameters
        memory_efficient_linear use_multi_rank_bucket_allreduce zero_hpz_partition_size
        mics_hierarchical_params_gather offload_optimizer.pin_memory offload_optimizer.buffer_count
        offload_optimizer.fast_init offload_optimizer.ratio offload_param.pin_memory
        offload_param.buffer_count offload_param.buffer_size offload_param.max_in_cpu""",
    )
    + "sparse_gradients disable_allgather fp16.auto_cast",
    "the whole model is always exported": _under(
        _ZERO,
        """stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
        gather_16bit_weights_on_model_save""",
    ),
    "one optimizer serves every stage": """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        optimizer.params.torch_adam""",
    SPLIT_EXPERTS: "expert_parallel.expert_tensor_parallel_size",
    "the experts are found, and run, by themselves": _under(
        "expert_parallel",
        """preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3
        use_grouped_mm""",
    ),
    _METRICS: "steps_per_print wall_clock_breakdown memory_breakdown dump_state",
    "overflows are counted in a row, and always checked for": """fp16.consecutive_hysteresis
        bf16.check_grad_overflow""",
}
_IGNORED_SECTIONS = {
    "activation_checkpointing": RECOMPUTE + ", when --recompute is given",
    **dict.fromkeys(("flops_profiler", "comms_logger", "csv_monitor"), _METRICS),
    "checkpoint": "every checkpoint loads on any layout",
    "aio": COMMUNICATION,
    "tensorboard": "logs go to output_dir",
    "wandb": "wandb reads its settings from the environment",
}
_UNSUPPORTED = {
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
    "activation_checkpointing.cpu_checkpointing": ("offload_activations", bool),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.params.warmup_num_steps": ("warmup_steps", int),
    "scheduler.params.warmup_type": ("warmup_type", Literal["linear", "log"]),
}
_SCALER = _under("fp16", "loss_scale initial_scale_power min_loss_scale loss_scale_window hysteresis")
_OTHERS = f"""{_SCALER} fp16.enabled bf16.enabled torch_autocast.enabled optimizer.type
    optimizer.params.lr optimizer.params.betas optimizer.params.adam_w_mode
    expert_parallel.enabled expert_parallel.autoep_size
    scheduler.type {_under("scheduler.params", "warmup_max_lr total_num_steps cos_min_ratio")}
    {_under(_ZERO, "offload_optimizer.device offload_param.device cpu_offload mics_shard_size")}"""
_KNOWN = " ".join(
    [_OTHERS, *_RENAMED, *_IGNORED.values(), *(keys for keys, _ in _UNSUPPORTED.values())]
).split()


def translate(config: dict[str, Value], file: str, settings: Settings) -> list[str]:
    """Add the file's settings to the others, and return the notes on its keys."""
    entries = {key: ConfigValue(text, file) for key, text in _flattened(config)}
    keys = Translation(entries, settings)
    for key, entry in entries.items():
        if entry.text == "auto" and key in _KNOWN:
            keys.ignore(key, '"auto", so the flags and their defaults decide')
    if settings.priority("global_batch_size") == FLAG:
        keys.ignore_all({"it follows from --global_batch_size": "gradient_accumulation_steps"})
    for key, (name, hint) in _RENAMED.items():
        keys.rename(key, name, hint)
    _precision(keys, auto=any(entries.get(f"{name}.enabled") == ("auto", file) for name in _PRECISIONS))
    _zero(keys)
    _experts(keys)
    _optimizer(keys, entries)
    _scheduler(keys)
    for logger in ("tensorboard", "wandb"):
        if keys.take(f"{logger}.enabled", bool):
            loggers = [*settings.get("report_to", ()), logger]
            if settings.priority("report_to") != FLAG:
                settings.values.pop("report_to", None)
            keys.set(f"{logger}.enabled", report_to=loggers)
    keys.ignore_all(_IGNORED)
    keys.refuse_unless_off(_UNSUPPORTED)
    for key in filter(keys.has, entries):
        section = key.partition(".")[0]
        if section in _IGNORED_SECTIONS:
            keys.ignore(key, _IGNORED_SECTIONS[section])
        elif entries.get(f"{section}.enabled") == ("false", file) and section not in _PRECISIONS:
            keys.ignore(key, OFF)
    return keys.finish(os.path.basename(file), _KNOWN)


def _flattened(config: dict[str, Value], prefix: str = "") -> Iterator[tuple[str, Value]]:
    for key, value in config.items():
        name = prefix + {"bfloat16": "bf16"}.get(key, key)
        if isinstance(value, dict):
            yield from _flattened(value, name + ".")
        else:
            yield name, value


def _precision(keys: Translation, *, auto: bool) -> None:
    settings = keys.settings
    for precision in _PRECISIONS:
        key = f"{precision}.enabled"
        if on := keys.take(key, bool):
            keys.set(key, precision=precision)
        elif (
            on is not None
            and settings.get("precision") == precision
            and settings.priority("precision") == FILE
        ):
            keys.refuse(key, f"the other config asks for {precision}. Give only one")
        elif on is not None:
            keys.ignore(key, OFF)
    if keys.take("torch_autocast.enabled", bool):
        keys.set("torch_autocast.enabled", amp_level="O1")
        dtype = keys.take("torch_autocast.dtype", Literal["bfloat16", "float16"]) or "float16"
        keys.default("torch_autocast.dtype", precision="bf16" if dtype == "bfloat16" else "fp16")
    if not auto:
        keys.default("neither bf16 nor fp16 is enabled", precision="fp32")
    if settings.get("precision") != "fp16":
        keys.ignore_all({"only fp16 scales the loss": _SCALER})
        return

    if static := _positive(keys, "fp16.loss_scale", "0 means a dynamic scale"):
        scale = keys.loss_scale(static)
        fixed: dict[str, Any] = {"min_loss_scale": scale, "loss_scale_growth_interval": _NEVER}
        keys.set("fp16.loss_scale", initial_loss_scale=scale, **fixed)
        keys.ignore_all({"the scale is static": _SCALER})
    if (power := keys.take(key := "fp16.initial_scale_power", int)) is not None:
        keys.set(key, initial_loss_scale=keys.loss_scale(2.0 ** max(-64, min(power, 64))))
    if floor := _positive(keys, "fp16.min_loss_scale", OFF):
        keys.set("fp16.min_loss_scale", min_loss_scale=keys.loss_scale(floor))
    keys.rename("fp16.loss_scale_window", "loss_scale_growth_interval", int)
    keys.rename("fp16.hysteresis", "loss_scale_hysteresis", int)


def _positive(keys: Translation, key: str, if_zero: str) -> float | None:
    value: float | None = keys.take(key, float)
    if value is None or 0 < value < math.inf:
        return value
    if value == 0:
        keys.ignore(key, if_zero)
    else:
        keys.refuse(key, "it must be zero or a positive number")
    return None


def _zero(keys: Translation) -> None:
    settings = keys.settings
    keys.rename(f"{_ZERO}.cpu_offload", "offload", bool)
    for part in ("offload_optimizer", "offload_param"):
        key = f"{_ZERO}.{part}.device"
        device = keys.take(key, Literal["cpu", "nvme", "none"])
        if device == "nvme":
            keys.refuse(key, "state is offloaded to host memory only. Use cpu")
            keys.ignore_all({OFF: f"{_ZERO}.{part}.nvme_path"})
        elif device == "none" or (device and part == "offload_optimizer"):
            keys.set_if(device == "cpu", key, offload=True)
        elif device:
            # Weight shards can be in host memory only together with their master weights.
            on = settings.get("zero") == 3 and settings.get("offload", True)
            why = "weights are offloaded only at stage 3 with offload"
            keys.set_if(on, key, why, offload=True, offload_weights=True)
    if (size := keys.take(key := f"{_ZERO}.mics_shard_size", int)) is not None:
        keys.set_if(size > 0 and settings.get("zero"), key, zero_group=size)


def _experts(keys: Translation) -> None:
    if (on := keys.take("expert_parallel.enabled", bool)) is not None:
        keys.ignore("expert_parallel.enabled", "ep sets the size" if on else OFF)
    if (size := keys.take(key := "expert_parallel.autoep_size", int)) is not None:
        keys.set_if(on and size > 1, key, ep=size)


def _optimizer(keys: Translation, entries: dict[str, ConfigValue]) -> None:
    if (kind := keys.take("optimizer.type", str)) is None:
        return
    if kind.lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
        keys.refuse("optimizer.type", "flags give AdamW or Muon. Pass another optimizer to maingrad.Trainer")
        keys.ignore_all({"": " ".join(key for key in entries if key.startswith("optimizer."))})
        return
    keys.set("optimizer.type", optim="adamw")
    # DeepSpeed's Adam decouples its decay unless told otherwise.
    key = "optimizer.params.adam_w_mode"
    if (decoupled := keys.take(key, bool)) is not None:
        if not decoupled and kind.lower() != "adamw" and keys.settings.get("weight_decay"):
            keys.refuse(key, "weight decay is always decoupled. Leave it out")
        else:
            keys.ignore(key, "weight decay is always decoupled")
    if (betas := keys.take("optimizer.params.betas", Sequence[float])) is not None:
        if len(betas) == 2:
            keys.set("optimizer.params.betas", adam_beta1=betas[0], adam_beta2=betas[1])
        else:
            keys.refuse("optimizer.params.betas", "it takes two numbers")
    if keys.has("scheduler.params.warmup_max_lr"):
        keys.ignore_all({"the scheduler sets the rate": "optimizer.params.lr"})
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
    keys.default("DeepSpeed's default", warmup_type="log")
    if keys.settings.get("lr_scheduler_type") == "constant":
        unused = _under("scheduler.params", "total_num_steps cos_min_ratio")
        keys.ignore_all({"the rate does not decay": unused})
    keys.rename("scheduler.params.total_num_steps", "decay_steps", int)
    key = "scheduler.params.cos_min_ratio"
    if (ratio := keys.take(key, float)) is not None:
        if (rate := keys.settings.get("learning_rate")) is None:
            keys.refuse(key, "it is a share of the peak rate: give --learning_rate")
        else:
            keys.set(key, min_learning_rate=ratio * rate)
