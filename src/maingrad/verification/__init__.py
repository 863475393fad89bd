"""Runs a few steps on a layout, and checks them against the bounds of docs/reference/verify.md."""
