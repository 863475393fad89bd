"""verify passes right layouts, and catches each fault that is planted in the engine."""

import json
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
import zoo
from ranks import run_ranks
from runs import tiny_run
from torch import nn

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.cli import main
from maingrad.comm.group import Group, Work
from maingrad.kernels import linear
from maingrad.models import blueprint
from maingrad.optim.stepper import Stepper
from maingrad.parallel.executor import Executor

STEPS = [zoo.token_batches(step, lengths=(9, 5, 12, 7)) for step in range(2)]
tied = partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=2)


def failures(report):
    assert report.passed is bool(report) is str(report).endswith("PASSED")
    return {check.name for check in report.checks if not check.passed}


def dropped_micro_batch():
    """Its loss and its targets are still counted."""
    backward = Executor._backward

    def faulty(self, loss, action):
        scale = self._scale
        self._scale_value = self._stepper.scaler.scale
        self._scale = scale * (action.micro_batch != 1 or self._replicas == 1)
        backward(self, loss, action)
        self._scale = scale

    return patch.object(Executor, "_backward", faulty)


def reduction_in_16_bits():
    all_reduce = Group.all_reduce

    def faulty(self, tensor):
        if self.size == 1 or tensor.dtype != torch.float32 or tensor._base is None:
            return all_reduce(self, tensor)
        all_reduce(self, rounded := tensor.bfloat16()).wait()
        tensor.copy_(rounded)
        return Work()

    return patch("maingrad.state.bucket.Bucket._sum", lambda self, shard: faulty(self.peers.summing, shard))


def missing_tied_sum():
    plan_stages = blueprint.plan_stages

    def faulty(*arguments):
        stages, specs = plan_stages(*arguments)
        return stages, [type(spec)(**vars(spec) | {"sum_over": ("dp", "cp")}) for spec in specs]

    return patch.object(blueprint, "plan_stages", faulty)


def norm_counted_twice():
    """Every rank counts the whole of what it holds, and so the norms' weights count once for each."""

    def faulty(self):
        return sum(bucket.grad_shard.double().square().sum() for bucket in self._store.buckets) / dp(self)

    def dp(stepper):
        return min(bucket.peers.holders for bucket in stepper._store.buckets)

    return patch.object(Stepper, "_sum_of_squares", faulty)


def on_ranks(cases):
    found = []
    for strategy, fault, _ in cases:
        with fault() if fault else patch.dict({}):
            found.append(maingrad.verify(tied(), Strategy(**strategy), STEPS, device="cpu"))
    return found


def test_on_two_ranks_each_layout_passes_until_a_fault_is_planted():
    planted = [
        ({"precision": "fp32", "zero": 3}, dropped_micro_batch, "gradients"),
        ({"precision": "bf16", "zero": 1}, dropped_micro_batch, "gradients"),
        ({"precision": "bf16"}, reduction_in_16_bits, "gradients"),
        # Here activations round differently, which would hide it from the comparison of the gradients.
        ({"precision": "bf16", "cp": 2}, reduction_in_16_bits, "reduction"),
        ({"precision": "bf16", "pp": 2}, missing_tied_sum, "gradients"),
        ({"precision": "bf16", "tp": 2}, norm_counted_twice, "clipping norm"),
    ]
    cases = [(strategy, None, None) for strategy, _, _ in planted] + planted
    first, second = run_ranks(2, on_ranks, cases, timeout=600)
    assert [report.to_json() for report in first] == [report.to_json() for report in second]
    for (strategy, fault, caught_by), report in zip(cases, first, strict=True):
        assert caught_by in failures(report) if fault else not failures(report), f"{strategy}\n{report}"
        assert "model.embed_tokens.weight" in report.fused
        assert {"model.norm.weight", "model.layers.0.input_layernorm.weight"} <= set(report.through_autograd)
        assert sum("_proj" in name for name in report.fused) == 14
    gradients = next(check for check in first[-2].checks if check.name == "gradients")
    assert [name for name, error in gradients.errors.items() if error > 1e-6] == ["model.embed_tokens.weight"]


def test_a_kernel_that_is_wrong_on_every_layout_is_caught_by_plain_pytorch():
    add = linear.add_product
    with patch.object(linear, "add_product", lambda target, left, right: add(target, left * 1.125, right)):
        assert failures(maingrad.verify(tied(), Strategy(precision="bf16"), STEPS, device="cpu")) == {
            "one process"
        }


def test_a_wrong_update_is_caught():
    divisor = Stepper._divisor
    sgd = lambda model: torch.optim.SGD(model.parameters(), lr=0.1)  # noqa: E731
    with patch.object(Stepper, "_divisor", lambda *arguments: divisor(*arguments) * 1.01):
        report = maingrad.verify(tied(), Strategy(precision="fp32"), STEPS, optimizer=sgd, device="cpu")
    assert failures(report) == {"updated weights"}


def test_the_model_is_left_as_it_was_and_its_dropout_is_turned_off_in_the_copies():
    model = zoo.causal_lm("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, max_position_embeddings=12).eval()
    weights, config = {k: v.clone() for k, v in model.state_dict().items()}, dict(vars(model.config))
    report = maingrad.verify(model, Strategy(precision="bf16", amp_level="O1"), device="cpu")
    assert report and "Dropout was turned off" in str(report)
    assert vars(model.config) == config and not model.training and "forward" not in vars(model)
    assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())
    assert 1e-3 < max(report.bf16_accumulation.values()) < 2e-2 and 0 < report.bf16_lost_updates < 1


def test_any_module_with_its_own_loss_and_an_fp16_scale_that_overflows():
    model = nn.Sequential(zoo.mlp(), nn.BatchNorm1d(3))
    model[0][0].weight.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    strategy = Strategy(precision="fp16", initial_loss_scale=2.0**17)
    steps = [zoo.vector_batches(step, sizes=(8, 6)) for step in range(2)]
    report = maingrad.verify(model, strategy, steps, loss_fn=zoo.squared_error, device="cpu")
    assert report, str(report)
    assert "0.0.weight" not in report.fused + report.through_autograd


def test_a_bound_that_is_too_wide_to_show_anything_is_pointed_out():
    model, strategy = tied(), Strategy(precision="bf16")
    assert not maingrad.verify(model, strategy, STEPS[:1], device="cpu").notes
    for parameter in model.parameters():
        parameter.data *= 8
    assert "shows little" in maingrad.verify(model, strategy, STEPS[:1], device="cpu").notes[0]


class Noisy(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + torch.randn_like(inputs))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (zoo.mlp, {}, "pass batches="),
        (tied, {"batches": STEPS[0]}, "a list of steps"),
        (tied, {"batches": [[]]}, "one or more"),
        (tied, {"optimizer": torch.optim.SGD([torch.ones(1)])}, "must be a function"),
        (tied, {"batches": [[STEPS[0][0] | {"labels": torch.full((2, 9), -100)}]]}, "no target"),
        (partial(Noisy, 6, 3), {"batches": [zoo.vector_batches(0)], "loss_fn": zoo.squared_error}, "random"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(MaingradError, match=message):
        maingrad.verify(model(), device="cpu", **arguments)


def test_command_with_a_cut_down_pretrained_model_lora_and_the_users_data(tmp_path, capsys):
    given = tiny_run(tmp_path, "qwen3", head_dim=8, num_hidden_layers=3)
    flags = ["verify", "--model", given.model_name_or_path, "--device", "cpu", "--steps", "2", "--json"]
    data = ["--data", given.data[0], "--data_cache_dir", given.data_cache_dir]
    assert main([*flags, *data, "--layers", "2", "--lora_rank", "2", "--precision", "bf16"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and "pretrained, cut down to 2" in report["summary"]["model"]
    assert len(report["fused"]) == 2 * 7 * 2 and all("lora" in name for name in report["fused"])

    with patch.object(Stepper, "_sum_of_squares", lambda _: torch.tensor(torch.nan).double()):
        assert main([*flags, "--precision", "fp32"]) == 1
    checks = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["checks"]
    assert {"clipping norm": None}.items() <= {
        c["name"]: c["error"] for c in checks if not c["passed"]
    }.items()

    for more, message in [
        (["--layers", "4"], "num_hidden_layers=3"),
        (["--layers", "0"], "at least 1"),
        (["--max_length", "33"], "context of 32"),
        (["--tp", "2"], "multiple of 2"),
        (["--tokenizer", "other"], "needs --data"),
    ]:
        assert main([*flags, *more]) == 2
        assert message in capsys.readouterr().err


def test_a_failed_check_on_launched_ranks_is_status_1_and_no_crash(tmp_path):
    # At this rate the second step's activations overflow in fp16 at any loss scale, though not in fp32.
    flags = "--nproc 2 --device cpu --precision fp16 --layers 1 --max_length 8 --steps 2 --learning_rate 100"
    command = [sys.executable, "-m", "maingrad", "verify", *flags.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False), done.stderr
    assert "error" not in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_a_gpu(precision):
    report = maingrad.verify(tied(), Strategy(precision=precision, recompute=True), device="cuda")
    assert report, str(report)
