"""The device's random number generators. As on a GPU, a state is a seed and an offset."""

import torch

from simcuda.streams import GPU, device


class State:
    def __init__(self, seed=0, offset=0):
        self.seed, self.offset = seed, offset

    def get_state(self):
        return torch.tensor(
            list(self.seed.to_bytes(8) + self.offset.to_bytes(8)), dtype=torch.uint8, device="cpu"
        )

    def set_state(self, state):
        raw = bytes(state.tolist())
        self.seed, self.offset = int.from_bytes(raw[:8]), int.from_bytes(raw[8:])


def _outside_capture(name):
    if device.graph:
        raise RuntimeError(f"Cannot call CUDAGeneratorImpl::{name} during CUDA graph capture")


class Generator:
    """As on a GPU, a captured kernel goes on drawing from the state that was current at the capture."""

    device = GPU

    def __init__(self, state):
        self.state = state

    def manual_seed(self, seed):
        _outside_capture("set_current_seed")
        self.state.seed, self.state.offset = seed % 2**64, 0
        return self

    def initial_seed(self):
        return self.state.seed

    def get_offset(self):
        _outside_capture("get_offset")
        return self.state.offset

    def set_offset(self, offset):
        _outside_capture("set_offset")
        self.state.offset = offset

    def get_state(self):
        return self.state.get_state()

    def set_state(self, state):
        self.state.set_state(state)

    def clone_state(self):
        return Generator(State(self.state.seed, self.state.offset))

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


generator = Generator(State())


def drawing(function):
    """Makes a CPU kernel draw from the device's generator."""
    state = generator.state
    if device.graph:
        device.graph.before_draw(state)

    def draw(*args, **kwargs):
        host_state = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((state.seed, state.offset)))
        try:
            return function(*args, **kwargs)
        finally:
            state.offset += 4
            torch.set_rng_state(host_state)

    return draw


def install():
    vars(torch.cuda).update(
        default_generators=(generator,),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
    )
