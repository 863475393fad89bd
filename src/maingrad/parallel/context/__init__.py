"""Context and sequence parallel: the blocks hold a slice of each sequence."""
