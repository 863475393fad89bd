"""What to train, on what and for how long. It imports no torch, so the command line can read it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from maingrad.errors import MaingradError

# What a value must be, in words and as a test. NaN fails each.
_Rule = tuple[str, Callable[[Any], bool]]
_NAME: _Rule = ("a name or path", bool)
_COUNT: _Rule = ("at least 1", lambda value: value >= 1)
_POSITIVE: _Rule = ("a positive number", lambda value: 0 < value < math.inf)
_NOT_NEGATIVE: _Rule = ("zero or a positive number", lambda value: 0 <= value < math.inf)
_FRACTION: _Rule = ("at least 0 and below 1", lambda value: 0 <= value < 1)


def _option(default: Any, help: str, rule: _Rule | None = None, aliases: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "rule": rule, "aliases": aliases})


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    """The options of a run, under Hugging Face's and PaddleNLP's names. Every field is also a flag."""

    model_name_or_path: str | None = _option(
        None,
        "a Hugging Face name or folder; with only a config, train from scratch (default: a small Llama)",
        _NAME,
        aliases=("model",),
    )
    tokenizer_name_or_path: str | None = _option(
        None, "a name or folder (default: the model's; from scratch without one, bytes)", _NAME
    )
    data: Sequence[str] = _option(
        (), 'plain text files, or JSONL with a "text" field (default: Python\'s language reference)'
    )
    output_dir: str = _option("out", "a new or empty folder for the model and metrics.jsonl", _NAME)

    max_steps: int | None = _option(None, "optimizer steps to run", _COUNT)
    num_train_epochs: float | None = _option(None, "or passes over the data (default: 1)", _POSITIVE)
    max_length: int | None = _option(
        None,
        "tokens in a sample (default: the model's context, up to 1024; 128 for the small Llama)",
        ("at least 2", lambda value: value >= 2),
    )
    per_device_train_batch_size: int | None = _option(
        None, "samples in a micro-batch (default: 1; 8 for the small Llama)", _COUNT
    )
    gradient_accumulation_steps: int | None = _option(
        None, "micro-batches per replica and step (default: 1, or what global_batch_size needs)", _COUNT
    )
    global_batch_size: int | None = _option(None, "samples in a step, whatever the layout", _COUNT)

    learning_rate: float | None = _option(
        None, "peak rate (default: 1e-3 from scratch, 5e-5 from pretrained weights)", _NOT_NEGATIVE
    )
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = _option(
        "linear", "how the rate decays after the warm-up"
    )
    warmup_steps: int | None = _option(None, "steps over which the rate rises from 0", _NOT_NEGATIVE)
    warmup_ratio: float | None = _option(None, "or that share of the steps (default: 1 in 20)", _FRACTION)
    weight_decay: float = _option(0.0, "AdamW's decay; norms and biases get none", _NOT_NEGATIVE)
    adam_beta1: float = _option(0.9, "decay of AdamW's first moment", _FRACTION)
    adam_beta2: float = _option(0.999, "decay of AdamW's second moment", _FRACTION)
    adam_epsilon: float = _option(1e-8, "added to AdamW's denominator", _POSITIVE)
    max_grad_norm: float = _option(1.0, "clip the global gradient norm to this; 0 for none", _NOT_NEGATIVE)

    seed: int = _option(
        0,
        "seeds the initial weights, the sample order and dropout",
        ("at least 0 and below 2^32", lambda value: 0 <= value < 2**32),
    )
    logging_steps: int = _option(1, "log every so many steps, and the last", _COUNT)
    device: Literal["cpu", "cuda"] | None = _option(None, "where to train (default: cuda if there is one)")
    timeout: float | None = _option(None, "seconds that a rank waits for the others", _POSITIVE)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, rule = getattr(self, option.name), option.metadata["rule"]
            if value is not None and rule is not None and not rule[1](value):
                raise MaingradError(f"{option.name} must be {rule[0]}, not {value!r}")
        for first, second in (("max_steps", "num_train_epochs"), ("warmup_steps", "warmup_ratio")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise MaingradError(f"{first} and {second} set the same thing: give only one")
        # A shell leaves the `~` in `--flag=~/path`.
        for name in ("model_name_or_path", "tokenizer_name_or_path", "output_dir"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.path.expanduser(path))
        object.__setattr__(self, "data", tuple(map(os.path.expanduser, self.data)))

    def batch_sizes(self, dp_size: int) -> tuple[int, int]:
        """The samples in a micro-batch, and in a step."""
        micro, total = self.per_device_train_batch_size, self.global_batch_size
        accumulation = self.gradient_accumulation_steps
        usual = 8 if self.model_name_or_path is None else 1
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
        # Rounded down: a warm-up's first step has rate 0, which a very short run cannot spare.
        return total_steps // 20 if self.warmup_steps is None else self.warmup_steps


def _share(fraction: float, steps: int) -> int:
    """Rounded up, as Hugging Face's Trainer does."""
    return math.ceil(fraction * steps)
