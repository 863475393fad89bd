"""Pipeline parallel: each stage holds some of the blocks."""
