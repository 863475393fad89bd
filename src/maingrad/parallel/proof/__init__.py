"""Proves that a model computes the same when it is split, before any weight is read.

`specimen` cuts the model down to one block of each kind, `trial` runs that whole and split, and `search`
finds the best ways to split it that pass.
"""
