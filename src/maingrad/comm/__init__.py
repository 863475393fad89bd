"""Process groups, and the only caller of collectives."""
