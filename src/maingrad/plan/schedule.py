"""Schedule: the passes that one rank runs over the micro-batches of a step."""

from typing import NamedTuple

from maingrad.plan.tape import Pass


class Action(NamedTuple):
    kind: Pass
    micro_batch: int
    chunk: int = 0


def plan_schedule(micro_batches: int, *, train: bool, last: bool) -> list[Action]:
    """Gradient accumulation, the schedule of one stage. With `last`, no more gradients follow in the step."""
    actions = []
    for index in range(micro_batches):
        actions.append(Action(Pass.FORWARD, index))
        if train:
            final = last and index == micro_batches - 1
            actions.append(Action(Pass.LAST_BACKWARD if final else Pass.BACKWARD, index))
    return actions
