"""Each operation with its GPU and its CPU path."""
