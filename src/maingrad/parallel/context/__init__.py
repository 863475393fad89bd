"""Context and sequence parallel: the blocks hold a slice of each sequence.

`plan` says how each module that mixes positions is to see the others, and `apply` wraps the blocks. The ways
are in `attention` (through transformers' interface, with the masks of `masks`) and in `mixers`.
"""
