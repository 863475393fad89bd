"""The optimizers and schedulers in a checkpoint, keyed by the names of parameters."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from maingrad.checkpoint.index import Part
from maingrad.checkpoint.parameters import Share
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.values import decode, encode, keep
from maingrad.compat import tree_map
from maingrad.errors import CheckpointError, listed
from maingrad.optim.pieces import Piece
from maingrad.optim.stepper import Stepper

PREFIX = "optimizer/"
# Not hyperparameters: they list the parameters, or choose an implementation for this machine.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Optimizers:
    def __init__(self, stepper: Stepper) -> None:
        self._updaters, self._schedulers = stepper.updaters, stepper.schedulers
        self._rank, specs = stepper.store.world.rank, stepper.store.specs
        kinds = [_kind(one.optimizer) for one in self._updaters for _ in one.optimizer.param_groups]
        self._members = [(kind, [s.name for s in specs if s.group == at]) for at, kind in enumerate(kinds)]
        """For each parameter group, its optimizer's class and its parameters' names."""

    def settings(self) -> dict[str, Any]:
        """The hyperparameters and the schedulers' state, which are the same on every rank."""
        groups = []
        for (kind, names), group in zip(self._members, self._groups(), strict=True):
            settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
            encoded = encode(settings, "the optimizer's group", keep)
            groups.append({"optimizer": kind, "parameters": names, "settings": encoded})
        schedulers = [
            {"class": _kind(one), "state": encode(_state_of(one), _kind(one), keep)}
            for one in self._schedulers
        ]
        return {"groups": groups, "schedulers": schedulers}

    def saved(self, shares: dict[int, Share]) -> tuple[list[Part], dict[str, Any]]:
        parts: list[Part] = []
        values = {}
        for updater in self._updaters:
            updater.check()
            if updater.fused is not None:
                updater.fused.adopt_state()
            for piece in updater.pieces:
                state = updater.optimizer.state.get(piece.master)
                if state and piece.position in shares:
                    described = _save_state(state, piece, shares[piece.position], parts)
                    if shares[piece.position].leads:
                        values[PREFIX + piece.spec.name] = described
        return parts, values

    def prepare(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Validates the checkpoint without changing anything, and returns the function that loads it."""
        groups, saved = self._groups(), checkpoint.values["groups"]
        order = self._match_groups(checkpoint)
        settings = [decode(saved[at]["settings"], group) for at, group in zip(order, groups, strict=True)]
        schedules = self._schedules(checkpoint, order)
        wanted: list[Part] = []
        for updater in self._updaters:
            for piece in updater.pieces:
                self._state(checkpoint, piece, {}, "meta", wanted)
        checkpoint.verify(wanted)

        def load() -> None:
            for group, values in zip(groups, settings, strict=True):
                for key, value in values.items():
                    _assign(group, key, value)
            for scheduler, state in schedules:
                scheduler.load_state_dict(state)
            self._load_states(checkpoint)

        return load

    def _groups(self) -> list[dict[str, Any]]:
        for updater in self._updaters:
            updater.check()
        return [group for updater in self._updaters for group in updater.optimizer.param_groups]

    def _match_groups(self, checkpoint: Checkpoint) -> list[int]:
        """For each of our groups, the number of the saved group with the same parameters."""
        saved = [(group["optimizer"], set(group["parameters"])) for group in checkpoint.values["groups"]]
        order: list[int] = []
        for kind, names in self._members:
            key = (kind, set(names))
            order += [at for at, other in enumerate(saved) if other == key and at not in order][:1]
        if len(order) == len(saved) == len(self._members):
            return order
        theirs = {name: kind for kind, names in saved for name in sorted(names)}
        ours = {name: kind for kind, names in self._members for name in names}
        if frozen := [name for name in ours if name not in theirs]:
            cause = f"{listed(frozen)} was frozen there, and is trained here"
        elif trained := [name for name in theirs if name not in ours]:
            cause = f"{listed(trained)} was trained there, and is frozen here"
        elif odd := next((name for name in ours if theirs[name] != ours[name]), None):
            cause = f"{odd} was trained by {theirs[odd]}, not {ours[odd]}"
        else:
            cause = (
                f"its {len(saved)} group(s) divide the parameters otherwise than these {len(self._members)}"
            )
        raise _mismatch(checkpoint, cause)

    def _schedules(self, checkpoint: Checkpoint, order: list[int]) -> list[tuple[Any, Any]]:
        saved, kinds = checkpoint.values["schedulers"], [_kind(one) for one in self._schedulers]
        if (theirs := [one["class"] for one in saved]) != kinds:
            cause = (
                f"its scheduler is {', '.join(theirs) or 'none'}, and this one {', '.join(kinds) or 'none'}"
            )
            raise _mismatch(checkpoint, cause)
        if saved and order != sorted(order):
            raise _mismatch(checkpoint, "its groups come in another order, and a scheduler goes by the order")
        found = []
        for scheduler, given in zip(self._schedulers, saved, strict=True):
            if _can_save(scheduler):
                before = scheduler.state_dict()
                state = decode(given["state"], before)
                try:  # A trial load, on copies of the containers: schedulers pop from their state.
                    scheduler.load_state_dict(tree_map(lambda leaf: leaf, state))
                except Exception as error:
                    raise _mismatch(checkpoint, f"{_kind(scheduler)} refuses its state: {error!r}") from error
                finally:
                    scheduler.load_state_dict(before)
                found.append((scheduler, state))
        return found

    def _load_states(self, checkpoint: Checkpoint) -> None:
        for updater in self._updaters:
            optimizer = updater.optimizer
            wanted: list[Part] = []
            for piece in updater.pieces:
                group, present = optimizer.param_groups[piece.group], optimizer.state.pop(piece.master, {})
                state = self._state(checkpoint, piece, present, piece.master.device, wanted)
                for key, value in state.items():
                    # As torch's load_state_dict places them.
                    stays = key == "step" and not (group.get("fused") or group.get("capturable"))
                    if isinstance(value, torch.Tensor):
                        state[key] = value.to("cpu" if stays else piece.master.device)
                if state:
                    optimizer.state[piece.master] = state
            checkpoint.read(wanted)
            if updater.fused is not None:
                updater.fused.adopt_state()

    def _state(
        self,
        checkpoint: Checkpoint,
        piece: Piece,
        present: dict[str, Any],
        device: torch.device | str,
        wanted: list[Part],
    ) -> dict[str, Any]:
        """One piece's state, reusing current tensors where they fit. Adds their reads to `wanted`."""
        prefix = PREFIX + piece.spec.name
        tensors = {key: value for key, value in present.items() if isinstance(value, torch.Tensor)}
        reusable = {f"{prefix}/{key}": value for key, value in tensors.items() if value.is_contiguous()}

        def stored(name: str) -> torch.Tensor:
            entry, tensor = checkpoint.tensors[name], reusable.get(name)
            elementwise = entry.shape == piece.spec.shape
            if not elementwise and piece.master.shape != piece.spec.shape:
                raise _mismatch(checkpoint, f"its {name} cannot be split as this layout splits the parameter")
            shape = piece.master.shape if elementwise else entry.shape
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, entry.dtype):
                tensor = torch.empty(shape, dtype=entry.dtype, device=device)
            held = Share(piece.spec, self._rank, piece.span)
            wanted.extend(held.parts(name, tensor) if elementwise else [Part.whole(name, tensor)])
            return tensor

        state: dict[str, Any] = decode(checkpoint.values.get(prefix, {}), present, stored)
        return state


def _save_state(state: dict[str, Any], piece: Piece, share: Share, parts: list[Part]) -> Any:
    whole = piece.master.shape == piece.spec.shape

    def store(tensor: torch.Tensor, name: str) -> dict[str, str]:
        if tensor.shape == piece.master.shape:
            parts.extend(share.parts(name, tensor.contiguous(), lent=piece.bucket.offloaded))
        elif not whole:
            raise CheckpointError(f"cannot save {name}: it is neither of the whole parameter nor by element")
        elif share.leads:
            parts.append(Part.whole(name, tensor))
        return {"$stored": name}

    return encode(state, PREFIX + piece.spec.name, tensors=store)


def _kind(thing: object) -> str:
    return type(thing).__name__


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    old = group.get(key)
    if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and old.shape == value.shape:
        old.detach().copy_(value)  # The user may hold a reference to a tensor learning rate.
    else:
        group[key] = value


def _can_save(scheduler: object) -> bool:
    return hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")


def _state_of(scheduler: Any) -> Any:
    if _can_save(scheduler):
        return scheduler.state_dict()
    warnings.warn(f"{_kind(scheduler)} has no state_dict, so a resumed run will restart it", stacklevel=2)
    return None


def _mismatch(checkpoint: Checkpoint, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.index_path} does not fit this optimizer: {cause}. Build them as the saving run did, or "
        "take the weights alone with engine.load(..., weights_only=True) or `maingrad export`"
    )
