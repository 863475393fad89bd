"""What the run to resume has trained. The defaults for experts have changed, and it keeps those it had."""

from contextlib import suppress

from maingrad.checkpoint import Checkpoint
from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.index import INDEX
from maingrad.errors import MaingradError
from maingrad.train.arguments import TrainingArguments
from maingrad.train.saving import find_checkpoints


def saved_optimizers(arguments: TrainingArguments) -> dict[str, str]:
    """The optimizer's class for each parameter that it trains. Empty for a new run."""
    with suppress(MaingradError):  # The load reports it.
        for path in find_checkpoints(arguments):
            with damage(path / INDEX):
                groups = Checkpoint(path).values["groups"]
                return {name: group["optimizer"] for group in groups for name in group["parameters"]}
    return {}
