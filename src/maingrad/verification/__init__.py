"""Runs a few steps on a layout, and holds them to the bounds of docs/reference/verify.md."""
