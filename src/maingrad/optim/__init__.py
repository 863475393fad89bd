"""The update: one decision, one scale, and the optimizers on the masters."""
