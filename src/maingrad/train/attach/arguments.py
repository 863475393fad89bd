"""The trainer's arguments that bear on the engine: each goes into the Strategy, or is refused."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from maingrad.errors import MaingradError
from maingrad.strategy import Strategy

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")
_REFUSED = {
    "deepspeed": "leave it out, and shard with Strategy(zero=..., offload=...)",
    "fsdp": "leave it out, and shard with Strategy(zero=3)",
    "parallelism_config": "leave it out, and set Strategy(tp=..., cp=...)",
    "auto_find_batch_size": "ranks cannot start a step again, so set per_device_train_batch_size",
    "use_liger_kernel": "leave it out; the engine fuses layers itself",
    "bf16_full_eval": "leave it out; evaluation runs in the precision of training",
    "fp16_full_eval": "leave it out; evaluation runs in the precision of training",
    "torch_compile_mode": "leave it out; the engine compiles each block in the default mode",
    "save_on_each_node": "a checkpoint has a part from every rank, so save to a folder that all nodes share",
    "enable_jit_checkpoint": "it saves within a step, on the ranks that got the signal. Use save_steps",
    "use_vllm": "vLLM cannot read the engine's weights. Leave it out, and transformers generates",
    "use_transformers_continuous_batching": "it casts the weights, and runs in a thread. Leave it out",
    "cast_lm_head_to_fp32": 'leave it out, and set Strategy(keep_fp32=["lm_head"])',
}


def check_trainer(trainer: Any, strategy: Strategy) -> None:
    for applies, what, remedy in _conflicts(trainer, strategy):
        if applies:
            raise MaingradError(f"attach cannot take {what}: {remedy}")


def _conflicts(trainer: Any, strategy: Strategy) -> Iterator[tuple[object, str, str]]:
    args, config = trainer.args, trainer.args.accelerator_config
    yield (
        strategy.pp > 1,
        f"pp={strategy.pp}",
        "the trainer runs each micro-batch's forward and backward itself, which leaves no room for a "
        "pipeline's schedule. Use zero=3, tp or cp, or train with maingrad.Trainer or an Engine",
    )
    yield (
        strategy.reproducible,
        "reproducible=True",
        "the trainer scales each loss by the number of replicas, which changes how it rounds. Train with "
        "maingrad.Trainer or an Engine",
    )
    for name, remedy in _REFUSED.items():
        yield getattr(args, name, None), name, remedy
    yield (
        trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.accelerator.parallelism_config,
        "the DeepSpeed, FSDP or parallelism settings of accelerate launch",
        "start the script with torchrun",
    )
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    yield (
        ranks > trainer.accelerator.num_processes,
        f"a trainer that takes itself for the only one of {ranks} ranks",
        "without GPUs, set use_cpu=True",
    )
    yield args.n_gpu > 1, f"{args.n_gpu} GPUs in one process", "start a rank for each with torchrun"
    yield args.device.type not in ("cpu", "cuda"), f"the device {args.device}", "set use_cpu=True"
    yield (
        sum("_save" in vars(kind) for kind in type(trainer).__mro__) > 1,
        f"{type(trainer).__name__}'s own _save",
        "the engine writes the weights. To save more, override save_model, and call super().save_model",
    )
    yield trainer.model_init, "model_init", "give the trainer the model itself"
    yield (
        trainer.is_model_parallel or getattr(trainer, "is_distributed_loading_by_transformers", False),
        "a model that transformers has spread over devices",
        "load it without device_map, tp_plan and distributed_config",
    )
    yield (
        args.torch_compile_backend not in (None, "inductor"),
        f"torch_compile_backend={args.torch_compile_backend!r}",
        "the engine compiles with inductor, so leave it out",
    )
    yield args.torch_compile and not strategy.compile, "torch_compile with compile=False", "leave one out"
    optim = getattr(args.optim, "value", args.optim)
    yield (
        trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None and optim not in _OPTIMIZERS,
        f"optim={optim!r}",
        f"use one of {', '.join(_OPTIMIZERS)}. To save memory, set Strategy(zero=..., offload=True)",
    )
    yield (
        args.save_only_model and args.load_best_model_at_end,
        "save_only_model with load_best_model_at_end",
        "the best model is read from a whole checkpoint, so leave save_only_model out",
    )
    yield (
        args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no",
        "push_to_hub during training",
        'a checkpoint is no model for the Hub, so set hub_strategy="end"',
    )
    yield (
        getattr(trainer, "aux_loss_enabled", False) and (strategy.cp > 1 or strategy.sequence_parallel),
        "TRL's balancing loss under cp or sequence_parallel",
        "it needs the routers' logits for whole sequences. Set router_aux_loss_coef=0.0, or use tp or ep",
    )
    several = "a replica of several ranks"
    if strategy.tp * strategy.cp > 1:
        yield config.dispatch_batches, f"dispatch_batches with {several}", "leave it out"
        yield (
            getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
            f"batch_rebalance with {several}",
            'set train_sampling_strategy="group_by_length"',
        )


def check_optimizer(optimizer: Any) -> None:
    if callable(getattr(optimizer, "train", None)):
        raise MaingradError(
            f"attach cannot take {type(optimizer).__name__}, which changes the weights between training and "
            "evaluation: use one of torch.optim"
        )


def merged_strategy(trainer: Any, strategy: Strategy) -> Strategy:
    """With the trainer's precision, activation checkpointing, activation offload and compilation."""
    args = trainer.args
    changes: dict[str, Any] = {"precision": _precision(trainer, strategy)}
    # transformers 5.23 renamed these.
    name = "activation_checkpointing"
    name = name if hasattr(args, name) else "gradient_checkpointing"
    options = (getattr(args, f"{name}_kwargs") or {}) if getattr(args, name) else {}
    checkpoints = getattr(args, name) or any(map(_checkpoints, trainer.model.modules()))
    if checkpoints and not (strategy.recompute or strategy.recompute_modules):
        changes["recompute"] = 1 / options.get("every_n_layers", 1)
    if options.get("offload") or getattr(args, "activation_offloading", False):
        changes["offload_activations"] = True
    if args.torch_compile:
        changes["compile"] = True
    return replace(strategy, **changes)


def leave_checkpointing_to_engine(model: Any) -> None:
    """The Strategy's recomputation compiles, and transformers' own would do the same work again."""
    if any(map(_checkpoints, model.modules())):
        (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()


def _checkpoints(module: Any) -> bool:
    return any(vars(module).get(f"{kind}_checkpointing") is True for kind in ("gradient", "activation"))


def _precision(trainer: Any, strategy: Strategy) -> str:
    asked: str = trainer.accelerator.mixed_precision
    if asked not in ("no", "bf16", "fp16"):
        raise MaingradError(f"attach cannot take mixed precision {asked}: set bf16=True")
    if asked != "no" and strategy.precision not in ("auto", asked):
        raise MaingradError(
            f"the trainer has {asked}=True{' (the default in TRL)' * (asked == 'bf16')}, and the Strategy "
            f"precision={strategy.precision!r}: leave precision out, or set {asked}=False"
        )
    if asked != "no" or strategy.precision != "auto":
        return asked if asked != "no" else strategy.precision
    # Without either, the trainer computes in the dtype that the model has.
    largest = max(trainer.model.parameters(), key=torch.numel)
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(largest.dtype, "fp32")
