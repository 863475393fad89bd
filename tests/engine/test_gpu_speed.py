"""What makes a step fast on a GPU, as far as it can be counted: waits, copies, alignment and overlap."""

import dataclasses
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import REGRESSION, Case, assert_close, check, plain_gradients
from torch.utils._python_dispatch import TorchDispatchMode

from maingrad.kernels import triton_support

pytestmark = pytest.mark.gpu

SMALL = Case({"precision": "bf16"}, partial(zoo.causal_lm, num_hidden_layers=1), device="cuda")
BATCHES = partial(zoo.token_batches, lengths=(8, 8))


def test_the_padded_product_of_one_row_can_be_changed_in_place(host_kernels):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 100), torch.nn.ReLU(True), torch.nn.Linear(100, 3))

    batches = zoo.vector_batches(0, sizes=(1,))
    engine = dataclasses.replace(SMALL, model=model, loss_fn=zoo.squared_error).engine()
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), plain_gradients(model(), batches, zoo.squared_error)[0], 3e-2)


class Products(TorchDispatchMode):
    """The operands of each GEMM that is large enough to matter."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and len(result) >= 8:
            self.operands += [t for t in (*args, result) if torch.is_tensor(t) and t.dim() == 2]
        return result


@pytest.mark.parametrize("loss_fn", [None, zoo.next_token_loss])
def test_no_gemm_of_a_head_with_an_odd_vocabulary_is_unaligned(loss_fn):
    case = dataclasses.replace(
        SMALL, model=partial(SMALL.model, "phi"), loss_fn=loss_fn
    )  # its head has a bias
    engine = case.engine()
    with Products() as products:
        engine.accumulate(BATCHES(0))
    assert any(zoo.VOCABULARY + 3 in operand.shape for operand in products.operands)
    for operand in products.operands:
        assert not (max(operand.stride()) % 8 or operand.shape[0] % 8 or operand.shape[1] % 8), operand.shape
    on_cpu = dataclasses.replace(case, device="cpu").engine()
    on_cpu.accumulate(BATCHES(0))
    assert_close(engine.full_gradients(), on_cpu.full_gradients(), 2e-2)
    assert_close(engine.full_gradients(), plain_gradients(case.model(), BATCHES(0))[0], 3e-2)


def test_offloaded_weights_are_uploaded_beside_the_compute_stream(host_kernels):
    engine, streams = SMALL.using(zero=3, offload=True, offload_weights=True).engine(), []
    shards = {bucket.weight_shard.data_ptr() for bucket in engine._store.buckets}

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default and args[1].data_ptr() in shards:
                streams.append(torch.cuda.current_stream())
            return function(*args, **(kwargs or {}))

    with Uploads():
        engine.accumulate(BATCHES(0))
    assert len(streams) >= len(shards) and torch.cuda.current_stream() not in streams


@pytest.fixture
def without_a_c_compiler(monkeypatch):
    def run(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", run)
    triton_support.why_no_triton.cache_clear()
    yield
    triton_support.why_no_triton.cache_clear()


def test_without_triton_it_trains_on_the_kernels_of_torch_and_says_so_once(without_a_c_compiler):
    with pytest.warns(UserWarning, match="without Triton's kernels: Failed to find C compiler") as caught:
        check(1, dataclasses.replace(SMALL, batches=BATCHES).using(precision="fp32"))
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert "Triton loss, Triton AdamW (Failed to find C compiler" in SMALL.engine().describe()["not in use"]
    engine, (inputs, labels) = replace(REGRESSION, device="cuda").engine(), zoo.vector_batches(0)[0]
    before = engine.full_parameters()
    assert engine.train_step([(inputs, labels * torch.nan)]).skipped
    assert_close(engine.full_parameters(), before, 0)


def test_between_the_projections_and_packed_attention_only_the_rotary_runs(
    simulated, host_kernels, monkeypatch
):
    monkeypatch.setattr(simulated.settings, "inductor", True)
    monkeypatch.setattr("torch._inductor.async_compile.AsyncCompile.triton", lambda *args, **kwargs: None)
    torch._dynamo.reset()
    positions = (torch.arange(8) % 5).expand(2, -1)
    SMALL.using(compile=True).engine().accumulate([BATCHES(0)[0] | {"position_ids": positions}])
    forward = simulated.inductor.sources[-2].partition("def call(")[2]
    between = forward.partition("maingrad.merged_product.default(")[2].partition("_varlen_attn.default(")[0]
    kernels = re.findall(r"(triton_\w+)\.run\(", between)
    assert len(kernels) == 2 and all("_neg_" in kernel for kernel in kernels)  # one for q, one for k
