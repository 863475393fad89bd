"""Adds tokens to a run's tokenizer and model, and tells the model which tokens end an answer."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import AddedToken

from maingrad.data.templates import markers
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_peft_model, is_transformers_model
from maingrad.loading.meta import empty_weights
from maingrad.loading.pretrained import STORED_VOCABULARY
from maingrad.train.arguments import TrainingArguments
from maingrad.train.model import text_config, without_adapters

OPTIONS = ("add_special_tokens", "add_tokens", "eos_token", "pad_token")


def extend_vocabulary(model: Any, tokenizer: Any, arguments: TrainingArguments) -> list[str]:
    """Returns the tokens that the tokenizer did not have. The embeddings grow if they lack the rows."""
    known = tokenizer.get_vocab()
    roles = {role: token for role in ("eos_token", "pad_token") if (token := getattr(arguments, role))}
    names = (*markers(arguments.chat_template), *arguments.add_special_tokens)
    special = [AddedToken(token, special=True, normalized=False) for token in names]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(list(arguments.add_tokens))
    tokenizer.add_special_tokens(roles)
    new = {token: number for token, number in tokenizer.get_vocab().items() if token not in known}
    if (config := text_config(model)) is None:
        return list(new)
    if max(new.values(), default=0) >= config.vocab_size:
        _grow(model, max(new.values()) + 1)
    if arguments.eos_token:
        config.eos_token_id = tokenizer.eos_token_id
        stop_at(model, [tokenizer.eos_token_id])
    # Not in the config, where it would become the embedding's padding_idx, and so freeze that row.
    if arguments.pad_token and getattr(model, "generation_config", None):
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    return sorted(new, key=new.__getitem__)


def _grow(model: Any, size: int) -> None:
    """Each new row is the mean of the old ones, so a new token's logit is the mean logit."""
    if is_peft_model(model) or not is_transformers_model(model):
        raise MaingradError(
            f"the new tokens need {size:,} rows of embeddings, and those of {type(model).__name__} cannot "
            "grow here: call resize_token_embeddings before you wrap the model"
        )
    before = {name: len(parameter) for name, parameter in model.named_parameters() if parameter.dim()}
    vars(model)[STORED_VOCABULARY] = text_config(model).vocab_size
    on_meta = model.get_input_embeddings().weight.is_meta
    with torch.random.fork_rng(devices=[]), empty_weights() if on_meta else torch.no_grad():
        model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if name in before and not on_meta and (old := before[name]) < len(parameter):
            parameter.data[old:] = parameter.data[:old].mean(0, dtype=torch.float32)


def embedding_names(model: Any) -> list[str]:
    """Of the input and the output embedding, as PEFT takes them."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name.rpartition(".")[2] for name, module in model.named_modules() if module in ends]


def stop_at(model: Any, tokens: Iterable[int]) -> list[int]:
    """Adds them to the tokens at which `generate` stops. Returns those that were not among them."""
    if (settings := getattr(without_adapters(model), "generation_config", None)) is None:
        return []
    known = settings.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if new := [token for token in tokens if token not in known]:
        settings.eos_token_id = [*new, *known]
    return new
