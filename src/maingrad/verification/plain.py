"""The reference: plain PyTorch on a copy of the model. It must use no kernel, hook or loss of the engine."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from maingrad.compat import BatchNormBase, TorchDispatchMode, schema_of, tree_map, tree_map_only
from maingrad.errors import MaingradError, first_line
from maingrad.hf.model_info import config_of
from maingrad.hf.structure import find_routers, kept_in_fp32
from maingrad.loss.objective import LossFunction
from maingrad.state.module_buffers import head_tables
from maingrad.train.objective_options import ObjectiveOptions
from maingrad.verification.plain_objectives import PlainObjective

Tensors = dict[str, torch.Tensor]
_LOWEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Outcome:
    """Of one step's micro-batches: the mean loss, and the mean gradient on the host."""

    loss: float
    count: float
    gradients: Tensors
    parts: Sequence[tuple[float, float]] = ()
    """Each micro-batch's sum of losses, and its count."""
    aux_loss: float = 0.0


class Plain:
    """A model that computes in `dtype`: that of its weights, or else under `autocast`."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        dtype: torch.dtype = torch.float32,
        *,
        autocast: bool = False,
        coefficient: float | None = None,
    ) -> None:
        """`coefficient` is the Engine's `router_aux_loss_coef`."""
        self.model, self.loss_fn, self._dtype, self._autocast = model, loss_fn, dtype, autocast
        self._frozen: Plain | None = None
        self._objective: PlainObjective | None = None
        self.parameters = dict(model.named_parameters())
        self.device = next(model.parameters()).device
        configs = _text_configs(model)
        self._core, self.coefficient = configs[0][0] if configs else model, coefficient
        self._auxiliary = _balancing_weight(*configs[0]) if configs else 0.0
        for _, config in configs:
            config.use_cache = False  # with a cache, attention crosses packed documents
        # Older JetMoe reads only the keyword.
        asks = self._auxiliary and getattr(configs[0][1], "output_router_logits", False)
        self._keywords = {"output_router_logits": True} if asks or coefficient else {}
        self._auxiliary = self._auxiliary * (loss_fn is None) if coefficient is None else coefficient

    def against(self, frozen: "Plain", options: ObjectiveOptions) -> "Plain":
        """Makes its loss that of an objective, with this reference or teacher."""
        self._frozen, self._objective = frozen, PlainObjective(options, frozen.logits)
        return self

    def _likewise(self, other: "Plain", convert: Callable[["Plain"], "Plain"]) -> "Plain":
        if self._frozen is None or self._objective is None:
            return other
        return other.against(convert(self._frozen), self._objective.options)

    def logits(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """In eval mode, without gradients."""
        inputs = {key: one.to(self.device) for key, one in batch.items() if key not in ("labels", "extras")}
        training = self.model.training
        self.model.eval()
        with torch.no_grad():
            logits: torch.Tensor = self._output(_floats_as(self._dtype, inputs)).logits
        self.model.train(training)
        return logits

    def _output(self, inputs: Any) -> Any:
        with torch.autocast(self.device.type, self._dtype if self._autocast else None, self._autocast):
            if isinstance(inputs, dict):
                return self.model(**self._keywords | inputs)
            return self.model(*inputs) if isinstance(inputs, tuple) else self.model(inputs)

    def in_float64(self) -> "Plain":
        model = copy.deepcopy(self.model).double()
        for _, config in _text_configs(model):
            config._experts_implementation = "eager"  # the grouped GEMM has no float64 kernel
        exact = Plain(model, self.loss_fn, torch.float64, coefficient=self.coefficient)
        return self._likewise(exact, Plain.in_float64)

    def in_16_bits(self, dtype: torch.dtype, *, autocast: bool) -> "Plain":
        """With `from_pretrained`'s dtypes, but BatchNorm and most buffers stay in FP32, as in the engine."""
        model = copy.deepcopy(self.model)
        kept = kept_in_fp32(model, dtype)
        for module in () if autocast else model.modules():
            own = [p for p in module.parameters(recurse=False) if id(p) not in kept] + head_tables(module)
            if own and not isinstance(module, BatchNormBase):
                for parameter in own:
                    parameter.data = parameter.data.to(dtype)
                if type(module).forward.__module__.startswith("torch.nn."):
                    module.register_forward_pre_hook(lambda _, inputs: _floats_as(dtype, inputs))
        half = Plain(model, self.loss_fn, dtype, autocast=autocast, coefficient=self.coefficient)
        return self._likewise(half, lambda frozen: frozen.in_16_bits(dtype, autocast=autocast))

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def weights(self) -> Tensors:
        return {name: parameter.detach().cpu() for name, parameter in self.parameters.items()}

    def check_repeatable(self, batch: Any) -> None:
        with torch.no_grad():
            first, second = (float(self._loss(batch)[0]) for _ in range(2))
        if math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-6):
            raise MaingradError(
                f"with its dropout off, the model still gives two losses for one batch ({first:.7g} and "
                f"{second:.7g}), so nothing can be compared. Turn off what is random in its forward"
            )

    def run(
        self, batches: Sequence[Any], scale: float = 1.0, observe: Callable[[Tensors], None] | None = None
    ) -> Outcome:
        """Accumulates in the weights' dtype, without unused parameters. `observe` sees each batch's."""
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        sums: Tensors = {}
        parts, balanced = [], 0.0
        if self._objective is not None:
            with self._arithmetic():
                self._objective.begin(self.logits, batches)
        for batch in batches:
            with self._arithmetic():
                loss, targets, balancing = self._loss(batch)
                if loss.requires_grad:
                    ((loss + self._auxiliary * balancing) * scale).backward()
            parts.append((float(loss.detach()), float(targets)))
            balanced += float(torch.as_tensor(balancing).detach())
            found = {name: p.grad.to_dense() for name, p in trained.items() if p.grad is not None}
            self.model.zero_grad()
            if observe is not None:
                observe(found)
            for name, gradient in found.items():
                sums[name] = sums[name] + gradient if name in sums else gradient
        overflow = self._dtype == torch.float16 and not all(g.isfinite().all() for g in sums.values())
        if overflow and scale > _LOWEST_SCALE:
            return self.run(batches, scale / 4)
        total, count = map(sum, zip(*parts, strict=True))
        dtype = torch.promote_types(self._dtype, torch.float32)
        means = {name: value.to("cpu", dtype) / ((count or 1) * scale) for name, value in sums.items()}
        return Outcome(total / count if count else math.nan, count, means, parts, balanced / (count or 1))

    @torch.no_grad()
    def why_not_evaluated(self, batch: Any) -> str | None:
        """A model may return something else in eval mode, and a loss may need autograd."""
        try:
            with torch.no_grad():
                self.model.eval()
                self._loss(batch)
        except Exception as error:
            return first_line(error)
        finally:
            self.model.train()
        return None

    def evaluate(self, batches: Sequence[Any]) -> Outcome:
        self.model.eval()
        outcome = self.run(batches)
        self.model.train()
        return outcome

    def _arithmetic(self) -> AbstractContextManager[Any]:
        if self._dtype == torch.float64:
            return _UpcastToFloat64()  # type: ignore[no-untyped-call]
        if self._dtype.itemsize == 2 and self.device.type == "cpu":
            return _GemmInFP32()  # type: ignore[no-untyped-call]
        return nullcontext()

    def _loss(self, batch: Any) -> tuple[torch.Tensor, Any, torch.Tensor | float]:
        """The sum of losses, the count, and the balancing loss times that count."""
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), _as_dicts(batch))
        if isinstance(batch, dict):
            inputs: Any = {key: one for key, one in batch.items() if key != "extras" or not self._objective}
            labels = inputs.pop("labels", None)
        else:
            inputs, labels = batch
        shifted = inputs.pop("shift_labels", None) if isinstance(inputs, dict) and not self.loss_fn else None
        inputs = _floats_as(self._dtype, inputs)
        decodes = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if decodes and isinstance(inputs, dict) and getattr(self.model, "can_generate", bool)():
            given = any(inputs.get(key) is not None for key in ("decoder_input_ids", "decoder_inputs_embeds"))
            inputs |= {} if given else {"labels": labels}  # It makes the decoder's inputs of them.
        output = self._output(inputs)
        if self.loss_fn:
            loss, count = self.loss_fn(output, labels)
        elif self._objective:
            loss, count = self._objective.loss(output.logits, batch)
        else:
            loss, count = _next_token(output, labels, shifted)
        if self._auxiliary and isinstance(output, Mapping) and torch.is_tensor(output.get("aux_loss")):
            named, given = inputs if isinstance(inputs, dict) else {}, labels if shifted is None else shifted
            return loss, count, count * _balancing_loss(self._core, output, named, given)
        if self.coefficient:
            raise MaingradError(
                f"transformers gives {type(self._core).__name__} no balancing loss to compare with: verify "
                "it with router_aux_loss_coef=0"
            )
        return loss, count, 0.0


def _next_token(output: Any, labels: torch.Tensor, shifted: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
    logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    logits, targets = (logits[:, :-1], labels[:, 1:]) if shifted is None else (logits, shifted)
    loss = F.cross_entropy(logits.float().flatten(0, 1), targets.long().flatten(), reduction="sum")
    return loss, int(targets.ne(-100).sum())


class _GemmInFP32(TorchDispatchMode):
    """A 16-bit GEMM accumulates in FP32 and rounds once. Emulated so, it is far faster on a CPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default) and args[0].itemsize == 2:
            return func(*_floats_as(torch.float32, args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class _UpcastToFloat64(TorchDispatchMode):
    """transformers' norms, softmax and rotary angles cast to FP32 explicitly, whatever the model's dtype."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or schema_of(func).is_mutable:  # a copy would break the aliasing
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(_upcast, (args, kwargs or {}))
        return tree_map(_upcast, func(*args, **kwargs))


def _upcast(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


def _text_configs(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    """The modules that own a transformers config, outermost first. PEFT's wrappers only forward one."""
    found: list[tuple[nn.Module, Any]] = [(module, vars(module).get("config")) for module in model.modules()]
    return [(module, one.get_text_config()) for module, one in found if hasattr(one, "get_text_config")]


def _balancing_weight(model: nn.Module, config: Any) -> float:
    """What the model's own loss multiplies ``aux_loss`` by. DBRX has it on the model alone."""
    if find_routers(model) == {}:  # cut down to dense layers, on which that loss would fail
        return 0.0
    for owner in (model, config):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if getattr(owner, name, None) is not None:
                return float(getattr(owner, name))
    return 0.0


def _balancing_loss(model: Any, output: Any, inputs: Any, labels: torch.Tensor) -> Any:
    """The family's own. For packed rows, which can have no mask, its function is called again with one."""
    function = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    positions, mask = (inputs.get(key) for key in ("position_ids", "attention_mask"))
    if function is None or positions is None or positions.dim() > 2 or (mask is not None and mask.dim() == 2):
        return output["aux_loss"].float()
    if not torch.is_tensor(labels) or labels.shape[1:] != positions.shape[-1:]:  # no token's own targets
        return output["aux_loss"].float()
    mask = torch.ones_like(labels)
    for row, places in enumerate(positions.expand_as(labels)):
        last = max((places.diff() != 1).nonzero().flatten().tolist(), default=-1) + 1
        if last and labels[row, last:].eq(-100).all():
            mask[row, last:] = 0
    owner = model if hasattr(model, "num_experts") else config_of(model)
    keys = [math.isqrt(owner.num_experts)] * ("num_keys" in inspect.signature(function).parameters)
    return function(
        output["router_logits"], owner.num_experts, *keys, owner.num_experts_per_tok, mask
    ).float()


def _as_dicts(batch: Any) -> Any:
    """A tokenizer's output is a mapping that pytrees do not look into."""
    if isinstance(batch, Mapping):
        return dict(batch)
    inputs, labels = batch
    return dict(inputs) if isinstance(inputs, Mapping) else inputs, labels


def _floats_as(dtype: torch.dtype, values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)
