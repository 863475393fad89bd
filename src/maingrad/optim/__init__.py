"""The optimizer step: gradient norm, clipping, loss scaling, and the update of the FP32 masters."""
