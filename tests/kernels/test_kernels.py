"""Each kernel against float64, by torch, by Triton's interpreter and on a GPU."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import zoo
from reference import Case, assert_close, check, plain_divergence
from torch import nn
from transformers.pytorch_utils import Conv1D

from maingrad import Engine, Strategy
from maingrad.comm.group import Group
from maingrad.kernels import cross_entropy
from maingrad.kernels.adamw import AdamRange, AdamSettings, adamw
from maingrad.kernels.cross_entropy import head_log_probs, head_loss
from maingrad.kernels.divergence import divergence
from maingrad.kernels.exact import add_in_order
from maingrad.kernels.head import Head, Transform, head_sum
from maingrad.kernels.masters import Remainder
from maingrad.kernels.scores import SCORES, head_scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYERS = {
    "linear": lambda: nn.Linear(24, 40),
    "conv1d": lambda: Conv1D(40, 24),
    "embedding": lambda: nn.Embedding(9, 40, 3),
}


def weighted(output, labels):
    return (output.float() * labels).sum(), 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("precision", "level"), [("bf16", "O2"), ("fp16", "O2"), ("bf16", "O1")])
def test_a_lone_layer_against_float64_products(layer, precision, level, device):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    model, exact = LAYERS[layer](), LAYERS[layer]().double()
    batches = []
    for _ in range(64):
        inputs = torch.randint(9, (32,)) if layer == "embedding" else torch.randn(32, 24).to(dtype)
        batches.append((inputs, torch.randn(32, 40).to(dtype)))
        exact(inputs if layer == "embedding" else inputs.double()).backward(batches[-1][1].double() / 64)
    strategy = Strategy(precision=precision, amp_level=level, compile=False)
    engine = Engine(model, torch.optim.SGD(model.parameters()), strategy, loss_fn=weighted, device=device)
    engine.accumulate(batches)
    expected = {name: parameter.grad for name, parameter in exact.named_parameters()}
    assert_close(engine.full_gradients(), expected, 1e-6 if device == "cpu" else 1e-5)


def _cross_entropy(device):
    torch.manual_seed(0)
    for vocabulary, rows in ((101, 300), (8200, 3)):  # several chunks of tokens; several blocks of a row
        for transform in (Transform(), Transform(0.25), Transform(0.5, 3.0)):
            rows = min(rows, 20) if "TRITON_INTERPRET" in os.environ else rows
            shapes = {"hidden": (rows, 8), "weight": (vocabulary, 8), "bias": (vocabulary,)}
            given = {
                name: torch.randn(shape, device=device, requires_grad=True) for name, shape in shapes.items()
            }
            targets = torch.randint(vocabulary, (rows,), device=device).index_fill(
                0, torch.tensor(1, device=device), -100
            )
            total = torch.zeros((), dtype=torch.float64, device=device)
            head = Head(given["weight"], given["bias"], None, vocabulary, emulate=False, group=Group())
            (3 * head_loss(given["hidden"], head, transform, targets, total)).backward()

            wide = {name: value.detach().double().requires_grad_() for name, value in given.items()}
            logits = F.linear(*wide.values()) * transform.scale
            loss = F.cross_entropy(logits.tanh() * 3 if transform.cap else logits, targets, reduction="sum")
            (3 * loss).backward()
            assert total.item() == pytest.approx(loss.item(), rel=1e-6)
            assert_close(
                *({name: value.grad for name, value in side.items()} for side in (given, wide)), 1e-5
            )


def _against_float64(device, ours, plain, bound=1e-6):
    """`ours(hidden, head, transform, teacher)` and `plain(logits, teacher)` give values to add up."""
    torch.manual_seed(0)
    for vocabulary, rows in ((101, 300), (2100, 3)):
        for transform in (Transform(0.25), Transform(0.5, 3.0)):
            rows = min(rows, 4) if "TRITON_INTERPRET" in os.environ else rows
            shapes = {"hidden": (rows, 8), "weight": (vocabulary, 8), "bias": (vocabulary,)}
            given = {
                key: torch.randn(shape, device=device, requires_grad=True) for key, shape in shapes.items()
            }
            teacher = torch.randn(rows, vocabulary, device=device)
            head = Head(given["weight"], given["bias"], None, vocabulary, emulate=False, group=Group())
            found = ours(given["hidden"], head, transform, teacher)
            wide = {name: value.detach().double().requires_grad_() for name, value in given.items()}
            logits = F.linear(*wide.values()) * transform.scale
            expected = plain(logits.tanh() * 3 if transform.cap else logits, teacher.double())
            gradients = ({name: value.grad for name, value in side.items()} for side in (given, wide))
            assert_close(*({"value": value.detach()} for value in (found, expected)), bound)
            assert_close(*gradients, 1e-5)


def _log_probs(device):
    def weighed(values, teacher):
        (values * teacher[:, 0]).sum().backward()
        return values

    def targets(teacher):
        return teacher.argmax(1).masked_fill(torch.arange(len(teacher), device=device) == 1, -100)

    _against_float64(
        device,
        lambda hidden, head, how, teacher: weighed(
            head_log_probs(hidden, head, how, targets(teacher)), teacher
        ),
        lambda logits, teacher: weighed(
            -F.cross_entropy(logits, targets(teacher), reduction="none"), teacher
        ),
    )


def _scores(device):
    torch.manual_seed(0)
    for transform in (Transform(0.7), Transform(0.5, 3.0)):
        hidden, weight, bias = torch.randn(12, 16), torch.randn(43, 16), torch.randn(43)
        weight[9], bias[9], hidden[:2] = weight[4], bias[4], weight[4]  # the highest logit twice
        targets = torch.cat(
            [torch.tensor([4, 9]), (hidden[2:6] @ weight.t() + bias).argmax(1), torch.arange(6)]
        )
        factors = torch.randn(2, 12)

        exact = [one.double().requires_grad_() for one in (hidden, weight, bias)]
        logits = transform.scale * torch.nn.functional.linear(*exact)
        logits = logits if transform.cap is None else transform.cap * logits.tanh()
        logs = logits.log_softmax(1)
        expected = [
            logs[range(12), targets],
            -(logs.exp() * logs).sum(1),
            (2 * logs).logsumexp(1),
            logits.mean(1),
        ]
        (torch.stack(expected[:2]) * factors).sum().backward()
        top = logits.argmax(1) == targets
        top[:2] = torch.tensor([True, False])

        ours = [one.to(device).requires_grad_() for one in (hidden, weight, bias)]
        head = Head(*ours[1:], None, 43, False, Group())
        found = [*head_scores(ours[0], head, transform, targets.to(device), SCORES).values()]
        (torch.stack(found[:2]) * factors.to(device)).sum().backward()
        pairs = zip(
            [*found, *(one.grad for one in ours)], [*expected, top, *(one.grad for one in exact)], strict=True
        )
        for got, wanted in pairs:
            torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=1e-4, atol=2e-5)


def _divergence(device):
    def ours(hidden, head, transform, teacher):
        def summand(rows, logits, upstream):
            both, factor = (logits, teacher[rows]), upstream * logits.new_ones(len(logits))
            return divergence(both, (transform, Transform(2.0, 1.5)), beta, Group(), factor)

        total = torch.zeros((), dtype=torch.float64, device=device)
        (3 * head_sum(hidden, head, summand, total)).backward()
        return total

    def plain(logits, teacher):
        loss = plain_divergence(logits, 1.5 * (2 * teacher).tanh(), beta).sum()
        (3 * loss).backward()
        return loss

    for beta in (0.0, 0.3, 1.0):  # noqa: B007
        _against_float64(device, ours, plain, 1e-5)  # its terms cancel


def _adamw(device):
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16):
        master = torch.randn(2112, device=device)
        exact = nn.Parameter(master.double())
        optimizer = torch.optim.AdamW([exact], lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
        tensors = AdamRange(master, *(torch.zeros_like(master) for _ in range(3)), master.to(dtype))
        for step in (1, 2, 3):
            settings = AdamSettings(0.01, 0.8, 0.9, 1e-3, 0.1, step)
            exact.grad = tensors.grad.normal_().double() / 7
            tensors.weight[5] = exact.data[5] = step  # the user's edit of a 16-bit weight
            before = [tensor.clone() for tensor in tensors]
            adamw(tensors, settings, master.new_tensor(math.nan))
            assert all(map(torch.equal, tensors, before))
            adamw(tensors, settings, master.new_tensor(7))
            optimizer.step()
            assert_close({"master": master}, {"master": exact.detach()}, 1e-6)
            assert torch.equal(tensors.weight, master.to(dtype))


def _compact_adamw(device):
    """Against the same kernel on whole masters, bit for bit. A rate of 0 lets the ties stay."""
    torch.manual_seed(0)
    master = torch.randn(2112, device=device)
    master.view(torch.int16)[:600:2] = -0x8000
    whole = AdamRange(master, *(torch.zeros_like(master) for _ in range(3)), master.bfloat16())
    compact = AdamRange(Remainder.zeros(2112, device), *(tensor.clone() for tensor in whole[1:]))
    compact.master.split(master, compact.weight)
    for step, rate, divisor in ((1, 0.0, 7), (2, 0.01, math.nan), (2, 0.01, 7), (3, 1e-5, 7)):
        compact.grad.copy_(whole.grad.normal_())
        for tensors in (whole, compact):
            adamw(tensors, AdamSettings(rate, 0.8, 0.9, 1e-3, 0.1, step), master.new_tensor(divisor))
        assert torch.equal(compact.master.join(compact.weight), master)
        assert all(map(torch.equal, whole[1:], compact[1:]))
    edited = compact.weight.normal_().index_fill_(0, torch.arange(500, device=device), 0).clone()
    adamw(compact, AdamSettings(0.0, 0.8, 0.9, 1e-3, 0.1, 4), master.new_tensor(1))
    assert torch.equal(compact.weight, edited) and not compact.master.low[:500].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [0, 1, 1500])
def test_terms_are_added_from_first_to_last(count, device):
    terms = torch.randn(8, count, generator=torch.Generator().manual_seed(0))
    total = terms[0].to(device, copy=True)
    add_in_order(total, terms[1:].to(device))
    assert torch.equal(total.cpu(), sum(terms)) and (
        count < 2 or not torch.equal(sum(terms), sum(terms.flip(0)))
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", [_cross_entropy, _log_probs, _scores, _divergence, _adamw, _compact_adamw])
def test_kernel_against_float64(kernel, device):
    kernel(device)


def interpreted():
    from maingrad.kernels import triton_cross_entropy

    assert cross_entropy._kernels(torch.ones(1))[0] is triton_cross_entropy.statistics
    _cross_entropy("cpu")
    _log_probs("cpu")
    _scores("cpu")
    _divergence("cpu")
    _adamw("cpu")
    _compact_adamw("cpu")
    check(1, Case(batches=lambda step: zoo.token_batches(step, lengths=(5, 3))))


def test_triton_kernels_under_the_interpreter():
    pytest.importorskip("triton")
    # Triton reads the variable when it is first imported.
    program = [sys.executable, "-c", f"import {__name__} as tests; tests.interpreted()"]
    subprocess.run(
        program,
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )


def test_triton_kernels_compile_for_an_h100(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from maingrad.kernels import triton_adamw, triton_cross_entropy, triton_divergence, triton_fold

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    row = {"WIDTH": 50257, "STRIDE": 50264, "CAPPED": True, "BLOCK": 8192}
    pair = {"WIDTH": 50257, "STRIDE": 50264, "TEACHER_STRIDE": 50257, "CAPPED": True, "TEACHER_CAPPED": False}
    both = "*bf16 *bf16 *fp32 *fp32 *fp32 i32" + " fp32" * 6
    adam = " *fp32" * 3 + " *bf16 *fp32 i32" + " fp32" * 7
    for kernel, types, constants in [
        (triton_adamw._adamw, "*fp32 *fp32" + adam, {"HAS_WEIGHT": True, "COMPACT": False, "BLOCK": 2048}),
        (triton_adamw._adamw, "*i16 *u8" + adam, {"HAS_WEIGHT": True, "COMPACT": True, "BLOCK": 2048}),
        (triton_fold._add_in_order, "*fp32 *fp32 i32 i32", {"BLOCK": 1024}),
        (triton_cross_entropy._statistics, "*bf16 *i64 *fp32 i32 fp32 fp32", row),
        (triton_cross_entropy._differentiate, "*bf16 *i64 *fp32 *fp32 fp32 fp32", row),
        (triton_cross_entropy._moments, "*bf16 *i64 *fp32 *fp32 *fp32 i32 fp32 fp32", row),
        (triton_divergence._divergence, both, pair | {"END": -1, "GRADIENT": False, "BLOCK": 2048}),
        (triton_divergence._divergence, both, pair | {"END": 0, "GRADIENT": True, "BLOCK": 2048}),
    ]:
        signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        assert triton.compile(source, target, {"num_warps": 8}).asm["cubin"]
