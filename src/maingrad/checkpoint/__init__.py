"""Writing and reading the state of an engine.

`Saver` and `Checkpoint` write and read rectangles of named tensors, and know nothing of the engine.
"""

from maingrad.checkpoint.folder import list_checkpoints, newest_checkpoint, prune_checkpoints
from maingrad.checkpoint.index import Part
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.saver import Saver

__all__ = ["Checkpoint", "Part", "Saver", "list_checkpoints", "newest_checkpoint", "prune_checkpoints"]
