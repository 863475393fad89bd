"""Translates the arguments of PaddleNLP's and Hugging Face's Trainers, which share most of their names."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any, Literal

from maingrad.cli.config import foreign_keys
from maingrad.cli.config.translation import FLAG, Translation
from maingrad.cli.flags import suggestion
from maingrad.train.arguments import ADAPTER_OPTIONS

_Interval = Literal["no", "steps", "epoch"]
_PADDLE = "PaddleNLP's default"
_EVALUATION = """eval_steps per_device_eval_batch_size metric_for_best_model greater_is_better
    load_best_model_at_end early_stopping_patience early_stopping_threshold"""


def translate(keys: Translation, *, paddle: bool, foreign_file: bool) -> None:
    """`foreign_file` says that a file was written for such a trainer, and `paddle` that it is PaddleNLP."""
    if paddle:
        keys.default(_PADDLE, per_device_train_batch_size=8, learning_rate=5e-5, seed=42)
        if keys.has("input_dir") and not keys.has("continue_training"):
            keys.default(_PADDLE, from_scratch=True)
    _layout(keys)
    _switches(keys)
    _schedule(keys, foreign_file)
    _data_and_evaluation(keys, foreign_file)
    _interval(keys, "save_strategy", "save_steps")
    _interval(keys, "logging_strategy", "logging_steps")
    _precision(keys, paddle)
    for key in foreign_keys.TOKEN_LISTS.split():
        _tokens(keys, key)
    keys.pass_over(foreign_keys.NEEDLESS)
    keys.refuse_unless_off(foreign_keys.LACKING)


def _set_if(keys: Translation, on: bool, key: str, **values: Any) -> None:
    if on:
        keys.set(key, **values)
    else:
        keys.needless(key, "it is off")


def _switch(keys: Translation, key: str, **values: Any) -> None:
    """A true-or-false key that sets these values when it is true."""
    if (on := keys.take(key, bool)) is not None:
        _set_if(keys, on, key, **values)


def _words(keys: Translation, key: str) -> list[str]:
    return re.findall(r"[^\s,]+", " ".join(keys.take(key, Sequence[str])))


def _degree(keys: Translation, key: str, name: str) -> None:
    if (degree := keys.take(key, int)) is not None:
        # PaddleNLP writes "not set" as -1.
        _set_if(keys, degree > 1, key, **{name: degree})


def _precision(keys: Translation, paddle: bool) -> None:
    # As a flag, `--bf16` replaces a file's `fp16: true`, so the stronger comes first.
    given = sorted(filter(keys.has, ("bf16", "fp16")), key=keys.strength, reverse=True)
    for key in given:
        _switch(keys, key, precision=key)
    if given:
        keys.default(" and ".join(given) + " off", precision="fp32")
    if paddle:
        keys.default(_PADDLE, precision="fp32")
    if keys.settings.get("precision") == "fp32":
        keys.pass_over({"training is in fp32": "fp16_opt_level"})
    keys.rename("fp16_opt_level", "amp_level", Literal["O1", "O2"])
    if paddle and keys.settings.get("precision") != "fp32":
        keys.default(_PADDLE, amp_level="O1")
    if (scale := keys.take("scale_loss", float)) is not None:
        if keys.settings.get("precision") != "fp16":
            keys.needless("scale_loss", "only fp16 scales the loss")
        elif not 0 < scale < math.inf:
            keys.refuse("scale_loss", "it must be a positive number")
        else:
            keys.set("scale_loss", initial_loss_scale=max(keys.loss_scale(scale), 2.0**-14))


def _layout(keys: Translation) -> None:
    _degree(keys, "tensor_parallel_degree", "tp")
    _degree(keys, "pipeline_parallel_degree", "pp")
    _degree(keys, "sep_parallel_degree", "cp")
    _degree(keys, "context_parallel_degree", "cp")
    if keys.settings.get("tp", 1) == 1 and keys.settings.get("sequence_parallel"):
        keys.withdraw("sequence_parallel", "tp is 1")
    if (chunks := keys.take("virtual_pp_degree", int)) is not None:
        if chunks > 1 and keys.settings.get("pp", 1) > 1:
            keys.set("virtual_pp_degree", pp_schedule="interleaved", pp_chunks=chunks)
        else:
            keys.needless("virtual_pp_degree", "it is off" if chunks <= 1 else "pp is 1")

    if keys.has("sharding"):
        words = set(_words(keys, "sharding"))
        stages = [int(word[-1]) for word in words & {"stage1", "stage2", "stage3"}]
        if len(stages) > 1 or len(stages) != len(words - {"offload"}):
            keys.refuse("sharding", "it takes one of stage1, stage2 and stage3, and may add offload")
        elif words:
            offload = {"offload": True} if "offload" in words else {}
            keys.set("sharding", zero=max(stages, default=0), **offload)
        else:
            keys.needless("sharding", "it is off")
    for key in ("sharding_parallel_degree", "sharding_degree"):
        if (degree := keys.take(key, int)) is not None:
            if degree > 0 and keys.settings.get("zero"):
                keys.set(key, zero_group=degree)
            else:
                keys.needless(key, "sharding is off" if degree > 0 else "all replicas share the shards")
    for key in ("sharding_comm_buffer_size_MB", "ddp_bucket_cap_mb"):
        if (size := keys.take(key, float)) is not None:
            _set_if(keys, size > 0, key, bucket_mb=size)


def _switches(keys: Translation) -> None:
    for key in ("offload_optim", "tensorwise_offload_optimizer"):
        _switch(keys, key, offload=True)
    for key in ("no_cuda", "use_cpu"):
        _switch(keys, key, device="cpu")
    for key in ("to_static", "torch_compile"):
        _switch(keys, key, compile=True)
    keys.rename("gradient_checkpointing", "recompute", bool)
    keys.rename("zero_padding", "packing", bool)
    keys.rename("data_cache", "data_cache_dir", str)
    if (pretrained := keys.take("continue_training", bool)) is not None:
        keys.set("continue_training", from_scratch=not pretrained)
    if (train := keys.take("do_train", bool)) is not None:
        if train:
            keys.needless("do_train", "this command trains")
        else:
            keys.refuse("do_train", "this command always trains. Use Trainer.evaluate for evaluation alone")
    for key, rank in (("lora", 8), ("use_peft", 16)):
        if (on := keys.take(key, bool)) and keys.settings.get("lora_rank") is None:
            keys.set(key, lora_rank=rank)
        elif on:
            keys.needless(key, "lora_rank turns LoRA on")
        elif on is not None:
            keys.needless(key, "it is off")
            for name in ADAPTER_OPTIONS:
                keys.withdraw(name, f"{key} is off")


def _schedule(keys: Translation, foreign_file: bool) -> None:
    settings = keys.settings
    decay = settings.get("lr_scheduler_type")
    if decay == "polynomial":
        keys.rename("lr_end", "min_learning_rate", float)
    keys.pass_over({"the decay is not polynomial": "lr_end"})
    if not foreign_file:
        return
    # Those trainers take both options of a pair, and follow one.
    if settings.get("max_steps", -1) > 0:
        keys.withdraw("num_train_epochs", "max_steps sets the length")
    if settings.get("warmup_steps", 0) > 0:
        keys.withdraw("warmup_ratio", "warmup_steps sets the warm-up")
    elif settings.get("warmup_ratio") is not None:
        keys.withdraw("warmup_steps", "warmup_ratio sets the warm-up")
    if decay == "constant" and settings.strength("lr_scheduler_type") != FLAG:
        for name in ("warmup_steps", "warmup_ratio"):
            keys.withdraw(name, "their constant schedule has no warm-up")
    if decay in ("constant", "constant_with_warmup"):
        for name in ("min_learning_rate", "decay_steps"):
            keys.withdraw(name, "the rate does not decay")
    if decay != "polynomial":
        keys.withdraw("power", "the decay is not polynomial")
    keys.default("that trainer's default", warmup_steps=0)


def _interval(keys: Translation, key: str, name: str) -> str | None:
    kind: str | None = keys.take(key, _Interval)
    if kind == "steps":
        keys.needless(key, f"{name} sets the interval")
        keys.default(f"{key}=steps", **{name: 500})
    elif kind is not None:
        keys.withdraw(name, f"{key} is {kind}")
        _set_if(keys, kind == "epoch", key, **{name: "epoch"})
    return kind


def _data_and_evaluation(keys: Translation, foreign_file: bool) -> None:
    settings = keys.settings
    kinds = {_interval(keys, key, "eval_steps") for key in ("evaluation_strategy", "eval_strategy")}
    asked = keys.take("do_eval", bool)
    if asked is not None:
        keys.needless("do_eval", "evaluation runs whenever it has data")
    evaluates = bool(asked or kinds & {"steps", "epoch"})

    if (folder := keys.take("input_dir", str)) is not None:
        if len(folder.split()) > 1 and not os.path.exists(folder) and settings.strength("data") != FLAG:
            keys.refuse("input_dir", "data sets cannot be weighted. Name their files with --data")
        else:
            keys.set("input_dir", data=[folder])
    if (folder := keys.take("dataset_name_or_path", str)) is not None:
        train, dev = (_part(folder, name) for name in ("train", "dev"))
        held_out = {"eval_data": [dev]} if dev and evaluates else {}
        keys.set("dataset_name_or_path", data=[train or folder], **held_out)
    if (split := keys.take("split", str)) is not None:
        shares = [float(share) for share in re.findall(r"\d*\.?\d+", split)]
        if len(shares) < 2 or not shares[0]:
            keys.refuse("split", "it takes the shares for training, evaluation and testing, as in 949,50,1")
        elif evaluates and shares[1]:
            keys.set("split", eval_fraction=shares[1] / sum(shares))
        else:
            keys.needless("split", "evaluation is off")
            evaluates = False
    if (limit := keys.take("src_length", int)) is not None:
        if limit >= settings.get("max_length", math.inf):
            keys.needless("src_length", "max_length cuts first")
        else:
            keys.refuse(
                "src_length", "a prompt has no limit of its own. Raise it to max_length, or remove it"
            )

    if evaluates and not settings.get("eval_data"):
        keys.default("evaluation without eval_data", eval_fraction=0.05)
    if foreign_file and not settings.get("eval_data") and not settings.get("eval_fraction"):
        for name in _EVALUATION.split():
            keys.withdraw(name, "evaluation is off")


def _part(folder: str, name: str) -> str | None:
    """PaddleNLP keeps a data set as train.json and dev.json, or as folders train and dev."""
    paths = (os.path.join(folder, name + ending) for ending in (".json", ".jsonl", ""))
    return next(filter(os.path.exists, paths), None)


def _tokens(keys: Translation, key: str) -> None:
    if not keys.has(key):
        return
    reasons = {token: why for why, tokens in foreign_keys.NEEDLESS_TOKENS.items() for token in tokens.split()}
    for token in _words(keys, key):
        if token in reasons:
            keys.needless(f"{key}:{token}", reasons[token])
        else:
            keys.refuse(key, f"unknown token {token}{suggestion(token, reasons)}")
