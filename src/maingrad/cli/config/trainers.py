"""Translates the arguments of PaddleNLP's and Hugging Face's Trainers, which share most of their names."""

import math
import os
import re
from collections.abc import Sequence
from typing import Literal

from maingrad.cli.config import foreign_keys
from maingrad.cli.config.translation import FLAG, OFF, Translation
from maingrad.cli.flags import suggestion
from maingrad.train.arguments import ADAPTER_OPTIONS

_Interval = Literal["no", "steps", "epoch"]
_PADDLE = "PaddleNLP's default"
_DEGREES = {
    "tensor_parallel_degree": "tp",
    "pipeline_parallel_degree": "pp",
    "sep_parallel_degree": "cp",
    "context_parallel_degree": "cp",
    "expert_parallel_degree": "ep",
}
_EVALUATION = """eval_steps per_device_eval_batch_size metric_for_best_model greater_is_better
    load_best_model_at_end early_stopping_patience early_stopping_threshold"""


def translate(keys: Translation, *, paddle: bool, foreign_file: bool) -> None:
    """`foreign_file`: the config was written for another trainer. `paddle`: that trainer is PaddleNLP."""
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
    for key in filter(keys.has, foreign_keys.TOKEN_LISTS.split()):
        _tokens(keys, key)
    keys.ignore_all(foreign_keys.IGNORED)
    keys.refuse_unless_off(foreign_keys.UNSUPPORTED)


def _words(keys: Translation, key: str) -> list[str]:
    return re.findall(r"[^\s,]+", " ".join(keys.take(key, Sequence[str])))


def _precision(keys: Translation, paddle: bool) -> None:
    # As a flag, `--bf16` replaces a file's `fp16: true`, so the higher priority comes first.
    given = sorted(filter(keys.has, ("bf16", "fp16")), key=keys.priority, reverse=True)
    for key in given:
        keys.set_if(keys.take(key, bool), key, precision=key)
    if given:
        keys.default(" and ".join(given) + " off", precision="fp32")
    if paddle:
        keys.default(_PADDLE, precision="fp32")
    if keys.settings.get("precision") == "fp32":
        keys.ignore_all({"training is in fp32": "fp16_opt_level"})
    keys.rename("fp16_opt_level", "amp_level", Literal["O1", "O2"])
    if paddle and keys.settings.get("precision") != "fp32":
        keys.default(_PADDLE, amp_level="O1")
    if (scale := keys.take("scale_loss", float)) is not None:
        if keys.settings.get("precision") != "fp16":
            keys.ignore("scale_loss", "only fp16 scales the loss")
        elif not 0 < scale < math.inf:
            keys.refuse("scale_loss", "it must be a positive number")
        else:
            keys.set("scale_loss", initial_loss_scale=max(keys.loss_scale(scale), 2.0**-14))


def _layout(keys: Translation) -> None:
    experts = keys.take("use_expert_parallel", bool)
    if experts is False and keys.has("expert_parallel_degree"):
        keys.ignore("expert_parallel_degree", "use_expert_parallel is off")
    for key, name in _DEGREES.items():
        if (degree := keys.take(key, int)) is not None:
            # PaddleNLP writes "not set" as -1.
            keys.set_if(degree > 1, key, **{name: degree})
    if experts and keys.settings.get("ep") is None:
        keys.refuse("use_expert_parallel", "it needs a size. Give --ep, such as the number of replicas")
    elif experts is not None:
        keys.ignore("use_expert_parallel", "ep sets the size" if experts else OFF)
    if keys.settings.get("tp", 1) == 1 and keys.settings.get("sequence_parallel"):
        keys.discard("tp is 1", "sequence_parallel")
    if (chunks := keys.take("virtual_pp_degree", int)) is not None:
        on, why = chunks > 1 and keys.settings.get("pp", 1) > 1, "pp is 1" if chunks > 1 else OFF
        keys.set_if(on, "virtual_pp_degree", why, pp_schedule="interleaved", pp_chunks=chunks)

    if keys.has("sharding"):
        words = set(_words(keys, "sharding"))
        stages = [int(word[-1]) for word in words & {"stage1", "stage2", "stage3"}]
        if len(stages) > 1 or len(stages) != len(words - {"offload"}):
            keys.refuse("sharding", "it takes one of stage1, stage2 and stage3, and may add offload")
        else:
            offload = {"offload": True} if "offload" in words else {}
            keys.set_if(words, "sharding", zero=max(stages, default=0), **offload)
    for key in ("sharding_parallel_degree", "sharding_degree"):
        if (degree := keys.take(key, int)) is not None:
            why = "sharding is off" if degree > 0 else "all replicas share the shards"
            keys.set_if(degree > 0 and keys.settings.get("zero"), key, why, zero_group=degree)
    for key in ("sharding_comm_buffer_size_MB", "ddp_bucket_cap_mb"):
        if (size := keys.take(key, float)) is not None:
            keys.set_if(size > 0, key, bucket_mb=size)


def _switches(keys: Translation) -> None:
    for names, values in (
        ("offload_optim tensorwise_offload_optimizer", {"offload": True}),
        ("no_cuda use_cpu", {"device": "cpu"}),
        ("to_static torch_compile", {"compile": True}),
    ):
        for key in filter(keys.has, names.split()):
            keys.set_if(keys.take(key, bool), key, **values)
    keys.rename("gradient_checkpointing", "recompute", bool)
    keys.rename("activation_offloading", "offload_activations", bool)
    keys.rename("zero_padding", "packing", bool)
    keys.rename("data_cache", "data_cache_dir", str)
    if (pretrained := keys.take("continue_training", bool)) is not None:
        keys.set("continue_training", from_scratch=not pretrained)
    if train := keys.take("do_train", bool):
        keys.ignore("do_train", "this command trains")
    elif train is not None:
        keys.refuse("do_train", "this command always trains. Use Trainer.evaluate for evaluation alone")
    for key, rank in (("lora", 8), ("use_peft", 16)):
        if on := keys.take(key, bool):
            keys.set_if(
                keys.settings.get("lora_rank") is None, key, "lora_rank turns LoRA on", lora_rank=rank
            )
        elif on is not None:
            keys.ignore(key, OFF)
            keys.discard(f"{key} is off", *ADAPTER_OPTIONS)


def _schedule(keys: Translation, foreign_file: bool) -> None:
    settings = keys.settings
    decay = settings.get("lr_scheduler_type")
    if decay == "polynomial":
        keys.rename("lr_end", "min_learning_rate", float)
    keys.ignore_all({"the decay is not polynomial": "lr_end"})
    if not foreign_file:
        return
    # Those trainers accept both options of a pair, and use one.
    if settings.get("max_steps", -1) > 0:
        keys.discard("max_steps sets the length", "num_train_epochs")
    if settings.get("warmup_steps", 0) > 0:
        keys.discard("warmup_steps sets the warm-up", "warmup_ratio")
    elif settings.get("warmup_ratio") is not None:
        keys.discard("warmup_ratio sets the warm-up", "warmup_steps")
    if decay == "constant" and settings.priority("lr_scheduler_type") != FLAG:
        keys.discard("their constant schedule has no warm-up", "warmup_steps", "warmup_ratio")
    if decay in ("constant", "constant_with_warmup"):
        keys.discard("the rate does not decay", "min_learning_rate", "decay_steps")
    if decay != "polynomial":
        keys.discard("the decay is not polynomial", "power")
    keys.default("that trainer's default", warmup_steps=0)


def _interval(keys: Translation, key: str, name: str) -> str | None:
    kind: str | None = keys.take(key, _Interval)
    if kind == "steps":
        keys.ignore(key, f"{name} sets the interval")
        keys.default(f"{key}=steps", **{name: 500})
    elif kind is not None:
        keys.discard(f"{key} is {kind}", name)
        keys.set_if(kind == "epoch", key, **{name: "epoch"})
    return kind


def _data_and_evaluation(keys: Translation, foreign_file: bool) -> None:
    settings = keys.settings
    kinds = {_interval(keys, key, "eval_steps") for key in ("evaluation_strategy", "eval_strategy")}
    asked = keys.take("do_eval", bool)
    if asked is not None:
        keys.ignore("do_eval", "evaluation runs whenever it has data")
    evaluates = bool(asked or kinds & {"steps", "epoch"})

    if (folder := keys.take("input_dir", str)) is not None:
        if len(folder.split()) > 1 and not os.path.exists(folder) and settings.priority("data") != FLAG:
            keys.refuse("input_dir", "data sets cannot be weighted. Name their files with --data")
        else:
            keys.set("input_dir", data=[folder])
    if (folder := keys.take("dataset_name_or_path", str)) is not None:
        train, dev = (_split_path(folder, name) for name in ("train", "dev"))
        held_out = {"eval_data": [dev]} if dev and evaluates else {}
        keys.set("dataset_name_or_path", data=[train or folder], **held_out)
    if (split := keys.take("split", str)) is not None:
        shares = [float(share) for share in re.findall(r"\d*\.?\d+", split)]
        if len(shares) < 2 or not shares[0]:
            keys.refuse("split", "it takes the shares for training, evaluation and testing, as in 949,50,1")
        else:
            evaluates = evaluates and shares[1] > 0
            keys.set_if(evaluates, "split", "evaluation is off", eval_fraction=shares[1] / sum(shares))
    if (limit := keys.take("src_length", int)) is not None:
        if limit >= settings.get("max_length", math.inf):
            keys.ignore("src_length", "max_length cuts first")
        else:
            keys.refuse("src_length", "a prompt has no separate limit. Raise it to max_length, or remove it")

    if evaluates and not settings.get("eval_data"):
        keys.default("evaluation without eval_data", eval_fraction=0.05)
    if foreign_file and not settings.get("eval_data") and not settings.get("eval_fraction"):
        keys.discard("evaluation is off", *_EVALUATION.split())


def _split_path(folder: str, name: str) -> str | None:
    """PaddleNLP keeps a dataset as train.json and dev.json, or as folders train and dev."""
    paths = (os.path.join(folder, name + ending) for ending in (".json", ".jsonl", ""))
    return next(filter(os.path.exists, paths), None)


def _tokens(keys: Translation, key: str) -> None:
    reasons = {token: why for why, tokens in foreign_keys.IGNORED_TOKENS.items() for token in tokens.split()}
    for token in _words(keys, key):
        if token in reasons:
            keys.ignore(f"{key}:{token}", reasons[token])
        else:
            keys.refuse(key, f"unknown token {token}{suggestion(token, reasons)}")
