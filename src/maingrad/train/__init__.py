"""The training run around the engine: arguments, model, loop, metrics and progress."""
