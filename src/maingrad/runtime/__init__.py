"""Assembles a model's state and transforms, and runs schedules on it."""
