"""Tensor parallel: linear layers and embeddings split by their features."""
