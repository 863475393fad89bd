"""Transforms of the model, and the executor that runs a schedule on it."""
