"""Model FLOPs, the device's peak FLOP/s, MFU and peak memory."""

import resource
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.hf.model_info import layer_config
from maingrad.hf.towers import frozen_towers
from maingrad.plan.model import inside_any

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
_GPU_MATRIX, _CPU_MATRIX = 4096, 512
_CPU_SECONDS = 0.1


def _size(config: Any, *names: str) -> int:
    """Of a list for the layers, as Hunyuan's config has, the first."""
    given = (getattr(config, name, None) for name in names)
    values = (value[0] if isinstance(value, list) and value else value for value in given)
    return next((value for value in values if isinstance(value, int) and value), 0)


def routing_sizes(model: nn.Module) -> tuple[int, int]:
    """The experts that a layer sends a token to, and all that it has. Both are 0 in a dense model."""
    config = layer_config(model)
    config = getattr(config, "ffn_config", config)
    chosen = _size(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")
    count = _size(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (chosen, count) if chosen and count else (0, 0)


def active_shares(model: nn.Module) -> dict[str, float]:
    """For each parameter of routed experts, the share of it that one token is multiplied with."""
    chosen, count = routing_sizes(model)
    return {
        name: chosen / count
        for name, weight in model.named_parameters()
        if count and (".experts." in name or (weight.ndim == 3 and len(weight) == count))
    }


class FlopCounter:
    """Model FLOPs: the GEMMs of forward and backward, with causal attention counted as half.

    Recomputation is not counted, nor are the pairs of tokens that packing or a sliding window keeps apart.
    Make it before the engine shards the model.
    """

    def __init__(self, model: nn.Module, *, causal: bool) -> None:
        config, towers, shares = layer_config(model), frozen_towers(model), active_shares(model)
        size = partial(_size, config)
        self._per_token = sum(
            # A frozen weight needs the gradient of its input, but not its own.
            (6 if weight.requires_grad else 4) * weight.numel() * shares.get(name, 1)
            for path, module in model.named_modules()
            for name, weight in module.named_parameters(path, recurse=False)
            if weight.ndim > 1 and not isinstance(module, nn.Embedding) and not inside_any(path, towers)
        )
        width = size("head_dim") * size("num_attention_heads") or size("hidden_size")
        self._per_pair = (6 if causal else 12) * width
        self._layers, self._window = size("num_hidden_layers"), size("sliding_window") * causal
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self._layers
        self._sliding = list(kinds).count("sliding_attention") if self._window else 0
        self._flops = 0.0

    def add(self, micro_batches: Sequence[Any]) -> None:
        """Batches without `input_ids` add nothing: only a sequence model's cost follows from its weights."""
        for batch in micro_batches:
            ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
            if torch.is_tensor(ids):
                pairs = self._pairs(ids.shape, batch.get("position_ids"))
                self._flops += ids.numel() * self._per_token + pairs * self._per_pair

    def _pairs(self, shape: torch.Size, positions: Any) -> int:
        """Over all layers. A document of n tokens has n squared, the sum of 2 x position + 1."""
        before = torch.arange(shape[-1], device="cpu").expand(shape)
        if torch.is_tensor(positions) and positions.is_cpu and positions.shape == shape:
            before = before.minimum(positions)
        whole = 2 * before + 1
        within_window = whole.clamp(max=2 * self._window)
        return int(whole.sum()) * (self._layers - self._sliding) + int(within_window.sum()) * self._sliding

    def take(self) -> float:
        flops, self._flops = self._flops, 0.0
        return flops


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure, else the measured speed of large GEMMs, with this rank's threads."""
    if device.type != "cuda":
        # A step has FP32 GEMMs too, and on a CPU without 16-bit instructions only those.
        return torch.get_num_threads() * max(map(_flops_of_a_core, {dtype, torch.float32}))
    if dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for model, teraflops in _DATA_SHEETS.items():
            if model in name:
                return teraflops * 1e12
    matrix = torch.ones(_GPU_MATRIX, _GPU_MATRIX, device=device, dtype=dtype)
    return 2 * _GPU_MATRIX**3 / min(_seconds_to_square(matrix) for _ in range(6))


def _flops_of_a_core(dtype: torch.dtype) -> float:
    """Under load every GEMM may be preempted, so the thread's CPU time is measured beside the wall time."""
    matrix, threads = torch.ones(_CPU_MATRIX, _CPU_MATRIX, device="cpu", dtype=dtype), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        start, times = time.thread_time(), []
        while (running := time.thread_time() - start) < _CPU_SECONDS:
            times.append(_seconds_to_square(matrix))
    finally:
        torch.set_num_threads(threads)
    return 2 * _CPU_MATRIX**3 / min(*times, running / len(times))


def _seconds_to_square(matrix: torch.Tensor) -> float:
    start = time.perf_counter()
    torch.mm(matrix, matrix.T)[0, 0].item()
    return time.perf_counter() - start


class Utilisation:
    """MFU. A measured peak is only a lower bound, so a faster step raises it. A `given` peak is kept."""

    def __init__(self, peak: float, *, given: bool) -> None:
        self._peak, self._given = peak, given

    def of(self, flops: float, seconds: float) -> float:
        if not self._given:
            self._peak = max(self._peak, flops / seconds)
        return flops / seconds / self._peak


def peak_memory(device: torch.device) -> int:
    """Bytes. On a GPU, those reserved: the allocated ones leave out the pools of CUDA graphs."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
