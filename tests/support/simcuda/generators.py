"""The device's random number generators. Each state is a CPU generator that only kernels draw from."""

import torch

from simcuda.streams import GPU, device


class Generator:
    """As on a GPU, a captured kernel goes on drawing from the state that was current at the capture."""

    device = GPU

    def __init__(self, state):
        self.state = state

    def manual_seed(self, seed):
        if device.graph:
            raise RuntimeError("Cannot call CUDAGeneratorImpl::set_current_seed during CUDA graph capture")
        self.state.manual_seed(seed)
        return self

    def initial_seed(self):
        return self.state.initial_seed()

    def get_state(self):
        return self.state.get_state()

    def set_state(self, state):
        self.state.set_state(state)

    def clone_state(self):
        return Generator(self.state.clone_state())

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


generator = Generator(torch.Generator())


def drawing(function):
    """Makes a CPU kernel draw from the device's generator."""
    state = generator.state
    if device.graph:
        device.graph.before_draw(state)

    def draw(*args, **kwargs):
        host_state = torch.get_rng_state()
        torch.set_rng_state(state.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            state.set_state(torch.get_rng_state())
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
