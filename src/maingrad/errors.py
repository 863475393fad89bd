"""The errors that name a user's mistake."""


class MaingradError(Exception):
    """A mistake that the user can mend. The message names the cause."""


class DivergenceError(MaingradError):
    """Step after step was skipped because the gradients were not finite."""


class CheckpointError(MaingradError):
    """A checkpoint could not be written, or was refused."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, truncated or altered."""
