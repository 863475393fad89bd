"""Loads a model on the meta device, and its tokenizer, from a Hub name or a folder."""

import inspect
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.dynamic_module_utils import custom_object_save

from maingrad.comm.world import World
from maingrad.data.tokens import byte_tokenizer
from maingrad.errors import MaingradError
from maingrad.hf.model_info import config_of, is_peft_model
from maingrad.hf.overrides import with_overrides
from maingrad.hf.towers import freeze_towers, has_towers
from maingrad.loading.files import has_weights
from maingrad.loading.hub import HubName, pin
from maingrad.loading.meta import empty_weights
from maingrad.options import AnyPath
from maingrad.train.arguments import TrainingArguments

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# What is downloaded of a repository on the Hub, beside its weights.
_OF_MODEL = "config*.json generation_config.json"
_OF_TOKENIZER = """config*.json tokenizer* *tokens*.json *vocab* merges.txt dict.txt bpe.codes tekken.json
    emoji.json byte_maps.json *.model *.spm *.tiktoken *.tokenizer chat_template.*
    additional_chat_templates/*"""
_OF_PROCESSOR = "*processor_config.json audio_tokenizer_config.json chat_template.json"


@contextmanager
def quiet_transformers(world: World) -> Iterator[None]:
    """Within it, only rank 0 shows transformers' warnings and progress bars."""
    with ExitStack() as restore:
        if world.rank:
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        if world.rank and logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def pin_names(arguments: TrainingArguments, world: World | None = None) -> TrainingArguments:
    """With the models and the tokenizer fixed at one commit each. With a `world` it is collective."""
    model = pin(arguments.model_name_or_path, world, arguments.model_revision, arguments.cache_dir)
    arguments.require("model_revision", isinstance(model, HubName), "a model on the Hub")
    tokenizer = arguments.tokenizer_name_or_path
    tokenizer = pin(model if tokenizer == model else tokenizer, world, cache=arguments.cache_dir)
    pinned: dict[str, Any] = {"model_name_or_path": model, "tokenizer_name_or_path": tokenizer}
    if arguments.objective != "sft":
        key = "ref_model_name_or_path" if arguments.ranks_answers else "teacher_model_name_or_path"
        frozen = pin(getattr(arguments, key), world, arguments.teacher_model_revision, arguments.cache_dir)
        arguments.require("teacher_model_revision", isinstance(frozen, HubName), "a teacher on the Hub")
        pinned[key] = frozen
    return replace(arguments, **pinned)


def load_model(arguments: TrainingArguments, *, text_class: bool = False) -> tuple[Any, str | None]:
    """The model on the meta device, by default the small Llama, and where its weights are, if it has any.

    A multimodal model is whole, with its towers frozen, or with `text_class` what AutoModelForCausalLM gives.
    """
    name, trust = pin(arguments.model_name_or_path), arguments.trust_remote_code
    config = _small_llama(arguments.max_length or 128) if name is None else _load_config(name, trust)
    if arguments.config_overrides:
        with _loading("config_overrides into", name or "the small Llama"):
            config = with_overrides(config, arguments.config_overrides)
    weights = name if name is not None and not arguments.from_scratch and has_weights(name) else None
    whole = _is_multimodal(config) and not text_class
    kind: Any = AutoModelForMultimodalLM if whole else AutoModelForCausalLM
    with _loading("model", name), empty_weights():
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=trust)
    if whole and not has_towers(model):
        warnings.warn(f"maingrad finds no towers to freeze in {type(model).__name__}", stacklevel=1)
    freeze_towers(model)
    if weights is not None:
        # It lists the tokens at which a chat model stops, which the config may not.
        with suppress(OSError, ValueError):
            model.generation_config = GenerationConfig.from_pretrained(str(config.name_or_path))
    if name is not None:
        # Adapters name their base by it, and the cache's folder would mean nothing elsewhere.
        model.name_or_path = model.config.name_or_path = str(name)
    return model, weights


def load_tokenizer(
    arguments: TrainingArguments, model: Any, *, pretrained: bool, model_name: str | None = None
) -> PreTrainedTokenizerBase:
    """The named tokenizer, else the model's. A model trained from scratch falls back on bytes."""
    named = arguments.tokenizer_name_or_path
    name = named or arguments.model_name_or_path or model_name or None
    tokenizer = None if name is None else find_tokenizer(pin(name), arguments.trust_remote_code)
    if tokenizer is not None:
        if named is None or pretrained:
            return tokenizer
    elif named is not None or pretrained:
        raise MaingradError(f"{name} has no tokenizer files. Name one that has with --tokenizer_name_or_path")
    else:
        tokenizer = byte_tokenizer()
    # A new model with a tokenizer that its config did not come with: `generate` must know where to stop.
    for settings in (text_config(model), getattr(model, "generation_config", None)):
        if settings is not None:
            settings.bos_token_id, settings.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    return tokenizer


def processor_files(name: str | None, arguments: TrainingArguments) -> dict[str, bytes]:
    """What AutoProcessor reads beside the tokenizer. They are copied: loading them needs torchvision."""
    if not name or not (name.commit if isinstance(name, HubName) else os.path.isdir(name)):
        return {}
    patterns = _OF_PROCESSOR + " *processing*.py" * arguments.trust_remote_code
    with _loading("the processor of", name):
        folder = Path(_folder("model", name, patterns, trust=False))
        files = {path.name: path.read_bytes() for one in patterns.split() for path in folder.glob(one)}
    if arguments.chat_template is not None:  # the processor would prefer this file to the trained template
        files.pop("chat_template.json", None)
    return files


def save_companions(folder: AnyPath, model: Any, tokenizer: Any, processor: Mapping[str, bytes]) -> None:
    """What a `from_pretrained` folder needs beside the weights: processor, tokenizer and the model's code."""
    for name, content in processor.items():
        Path(folder, name).unlink(missing_ok=True)  # It may be a link into the hub's cache.
        Path(folder, name).write_bytes(content)
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:
            if type(error) is not Exception:  # which is what the tokenizers library raises for an OSError
                raise
            raise OSError(str(error)) from error
    core = without_adapters(model)
    if core is not model and getattr(core, "generation_config", None):  # it has the trained stop tokens
        core.generation_config.to_json_file(
            Path(folder, "generation_config.json"), keys_to_pop=["compile_config"]
        )
    for part in (core, getattr(core, "config", None)):
        if type(part).__module__.startswith("transformers_modules."):
            custom_object_save(part, folder)


def companion_files(
    model: Any, tokenizer: Any, processor: Mapping[str, bytes], within: Path
) -> dict[str, bytes]:
    """What `save_companions` writes, by name."""
    folder = within / ".companions.partial"  # one name, so that what a kill leaves is cleared the next time
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        save_companions(folder, model, tokenizer, processor)
        files = filter(Path.is_file, sorted(folder.rglob("*")))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def without_adapters(model: Any) -> Any:
    """The model that PEFT has wrapped, or any other as it is."""
    return model.get_base_model() if is_peft_model(model) else model


def text_config(model: Any) -> Any:
    """None for a model without a transformers config."""
    return config if isinstance(config := config_of(model), PreTrainedConfig) else None


def context_length(model: Any) -> int | None:
    """The config's, or what its RoPE scaling extends that to."""
    config = text_config(model)
    context: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    # Llama 3's type of RoPE, and Gemma 3's for each kind of layer, come with a context that is scaled.
    original = None if "full_attention" in rope else context
    rope = rope.get("full_attention", rope) or {}
    if context is None or rope.get("rope_type") not in ("yarn", "longrope", "linear", "dynamic"):
        return context
    original = rope.get("original_max_position_embeddings", original)
    return max(context, int((original or 0) * (rope.get("factor") or 1)))


def sample_length(model: Any, max_length: int | None) -> int:
    """The length that was asked for, if the model can take it, or else a default."""
    context = context_length(model)
    if max_length is None:
        return min(1024, context or 1024)
    if context is not None and max_length > context:
        raise MaingradError(f"max_length={max_length} is longer than the model's context of {context} tokens")
    return max_length


def usual_micro_batch(arguments: TrainingArguments, given: object = None) -> int:
    """Only the small default model is known to have room for several samples."""
    return 8 if given is None and arguments.model_name_or_path is None else 1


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


def _load_config(name: str, trust: bool) -> PreTrainedConfig:
    if os.path.isfile(name):
        raise MaingradError(f"model {name} is a file: name the folder that holds config.json")
    folder = _folder("model", name, _OF_MODEL, trust)
    if not os.path.isfile(os.path.join(folder, "config.json")):
        if isinstance(name, HubName):
            raise name.not_found() if name.unreachable else MaingradError(f"model {name} has no config.json")
        saved = os.path.isfile(os.path.join(folder, "index.json"))
        hint = ". Give a checkpoint to --resume_from_checkpoint, or to `maingrad export` first" * saved
        if os.path.isfile(os.path.join(folder, "adapter_config.json")):
            hint = ", only adapters. Merge them: add --merge_lora to their run, or to `maingrad export`"
        raise MaingradError(f"model folder {name} has no config.json{hint}")
    with _loading("model", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    causal = remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal(config)
    # BERT and similar encoders have a causal head too, but without `is_decoder` it would see its targets.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if not causal or encoder or config.is_encoder_decoder:
        raise MaingradError(f"model {name} ({config.model_type}) is not a causal language model")
    return config


def _is_multimodal(config: Any) -> bool:
    """Whether it is of a class of transformers with a causal language model within, which runs on text."""
    text, remote = config.get_text_config(), "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if remote or text is config or type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    if any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        return False  # The text class was saved with the whole config.
    kind: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    inputs = inspect.signature(kind.forward).parameters
    needed = {name for name, one in inputs.items() if one.default is one.empty} - {"self", "input_ids"}
    sees_targets = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return "input_ids" in inputs and not sees_targets and all("kwargs" in name for name in needed)


def find_tokenizer(name: str, trust: bool) -> PreTrainedTokenizerBase | None:
    folder = _folder("tokenizer", name, _OF_TOKENIZER, trust)
    # Without its files, AutoTokenizer makes up an empty tokenizer for some families.
    if not any(os.path.isfile(os.path.join(folder, file)) for file in _TOKENIZER_FILES):
        if isinstance(name, HubName) and not name.lacks(_TOKENIZER_FILES):
            raise name.not_found()
        return None
    with _loading("tokenizer", name):
        config = None
        with suppress(OSError, ValueError):  # A tokenizer needs no config.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
            config.name_or_path = str(name)  # transformers chooses some models' tokenizers by their names.
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust
        )
        if tokenizer.chat_template is None and (old := Path(folder, "chat_template.json")).is_file():
            tokenizer.chat_template = json.loads(old.read_bytes())["chat_template"]  # only processors read it
    tokenizer.name_or_path = str(name)
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise MaingradError(f"the tokenizer of {name} has no vocabulary: is its tokenizer.json missing?")
    return tokenizer


def _folder(what: str, name: str, patterns: str, trust: bool) -> str:
    """Given a name, transformers would ask the Hub again, on every rank. So it is only given folders."""
    if not isinstance(name, HubName):
        if not os.path.isdir(name):
            raise MaingradError(f"cannot load {what} {name}: there is no such folder")
        return name
    wanted = [*patterns.split(), *["*.py"] * trust]
    matches = ((file, one) for file in name.files for one in wanted if file.count("/") == one.count("/"))
    return str(name.download(file for file, one in matches if fnmatch(file, one)))


@contextmanager
def _loading(what: str, name: str | None) -> Iterator[None]:
    try:
        yield
    except MaingradError:
        raise
    except Exception as error:  # For a bad name or file, transformers and the hub raise many kinds.
        cause = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = (
                "it comes with Python code of its own. Read that code, then allow it with --trust_remote_code"
            )
        raise MaingradError(f"cannot load {what} {name}: {cause}") from error
