"""The ops that a CPU has no kernel for, or a lesser one, written with CPU tensors."""

import math

import torch

aten = torch.ops.aten


def _wide_product(left, right):
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    return left.float() @ right.float()


def _addmm(added, left, right, dtype, *, beta=1, alpha=1, out=None):
    result = alpha * _wide_product(left, right)
    if beta:  # else not even a NaN is read
        result += beta * added
    return result.to(dtype) if out is None else out.copy_(result)


def _attend(query, key, value, bounds, key_bounds, longest, causal, options):
    """The weights of packed attention, and its FP32 operands, heads first."""
    assert query.dtype == key.dtype == value.dtype != torch.float32, "flash attention takes one 16-bit dtype"
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert bounds.dtype == key_bounds.dtype == torch.int32
    assert bounds.diff().max() <= longest[0] and key_bounds.diff().max() <= longest[1]
    at, keys = torch.arange(len(query)), torch.arange(len(key))
    document = torch.searchsorted(bounds, at.int(), right=True)
    seen = document[:, None] == torch.searchsorted(key_bounds, keys.int(), right=True)
    # The kernel aligns a document's last query with its last key.
    gap = (at + (key_bounds - bounds)[document])[:, None] - keys
    left, right = options.get("window_size_left"), 0 if causal else options.get("window_size_right")
    if left not in (None, -1):
        seen &= gap <= left
    if right not in (None, -1):
        seen &= -gap <= right
    heads = query.shape[1]
    q, k, v = (
        t.float().transpose(0, 1).repeat_interleave(heads // t.shape[1], 0) for t in (query, key, value)
    )
    scale = options.get("scale") or q.shape[-1] ** -0.5
    return (q @ k.mT * scale).masked_fill(~seen, -math.inf).softmax(-1), q, k, v, scale


def _flash(query, key, value, bounds, key_bounds, longest, most_keys, dropout, causal, debug, **options):
    assert not dropout, "the simulated flash attention has no dropout"
    weights, _, _, v, _ = _attend(
        query, key, value, bounds, key_bounds, (longest, most_keys), causal, options
    )
    out = torch.empty_like(query).copy_((weights @ v).transpose(0, 1))
    return out, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def _flash_backward(upstream, query, key, value, out, lse, bounds, key_bounds, longest, *rest, **options):
    most_keys, _dropout, causal = rest[:3]
    weights, q, k, v, scale = _attend(
        query, key, value, bounds, key_bounds, (longest, most_keys), causal, options
    )
    upstream = upstream.float().transpose(0, 1)
    scores = weights * (upstream @ v.mT - (upstream * (weights @ v)).sum(-1, keepdim=True)) * scale
    gradients = (scores @ k, scores.mT @ q, weights.mT @ upstream)
    return tuple(
        torch.empty_like(operand).copy_(gradient.unflatten(0, (operand.shape[1], -1)).sum(1).transpose(0, 1))
        for operand, gradient in zip((query, key, value), gradients, strict=True)
    )


def _vector_norm(values, order=2, dim=None, keepdim=False, *, dtype=None):
    """A GPU sums as a tree, and so loses fewer digits over a long vector than the CPU's kernel."""
    return torch.linalg.vector_norm(values.double(), order, dim, keepdim).to(dtype or values.dtype)


def _widening(softmax):
    """A GPU's softmax can read fp16 and write FP32."""
    return lambda values, dim, widen: softmax(values.float() if widen else values, dim, False)


def _narrowing(backward):
    return lambda upstream, result, dim, dtype: backward(upstream, result, dim, upstream.dtype).to(dtype)


CUDA_ONLY = {
    **{op: _widening(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data.default),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data.default),
    aten.linalg_vector_norm.default: _vector_norm,
    aten.histc.default: lambda values, *args: torch.histc(values.float(), *args).to(values.dtype),
    aten._grouped_mm.default: aten._grouped_mm.default,  # an H100 has one kernel, which does not wait
    # Else torch chooses a depthwise kernel that only CUDA has.
    **{op: op for op in (aten.convolution.default, aten.convolution_backward.default)},
    aten.mm.dtype: lambda left, right, dtype: _wide_product(left, right).to(dtype),
    aten.mm.dtype_out: lambda left, right, dtype, *, out: out.copy_(_wide_product(left, right)),
    aten.addmm.dtype: _addmm,
    aten.addmm.dtype_out: _addmm,
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
}
