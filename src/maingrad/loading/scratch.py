"""A meta model's own initial values, made one module at a time and keyed by seed and name."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.compat import PRIVATE_RESET, own_buffers, own_parameters, version_of
from maingrad.errors import MaingradError, listed
from maingrad.hf.model_info import is_transformers_model, lineage, meta_copy
from maingrad.kernels.determinism import one_thread

Rule = Callable[[], object]


class Initialiser:
    """Runs a model's initialisation on a copy in which only the tensors that are wanted are real.

    A rule is a ``reset_parameters`` or ``_init_weights`` call. A module's own and its ancestors' can set its
    tensors (GPT-2's attention scales its child c_proj). Their other writes go to the meta device, for free.
    """

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._model, self._seed = meta_copy(model), seed

    def parameters(self, path: str) -> dict[str, torch.Tensor]:
        """The module's own parameters, in FP32 or wider, except those that the rules do not fully set."""
        slots = own_parameters(self._model.get_submodule(path))

        def blank(like: torch.Tensor) -> torch.Tensor:
            dtype = torch.promote_types(like.dtype, torch.float32)
            return nn.Parameter(torch.full(like.shape, torch.nan, dtype=dtype), requires_grad=False)

        # _init_weights nearly always overwrites what the constructors drew, which is half of the work.
        for constructors in (False, True):
            values = self._run(path, slots, blank, constructors)
            # A NaN spreads to the maximum, and this needs no second tensor.
            values = {
                key: value for key, value in values.items() if not value.numel() or not value.max().isnan()
            }
            if len(values) == sum(slot is not None for slot in slots.values()):
                break
        return values

    def buffers(self, path: str) -> dict[str, torch.Tensor]:
        """The module's own buffers, except those that the rules do not fully set."""
        slots = own_buffers(self._model.get_submodule(path))
        # Integers have no NaN: a buffer is set if the result does not depend on what it held.
        first, second = (
            self._run(path, slots, partial(blank, device="cpu"), constructors=True)
            for blank in (torch.zeros_like, torch.ones_like)
        )
        return {key: value for key, value in first.items() if torch.equal(value, second[key])}

    def count_writes(self) -> dict[str, int]:
        """How often the rules write each parameter, from a run on the meta device. It may count too few."""
        before = {name: version_of(parameter) for name, parameter in self._model.named_parameters()}
        for path, _ in self._model.named_modules():
            for rule in (self._reset(path), self._init_weights(path)):
                # A rule that needs real values runs, or raises, later in `parameters`.
                with _seeded(self._seed), suppress(Exception):
                    if rule is not None:
                        rule()
        return {name: version_of(self._model.get_parameter(name)) - count for name, count in before.items()}

    def _run(
        self,
        path: str,
        slots: dict[str, Any],
        blank: Callable[[torch.Tensor], torch.Tensor],
        constructors: bool,
    ) -> dict[str, torch.Tensor]:
        ancestors = lineage(path)
        rules = [self._reset(ancestor) for ancestor in ancestors]
        overrides = [self._init_weights(ancestor) for ancestor in ancestors]
        if not constructors:
            rules = [None if override else rule for rule, override in zip(rules, overrides, strict=True)]
        # A wrapper's reset_parameters runs after the models inside it are built and initialised.
        inner = sum(override is not None for override in overrides)
        ordered = [*rules[:inner], *overrides[:inner], *rules[inner:]]
        before = dict(slots)
        try:
            with torch.device("cpu"):
                slots.update({key: blank(like) for key, like in before.items() if like is not None})
            for place, rule in enumerate(ordered):
                if rule is not None:
                    with _seeded(self._seed, path, place):
                        rule()
            return {key: slots[key].detach() for key, like in before.items() if like is not None}
        except (RuntimeError, NotImplementedError) as error:
            raise MaingradError(
                f"Cannot initialise {path or 'the root module'} apart from the rest of the model ({error}). "
                "Build the model with real weights, or load it from a checkpoint."
            ) from error
        finally:
            slots.update(before)

    def _reset(self, path: str) -> Rule | None:
        module = self._model.get_submodule(path)
        return _method(module, "reset_parameters", 0) or _method(module, PRIVATE_RESET, 0)

    def _init_weights(self, path: str) -> Rule | None:
        """``_init_weights(module)`` of the nearest model around it, as in transformers and timm."""
        for ancestor in lineage(path):
            if method := _method(self._model.get_submodule(ancestor), "_init_weights", 1):
                return partial(method, self._model.get_submodule(path))
        return None


class ScratchWeights:
    """Initial values for training from scratch. A parameter that already has values keeps them.

    `names` limits it to some of the parameters.
    """

    def __init__(self, model: nn.Module, seed: int, names: Collection[str] | None = None) -> None:
        wanted = {name: value for name, value in model.named_parameters() if names is None or name in names}
        self._real = {name: value.detach() for name, value in wanted.items() if not value.is_meta}
        self._path: str | None = None
        self._values: dict[str, torch.Tensor] = {}
        empty = {name: value for name, value in wanted.items() if value.is_meta}
        if empty:
            self._initialiser = Initialiser(model, seed)
            self._check(model, empty)

    def read(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        whole = self._real[name] if name in self._real else self._make(name)
        return whole[index].clone()

    def _make(self, name: str) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        if path != self._path:
            self._path, self._values = None, {}  # Frees the last module before the next is made.
            self._path, self._values = path, self._initialiser.parameters(path)
        if key not in self._values:
            raise MaingradError(
                f"The parameter {name} is on the meta device, and nothing initialises all of it. Give its "
                "module a reset_parameters() method, or load the model from a checkpoint."
            )
        return self._values[key]

    def _check(self, model: nn.Module, empty: dict[str, nn.Parameter]) -> None:
        """Fails now, on every rank, rather than later on the one rank that reads a parameter."""
        writes = self._initialiser.count_writes()
        for name in empty:
            if not writes[name]:
                self._make(name)
        # transformers keeps all of its initialisation in _init_weights, and ties weights after running it.
        if any(is_transformers_model(module) for module in model.modules()):
            return
        if lost := [name for name, value in empty.items() if 0 < writes[name] < version_of(value)]:
            warnings.warn(
                f"The model's constructor seems to initialise {listed(lost)} outside reset_parameters(). "
                "On the meta device that has no effect: move the code into a reset_parameters() method.",
                stacklevel=3,
            )


def _method(module: nn.Module, name: str, arguments: int) -> Callable[..., object] | None:
    # Asks the class, because wrappers forward unknown attributes to the model inside.
    if not callable(getattr(type(module), name, None)):
        return None
    method: Callable[..., object] = getattr(module, name)
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    return method


@contextmanager
def _seeded(*key: object) -> Iterator[None]:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"), one_thread():
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
        yield
