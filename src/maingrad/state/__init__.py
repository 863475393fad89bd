"""Weights, masters and gradients in flat buckets, and their movement between ranks."""
