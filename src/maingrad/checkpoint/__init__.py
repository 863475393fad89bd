"""Writing and reading the state of an engine."""
