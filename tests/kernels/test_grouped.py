"""The grouped GEMM's kernels, and a lone module of experts or a lone router, against float64."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from mixtures import moe
from reference import assert_close
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from maingrad import Engine, Strategy
from maingrad.kernels import grouped
from maingrad.kernels.grouped import project_groups

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Experts without a token come first, in between and last. The others end before, at and after a tile's end.
LOADS = [0, 3, 125, 0, 0, 129, 1, 0]


def operands(device, dtype, loads=LOADS, inputs=72, outputs=136):
    torch.manual_seed(0)
    shapes = (sum(loads), inputs), (len(loads), outputs, inputs), (len(loads), outputs)
    ends = torch.tensor(loads).cumsum(0).to(device, torch.int32)
    return *(torch.randn(shape).to(device, dtype) for shape in shapes), ends


def plain_groups(rows, weight, bias, loads):
    parts = enumerate(rows.split(loads))
    return torch.cat([F.linear(part, weight[e], None if bias is None else bias[e]) for e, part in parts])


def exact(tensor):
    return tensor.detach().cpu().double()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    "form", ["plain", "transposed", "biased", "unaligned", "overlapping", "strided rows"]
)
def test_the_product_is_rounded_once(form, precision, device):
    sizes = {"inputs": 67, "outputs": 5} if form == "unaligned" else {}
    rows, weight, bias, ends = operands(device, DTYPES[precision], **sizes)
    bias = bias if form == "biased" else None
    weight = weight.as_strided(weight.shape, (8, 3, 1)) if form == "overlapping" else weight
    rows = rows.t().contiguous().t() if form == "strided rows" else rows
    stored = weight.mT.contiguous() if form == "transposed" else weight
    found = project_groups(rows, stored, bias, ends, None, form == "transposed", device == "cpu")
    expected = plain_groups(exact(rows), exact(weight), None if bias is None else exact(bias), LOADS)
    torch.testing.assert_close(exact(found), expected, rtol=torch.finfo(rows.dtype).eps / 2, atol=3e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("loads", [LOADS, [0, 0]], ids=["uneven", "no rows"])
def test_the_weight_gradient_is_added_or_overwrites_in_fp32(loads, overwrite, precision, device):
    right, weight, _, ends = operands(device, DTYPES[precision], loads)
    left = torch.randn(len(right), weight.shape[1]).to(right)
    target = torch.full_like(weight, torch.nan, dtype=torch.float32) if overwrite else weight.float() / 3
    pairs = zip(exact(left).split(loads), exact(right).split(loads), strict=True)
    expected = torch.stack([one.t() @ other for one, other in pairs]) + (0 if overwrite else exact(target))
    grouped._write_outers(target, left, right, ends, overwrite)
    assert_close({"target": target.cpu()}, {"target": expected}, 1e-6 if device == "cpu" else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_no_rows_give_an_empty_result_and_zero_gradients(device):
    *given, ends = operands(device, torch.bfloat16, [0, 0, 0])
    result = project_groups(*(one.requires_grad_() for one in given), ends, None, False, False)
    assert result.shape == (0, 136)
    assert not any(gradient.any() for gradient in torch.autograd.grad(result.sum(), given))


@pytest.mark.gpu
def test_a_gpu_without_triton_loops_over_the_experts(monkeypatch):
    monkeypatch.setattr(grouped, "why_no_triton", lambda device: "no C compiler")
    test_the_product_is_rounded_once("biased", "fp16", "cuda")
    test_the_weight_gradient_is_added_or_overwrites_in_fp32(LOADS, True, "bf16", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "capability", "product"),
    [("bf16", 9, "_grouped_mm"), ("bf16", 8, "triton _multiply"), ("fp16", 9, "triton _multiply")],
)
def test_torchs_kernel_runs_only_where_it_does_not_loop(
    precision, capability, product, simulated, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    rows, weight, _, ends = operands("cuda", DTYPES[precision], [2, 0, 3], 8, 16)
    simulated.clear_counts()
    project_groups(
        rows.requires_grad_(), weight.requires_grad_(), None, ends, None, False, False
    ).sum().backward()
    assert simulated.launches[product] >= 1 and simulated.launches["triton _write_outers"] == 1
    assert product == "_grouped_mm" or not simulated.launches["_grouped_mm"]
    assert not simulated.syncs


@pytest.mark.parametrize("transposed", [False, True])
def test_second_derivatives(transposed):
    def penalised(function, *given):
        given = [one.requires_grad_() for one in given]
        first = torch.autograd.grad(function(*given).sin().sum(), given, create_graph=True)
        return dict(enumerate(torch.autograd.grad(sum(one.square().sum() for one in first), given)))

    def ours(rows, weight, bias):
        return project_groups(rows, weight.mT if transposed else weight, bias, ends, None, transposed, False)

    *given, ends = operands("cpu", torch.float32, inputs=4, outputs=3)
    expected = penalised(lambda *some: plain_groups(*some, LOADS), *map(exact, given))
    assert_close(penalised(ours, *given), expected, 1e-5)


def test_tf32_follows_torchs_setting():
    pytest.importorskip("triton")
    from maingrad.kernels.triton_grouped import _tiling

    assert _tiling(torch.float32, 8, 8, None)["PRECISION"] == "ieee"
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert _tiling(torch.float32, 8, 8, None)["PRECISION"] == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize("kernel", ["_multiply", "_write_outers"])
@pytest.mark.parametrize(
    "precision", ["bf16", *(pytest.param(one, marks=pytest.mark.slow) for one in ("fp16", "fp32"))]
)
@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_the_kernels_compile_for_an_h100(kernel, precision, tmp_path, monkeypatch):
    """With Qwen3-30B-A3B's shapes, specialised as a launch would be."""
    triton = pytest.importorskip("triton")
    from maingrad.kernels import triton_grouped

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if kernel == "_multiply":
        pointers, sizes = [precision] * 4, (None, 1536, 2048)
        constants = {
            "rows_k": 1,
            "matrices_k": 1,
            "EXPERTS": 128,
            "PADDED_EXPERTS": 128,
            "K": 2048,
            "BIASED": True,
        }
    else:
        pointers, sizes = ["fp32", precision, precision], (2048, 1536, None)
        constants = {"left_m": 1, "right_n": 1, "M": 2048}
    constants |= {"N": 1536} | triton_grouped._tiling(DTYPES[precision], *sizes)
    options = {key: constants.pop(key) for key in ("num_warps", "num_stages")}
    names = (function := getattr(triton_grouped, kernel)).arg_names
    signature = {name: "constexpr" if name in constants else "i32" for name in names}
    signature |= {name: f"*{kind}" for name, kind in zip(names, [*pointers, "i32"], strict=False)}
    aligned = [at for at, name in enumerate(names) if name not in (*constants, "overwrite")]
    source = triton.compiler.ASTSource(
        function, signature, constants, {(at,): [["tt.divisibility", 16]] for at in aligned}
    )
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 96 * 1024
    assert "cp.async" in compiled.asm["ptx"] and ("wgmma" in compiled.asm["ptx"]) == (precision != "fp32")


FORMS = {
    "gated": {},
    "transposed": {"is_transposed": True},
    "biased": {"has_bias": True},
    "interleaved": {"is_concatenated": False, "is_transposed": True, "has_bias": True},
    "ungated": {"has_gate": False},
    "post-norm": {"has_post_expert_norm": True},
}
EXPERTS, HIDDEN, INNER = 4, 16, 8


def lone_experts(form):
    """In transformers' common form. Its own forward is a plain loop, which `rounded` makes exact."""
    flags = FORMS[form]
    if not flags.keys() <= inspect.signature(use_experts_implementation).parameters.keys():
        pytest.skip(f"this transformers has no {form} experts")
    first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn, wide = F.relu, INNER * (1 + (first == "gate_up_proj"))
            for key, shape in ((first, (wide, HIDDEN)), ("down_proj", (HIDDEN, INNER))):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, key, nn.Parameter(few_bits(EXPERTS, *stored)))
                if flags.get("has_bias"):
                    setattr(self, f"{key}_bias", nn.Parameter(few_bits(EXPERTS, shape[0])))

        def _apply_gate(self, inner):
            gate, up = inner.chunk(2, -1) if self.is_concatenated else (inner[:, ::2], inner[:, 1::2])
            return self.rounded(self.act_fn(gate) * up)

        def _apply_post_expert_norm(self, rows, experts):
            return rows * (2**experts)[:, None]

        def rounded(self, tensor):
            return tensor

        def linear(self, key, rows, expert):
            weight = getattr(self, key)[expert]
            bias = getattr(self, f"{key}_bias")[expert] if self.has_bias else None
            return self.rounded(F.linear(rows, weight.t() if self.is_transposed else weight, bias))

        def forward(self, hidden, index, weights):
            total = torch.zeros_like(hidden)
            for expert in range(EXPERTS):
                tokens, slots = torch.where(index == expert)
                inner = self.linear(first, hidden[tokens], expert)
                inner = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
                rows = self.linear("down_proj", inner, expert)
                if flags.get("has_post_expert_norm"):
                    rows = self._apply_post_expert_norm(rows, index[tokens, slots])
                total = total.index_add(0, tokens, rows * weights[tokens, slots, None])
            return total

    return Experts(SimpleNamespace(_experts_implementation="eager"))


def few_bits(*shape):
    """Sums of their products are exact in FP32, so that every kernel rounds the same activation."""
    return torch.randint(-16, 17, shape) / 32


def in_float64(module, dtype):
    """A copy whose activations and their gradients are rounded where 16-bit ones are, and nothing else."""
    twin = copy.deepcopy(module).double()
    twin.rounded = lambda tensor: tensor.to(dtype).double()
    return twin


class Caller(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, hidden, index, weights):
        return self.experts(hidden, index, weights)


def weighted(output, labels):
    return (output.float() * labels).sum(), 1


def routed_batches(dtype, count):
    """Each token has two of the experts, and never the second one."""
    for _ in range(count):
        index = torch.tensor([0, 2, 3])[torch.rand(12, 3).argsort(1)[:, :2]]
        weights = 0.5 ** torch.randint(3, (12, 2))
        inputs = {"hidden": few_bits(12, HIDDEN).to(dtype), "index": index, "weights": weights.to(dtype)}
        yield inputs | {"labels": few_bits(12, HIDDEN)}


def lone_engine(model, device="cpu", **strategy):
    strategy = Strategy(**{"compile": False} | strategy)
    return Engine(model, torch.optim.SGD(model.parameters()), strategy, loss_fn=weighted, device=device)


def exact_gradients(twin, batches):
    for batch in batches:
        output = twin(batch["hidden"].double(), batch["index"], batch["weights"].double())
        output.backward(batch["labels"].double())
    return {f"experts.{name}": p.grad / len(batches) for name, p in twin.named_parameters()}


def assert_meets_the_lone_bound(form, device, count, **strategy):
    torch.manual_seed(0)
    dtype, experts = DTYPES[strategy["precision"]], lone_experts(form)
    batches = list(routed_batches(dtype, count))
    expected = exact_gradients(in_float64(experts, dtype), batches)
    engine = lone_engine(Caller(experts=experts), device, **strategy)
    engine.accumulate(batches)
    found = engine.full_gradients()
    assert_close(found, expected, 1e-6 if device == "cpu" else 1e-5)
    assert not any(gradient[1].any() for gradient in found.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_lone_experts_meet_the_lone_layers_bound(form, device):
    assert_meets_the_lone_bound(form, device, 64 if device == "cpu" else 4, precision="bf16")


@pytest.mark.parametrize(
    "strategy",
    [{"precision": "fp16"}, {"precision": "bf16", "amp_level": "O1"}],
    ids=str,
)
def test_lone_experts_meet_it_in_other_precisions(strategy):
    assert_meets_the_lone_bound("interleaved", "cpu", 64, **strategy)


def test_a_hook_on_an_experts_weight_sees_and_changes_its_gradient():
    torch.manual_seed(0)
    experts, batches = lone_experts("gated"), list(routed_batches(torch.bfloat16, 4))
    expected = exact_gradients(in_float64(experts, torch.bfloat16), batches)
    expected["experts.down_proj"] *= 3
    engine = lone_engine(Caller(experts=experts), precision="bf16")
    experts.down_proj.register_hook(lambda gradient: 3 * gradient)
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), expected, 1e-6)


def test_autograd_grad_returns_an_experts_gradient_and_accumulates_nothing():
    torch.manual_seed(0)
    experts, (batch,) = lone_experts("biased"), routed_batches(torch.float32, 1)
    expected = exact_gradients(in_float64(experts, torch.float64), [batch])
    engine = lone_engine(model := Caller(experts=experts), precision="fp32")
    labels = batch.pop("labels")
    found = torch.autograd.grad(weighted(model(**batch), labels)[0], list(model.parameters()))
    assert_close(dict(zip(expected, found, strict=True)), expected, 1e-5)
    assert not any(gradient.any() for gradient in engine.full_gradients().values())


class Scores(Caller):
    def __init__(self, family, logits):
        layer = moe(family).model().model.layers[0]
        layer = layer.mlp if hasattr(layer, "mlp") else layer.feed_forward
        router = layer.gate if hasattr(layer, "gate") else layer.router
        super().__init__(router=router, experts=layer.experts.requires_grad_(False))
        self.logits = logits

    def forward(self, hidden):
        return self.router(hidden)[self.logits]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("family", "logits"), [("mixtral", 0), ("gpt_oss", 0), ("deepseek_v3", 0), ("llama4_text", 1)]
)
def test_a_lone_router_meets_the_lone_layers_bound(family, logits, compiled, monkeypatch):
    """They call F.linear with the weight, with a bias too, with an FP32 copy, and as an nn.Linear."""
    stock = torch._dynamo.lookup_backend
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: stock("aot_eager"))
    model = Scores(family, logits)
    batches = [(torch.randn(32, 32).bfloat16(), torch.randn(32, 4).bfloat16()) for _ in range(64)]
    expected = sum(labels.double().t() @ hidden.double() for hidden, labels in batches) / 64
    engine = lone_engine(model, precision="bf16", compile=compiled, blocks=["router"])
    engine.accumulate(batches)
    assert model.router.weight.dtype == torch.bfloat16
    assert_close({"weight": engine.full_gradients()["router.weight"]}, {"weight": expected}, 1e-6)
