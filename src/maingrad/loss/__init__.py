"""The training objective, and the chunked output head."""
