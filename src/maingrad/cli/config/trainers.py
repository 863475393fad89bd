"""Translates the arguments of Hugging Face's Trainer and of the trainers that share most of its names."""

import math
from typing import Literal

from maingrad.cli.config import datasets, dialects, mixtures, models, objectives
from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.translation import FLAG, OFF, Translation
from maingrad.data.options import RANKING
from maingrad.errors import suggestion
from maingrad.train import foreign_keys
from maingrad.train.foreign_keys import TRANSLATED

_Interval = Literal["no", "steps", "epoch"]
_EVALUATION = """eval_steps per_device_eval_batch_size metric_for_best_model greater_is_better
    load_best_model_at_end early_stopping_patience early_stopping_threshold max_eval_samples"""
_RENAMED = {
    "num_epochs": float,
    "micro_batch_size": int,
    "eval_batch_size": int,
    "moe_router_bias_update_rate": float,
    "dataset_processes": int,
    "data_cache": str,
    "wandb_name": str,
    "lr_scheduler": str,
    "activation_offloading": bool,
    "dataloader_shuffle": bool,
    "random_shuffle": bool,
}
_SMALL_STATE = (
    "adamw_8bit adamw_bnb_8bit adamw_torch_8bit adamw_torch_4bit paged_adamw_8bit paged_adamw_32bit"
)
_FSDP_STAGES = {"full_shard": 3, "true": 3, "hybrid_shard": 3, "shard_grad_op": 2, "hybrid_shard_zero2": 2}


def translate(keys: Translation, dialect: Dialect) -> None:
    """Every trainer's keys are read in any file, and as flags. The dialect gives the defaults."""
    objectives.translate(keys, dialect)
    models.translate(keys, dialect)
    _layout(keys)
    _fsdp(keys)
    _switches(keys, dialect)
    _optimizer(keys)
    _data_and_evaluation(keys, dialect)
    keys.default(dialect.whose, **dialect.defaults)
    if dialect is dialects.PADDLENLP and keys.given("input_dir"):
        keys.default(dialect.whose, from_scratch=True)
    _schedule(keys, dialect)
    _interval(keys, "save_strategy", "save_steps")
    _per_epoch(keys, "saves_per_epoch", "save_steps")
    _interval(keys, "logging_strategy", "logging_steps")
    _precision(keys, dialect)
    for key in keys.present(foreign_keys.TOKEN_LISTS):
        _tokens(keys, key)
    mixtures.streamed(keys, dialect)
    keys.ignore_all(foreign_keys.IGNORED)
    for how, (names, harmless) in foreign_keys.DIFFERENT.items():
        for key in keys.present(names):
            keys.ignore(key, OFF) if keys.is_one_of(key, harmless) else keys.differs(key, how)
    keys.refuse_unless_off(foreign_keys.UNSUPPORTED)
    ranks = keys.settings.get("objective") in RANKING
    if dialect.difference and not (ranks and dialect is dialects.TRL):  # no answer is cut into windows
        keys.differs(dialect.title, dialect.difference)


def _precision(keys: Translation, dialect: Dialect) -> None:
    paddle = dialect in (dialects.PADDLENLP, dialects.PADDLEFORMERS)
    if keys.peek("bf16") == "auto":
        keys.ignore("bf16", "a GPU trains in bf16 unless told otherwise")
        keys.ignore_all({OFF: "fp16"} if keys.has("fp16") and keys.is_one_of("fp16", "false") else {})
    # As a flag, `--bf16` replaces a file's `fp16: true`, so the higher priority comes first.
    given = sorted(keys.present("bf16 fp16 pure_bf16"), key=keys.priority, reverse=True)
    for key in given:
        keys.set_if(keys.take(key, bool), key, precision=key.removeprefix("pure_"))
    for key in keys.present("dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype"):
        dtype = keys.take(key, Literal["auto", "float32", "bfloat16", "float16"])
        decides = dtype.endswith("16") and not keys.settings.get("precision")
        precision = "bf16" if dtype == "bfloat16" else "fp16"
        keys.set_if(decides, key, "master weights are FP32, whatever the file's", precision=precision)
    if dialect is dialects.TRL and "bf16" not in given:
        keys.default(dialect.whose, precision="bf16")
    if given:
        keys.default(" and ".join(given) + " off", precision="fp32")
    if paddle or dialect in (dialects.TRANSFORMERS, dialects.LLAMAFACTORY):
        keys.default(dialect.whose, precision="fp32")
    if keys.settings.get("precision") == "fp32":
        keys.ignore_all({"training is in fp32": "fp16_opt_level"})
    keys.rename("fp16_opt_level", "amp_level", Literal["O1", "O2"])
    if paddle and keys.settings.get("precision") != "fp32":
        keys.default(dialect.whose, amp_level="O1")
    if (scale := keys.take("scale_loss", float)) is not None:
        if keys.settings.get("precision") != "fp16":
            keys.ignore("scale_loss", "only fp16 scales the loss")
        elif not 0 < scale < math.inf:
            keys.refuse("scale_loss", "it must be a positive number")
        else:
            keys.set("scale_loss", initial_loss_scale=max(keys.loss_scale(scale), 2.0**-14))


def _layout(keys: Translation) -> None:
    experts = keys.take("use_expert_parallel", bool)
    if experts is False:
        keys.ignore_all({"use_expert_parallel is off": TRANSLATED["ep"]})
    for name in ("tp", "pp", "cp", "ep"):
        for key in keys.present(TRANSLATED[name]):
            # PaddleNLP writes "not set" as -1.
            degree = keys.take(key, int)
            keys.set_if(degree > 1, key, **{name: degree})
    if experts and keys.settings.get("ep") is None:
        keys.refuse("use_expert_parallel", "it needs a size. Give --ep, such as the number of replicas")
    elif experts is not None:
        keys.ignore("use_expert_parallel", "ep sets the size" if experts else OFF)
    if keys.settings.get("tp", 1) == 1 and keys.settings.get("sequence_parallel"):
        keys.discard("tp is 1", "sequence_parallel")
    for key in keys.present(TRANSLATED["pp_chunks"]):
        chunks = keys.take(key, int)
        on, why = chunks > 1 and keys.settings.get("pp", 1) > 1, "pp is 1" if chunks > 1 else OFF
        keys.set_if(on, key, why, pp_schedule="interleaved", pp_chunks=chunks)

    if keys.has("sharding"):
        words = set(keys.words("sharding"))
        stages = [int(word[-1]) for word in words & {"stage1", "stage2", "stage3"}]
        if len(stages) > 1 or len(stages) != len(words - {"offload"}):
            keys.refuse("sharding", "it takes one of stage1, stage2 and stage3, and may add offload")
        else:
            offload = {"offload": True} if "offload" in words else {}
            keys.set_if(words, "sharding", zero=max(stages, default=0), **offload)
    for key in TRANSLATED["zero_group"].split():
        if (degree := keys.take(key, int)) is not None:
            why = "sharding is off" if degree > 0 else "all replicas share the shards"
            keys.set_if(degree > 0 and keys.settings.get("zero"), key, why, zero_group=degree)
    for key in ("sharding_comm_buffer_size_MB", "ddp_bucket_cap_mb"):
        if (size := keys.take(key, float)) is not None:
            keys.set_if(size > 0, key, bucket_mb=size)


def _fsdp(keys: Translation) -> None:
    given, words = keys.has("fsdp"), {word.lower() for word in keys.words("fsdp")}
    stage = max((_FSDP_STAGES.get(word, 0) for word in words), default=0)
    if words - {*_FSDP_STAGES, "no_shard", "offload", "auto_wrap", "false"}:
        keys.refuse(
            "fsdp", "it takes full_shard, shard_grad_op, hybrid_shard, no_shard, offload and auto_wrap"
        )
    elif given:
        keys.set_if(stage, "fsdp", zero=stage, **({"offload": True} if "offload" in words else {}))
    for key in keys.open("fsdp_config"):
        name = key.removeprefix("fsdp_config.").removeprefix("fsdp_")
        if not given:
            keys.default("fsdp_config", zero=3)
        if name in ("offload_params", "cpu_offload"):
            keys.set_if(keys.take(key, bool), key, offload=True)
        elif name == "activation_checkpointing":
            keys.set_if(keys.take(key, bool), key, recompute=True)
        else:
            keys.ignore(key, foreign_keys.COMMUNICATION)
    keys.ignore_all({foreign_keys.COMMUNICATION: "fsdp_config"})


def _switches(keys: Translation, dialect: Dialect) -> None:
    for key, hint in _RENAMED.items():
        keys.rename(key, next(name for name, theirs in TRANSLATED.items() if key in theirs.split()), hint)
    for names, values in (
        (TRANSLATED["offload"], {"offload": True}),
        (TRANSLATED["device"], {"device": "cpu"}),
        (TRANSLATED["compile"], {"compile": True}),
        ("neat_packing", {"packing": True}),
        ("activation_checkpointing", {"recompute": True}),
        ("disable_gradient_checkpointing", {"recompute": False}),
        ("disable_shuffling", {"shuffle": False}),
        ("use_tensorboard", {"report_to": ["tensorboard"]}),
        ("auto_resume_from_checkpoints", {"resume_from_checkpoint": "auto"}),
    ):
        for key in keys.present(names):
            keys.set_if(keys.take(key, bool), key, **values)
    if keys.peek("gradient_checkpointing") == "offload":
        keys.drop("gradient_checkpointing")
        keys.set("gradient_checkpointing", recompute=True, offload_activations=True)
    elif not keys.settings.get("recompute") or keys.peek("gradient_checkpointing") != "false":
        keys.rename("gradient_checkpointing", "recompute", bool)
    keys.ignore_all({"activation_checkpointing is on": "gradient_checkpointing"})
    if dialect is dialects.PADDLEFORMERS and keys.take("recompute_granularity", str):
        keys.set("recompute_granularity", recompute=True)
    keys.ignore_all({foreign_keys.RECOMPUTE: "recompute_modules"})
    for key in ("zero_padding", "sample_packing"):
        keys.rename(key, "packing", bool)
    for key in ("cutoff_len", "sequence_len", "max_seq_len"):
        keys.rename(key, "max_length", int)
    if keys.has("stage") and keys.is_one_of("stage", "pt"):
        keys.default("stage=pt", packing=True)
    if keys.take("wandb_project", str) is not None:
        keys.default("wandb_project", report_to=["wandb"])
        keys.differs("wandb_project", "wandb takes the project's name from WANDB_PROJECT")
    if train := keys.take("do_train", bool):
        keys.ignore("do_train", "this command trains")
    elif train is not None:
        keys.refuse("do_train", "this command always trains. Use Trainer.evaluate for evaluation alone")


def _optimizer(keys: Translation) -> None:
    for key in keys.present("optim optimizer"):
        if keys.peek(key) and keys.is_one_of(key, _SMALL_STATE):
            keys.differs(key, "AdamW keeps its moments in FP32. --zero 1 or --offload saves that memory")
        else:
            keys.rename(key, "optim", str)
    if keys.settings.get("optim") != "muon":
        keys.ignore_all({"the optimizer is not Muon": foreign_keys.MUON})
    keys.refuse_unless_off({"pass a Muon with these settings to maingrad.Trainer": (foreign_keys.MUON, "")})


def _schedule(keys: Translation, dialect: Dialect) -> None:
    settings = keys.settings
    decay = settings.get("lr_scheduler_type")
    keys.open(section := "lr_scheduler_kwargs")
    for key in ("min_lr", f"{section}.min_lr", f"{section}.lr_end"):
        keys.rename(key, "min_learning_rate", float)
    for key in keys.present(f"cosine_min_lr_ratio {section}.min_lr_rate"):
        if (peak := settings.get("learning_rate")) is None:
            keys.refuse(key, "it is a share of learning_rate, which is not given")
        else:
            keys.set(key, min_learning_rate=peak * keys.take(key, float))
    keys.rename(f"{section}.power", "power", float)
    if decay == "cosine_with_restarts":
        keys.rename(f"{section}.num_cycles", "num_cycles", int)
    remedy = "use --min_learning_rate, --power, --num_cycles or --decay_steps"
    keys.refuse_unless_off({remedy: (f"{section} {section}.num_cycles", "0.5")})
    if decay == "polynomial":
        keys.rename("lr_end", "min_learning_rate", float)
    keys.ignore_all({"the decay is not polynomial": "lr_end"})
    if not dialect.foreign:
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
    keys.default(dialect.whose, warmup_steps=0)


def _interval(keys: Translation, key: str, name: str) -> str | None:
    kind: str | None = keys.take(key, _Interval)
    if kind == "steps":
        keys.ignore(key, f"{name} sets the interval")
        keys.default(f"{key}=steps", **{name: 500})
    elif kind is not None:
        keys.discard(f"{key} is {kind}", name)
        keys.set_if(kind == "epoch", key, **{name: "epoch"})
    return kind


def _per_epoch(keys: Translation, key: str, name: str) -> None:
    if (times := keys.take(key, int)) is not None:
        total = times * keys.settings.get("num_train_epochs", 1)
        keys.set_if(times > 0, key, **{name: 1 / total if times > 1 and total > 1 else "epoch"})


def _data_and_evaluation(keys: Translation, dialect: Dialect) -> None:
    settings = keys.settings
    kinds = {_interval(keys, key, "eval_steps") for key in ("evaluation_strategy", "eval_strategy")}
    _per_epoch(keys, "evals_per_epoch", "eval_steps")
    asked = keys.take("do_eval", bool)
    if asked is not None:
        keys.ignore("do_eval", "evaluation runs whenever it has data")
    evaluates = bool(asked or kinds & {"steps", "epoch"})

    evaluates = datasets.translate(keys, dialect, evaluates)
    if evaluates and not settings.get("eval_data"):
        keys.default("evaluation without eval_data", eval_fraction=0.05)
    if dialect.foreign and not (settings.get("eval_data") or settings.get("eval_fraction")):
        keys.discard("evaluation is off", *_EVALUATION.split())


def _tokens(keys: Translation, key: str) -> None:
    reasons = {token: why for why, tokens in foreign_keys.IGNORED_TOKENS.items() for token in tokens.split()}
    for token in keys.words(key):
        if token in reasons:
            keys.ignore(f"{key}:{token}", reasons[token])
        else:
            keys.refuse(key, f"unknown token {token}{suggestion(token, reasons)}")
