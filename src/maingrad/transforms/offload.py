"""Keeps what blocks save for backward in host memory. The copies overlap the neighbouring block's compute."""

import weakref
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from maingrad.compat import in_backward, in_checkpoint, tree_leaves, version_of
from maingrad.errors import MaingradError, fall_back
from maingrad.state.offload import host_zeros
from maingrad.transforms.wrap import Method, uncompiled

PAGE = 2**25
"""Bytes of host memory that are pinned at once. Pages serve any shape, and reach the link's full rate."""
# The device's allocator gives no less, and this leaves out scalars and handles.
_SMALL = 512


class _Storage:
    """One storage that autograd needs. It lives as long as a saved view of it does."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.size = storage.nbytes()
        self.on_device: torch.Tensor | None = torch.empty(0, dtype=torch.uint8, device=storage.device)
        self.on_device.set_(storage)
        self.on_host: list[tuple[torch.Tensor, slice]] = []


_Saved = weakref.WeakValueDictionary[tuple[int, int], _Storage]
"""What one call of a block saved, by the id of the storage and the version of its contents."""


class ActivationOffload:
    """A block's activations leave during the next block's forward, and return during that block's backward.

    Device memory is allocated and freed on the compute stream, which waits for the copies once for each
    block. All copies are on one stream, which orders the reuse of host memory without the host's waiting.
    """

    def __init__(self, device: torch.device, weights: Iterable[torch.Tensor]) -> None:
        self._device, self._weights = device, {weight.untyped_storage() for weight in weights}
        self._streams = torch.get_device_module(device)  # a CPU's streams do nothing
        self._stream = self._streams.Stream()
        self._in_flight: list[torch.Tensor] = []
        self._fetched: weakref.WeakSet[_Storage] = weakref.WeakSet()
        self._latest = _Saved()
        self._entered: _Saved | None = None
        self._free_pages: list[torch.Tensor] = []
        self._page, self._used = torch.empty(0), PAGE

    @uncompiled
    def call(self, block: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or in_backward() or in_checkpoint():
            if in_checkpoint():
                fall_back("offload_activations", "a checkpoint around the blocks keeps only its own input")
            return forward(*args, **kwargs)
        # Beside the hidden states, the arguments are what all blocks share: positions and masks.
        given = [leaf for leaf in tree_leaves((args, kwargs)) if _is_plain(leaf)]
        shared = given[1:] if given and given[0].requires_grad else given
        staying = {tensor.untyped_storage() for tensor in (*shared, *filter(_is_plain, block.buffers()))}
        before, saved = self._latest, _Saved()
        leaving = {key: one for key, one in before.items() if not one.on_host}
        self._copy(leaving.values())
        try:
            pack = partial(self._pack, saved, leaving, staying)
            with saved_tensors_hooks(pack, partial(self._unpack, saved, before)):
                return forward(*args, **kwargs)
        finally:
            self._wait()
            for one in leaving.values():
                one.on_device = None
            leaving.clear()  # autograd keeps the hooks
            staying.clear()
            self._latest, self._entered = saved or before, None

    @uncompiled
    def _pack(
        self, saved: _Saved, leaving: dict[Any, _Storage], staying: set[Any], tensor: torch.Tensor
    ) -> tuple[Any, ...]:
        alias, version = tensor.detach(), version_of(tensor)
        storage = tensor.untyped_storage() if _is_plain(tensor) and tensor.device == self._device else None
        if storage is None or storage.nbytes() <= _SMALL or storage in staying or storage in self._weights:
            return alias, version, None, ()
        key = id(storage), version
        one = saved[key] = saved.get(key) or leaving.get(key) or _Storage(storage)
        alias.data = alias.new_empty(0)  # it still shares the version counter
        return alias, version, one, (tensor.storage_offset(), tensor.shape, tensor.stride())

    @uncompiled
    def _unpack(self, saved: _Saved, before: _Saved, packed: tuple[Any, ...]) -> Any:
        alias, version, one, geometry = packed
        if version_of(alias) != version:  # under hooks, autograd leaves this check out
            raise MaingradError("a tensor that a block saved for backward was then modified in place")
        if saved is not self._entered:
            self._entered = saved
            self._fetch(list(saved.values()), list(before.values()))
        return alias if one is None else alias.new_empty(0).set_(one.on_device.untyped_storage(), *geometry)

    def _fetch(self, now: list[_Storage], following: list[_Storage]) -> None:
        self._wait()
        for one in self._fetched - {*now, *following}:  # a retained graph, or another micro-batch's
            one.on_device = None
        self._copy([one for one in now if one.on_device is None])
        self._wait()
        self._copy([one for one in following if one.on_device is None])
        self._fetched = weakref.WeakSet(one for one in (*now, *following) if one.on_host)

    def _copy(self, storages: Collection[_Storage]) -> None:
        """Starts to copy each to the side that lacks it."""
        for one in storages:
            if one.on_device is None:
                one.on_device = torch.empty(one.size, dtype=torch.uint8, device=self._device)
        # Only now: with deterministic algorithms, `empty` launches a fill on the compute stream.
        self._stream.wait_stream(self._streams.current_stream())
        for one in storages:
            download = not one.on_host
            one.on_host = one.on_host or self._allocate(one.size)
            assert one.on_device is not None
            self._in_flight.append(one.on_device)
            hosts = [page[span] for page, span in one.on_host]
            with self._streams.stream(self._stream):
                for host, device in zip(hosts, one.on_device.split(list(map(len, hosts))), strict=True):
                    target, source = (host, device) if download else (device, host)
                    target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        self._streams.current_stream().wait_stream(self._stream)
        self._in_flight.clear()

    def _allocate(self, size: int) -> list[tuple[torch.Tensor, slice]]:
        pieces = []
        while size:
            if self._used == PAGE:
                free, pinned = self._free_pages, self._device.type == "cuda"
                page = free.pop() if free else host_zeros(PAGE, torch.uint8, pinned=pinned)
                self._page, self._used = page[:], 0
                weakref.finalize(self._page, free.append, page)  # once no storage has a piece of it
            stop = min(self._used + size, PAGE)
            pieces.append((self._page, slice(self._used, stop)))
            size, self._used = size - (stop - self._used), stop
        return pieces


def _is_plain(value: Any) -> bool:
    """Whether it is no weight, and all of it is a storage, a shape and strides."""
    dense = type(value) is torch.Tensor and value.layout == torch.strided
    return dense and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
