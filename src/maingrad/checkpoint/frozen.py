"""Which frozen weights of a PEFT model its base holds, so that a save leaves them out and a load finds them.

Only values are trusted, never where they are said to have come from: each rank digests its share of the
weights in memory and in the base's files, and one all-reduce adds the terms up.
"""

import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from maingrad.checkpoint import parameters
from maingrad.checkpoint.base import BaseLocation, BaseWeights, NamedBase
from maingrad.checkpoint.datafile import raw
from maingrad.checkpoint.disk import checksum
from maingrad.checkpoint.index import as_folder
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.source import ExportInfo
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_peft_model
from maingrad.loading.files import INDEX, WEIGHTS
from maingrad.loading.hub import cached_commits
from maingrad.options import AnyPath
from maingrad.plan.regions import regions
from maingrad.runtime.ownership import attach, attached
from maingrad.state.digest import MODULUS, digest_term, piece_term
from maingrad.state.store import Store

_HISTORY = "_maingrad_base"
_LEAST_PART = 0.1
"""Of the frozen elements. A checkpoint does not depend on a base for less, such as its norms' ones."""
_ABSENT = 1
"""The term of a tensor that the base lacks. Zeros have the digest 0."""


@dataclass
class _History:
    """It stays with the model, for a later stage's engine."""

    locations: list[BaseLocation]
    """Where the base may be, the likeliest first."""
    checkpoints: list[Path] = field(default_factory=list)
    """Those that need it."""


class FrozenWeights:
    """`describe` and `prepare` are collective. The masters must have adopted the user's edits."""

    def __init__(self, model: nn.Module, source: ExportInfo, store: Store, weights: AnyPath | None) -> None:
        self._source, self._store, self._world = source, store, store.world
        peft: Any = model if is_peft_model(model) else None
        self._core = model if peft is None else peft.get_base_model()
        earlier = attached(self._core, _HISTORY) or _History([])
        own = [] if peft is None else _locations(peft) if weights is None else [BaseLocation.of(weights)]
        self._history = _History([*dict.fromkeys(earlier.locations + own)], earlier.checkpoints)
        self._last: NamedBase | None = None
        self._last_dtypes: Mapping[str, torch.dtype] = {}
        """What the latest checkpoint says of its base, and the dtypes to which those digests are rounded."""
        self._held_terms: dict[str, tuple[int, int]] = {}
        self._stored_terms: dict[object, tuple[dict[Path, object], dict[str, int]]] = {}

    def describe(self, directory: AnyPath) -> NamedBase | None:
        """For a save to `directory`. None if that must hold every weight."""
        if self._source.adapters is None:
            return None
        shapes = {one.name: one.shape for one in self._store.specs if not (one.trainable or 0 in one.shape)}
        history, held = self._history, None
        for location in self._world.first(history.locations):
            try:
                stored = self._sum(self._remembered(location, shapes))
                if self._last and (self._last.location, self._last_dtypes) == (location, self._source.dtypes):
                    self._last.check(location, stored)
            except MaingradError as error:
                if self._last is not None:
                    warnings.warn(
                        f"{str(error).rstrip('.')}. That is the base model of {history.checkpoints[-1]}, "
                        "which now needs a copy of it. Later checkpoints hold all the weights.",
                        stacklevel=1,
                    )
                    history.locations, self._last = [], None
                    break
                continue
            held = held or self._held(shapes)
            same = {name: digest for name, digest in held.items() if digest == stored[name]}
            sizes = {name: math.prod(shape) for name, shape in shapes.items()}
            if sum(map(sizes.__getitem__, same)) > _LEAST_PART * sum(sizes.values()):
                self._last, self._last_dtypes = NamedBase(location, shapes, same), self._source.dtypes
                self._note([location], directory)
                return self._last
        return None

    def prepare(
        self, checkpoint: Checkpoint, base: NamedBase, dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], None]:
        """Finds the weights that the checkpoint leaves to its base. Those in memory usually are them."""
        store, own = self._store, self._world.first(self._history.locations)
        stale = {name: one for name, one in self._held(base.digests).items() if one != base.digests[name]}
        locations, weights = [*dict.fromkeys([*own, base.location])], None

        def verified(location: BaseLocation, where: AnyPath | None) -> tuple[list[BaseLocation], BaseWeights]:
            with self._world.together():
                terms = self._terms(found := self._open(location, where, dtypes), stale)
            base.check(location, self._sum(terms))
            return [location], found

        for location in own if stale else ():
            with suppress(MaingradError):
                locations, weights = verified(location, location.local())
                break
        if stale and weights is None:
            with base.needed_by(checkpoint):
                locations, weights = verified(base.location, base.location.pinned(self._world))
        replaced = stale and locations != own[:1]  # The later ones may be older commits in the cache.
        if replaced and own:
            message = f"{checkpoint.folder} was trained on the base model {base.location}"
            warnings.warn(f"{message}, whose weights replace those of {own[0]}.", stacklevel=1)

        def load() -> None:
            for position, (bucket, slot) in store.homes.items():
                if weights is not None and (name := slot.spec.name) in stale:
                    parameters.make_room(store, bucket, {dtypes[name]})
                    store.write(position, partial(weights.read, name))
            self._last, self._last_dtypes = base if locations[0] == base.location else None, dtypes
            self._note(locations, checkpoint.folder)
            if replaced:
                self._source.name_base(locations[0].name, locations[0].revision)

        return load

    def check_export(self, directory: AnyPath, *, saving: bool) -> None:
        """Refuses to replace the base of a checkpoint that this model has saved or loaded."""
        history = self._history
        for checkpoint in [one for one in history.checkpoints if saving or one.exists()][-1:]:
            for location in history.locations:
                location.check_overwrite(directory, checkpoint)

    def _note(self, locations: list[BaseLocation], checkpoint: AnyPath) -> None:
        self._history.locations = locations
        with suppress(MaingradError):  # The save reports it, on all ranks.
            self._history.checkpoints.append(as_folder(checkpoint).absolute())
        attach(self._core, _HISTORY, self._history)

    def _held(self, names: Collection[str]) -> dict[str, int]:
        """The digests of the masters. A write through ``.data`` leaves no trace, so all are read again."""
        store, terms = self._store, dict.fromkeys(names, 0)
        for position, share in parameters.shares(store).items():
            if (name := share.spec.name) in terms:
                flat = parameters.masters_of(store, position, share)
                # On the host a checksum is many times faster than the digest, and shows that nothing changed.
                now = checksum(raw(flat)) if flat.is_cpu else -1
                if now < 0 or self._held_terms.get(name, (-1,))[0] != now:
                    term = piece_term(share.spec, share.rank, share.span, flat, self._world.device)
                    self._held_terms[name] = now, term
                terms[name] = self._held_terms[name][1]
        return self._sum(terms)

    def _remembered(self, location: BaseLocation, names: Collection[str]) -> dict[str, int]:
        """This rank's terms for the base's tensors. The files are read again only if one was touched."""
        dtypes = self._source.dtypes  # A load may change them.
        stamps, terms = self._stored_terms.get(key := (location, *dtypes.values()), ({}, {}))
        with self._world.together():
            if not stamps or stamps != _stamps(stamps):
                weights = self._open(location, where := location.local(), dtypes)
                # Taken before the tensors are read, so that a change meanwhile shows at the next save.
                stamps = _stamps({*weights.files, *(Path(where or "", entry) for entry in (WEIGHTS, INDEX))})
                terms = self._terms(weights, names)
                self._stored_terms[key] = stamps, terms
        return terms

    def _open(
        self, location: BaseLocation, where: AnyPath | None, dtypes: Mapping[str, torch.dtype]
    ) -> BaseWeights:
        if where is None:
            raise MaingradError(f"{location} is not in this machine's cache")
        if self._source.adapters is None:
            raise MaingradError("This model is no PeftModel, and does not have them")
        return BaseWeights(where, self._source.adapters.model, dtypes)

    def _terms(self, weights: BaseWeights, names: Collection[str]) -> dict[str, int]:
        terms = {name: 0 if name in weights else _ABSENT for name in names}
        for share in parameters.shares(self._store).values():
            if (name := share.spec.name) in terms and name in weights:
                for region in regions(share.spec, share.rank, share.span):
                    corner = [start for start, _ in region.box]
                    terms[name] += digest_term(weights.read(name, region.index), corner, self._world.device)
        return terms

    def _sum(self, terms: Mapping[str, int]) -> dict[str, int]:
        words = np.array([term % MODULUS for term in terms.values()], np.uint64)
        self._world.host.all_reduce(torch.from_numpy(words.view(np.int64))).wait()
        return dict(zip(terms, words.tolist(), strict=True))


def _locations(peft: Any) -> list[BaseLocation]:
    """Where ``from_pretrained`` may have found the model. Newer releases do not record the commit."""
    core = peft.get_base_model()
    name = str(getattr(core, "name_or_path", None) or "")
    if not name or os.path.exists(name):
        return [BaseLocation.of(name)] if name else []
    asked = getattr(getattr(core, "config", None), "_commit_hash", None) or peft.active_peft_config.revision
    return [BaseLocation(name, commit) for commit in cached_commits(name, asked or "main")[:3]]


def _stamps(paths: Collection[Path]) -> dict[Path, object]:
    stamps: dict[Path, object] = dict.fromkeys(paths)
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps
