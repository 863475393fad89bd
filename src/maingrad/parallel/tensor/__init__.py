"""Tensor parallel: linear layers, embeddings and experts sharded by their features.

The plan: `styles` has the hints and the user's styles, `ways` offers more, and `plan` turns those that are
chosen into a `splits.SplitPlan`, by `sublayer`, `recurrent` and `experts`. Its application: `apply` wraps the
modules, with the layers of `linear` and the dropout streams of `rng`.
"""
