"""Which trainer a config was written for, and that trainer's defaults for the keys that it leaves out."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields
from typing import Any

from maingrad.strategy import Strategy
from maingrad.train import foreign_keys


@dataclass(frozen=True)
class Dialect:
    title: str
    marks: str = ""
    """Keys that tell it from the dialects after it."""
    hints: str = ""
    """Keys that do so unless the file has one that is maingrad's alone."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    adapter_defaults: Mapping[str, Any] = field(default_factory=dict)
    homonyms: str = ""
    """Keys that we have too, with another meaning or other values."""
    difference: str = ""
    foreign: bool = True

    @property
    def named(self) -> bool:
        return bool(self.marks or self.hints)

    @property
    def whose(self) -> str:
        return f"{self.title if self.named else 'that trainer'}'s default"


_PADDLE = {"per_device_train_batch_size": 8, "learning_rate": 5e-5, "seed": 42}
_TRAINER = _PADDLE | {"num_train_epochs": 3}

PADDLEFORMERS = Dialect(
    "PaddleFormers",
    "train_dataset_path train_dataset_type fine_tuning",
    """tensor_model_parallel_size sharding_parallel_size pipeline_model_parallel_size sep_parallel_size
    expert_model_parallel_size save_checkpoint_format""",
    _PADDLE | {"max_length": 4096},
    homonyms="recompute_modules",
)
PADDLENLP = Dialect(
    "PaddleNLP",
    f"""{foreign_keys.TOKEN_LISTS} sharding sharding_degree sharding_parallel_degree tensor_parallel_degree
    scale_loss pipeline_parallel_degree sep_parallel_degree context_parallel_degree virtual_pp_degree
    amp_master_grad unified_checkpoint continue_training input_dir dataset_name_or_path
    use_flash_attention""",
    "",
    _PADDLE,
)
AXOLOTL = Dialect(
    "Axolotl",
    "base_model",
    "sequence_len val_set_size sample_packing",
    {
        "max_length": 512,
        "truncation_mode": "drop",
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.03,
        "seed": 42,
    },
    homonyms="chat_template",
)
LLAMAFACTORY = Dialect(
    "LLaMA-Factory",
    "finetuning_type",
    "cutoff_len lora_target dataset_dir template stage",
    _TRAINER | {"max_length": 2048, "recompute": True},
    homonyms="add_tokens add_special_tokens",
    difference="a chat that is longer than max_length loses its end, not a part of each turn",
)
TRANSFORMERS = Dialect(
    "run_clm.py",
    "",
    "block_size train_file dataset_config_name validation_split_percentage config_name keep_linebreaks",
    _TRAINER | {"packing": True},
    difference="packed documents do not see each other, and no token is left over",
)
TRL = Dialect(
    "TRL",
    "",
    """use_peft datasets dataset_train_split dataset_test_split assistant_only_loss completion_only_loss
    dataset_text_field dataset_num_proc dataset_kwargs model_init_kwargs packing max_length max_seq_length""",
    _TRAINER | {"learning_rate": 2e-5, "recompute": True},
    {"lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": ["peft"]},
    "assistant_only_loss completion_only_loss dataset_name dataset_text_field",
    "a text that is longer than max_length is cut into windows, not truncated",
)
UNKNOWN = Dialect(
    "defaults",
    difference="the file names no trainer's own keys, so absent ones are maingrad's, but for the warm-up. "
    "--dialect chooses a trainer's",
)
SHARED = Dialect(
    "defaults",
    difference="every key is maingrad's too, and so are the defaults. --dialect chooses another trainer's",
    foreign=False,
)
MAINGRAD = Dialect("maingrad", foreign=False)

NAMED = {
    "paddleformers": PADDLEFORMERS,
    "paddlenlp": PADDLENLP,
    "axolotl": AXOLOTL,
    "llamafactory": LLAMAFACTORY,
    "trl": TRL,
    "transformers": TRANSFORMERS,
    "maingrad": MAINGRAD,
}
_ONLY_OURS = {
    *({one.name for one in fields(Strategy)} - {"sequence_parallel", "recompute", "recompute_modules"}),
    *("model", "tokenizer", "data", "eval_data", "eval_fraction", "global_batch_size", "from_scratch"),
    *(
        "objective",
        "merge_lora",
        "shuffle",
        "record_format",
        "file_format",
        "encoding",
        "separator",
        "max_records",
    ),
    *("data_weights", "shuffle_buffer"),
    *("dataset_messages_field", "dataset_prompt_field", "dataset_completion_field", "dataset_split"),
    *("apply_chat_template", "source_options", "data_cache_dir", "warmup_type", "peak_tflops", "timeout"),
}


def detect(keys: Set[str]) -> Dialect:
    ours = not _ONLY_OURS.isdisjoint(keys)
    theirs = keys & foreign_keys.KEYS or {"assistant_only_loss", "completion_only_loss"} <= keys
    if not theirs and (ours or "loss_type" not in keys):
        return SHARED if keys & {"dataset_name", "train_file"} and not ours else MAINGRAD
    marked = [one for one in NAMED.values() if keys & {*one.marks.split()}]
    hinted = [one for one in NAMED.values() if keys & {*one.hints.split()}] + [TRL] * ("dataset_name" in keys)
    if marked or ours or not hinted:
        return [*marked, UNKNOWN][0]
    # Those trainers pass over a rank that has no switch, so it was written for maingrad.
    lone_rank = keys & {"lora_r", "lora_rank"} and not keys & {"use_peft", "adapter"}
    return UNKNOWN if lone_rank and hinted[0] in (AXOLOTL, TRL, TRANSFORMERS) else hinted[0]
