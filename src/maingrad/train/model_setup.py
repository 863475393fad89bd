"""A run's model and tokenizer: the user's, or else those that the arguments name. No weight is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from maingrad.checkpoint.adapters import Adapters
from maingrad.data.templates import markers
from maingrad.errors import MaingradError, listed
from maingrad.hf.model_info import is_peft_model
from maingrad.hf.towers import frozen_towers
from maingrad.loading.hub import pin
from maingrad.loading.pretrained import STORED_VOCABULARY
from maingrad.plan.model import inside_any
from maingrad.runtime.ownership import attach, attached, was_taken_back
from maingrad.train import vocabulary
from maingrad.train.arguments import ADAPTER_OPTIONS, TrainingArguments
from maingrad.train.lora import with_lora
from maingrad.train.model import (
    find_tokenizer,
    load_model,
    load_tokenizer,
    processor_files,
    usual_micro_batch,
    without_adapters,
)
from maingrad.train.saving import saved_kind

_SETUP = "_maingrad_setup"


class ModelSetup:
    """`model_name` is the pinned name of the user's `model`, if a tokenizer or processor is found by it."""

    def __init__(
        self, arguments: TrainingArguments, model: Any = None, tokenizer: Any = None, model_name: Any = None
    ) -> None:
        self._asked = self._arguments = arguments
        self._model_name, self.tokenizer = model_name, tokenizer
        self.usual_micro_batch = usual_micro_batch(arguments, model)
        self.folders: set[str] = set()
        """The output folders of this model's runs."""
        earlier: ModelSetup | None = attached(without_adapters(model), _SETUP)
        if earlier is not None:
            model = self._follow(earlier, model)
        self.model, self.weights = load_model(arguments) if model is None else self._check_given(model)
        arguments, self._trained = self._arguments, was_taken_back(self.model)
        towers = frozen_towers(self.model)
        text_class, trains_towers = saved_kind(arguments, self.model) if model is None else (False, False)
        if text_class:
            self.model, self.weights = load_model(arguments, text_class=True)
        elif trains_towers:
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad |= inside_any(name, towers)
        self.processor = processor_files(arguments.model_name_or_path or model_name, arguments)
        name = self.weights or arguments.model_name_or_path or getattr(self.model, "name_or_path", None)
        loaded = model is not None and name and not any(p.is_meta for p in model.parameters())
        self.pretrained = bool(self.weights or loaded)
        self.name = name or ("small Llama" if model is None else type(model).__name__)
        if earlier is not None:
            self.processor, self.pretrained, self.name = earlier.processor, earlier.pretrained, earlier.name
        self._new_tokens: list[str] = []
        if arguments.given(*vocabulary.OPTIONS) or markers(arguments.chat_template):
            self._new_tokens = vocabulary.extend_vocabulary(self.model, self.load_tokenizer(), arguments)
        # Adapters alone would be useless on a base that is never stored: one from the seed, or a changed one.
        unstored = (model is None and not self.weights) or hasattr(self.model, STORED_VOCABULARY)
        unstored |= self._trained or bool(self._asked.config_overrides)
        still = earlier is not None and earlier.model is self.model and earlier.merges
        self.merges: bool = arguments.merge_lora or still or bool(arguments.lora_rank and unstored)

    def _follow(self, earlier: "ModelSetup", model: Any) -> Any:
        """Goes on with an earlier Trainer's model. The options that built it do not act a second time."""
        self.folders, self.tokenizer = earlier.folders, self.tokenizer or earlier.tokenizer
        # PEFT puts the adapters into the model itself, of which the user may hold only the base.
        if not is_peft_model(model) and any(hasattr(one, "base_layer") for one in model.modules()):
            model = earlier.model
        groups: list[Sequence[str]] = [("config_overrides",)]
        if not any(parameter.is_meta for parameter in model.parameters()):
            groups.append(("model_name_or_path", "from_scratch"))
        if is_peft_model(model):
            groups.append(ADAPTER_OPTIONS)
        for names in groups:
            if all(getattr(self._asked, name) == getattr(earlier._asked, name) for name in names):
                defaults = {name: getattr(TrainingArguments, name) for name in names}
                self._arguments = replace(self._arguments, **defaults)
        return model

    def _check_given(self, model: Any) -> tuple[Any, str | None]:
        arguments = self._arguments
        if not isinstance(model, nn.Module):
            raise MaingradError(
                f"model must be a torch.nn.Module, not a {type(model).__name__}. "
                "A name goes into TrainingArguments(model_name_or_path=...)"
            )
        empty = any(parameter.is_meta for parameter in model.parameters())
        remedy = "no model, or one on the meta device, but this one has its weights"
        arguments.require("model_name_or_path from_scratch", empty, remedy)
        arguments.require("config_overrides", False, "no model. Change the config of the one that you pass")
        return model, None if arguments.from_scratch else arguments.model_name_or_path

    def load_tokenizer(self, *, optional: bool = False) -> Any:
        """Loaded on demand: a run on ready samples needs none. One on token files takes it if it is there."""
        if self.tokenizer is None and optional and not self._arguments.tokenizer_name_or_path:
            name = self._arguments.model_name_or_path or self._model_name
            if not name or find_tokenizer(pin(name), self._arguments.trust_remote_code) is None:
                return None
        if self.tokenizer is None:
            self.tokenizer = load_tokenizer(
                self._arguments, self.model, pretrained=self.pretrained, model_name=self._model_name
            )
        return self.tokenizer

    def add_adapters(self) -> None:
        """If the arguments ask for LoRA. Refuses now a merge that would fail at the export."""
        arguments = self._arguments
        if self._new_tokens and arguments.lora_rank:  # whose rows would otherwise stay as they began
            whole = (*arguments.lora_modules_to_save, *vocabulary.embedding_names(self.model))
            arguments = replace(arguments, lora_modules_to_save=tuple(dict.fromkeys(whole)))
        self.model = with_lora(self.model, arguments)
        self._arguments.require("merge_lora", is_peft_model(self.model), "lora_rank")
        if self.merges:
            Adapters(self.model).check_mergeable()
        attach(without_adapters(self.model), _SETUP, self)

    def stop_at(self, tokens: Sequence[int]) -> dict[str, str]:
        """Has the export stop at the tokens that end the trained answers. Returns a row if that is news."""
        if not (new := vocabulary.stop_at(self.model, tokens)):
            return {}
        row = f"{listed(self.tokenizer.convert_ids_to_tokens(new))}, added to the export's eos_token_id"
        if is_peft_model(self.model) and not self.merges:
            row += ". transformers ignores that beside adapters: pass it to generate, or use merge_lora"
        return {"stop token": row}

    def describe(self) -> dict[str, str]:
        """Rows of the opening table. Call it before the engine shards the model."""
        total = sum(p.numel() for p in self.model.parameters())
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        origin = "pretrained" if self.pretrained else "from scratch"
        origin = "as trained so far" if self._trained else origin
        part = f", {trained:,} of them trained" * (trained < total)
        rows = {"model": f"{self.name}, {origin}, {total:,} parameters{part}"}
        if towers := frozen_towers(self.model):
            rows["frozen"] = ", ".join(name.rpartition(".")[2] for name in towers) + ": exported unchanged"
        if hasattr(self.tokenizer, "vocab_size"):
            rows["tokenizer"] = f"{self.tokenizer.name_or_path or 'bytes'}, {len(self.tokenizer):,} tokens"
        if self._new_tokens:
            rows["new tokens"] = listed(self._new_tokens)
        if is_peft_model(self.model):
            rows["export"] = "the model, with its adapters merged in" if self.merges else "the adapters"
        return rows
