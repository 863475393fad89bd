"""Runs a specimen on a few tokens, whole and split, and compares its outputs and gradients."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from torch import nn

from maingrad.comm.group import Group
from maingrad.comm.threads import ThreadGroup, Threads
from maingrad.compat import tree_leaves
from maingrad.errors import MaingradError
from maingrad.parallel.context.apply import cut_at_entry
from maingrad.parallel.context.plan import Stack, parameters_of
from maingrad.parallel.expert.apply import fuse_experts, wrap_layers
from maingrad.parallel.proof.specimen import Specimen, is_pooled
from maingrad.parallel.splitting import apply_splits
from maingrad.parallel.tensor.direct_use import guard_split_weights
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan, inside_any
from maingrad.transforms.fuse import fuse
from maingrad.transforms.rng import generators
from maingrad.transforms.wrap import Call

# A wrong split is off by tenths. A right one is off by 1e-6 in FP32, and by up to 1e-3 in a GPU's TF32.
_BOUNDS = {("cpu", 4): 1e-3, ("cuda", 4): 1e-2, ("cuda", 2): 0.1}
_ROWS, _SAMPLES, _OUTPUT_SAMPLES = 2, 2**12, 2**16
_PROBED_ROWS = 7
_INPUT = "the input"

Tensors = dict[str, torch.Tensor]


def possible_batches(model: nn.Module, plan: ModelPlan, length: int) -> Iterator[list[Call]]:
    """Inputs that the model may take. Of a module of the user's own, only the first layer tells."""
    generator = torch.Generator().manual_seed(0)
    first: Any = next((m for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear)), None)
    ids = torch.randint(3, 16, (_ROWS, length), generator=generator, device="cpu")
    if plan.core is not None:
        core: Any = model.get_submodule(plan.core)
        plain = {"input_ids": ids} | ({"use_cache": False} if "use_cache" in plan.call_defaults else {})
        plain |= {"decoder_input_ids": ids} if core.config.is_encoder_decoder else {}
        padding = (torch.arange(length, device="cpu") >= torch.tensor([[0], [3]], device="cpu")).long()
        yield [((), plain), ((), plain | {"attention_mask": padding})]
        yield [((), plain)]
    if isinstance(first, nn.Embedding):
        yield [((ids % first.num_embeddings,), {})]
    for shape in ((_ROWS, length), (length,)) if isinstance(first, nn.Linear) else ():
        yield [((torch.randn(*shape, first.in_features, generator=generator, device="cpu"),), {})]


@dataclass
class _Results:
    output: torch.Tensor
    gradients: Tensors


class Trial:
    """Building it runs the whole specimen, and raises whatever that raises."""

    def __init__(self, specimen: Specimen, plan: ModelPlan, batches: Sequence[Call], mesh: Mesh) -> None:
        self._specimen, self._plan, self._batches, self._mesh = specimen, plan, batches, mesh
        like = next(iter(specimen.weights.values()))
        self._device, self._dtype = like.device, like.dtype
        self.seen: set[str] = set()
        """The parameters that are known to bear on the output."""
        self.inputs: dict[str, bool] = {}
        """As in `Choices`."""
        self.relays = False
        """Whether a block returns more for each token than its hidden state, which the next may take."""
        self.streams_last = False
        for training in (True, False):
            self._training = training
            states = [generator.get_state() for generator in generators(self._device)]
            (self._whole,) = Threads(1).run(self._run_whole)
            if all(map(torch.equal, states, (one.get_state() for one in generators(self._device)))):
                break
        else:
            raise MaingradError("it draws random numbers even in eval mode")
        if not self._whole.gradients:
            raise MaingradError("a copy of it runs the original's modules")
        if not all(value.isfinite().all() for value in (self._whole.output, *self._whole.gradients.values())):
            raise MaingradError("its output or its gradient is not finite")

    def compare(self, splits: SplitPlan, stack: Stack | None) -> dict[str, bool]:
        """Raises unless the split agrees. Says which replicated gradients are partial, where it can tell."""
        mesh, whole, bound = self._mesh, self._whole, _BOUNDS[self._device.type, self._dtype.itemsize]
        threads = Threads(mesh.size)
        outcomes = threads.run(partial(self._run_split, threads, splits, stack, cache(self._shard)))
        for outcome in outcomes:
            if outcome.output.shape != whole.output.shape:
                raise MaingradError("the output has another shape")
            if not (error := _distance(outcome.output, whole.output) / _norm(whole.output)) <= bound:
                raise MaingradError(f"the output is off by {error:.2g}")
        # A gradient that is truly zero is rounding noise.
        floor = 0.01 * median(map(_norm, whole.gradients.values())) + 1e-30
        summed = {}
        for name, expected in whole.gradients.items():
            if name in splits.splits:
                continue
            found = torch.stack([one.gradients.get(name, expected * 0) for one in outcomes])
            by_tp_rank = found.view(mesh.cp, mesh.tp, -1).sum(0)
            scale = _norm(expected) + floor
            as_whole = max(_distance(one, expected) for one in by_tp_rank) / scale
            as_partial = math.inf if name == _INPUT else _distance(by_tp_rank.sum(0), expected) / scale
            if not (as_whole <= bound or as_partial <= bound):
                raise MaingradError(f"the gradient of {name} is off by {min(as_whole, as_partial):.2g}")
            if max(as_whole, as_partial) > bound:
                summed[name] = as_partial <= bound
        return summed

    def _run_whole(self, _: int) -> _Results:
        model = self._specimen.copy(lambda name, weight: nn.Parameter(weight))
        made: dict[int, torch.Tensor] = {}
        tokens = tree_leaves(self._batches)[0].shape

        def note_inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            (_, hidden), *rest = (dict(zip(parameters_of(module), args, strict=False)) | kwargs).items()
            self.streams_last |= hidden.dim() == 4 and hidden.shape[:2] == tokens
            for name, value in rest:
                if torch.is_tensor(value) and value.requires_grad and value.shape[:-1] == tokens:
                    self.inputs[name] = id(value) in made

        def note_outputs(module: nn.Module, args: Any, output: Any) -> None:
            others = [one for one in tree_leaves(output)[1:] if torch.is_tensor(one)]
            made.update({id(one): one for one in tree_leaves(output)})
            self.relays |= any(one.shape[:-1] == tokens for one in others)

        def note_frozen(name: str, module: nn.Module, *_: Any) -> None:
            self.seen.update(key for key, p in module.named_parameters(name, False) if not p.requires_grad)

        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(note_frozen, name))
        for block in map(model.get_submodule, self._plan.blocks if self._plan.core is not None else ()):
            block.register_forward_pre_hook(note_inputs, with_kwargs=True)
            block.register_forward_hook(note_outputs)
        results = self._run(model, share=1)
        self.seen.update(name for name, gradient in results.gradients.items() if gradient.any())
        return results

    def _shard(self, name: str, dim: int, spans: tuple[tuple[int, int], ...]) -> torch.Tensor:
        whole = self._specimen.weights[name]
        parts = [whole.narrow(dim, start, stop - start) for start, stop in spans]
        if len(parts) == 1:
            return parts[0]
        if whole.dim() < 3 or not is_pooled(whole):
            return torch.cat(parts, dim)
        return torch.cat([part[:1] for part in parts], dim).expand(len(whole), -1, -1)

    def _run_split(
        self, threads: Threads, splits: SplitPlan, stack: Stack | None, shard: Any, rank: int
    ) -> _Results:
        mesh, device = self._mesh, self._device
        tp, cp = (
            ThreadGroup(threads, next(group for group in mesh.along(axis) if rank in group), rank)
            for axis in ("tp", "cp")
        )

        def weight_of(name: str, weight: torch.Tensor) -> nn.Parameter:
            if (split := splits.splits.get(name)) is None:
                return nn.Parameter(weight)
            return nn.Parameter(shard(name, split.dim, split.parts[tp.rank]), requires_grad=False)

        model = self._specimen.copy(weight_of)
        fused = fuse(model, self._plan, {}, emulate=False)
        fuse_experts(model, self._plan, {}, Group(), emulate=False)
        rng = TensorRng(device, tp.rank, active=lambda: False, compiled=False)
        slicer = apply_splits(model, splits, stack, fused, (tp, cp), rng, tile=max(mesh.size, 4))
        guard_split_weights(model, splits.splits, self._plan.blocks, splits)
        wrap_layers(model, self._plan)
        cut_at_entry(model, stack, slicer)
        return self._run(model, share=1 / mesh.cp)

    def _run(self, model: nn.Module, share: float) -> _Results:
        """`share` is this rank's part of the gradient at the output."""
        gradients: dict[str, Any] = defaultdict(int)
        device, generator = self._device, torch.Generator().manual_seed(1)

        def keep(name: str, gradient: torch.Tensor) -> None:
            gradients[name] += _sample(gradient, _SAMPLES)

        def keep_and_free(name: str, parameter: Any) -> None:
            keep(name, parameter.grad.to_dense())
            parameter.grad = None

        def watched(tensor: torch.Tensor) -> torch.Tensor:
            probe = torch.zeros_like(tensor, requires_grad=True)
            probe.register_hook(partial(keep, _INPUT))
            return tensor + probe

        def watch_rows(name: str, table: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            """A few rows of zeros take the gradient of a table that may be huge."""
            probe = output.new_zeros(_PROBED_ROWS, output.shape[-1], requires_grad=True)
            probe.register_hook(partial(keep, f"{name}.weight"))
            return output + probe[inputs[0] % _PROBED_ROWS]

        self._stand_in_for_the_vocabulary(model, watched)
        for name, module in model.named_modules():
            if type(module) is nn.Embedding and inside_any(name, self._plan.blocks):
                module.register_forward_hook(partial(watch_rows, name))
        for name, parameter in model.named_parameters():
            if parameter.dim() > 2 and is_pooled(parameter):
                parameter.requires_grad_(False)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(keep_and_free, name))

        def placed(value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            return watched(value.to(device, self._dtype)) if value.is_floating_point() else value.to(device)

        for module in model.modules():
            module.training = self._training  # transformers' own `train` would displace the wrappers
        outputs = []
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for args, kwargs in self._batches:
                result = model(*map(placed, args), **{key: placed(value) for key, value in kwargs.items()})
                values = tree_leaves(tuple(result.values()) if isinstance(result, Mapping) else result)
                output = max((one for one in values[:2] if torch.is_tensor(one)), key=torch.Tensor.dim)
                output.backward((torch.randn(output.shape, generator=generator) * share).to(output))
                outputs.append(_sample(output, _OUTPUT_SAMPLES))
        return _Results(torch.cat(outputs), dict(gradients))

    def _stand_in_for_the_vocabulary(self, model: nn.Module, watched: Any) -> None:
        """The tables get no gradient, and the head no GEMM: either would take far more than a block."""
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        for table in tables:
            table.weight.requires_grad_(False)
        seen: list[torch.Size] = []

        def watch(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            seen.append(output.shape)
            return watched(output) if output.shape == seen[0] else output

        for table in tables:
            table.register_forward_hook(watch)
        head = model.get_submodule(self._plan.head) if self._plan.head else nn.Identity()
        for layer in head.modules():
            if isinstance(layer, nn.Linear) and (layer is head or is_pooled(layer.weight)):
                columns = torch.arange(layer.out_features, device=self._device) % layer.in_features
                vars(layer)["forward"] = partial(torch.index_select, dim=-1, index=columns)


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """About `count` elements. An odd step reaches all columns."""
    return tensor.detach().flatten()[:: tensor.numel() // count | 1].to("cpu", torch.float32, copy=True)


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.double().norm())


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return _norm(found - expected)
