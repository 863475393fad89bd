"""The frozen model that a run compares its own with: DPO's and KTO's reference, or a teacher."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch

from maingrad.checkpoint.parameters import masters_of, shares
from maingrad.comm.world import World
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.hf.model_info import copy_of, is_peft_model
from maingrad.state.digest import MODULUS, piece_term
from maingrad.train.arguments import TrainingArguments
from maingrad.train.model import context_length, find_tokenizer, load_model, sample_length, text_config
from maingrad.train.model_setup import ModelSetup

_OF_ADAPTERS = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_delta\.)")


class Reference:
    """Made before an engine changes the trained model. No weight is read until `start`."""

    world: World
    trained: Engine
    engine: Engine
    """The trained one, if `model` is None."""

    def __init__(self, arguments: TrainingArguments, setup: ModelSetup) -> None:
        self.arguments, self.weights = arguments, setup.weights
        self.role = "teacher" if arguments.objective == "distill" else "reference"
        name = arguments.teacher_model_name_or_path or arguments.ref_model_name_or_path
        self.model: Any = None
        """None where the trained model serves, with its adapters off."""
        if name is not None:
            self.model, self.weights = self._load(name, setup)
            self.description = str(name)
        elif arguments.objective == "distill":
            raise MaingradError("objective=distill needs a teacher: give --teacher_model_name_or_path")
        elif _adapters_add_nothing(setup.model) and not arguments.router_bias_update_rate:
            self.description = "the model with its adapters off"
        else:
            self.model, self.description = copy_of(setup.model), "a frozen copy of the model as it starts"
        if self.model is not None:
            self.model.requires_grad_(False)

    def _load(self, name: str, setup: ModelSetup) -> tuple[Any, str | None]:
        arguments, role = self.arguments, self.role
        model, weights = load_model(
            TrainingArguments(model_name_or_path=name, trust_remote_code=arguments.trust_remote_code)
        )
        if weights is None:
            raise MaingradError(f"the {role} {name} has no weights")
        ours, theirs = (getattr(text_config(one), "vocab_size", None) for one in (setup.model, model))
        tokenizer = find_tokenizer(name, arguments.trust_remote_code) if setup.tokenizer else None
        # Added tokens may differ, as between a base model and its chat model.
        plain = [one.get_vocab().items() - one.get_added_vocab().items() for one in (tokenizer,) if one]
        if ours not in (None, theirs) or (plain and not plain[0] <= setup.tokenizer.get_vocab().items()):
            how = (
                "its tokenizer numbers them differently" if ours == theirs else f"it has {theirs}, not {ours}"
            )
            raise MaingradError(f"the {role} {name} must have the model's tokens, but {how}. Name another")
        length, context = sample_length(setup.model, arguments.max_length), context_length(model)
        if context is not None and context < length:
            raise MaingradError(
                f"the {role} {name} has a context of {context} tokens: give --max_length {context}"
            )
        return model, weights

    def start(self, trained: Engine, world: World) -> None:
        """Shards it on the layout of `trained`, with an engine of that class. Collective."""
        self.trained, self.engine, self.world, arguments = trained, trained, world, self.arguments
        if self.model is not None:
            settings: dict[str, Any] = {"seed": arguments.seed, "timeout": arguments.timeout}
            self.engine = type(trained)(
                self.model, None, trained.strategy, device=trained.device, weights=self.weights, **settings
            )

    @property
    def copies(self) -> int:
        """The ranks that have the same micro-batches."""
        return self.world.size // self.trained.dp_size

    def digest(self) -> dict[str, str]:
        """Of its weights in 16 bits, by that dtype: fp32 and bf16 runs agree. Collective."""
        if self.model is None:  # the checkpoint has its own digests of the base
            return {}
        store, total = self.engine._store, 0
        dtype = torch.float16 if self.engine.strategy.precision == "fp16" else torch.bfloat16
        for position, share in shares(store).items():
            flat = masters_of(store, position, share).to(dtype)
            total += piece_term(share.spec, share.rank, share.span, flat, self.world.device)
        return {str(dtype): f"{self.world.host.fold(total, operator.add) % MODULUS:016x}"}

    def log_probs(self, micro_batches: Sequence[Any]) -> list[torch.Tensor]:
        if self.model is not None:
            return self.engine.log_probs(micro_batches)
        adapted: Any = self.trained.model
        frozen = [one for one in adapted.parameters() if not one.requires_grad]
        try:
            with adapted.disable_adapter():
                return self.trained.log_probs(micro_batches)
        finally:
            for one in frozen:  # PEFT thaws every adapter that it turns on again
                one.requires_grad_(False)


def _adapters_add_nothing(model: Any) -> bool:
    """True of new LoRA adapters on a frozen base. Those of an earlier stage are part of the model."""
    trained = (name for name, one in model.named_parameters() if one.requires_grad)
    if not is_peft_model(model) or not all(map(_OF_ADAPTERS.search, trained)):
        return False
    zeros = [p for name, p in model.named_parameters() if ".lora_B." in name or ".lora_embedding_A." in name]
    return bool(zeros) and not any(not one.is_meta and one.any() for one in zeros)
