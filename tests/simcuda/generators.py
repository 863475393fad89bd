"""The device's random number generator: a CPU generator that only the device's kernels draw from."""

import torch

generator = torch.Generator()


def drawing(function):
    """Makes a CPU kernel draw from the device's generator."""

    def draw(*args, **kwargs):
        host_state = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            generator.set_state(torch.get_rng_state())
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
