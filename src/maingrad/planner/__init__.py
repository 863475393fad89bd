"""Chooses a layout from a model's config: `maingrad plan`, `train --layout auto`, the out-of-memory hint."""
