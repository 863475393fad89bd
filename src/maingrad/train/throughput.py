"""The arithmetic that a step needs, what the device could do, and the memory that it took."""

import resource
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

# Dense 16-bit TFLOP/s, from the makers' data sheets. The first name that is part of the device's counts.
_DATA_SHEETS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
    "V100-SXM": 125,
    "MI300X": 1307,
}


class FlopCounter:
    """Model FLOPs: the matrix products of forward and backward, with causal attention counted as half.

    Recomputation is not counted, nor is what packing or a sliding window lets attention skip.
    Make it before the engine shards the model.
    """

    def __init__(self, model: nn.Module, *, causal: bool) -> None:
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config

        def size(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value), 0)

        experts = size("num_local_experts", "num_experts", "n_routed_experts")
        active = size("num_experts_per_tok") / experts if experts else 1
        self._per_token = sum(
            # A frozen weight needs the gradient of its input, but not its own.
            (6 if weight.requires_grad else 4) * weight.numel() * (active if ".experts" in path else 1)
            for path, module in model.named_modules()
            for weight in module.parameters(recurse=False)
            if weight.ndim > 1 and not isinstance(module, nn.Embedding)
        )
        width = size("head_dim") * size("num_attention_heads") or size("hidden_size")
        self._per_pair = (6 if causal else 12) * size("num_hidden_layers") * width
        self._flops = 0.0

    def add(self, micro_batches: Sequence[Any]) -> None:
        """Batches without `input_ids` add nothing: only a sequence model's cost follows from its weights."""
        for batch in micro_batches:
            ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
            if torch.is_tensor(ids):
                self._flops += ids.numel() * (self._per_token + self._per_pair * ids.shape[-1])

    def take(self) -> float:
        flops, self._flops = self._flops, 0.0
        return flops


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure, else the best of a few large matrix products, with this rank's threads."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for model, teraflops in _DATA_SHEETS.items():
            if model in name:
                return teraflops * 1e12
    size, dtype = (4096, dtype) if device.type == "cuda" else (512, torch.float32)
    matrix, times = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def peak_memory(device: torch.device) -> int:
    """Bytes. On a GPU, those reserved: the allocated ones leave out the pools of CUDA graphs."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
