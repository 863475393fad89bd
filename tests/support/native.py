"""Makes any CPU pass for one with bf16 instructions, so that products stay in 16 bits, as on a GPU."""

import torch


def _yes():
    return True


class _Probe:
    """Says yes, and is otherwise torch's op, whose overloads the compiler lists."""

    _op = torch.ops.mkldnn._is_mkldnn_bf16_supported
    __call__ = staticmethod(_yes)

    def __getattr__(self, name):
        return getattr(self._op, name)


def force(assign=setattr):
    assign(torch.cpu, "_is_avx512_bf16_supported", _yes)
    assign(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", _Probe())


def forced():
    return torch.cpu._is_avx512_bf16_supported is _yes
