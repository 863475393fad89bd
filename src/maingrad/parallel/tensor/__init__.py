"""Tensor parallel: linear layers and embeddings sharded by their features.

The plan: `styles` finds each module's style, and `plan` turns the styles into a `splits.SplitPlan`, with the
arithmetic of `partition`. Its application: `apply` wraps the modules, with the layers of `linear` and the
dropout streams of `rng`.
"""
