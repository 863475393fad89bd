"""Translates other trainers' keys for the model, its tokenizer and its adapters."""

import json
from collections.abc import Sequence
from typing import Literal

from maingrad.cli.config import dialects
from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.translation import OFF, Translation
from maingrad.train.arguments import ADAPTER_OPTIONS
from maingrad.train.foreign_keys import FUSED

_KERNEL_PLUGINS = """axolotl.integrations.liger.ligerplugin
    axolotl.integrations.cut_cross_entropy.cutcrossentropyplugin"""


def translate(keys: Translation, dialect: Dialect) -> None:
    _source(keys)
    _tokens(keys)
    _adapters(keys, dialect)


def _source(keys: Translation) -> None:
    keys.rename("base_model", "model_name_or_path", str)
    keys.rename("tokenizer_config", "tokenizer_name_or_path", str)
    keys.rename("revision_of_model", "model_revision", str)
    keys.rename("train_from_scratch", "from_scratch", bool)
    if (pretrained := keys.take("continue_training", bool)) is not None:
        keys.set("continue_training", from_scratch=not pretrained)
    for key in keys.present("config_name base_model_config"):
        name, model = keys.take(key, str), keys.settings.get("model_name_or_path")
        if model in (None, name):
            keys.set_if(model is None, key, "it is the model's", model_name_or_path=name, from_scratch=True)
        else:
            keys.refuse(key, "the weights come with their config. Change it with --config_overrides")
    if keys.has("model_type") and keys.settings.get("model_name_or_path"):
        keys.ignore("model_type", "the model and its tokenizer say what they are")
    elif keys.has("model_type"):
        keys.refuse("model_type", "give a config of that type, as --config_name")
    if isinstance(fields := keys.peek(key := "overrides_of_model_config"), dict):
        keys.drop(key)
        keys.set(key, config_overrides=[f"{name}={_literal(value)}" for name, value in fields.items()])

    keys.open(section := "model_init_kwargs")
    keys.rename(f"{section}.revision", "model_revision", str)
    keys.rename(f"{section}.trust_remote_code", "trust_remote_code", bool)
    keys.ignore_all({FUSED: "attn_implementation use_cache low_cpu_mem_usage"}, section)
    keys.refuse_unless_off({"Axolotl's plugins do not run here": ("plugins", _KERNEL_PLUGINS)})


def _literal(value: object) -> str:
    """As JSON. A config's scalars are text, so numbers and truth values lose their quotes here."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)}: {_literal(one)}" for name, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    try:
        return json.dumps(json.loads(str(value)))
    except ValueError:
        return json.dumps(value)


def _tokens(keys: Translation) -> None:
    keys.rename("tokens", "add_tokens", Sequence[str])
    for key in keys.present("add_tokens add_special_tokens"):
        keys.set(key, **{key: keys.words(key)})
    keys.open(section := "special_tokens")
    for name in ("eos_token", "pad_token"):
        keys.rename(f"{section}.{name}", name, str)
    keys.rename(f"{section}.additional_special_tokens", "add_special_tokens", Sequence[str])
    for key in keys.present("bos_token unk_token", section):
        keys.differs(key, "the tokenizer keeps its own")


def _adapters(keys: Translation, dialect: Dialect) -> None:
    settings = keys.settings
    switches = {key: keys.take(key, bool) for key in keys.present("lora use_peft")}
    for key in keys.present("adapter finetuning_type fine_tuning"):
        if keys.is_one_of(key, "lora full"):
            switches[key] = keys.take(key, Literal["lora", "full", ""]) == "lora"
        else:
            keys.refuse(key, "flags train the whole model or plain LoRA, unquantised. Choose one of those")
    for key, on in switches.items():
        if on:
            rank = 16 if key == "use_peft" else 8
            keys.set_if(settings.get("lora_rank") is None, key, "lora_rank turns LoRA on", lora_rank=rank)
        else:
            keys.ignore(key, OFF)
            keys.discard(f"{key} is off", *ADAPTER_OPTIONS)
    if not switches and dialect in (dialects.LLAMAFACTORY, dialects.PADDLEFORMERS):
        keys.default(dialect.whose, lora_rank=8)
    elif not switches and dialect in (dialects.TRL, dialects.AXOLOTL):
        keys.discard(f"{'use_peft' if dialect is dialects.TRL else 'adapter'} is not set", *ADAPTER_OPTIONS)

    if settings.get("lora_rank") is None:
        keys.ignore_all({"there are no adapters": "lora_target lora_target_linear additional_target"})
        return
    if (linear := keys.take("lora_target_linear", bool)) is not None:
        keys.discard("lora_target_linear takes them all", *["lora_target_modules"] * linear)
        keys.set_if(linear, "lora_target_linear", lora_target_modules=["all-linear"])
    if targets := keys.words("lora_target"):
        keys.set("lora_target", lora_target_modules=["all-linear"] if targets == ["all"] else targets)
    if whole := keys.words("additional_target"):
        keys.set("additional_target", lora_modules_to_save=whole)
    keys.default(dialect.whose, **dialect.adapter_defaults)
