"""The optimizers and schedulers in a checkpoint, keyed by the names of parameters."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from maingrad.checkpoint.index import Part
from maingrad.checkpoint.parameters import Parameters, Share
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.values import KEPT, decode, encode
from maingrad.errors import CheckpointError
from maingrad.hf.model_info import listed
from maingrad.optim.pieces import Piece
from maingrad.optim.stepper import Stepper
from maingrad.plan.spec import ParamSpec

PREFIX = "optimizer/"
# These say which parameters, or how to compute on this machine, and not what.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Optimizers:
    def __init__(self, stepper: Stepper, specs: Sequence[ParamSpec], parameters: Parameters) -> None:
        self._updaters, self._schedulers, self._parameters = stepper.updaters, stepper.schedulers, parameters
        optimizers = [updater.optimizer for updater in self._updaters]
        self._places = [(one, at) for one in optimizers for at in range(len(one.param_groups))]
        self._members = [[spec.name for spec in specs if spec.group == at] for at in range(len(self._places))]

    def settings(self) -> dict[str, Any]:
        """What is the same on every rank."""
        groups = [
            {
                "optimizer": _kind(optimizer),
                "parameters": names,
                "settings": encode(_settings(optimizer.param_groups[at]), "the optimizer's group", keep),
            }
            for (optimizer, at), names in zip(self._places, self._members, strict=True)
        ]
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
        """Checks all that can be refused, and returns what loads it."""
        for updater in self._updaters:
            updater.check()
        order = self._match_groups(checkpoint)
        groups = [optimizer.param_groups[at] for optimizer, at in self._places]
        saved = checkpoint.values["groups"]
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

    def _match_groups(self, checkpoint: Checkpoint) -> list[int]:
        """The saved group that each of ours is."""
        saved, order = checkpoint.values["groups"], []
        keys = [(group["optimizer"], set(group["parameters"])) for group in saved]
        for (optimizer, _), names in zip(self._places, self._members, strict=True):
            key = (_kind(optimizer), set(names))
            order += [at for at, other in enumerate(keys) if other == key and at not in order][:1]
        if len(order) == len(saved) == len(self._places):
            return order
        theirs = {name: at for at, (_, names) in enumerate(keys) for name in sorted(names)}
        ours = {
            name: _kind(one)
            for (one, _), names in zip(self._places, self._members, strict=True)
            for name in names
        }
        if frozen := [name for name in ours if name not in theirs]:
            cause = f"{listed(frozen, 3)} was frozen there, and is trained here"
        elif trained := [name for name in theirs if name not in ours]:
            cause = f"{listed(trained, 3)} was trained there, and is frozen here"
        elif odd := next((name for name, kind in ours.items() if keys[theirs[name]][0] != kind), None):
            cause = f"{odd} was trained by {keys[theirs[odd]][0]}, not {ours[odd]}"
        else:
            cause = (
                f"its {len(saved)} group(s) divide the parameters otherwise than these {len(self._places)}"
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
                try:  # Only a trial can tell, and it is undone.
                    scheduler.load_state_dict(_copy(state))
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
        """One piece's state. Its tensors, which are the present ones where they fit, are yet to be read."""
        prefix = PREFIX + piece.spec.name
        reusable = {f"{prefix}/{key}": value for key, value in present.items()}

        def stored(name: str) -> torch.Tensor:
            entry, old = checkpoint.tensors[name], reusable.get(name)
            elementwise = entry.shape == piece.spec.shape
            if not elementwise and piece.master.shape != piece.spec.shape:
                raise _mismatch(checkpoint, f"its {name} cannot be split as this layout splits the parameter")
            shape = piece.master.shape if elementwise else entry.shape
            if (
                isinstance(old, torch.Tensor)
                and (old.shape, old.dtype) == (shape, entry.dtype)
                and old.is_contiguous()
            ):
                tensor = old
            else:
                tensor = torch.empty(shape, dtype=entry.dtype, device=device)
            held = self._parameters.held(piece.spec, piece.span)
            wanted.extend(held.parts(name, tensor) if elementwise else [Part.whole(name, tensor)])
            return tensor

        state: dict[str, Any] = decode(checkpoint.values.get(prefix, {}), present, stored)
        return state


def keep(value: object, where: str) -> object:
    """Functions are code, which the resumed program brings itself."""
    if not callable(value):
        warnings.warn(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold: loading will leave it as "
            "the program has made it",
            stacklevel=2,
        )
    return KEPT


def refuse(value: object, where: str) -> object:
    raise CheckpointError(
        f"cannot save {where}, a {type(value).__name__}: a checkpoint holds numbers, text, tensors, and "
        "lists and dicts of them"
    )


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

    return encode(state, PREFIX + piece.spec.name, refuse, tensors=store)


def _kind(thing: object) -> str:
    return type(thing).__name__


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    old = group.get(key)
    if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and old.shape == value.shape:
        old.detach().copy_(value)  # The user may hold a rate that is a tensor.
    else:
        group[key] = value


def _can_save(scheduler: object) -> bool:
    return hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")


def _state_of(scheduler: Any) -> Any:
    if _can_save(scheduler):
        return scheduler.state_dict()
    warnings.warn(f"{_kind(scheduler)} has no state_dict, so a resumed run will restart it", stacklevel=2)
    return None


def _copy(state: Any) -> Any:
    """Of the containers alone: schedulers pop from the state that they are given."""
    if type(state) is dict:
        return {key: _copy(value) for key, value in state.items()}
    return [_copy(item) for item in state] if type(state) is list else state


def _mismatch(checkpoint: Checkpoint, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.index_path} does not fit this optimizer: {cause}. Build them as the saving run did, or "
        "take the weights alone with engine.load(..., weights_only=True) or `maingrad export`"
    )
