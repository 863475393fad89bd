"""Streams and events. Every op runs at once; vector clocks say what a GPU would have had to finish first.

A clock maps each stream to how many of its ops are known to be done. `native.enqueue` raises `Race` where
two streams use the same bytes, one of them writes, and neither's clock has the other's use.
"""

import contextlib
import itertools
import types

import torch

from simcuda.build import native
from simcuda.state import caller, syncs

GPU = torch.device("cuda", 0)
device = types.SimpleNamespace(sync_debug_mode=0, graph=None)
"""`graph` is the one being captured."""

_ids = itertools.count(1)
_in_flight = []


def when_done(action):
    """Calls `action` once the host has waited for the last op of the current stream."""
    stream = native.current_stream()
    _in_flight.append((stream, native.clock(stream)[stream], action))


def host_waits(clock, cause, *, implicit=True):
    """torch's sync debug mode sees only the `implicit` waits."""
    if device.graph:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if implicit and device.sync_debug_mode in (2, "error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    syncs[f"{cause} at {caller()}"] += 1
    native.learn(native.HOST, clock)
    known = native.clock(native.HOST)
    done = [action for stream, time, action in _in_flight if known.get(stream, 0) >= time]
    _in_flight[:] = [entry for entry in _in_flight if known.get(entry[0], 0) < entry[1]]
    for action in done:
        action()


def current_clock():
    return native.clock(native.current_stream())


def synchronize(device=None):
    everything = {stream: clock.get(stream, 0) for stream, clock in native.all_clocks().items()}
    host_waits(everything, "device", implicit=False)


class Event:
    def __init__(self, *args, **kwargs):
        self.clock = {}

    def record(self, stream=None):
        self.clock = native.clock((stream or current_stream()).id)

    def wait(self, stream=None):
        native.learn((stream or current_stream()).id, self.clock)

    def query(self):
        """The device is as slow as it may be: it has done only what the host has waited for."""
        known = native.clock(native.HOST)
        return all(known.get(stream, 0) >= time for stream, time in self.clock.items())

    def synchronize(self):
        host_waits(self.clock, "event", implicit=False)

    def elapsed_time(self, end):
        """A microsecond for each op."""
        return 1e-3 * (1 + sum(end.clock.values()) - sum(self.clock.values()))


class Stream:
    device, cuda_stream = GPU, 0

    def __init__(self, device=None, priority=0, *, id=None):
        self.id = next(_ids) if id is None else id

    def __eq__(self, other):
        return isinstance(other, Stream) and self.id == other.id

    def __hash__(self):
        return self.id

    def wait_stream(self, other):
        native.learn(self.id, native.clock(other.id))

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits(native.clock(self.id), "stream")


def current_stream(device=None):
    return Stream(id=native.current_stream())


@contextlib.contextmanager
def on_stream(stream):
    before = native.exchange_stream((stream or current_stream()).id)
    try:
        yield
    finally:
        native.exchange_stream(before)


def install():
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        current_stream=current_stream,
        default_stream=lambda device=None: Stream(id=0),
        set_stream=lambda stream: native.exchange_stream(stream.id),
        synchronize=synchronize,
        get_sync_debug_mode=lambda: device.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(device, "sync_debug_mode", mode),
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
