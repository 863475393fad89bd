"""Mixtures of experts: the grouped forward, and expert parallel.

`plan` gives each rank its experts. `apply` wraps the modules: `local` runs a rank's own experts, `dispatch`
brings them their tokens, and `shared` runs a shared expert meanwhile. `routes` has the permutations.
"""
