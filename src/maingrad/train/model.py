"""From a name or folder to a model without storage, its tokenizer and the place of its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from maingrad.data.tokens import byte_tokenizer
from maingrad.errors import MaingradError
from maingrad.models.files import has_weights
from maingrad.models.meta import empty_weights
from maingrad.train.arguments import TrainingArguments

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class ModelSource:
    """A model whose parameters are on the meta device. `weights` is None when it trains from scratch."""

    model: PreTrainedModel
    weights: str | None


def load_model(name: str | None, max_length: int | None = None) -> ModelSource:
    """The model of a name or folder, or else the small Llama, with a context of `max_length`."""
    config = _small_llama(max_length or 128) if name is None else _load_config(name)
    weights = name if name is not None and has_weights(name) else None
    with _loading("model", name), empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return ModelSource(model, weights)


def load_tokenizer(arguments: TrainingArguments, source: ModelSource) -> PreTrainedTokenizerBase:
    """The named tokenizer, else the model's. A model trained from scratch falls back on bytes."""
    named = arguments.tokenizer_name_or_path
    name = named or arguments.model_name_or_path
    if name is not None and (tokenizer := _find_tokenizer(name)) is not None:
        if named is None or source.weights is not None:
            return tokenizer
    elif named is not None or source.weights is not None:
        raise MaingradError(f"{name} has no tokenizer files. Name one that has with --tokenizer_name_or_path")
    else:
        tokenizer = byte_tokenizer()
    # A new model with a tokenizer that its config did not come with: `generate` must know where to stop.
    for settings in (source.model.config.get_text_config(), source.model.generation_config):
        settings.bos_token_id, settings.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    return tokenizer


def sample_length(model: PreTrainedModel, max_length: int | None) -> int:
    """The length that was asked for, if the model can take it, or else a default."""
    context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if max_length is None:
        return min(1024, context or 1024)
    if context is not None and max_length > context:
        raise MaingradError(f"max_length={max_length} is longer than the model's context of {context} tokens")
    return max_length


def _small_llama(context: int) -> PreTrainedConfig:
    # Four heads and four layers, so that it can show tensor, context and pipeline parallelism too.
    return LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=context,
    )


def _load_config(name: str) -> PreTrainedConfig:
    if os.path.isfile(name):
        raise MaingradError(f"model {name} is a file: name the folder that holds config.json")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise MaingradError(f"model folder {name} has no config.json")
    with _loading("model", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or _is_encoder(config):
        raise MaingradError(f"model {name} ({config.model_type}) is not a causal language model")
    return config


def _is_encoder(config: PreTrainedConfig) -> bool:
    # BERT and its kin have a causal head too, but without `is_decoder` it would see its own targets.
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def _find_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    with _loading("tokenizer", name):
        # Without its files, AutoTokenizer makes up an empty tokenizer for some families.
        if not any(
            cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in _TOKENIZER_FILES
        ):
            return None
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise MaingradError(f"the tokenizer of {name} has no vocabulary: is its tokenizer.json missing?")
    return tokenizer


@contextmanager
def _loading(what: str, name: str | None) -> Iterator[None]:
    try:
        yield
    except MaingradError:
        raise
    except Exception as error:  # For a bad name or file, transformers and the hub raise many kinds.
        cause = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
        if name is not None and not os.path.exists(name):
            cause = f"there is no such folder, and as a Hugging Face name it gave: {cause}"
        raise MaingradError(f"cannot load {what} {name}: {cause}") from error
