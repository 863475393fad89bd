"""What to train, on what and for how long. It imports no torch, so the command line can read it."""

import glob
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from maingrad.data.options import DataOptions
from maingrad.errors import MaingradError
from maingrad.options import COUNT, FRACTION, NAME, NOT_NEGATIVE, POSITIVE, Rule, changed, option, require
from maingrad.train.foreign_names import knows_foreign_names
from maingrad.train.objective_options import ObjectiveOptions

ADAPTER_OPTIONS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save")
RIVALS = (
    ("max_steps", "num_train_epochs"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_data", "eval_fraction"),
)
"""Pairs of options that set the same thing."""

_SET_NAME = r"[\w-]+"
_INTERVAL: Rule = (
    "at least 1 step, or a share of the steps between 0 and 1",
    lambda value: isinstance(value, str) or (value > 0 and (value < 1 or value % 1 == 0)),
)
_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model_name_or_path: str | None = option(
        None,
        "a Hugging Face name or folder; with only a config, train from scratch (default: a small Llama)",
        NAME,
        aliases=("model",),
        path=True,
    )
    tokenizer_name_or_path: str | None = option(
        None,
        "a name or folder (default: the model's; from scratch without one, bytes)",
        NAME,
        aliases=("tokenizer", "tokenizer_name"),
        path=True,
    )
    model_revision: str = option("main", "the branch, tag or commit of a model on the Hub", NAME)
    cache_dir: str | None = option(
        None, "where models from the Hub are kept (default: Hugging Face's cache)", NAME, path=True
    )
    config_overrides: Sequence[str] = option(
        (), "fields of the model's config, as name=value", ("name=value", lambda value: "=" in value[1:])
    )
    from_scratch: bool = option(False, "take only the model's config, not its weights")
    trust_remote_code: bool = option(False, "run the Python code that comes with the model")
    add_special_tokens: Sequence[str] = option((), "special tokens to add; the embeddings grow to fit", NAME)
    add_tokens: Sequence[str] = option((), "ordinary tokens to add", NAME)
    eos_token: str | None = option(None, "the token that ends a text, added if it is new", NAME)
    pad_token: str | None = option(None, "the exported tokenizer's padding token, added if it is new", NAME)
    lora_rank: int | None = option(
        None, "freeze the model and train LoRA adapters of this rank", COUNT, aliases=("lora_r",)
    )
    lora_alpha: float | None = option(
        None, "adapters are scaled by alpha / rank (default: 2 x rank)", POSITIVE
    )
    lora_dropout: float = option(0.0, "dropout on the adapters' input", FRACTION)
    lora_target_modules: Sequence[str] = option(
        (),
        "names of the layers to adapt, or peft: PEFT's choice (default: all linear ones but the head)",
        NAME,
    )
    lora_modules_to_save: Sequence[str] = option(
        (), "names of modules to train whole beside the adapters, such as embed_tokens", NAME
    )
    merge_lora: bool = option(False, "export the model with its adapters merged in, not the adapters alone")


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    data: Sequence[str] = option(
        (),
        "files, token files, folders, globs or hub data sets (default: Python's language reference)",
        NAME,
        aliases=("train_file", "dataset_name"),
        path=True,
    )
    data_weights: Sequence[float] = option(
        (), "one for each of data: its share of the samples (default: each sample once in an epoch)", POSITIVE
    )
    streaming: bool = option(False, "read and tokenise the data as the run goes; needs max_steps")
    shuffle_buffer: int | None = option(
        None, "records of a stream that are shuffled together (default: 10,000)", COUNT
    )
    max_length: int | None = option(
        None,
        "tokens in a sample (default: the model's context, up to 1024; 128 for the small Llama)",
        ("at least 2", lambda value: value >= 2),
        aliases=("max_seq_length", "block_size"),
    )
    max_train_samples: int | None = option(None, "train on only the first so many samples", COUNT)
    max_steps: int | None = option(None, "optimizer steps to run", COUNT, synonyms={-1: None})
    num_train_epochs: float | None = option(None, "or passes over the data (default: 1)", POSITIVE)
    per_device_train_batch_size: int | None = option(
        None, "samples in a micro-batch (default: 1; 8 for the small Llama)", COUNT
    )
    gradient_accumulation_steps: int | None = option(
        None, "micro-batches per replica and step (default: 1, or what global_batch_size needs)", COUNT
    )
    global_batch_size: int | None = option(None, "samples in a step, whatever the layout", COUNT)
    shuffle: bool = option(True, "take each epoch's samples in a new order")
    dataloader_drop_last: bool = option(False, "leave out an epoch's last step if it is short")
    dataloader_num_workers: int = option(0, "workers that load and collate the samples", NOT_NEGATIVE)
    seed: int = option(
        0,
        "seeds the initial weights, the sample order and dropout",
        ("at least 0 and below 2^32", lambda value: 0 <= value < 2**32),
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    optim: Literal["adamw", "muon"] = option(
        "adamw",
        "muon updates the hidden matrices, and leaves the rest to AdamW",
        synonyms=dict.fromkeys(_ADAMW_NAMES, "adamw"),
    )
    learning_rate: float | None = option(
        None,
        "peak rate (default: 1e-3 from scratch, 5e-5 from pretrained weights, 2e-4 with LoRA; "
        "for another objective than sft, 1e-6, or 1e-5 with LoRA)",
        NOT_NEGATIVE,
    )
    weight_decay: float = option(0.0, "decoupled decay; norms and biases get none", NOT_NEGATIVE)
    adam_beta1: float = option(0.9, "decay of AdamW's first moment", FRACTION)
    adam_beta2: float = option(0.999, "decay of AdamW's second moment", FRACTION)
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "constant",
        "polynomial",
        "inverse_sqrt",
        "cosine_with_restarts",
        "warmup_stable_decay",
    ] = option(
        "linear",
        "how the rate decays after the warm-up",
        synonyms={"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"},
    )
    warmup_steps: int | float | None = option(
        None,
        "steps over which the rate rises from 0; below 1, a share of the steps",
        (
            "zero, a share below 1 or a whole number",
            lambda value: value >= 0 and (value < 1 or value % 1 == 0),
        ),
    )
    warmup_ratio: float | None = option(None, "or that share of the steps (default: 1 in 20)", FRACTION)
    warmup_type: Literal["linear", "log"] = option("linear", "how it rises; log is DeepSpeed's default")
    min_learning_rate: float = option(0.0, "the rate at which the decay ends", NOT_NEGATIVE)
    decay_steps: int | None = option(None, "the step at which the decay ends (default: the last)", COUNT)
    power: float = option(1.0, "the exponent of the polynomial decay", POSITIVE)
    num_cycles: int = option(1, "the decays of cosine_with_restarts", COUNT)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    eval_data: Sequence[str] = option(
        (),
        "data to evaluate on, in any form that --data takes; as name=path, each name gets a loss of its own",
        NAME,
        aliases=("validation_file",),
        path=True,
    )
    eval_fraction: float | None = option(
        None, "or hold out this share of the samples", ("between 0 and 1", lambda value: 0 < value < 1)
    )
    max_eval_samples: int | None = option(None, "evaluate on at most so many samples of a set", COUNT)
    eval_steps: int | float | Literal["epoch"] = option(
        "epoch", "evaluate this often, and at the end; below 1, a share of the steps", _INTERVAL
    )
    per_device_eval_batch_size: int | None = option(
        None, "samples in a micro-batch (default: as in training)", COUNT
    )
    metric_for_best_model: str = option("loss", "the metric by which an evaluation is the best so far", NAME)
    greater_is_better: bool | None = option(None, "of that metric (default: unless a loss or perplexity)")
    load_best_model_at_end: bool = option(False, "keep the best step's checkpoint, and export that model")
    early_stopping_patience: int | None = option(
        None, "stop after this many evaluations in a row without a gain", COUNT
    )
    early_stopping_threshold: float = option(0.0, "the least gain that counts for it", NOT_NEGATIVE)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    output_dir: str = option("out", "a new or empty folder for the model and metrics.jsonl", NAME, path=True)
    max_grad_norm: float = option(1.0, "clip the global gradient norm to this; 0 for none", NOT_NEGATIVE)
    router_aux_loss_coef: float | None = option(
        None,
        "the weight of the experts' balancing loss; 0 for none (default: as in transformers)",
        NOT_NEGATIVE,
    )
    router_bias_update_rate: float = option(
        0.0, "each step moves the routers' bias this far towards even loads, as in DeepSeek-V3", NOT_NEGATIVE
    )
    logging_steps: int | float | Literal["epoch"] = option(1, "log this often, and at the end", _INTERVAL)
    report_to: Sequence[Literal["tensorboard", "wandb"]] = option(
        (), "also send the metrics there", synonyms={"none": None}
    )
    run_name: str | None = option(None, "for wandb and the report (default: output_dir's name)", NAME)
    disable_tqdm: bool = option(False, "print plain lines on a terminal too")
    peak_tflops: float | None = option(
        None, "a rank's peak speed, for MFU (default: the GPU's data sheet, else measured)", POSITIVE
    )
    profile: bool = option(
        False, "write each rank's torch profiler trace of a few steps to output_dir/profile"
    )
    save_steps: int | float | Literal["epoch"] | None = option(
        None, "save a checkpoint this often, and at the end (default: only when interrupted)", _INTERVAL
    )
    save_total_limit: int | None = option(
        None, "keep only this many checkpoints, and the best one", COUNT, synonyms={0: None, -1: None}
    )
    resume_from_checkpoint: str | None = option(
        None,
        "a checkpoint, or auto: the newest whole one in output_dir, if there is one",
        NAME,
        synonyms={"true": "auto", "True": "auto", "false": None, "False": None},
        path=True,
    )
    allow_changed_data: bool = option(False, "resume even if the samples are not those of the checkpoint")
    device: Literal["cpu", "cuda"] | None = option(
        None, "where to train (default: cuda if there is one)", synonyms={"gpu": "cuda"}
    )
    timeout: float | None = option(
        None, "seconds that a rank waits for the others", POSITIVE, aliases=("ddp_timeout",)
    )


@knows_foreign_names
@dataclass(frozen=True, kw_only=True)
class TrainingArguments(
    ObjectiveOptions,
    RunOptions,
    EvaluationOptions,
    ScheduleOptions,
    OptimizerOptions,
    DataOptions,
    BatchOptions,
    ModelOptions,
):
    """The options of a run, under Hugging Face's and PaddleNLP's names. Every field is also a flag."""

    def __post_init__(self) -> None:
        if isinstance(fields := self.config_overrides, Mapping):
            pairs = [f"{name}={json.dumps(value, default=str)}" for name, value in fields.items()]
            object.__setattr__(self, "config_overrides", pairs)
        if isinstance(sets := self.eval_data, Mapping):
            lists = {name: one if isinstance(one, list | tuple) else [one] for name, one in sets.items()}
            if wrong := [name for name in lists if not re.fullmatch(_SET_NAME, str(name))]:
                raise MaingradError(f"eval_data: name a set with letters, digits, - and _, not {wrong[0]!r}")
            object.__setattr__(self, "eval_data", [f"{name}={one}" for name in lists for one in lists[name]])
        if self.ranks_answers and "nll" in str(self.loss_type):  # which would next become the default
            raise MaingradError(
                "loss_type=nll is for objective=sft. To add it to DPO's, give sigmoid and sft"
            )
        super().__post_init__()
        for first, second in RIVALS:
            if self.given(first) and self.given(second):
                raise MaingradError(f"{first} and {second} set the same thing: give only one")
        if self.data_weights and not len(self.data_weights) == len(self.data) == len(set(self.data)):
            raise MaingradError(
                f"data_weights has {len(self.data_weights)} number(s), and data names {len(set(self.data))} "
                "source(s). Name each once, with one weight; quote a pattern, so that it stays one source"
            )
        for source in self.by_source():
            if os.path.expanduser(source) not in (*self.data, *self.eval_sources()):
                raise MaingradError(f"source_options names {source}, but neither data nor eval_data does")
        self.check_objective()
        self.require(
            "packing", not self.ranks_answers, "objective=sft or distill: an answer is a row of its own"
        )
        self.require("lora_dropout", self.drops_out, "disable_dropout=false")
        if self.ranks_answers and self.assistant_only_loss is not True:
            raise MaingradError(
                f"objective={self.objective} scores the answers alone: leave assistant_only_loss out"
            )
        decay = self.lr_scheduler_type
        self.require(" ".join(ADAPTER_OPTIONS), bool(self.lora_rank), "lora_rank")
        self.require("power", decay == "polynomial", "lr_scheduler_type=polynomial")
        self.require("num_cycles", decay == "cosine_with_restarts", "lr_scheduler_type=cosine_with_restarts")
        self.require("min_learning_rate", decay != "constant", "an lr_scheduler_type that decays")
        self.require(
            "decay_steps", decay not in ("constant", "inverse_sqrt"), "an lr_scheduler_type with an end"
        )
        self.require(
            "early_stopping_threshold", bool(self.early_stopping_patience), "early_stopping_patience"
        )

    def eval_sets(self) -> dict[str, list[str]]:
        """The sources of `eval_data` by their set's name, which is empty if they have none."""
        sets: dict[str, list[str]] = {}
        for entry in self.eval_data:
            named = re.fullmatch(f"({_SET_NAME})=(.+)", entry)
            # A partitioned data set has folders such as split=test.
            is_path = not named or os.path.exists(entry) or glob.glob(entry, recursive=True)
            name, source = named.groups() if named and not is_path else ("", entry)
            sets.setdefault(name, []).append(os.path.expanduser(source))
        if "" in sets and len(sets) > 1:
            raise MaingradError(f"eval_data: {sets[''][0]} has no name, and others do. Give it as NAME=PATH")
        return sets

    def eval_sources(self) -> list[str]:
        return [source for sources in self.eval_sets().values() for source in sources]

    def given(self, *names: str) -> list[str]:
        return changed(self, *names)

    def require(self, names: str | type, acts: bool, remedy: str) -> None:
        require(self, names, acts, remedy)

    def batch_sizes(self, dp_size: int, usual: int = 1) -> tuple[int, int]:
        """The samples in a micro-batch, and in a step."""
        micro, total = self.per_device_train_batch_size, self.global_batch_size
        accumulation = self.gradient_accumulation_steps
        if total is None:
            micro = micro or usual
            return micro, micro * (accumulation or 1) * dp_size
        if accumulation is None:
            return micro or min(usual, math.ceil(total / dp_size)), total
        if micro is None and total % (accumulation * dp_size) == 0:
            return total // (accumulation * dp_size), total
        if micro is None or micro * accumulation * dp_size != total:
            raise MaingradError(
                f"global_batch_size={total} is not {micro or 'a whole number of'} samples x "
                f"gradient_accumulation_steps={accumulation} x {dp_size} data-parallel replica(s). "
                "Leave gradient_accumulation_steps out, and it follows from the others"
            )
        return micro, total

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps or _share(self.num_train_epochs or 1, steps_per_epoch)

    def total_warmup_steps(self, total_steps: int) -> int:
        if self.warmup_ratio is not None:
            return _share(self.warmup_ratio, total_steps)
        if self.warmup_steps is not None and self.warmup_steps < 1:
            return _share(self.warmup_steps, total_steps)
        # Rounded down: a warm-up's first step has rate 0, which a very short run cannot spare.
        return total_steps // 20 if self.warmup_steps is None else int(self.warmup_steps)


def interval(every: float, total_steps: int) -> int:
    """The steps between two logs, evaluations or checkpoints."""
    return _share(every, total_steps) if every < 1 else int(every)


def _share(fraction: float, steps: int) -> int:
    """Rounded up, as Hugging Face's Trainer does."""
    return math.ceil(fraction * steps)
