"""The errors that name a user's mistake."""


class MaingradError(Exception):
    """A mistake that the user can mend. The message names the cause."""


class DivergenceError(MaingradError):
    """Step after step was skipped because the gradients were not finite."""
