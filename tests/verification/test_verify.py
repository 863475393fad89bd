"""verify passes right layouts, and catches each fault that is planted in the engine."""

import json
import re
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
from maingrad.optim.stepper import Stepper
from maingrad.runtime import engine_plan
from maingrad.runtime.executor import Executor
from maingrad.verification.plain import Plain
from maingrad.verification.watched import Watched

STEPS = [zoo.token_batches(step, lengths=(9, 5, 12, 7)) for step in range(2)]
tied = partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=2)


def ill_conditioned():
    """Its attention is so sharp that plain fp32 is about 1e-4 from float64."""
    model = tied()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 16
        layer.self_attn.k_proj.weight.data *= 16
    return model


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
    plan_stages = engine_plan.plan_stages

    def faulty(*arguments):
        stages, specs = plan_stages(*arguments)
        return stages, [type(spec)(**vars(spec) | {"sum_over": ("dp", "cp")}) for spec in specs]

    return patch.object(engine_plan, "plan_stages", faulty)


def norm_counted_twice():
    """Every rank counts the whole of what it holds, and so the norms' weights count once for each."""

    def faulty(self):
        return sum(bucket.grad_shard.double().square().sum() for bucket in self._store.buckets) / dp(self)

    def dp(stepper):
        return min(bucket.peers.holders for bucket in stepper._store.buckets)

    return patch.object(Stepper, "_sum_of_squares", faulty)


def on_ranks(cases, model=tied):
    found = []
    for strategy, fault, _ in cases:
        with fault() if fault else patch.dict({}):
            found.append(maingrad.verify(model(), Strategy(**strategy), STEPS, device="cpu"))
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
        assert "float64" not in str(report)
        assert "model.embed_tokens.weight" in report.fused
        assert {"model.norm.weight", "model.layers.0.input_layernorm.weight"} <= set(report.through_autograd)
        assert sum("_proj" in name for name in report.fused) == 14
    gradients = next(check for check in first[-2].checks if check.name == "gradients")
    assert [name for name, error in gradients.errors.items() if error > 1e-6] == ["model.embed_tokens.weight"]


def test_where_fp32_cannot_reach_its_bound_float64_passes_a_sound_layout_and_no_fault():
    cases = [
        ({"precision": "fp32", "tp": 2}, None, None),
        ({"precision": "fp32", "zero": 3}, dropped_micro_batch, "gradients, float64"),
        ({"precision": "fp32"}, reduction_in_16_bits, "gradients, float64"),
        ({"precision": "fp32", "pp": 2}, missing_tied_sum, "gradients, float64"),
        ({"precision": "fp32", "tp": 2}, norm_counted_twice, "clipping norm"),
    ]
    reports, _ = run_ranks(2, on_ranks, cases, ill_conditioned, timeout=600)
    for (strategy, fault, caught_by), report in zip(cases, reports, strict=True):
        assert caught_by in failures(report) if fault else not failures(report), f"{strategy}\n{report}"
        assert report.notes[0].startswith("The float64 yardstick was used"), f"{strategy}\n{report}"
    checks = {check.name: check for check in reports[0].checks}
    yardstick = checks["gradients, float64"]
    assert checks["gradients"].bound == 1e-5 < yardstick.bound < 1e-3
    assert f"{yardstick.bound / 3:.1e}, and this layout by {yardstick.error:.1e}" in reports[0].notes[0]


def test_a_small_fault_keeps_the_fp32_bound_wherever_fp32_can_reach_it():
    def off_by_5e_5(model, name):
        observe = Watched.observe

        def faulty(*arguments, **keywords):
            seen = observe(*arguments, **keywords)
            seen.sums[name] *= 1 + 5e-5
            return seen

        with patch.object(Watched, "observe", faulty):
            return maingrad.verify(model, Strategy(precision="fp32"), STEPS[:1], device="cpu")

    report = off_by_5e_5(tied(), "model.layers.0.self_attn.q_proj.weight")
    assert failures(report) == {"gradients"} and not report.notes
    # This tensor is well conditioned, though the model's worst would allow more than its error.
    assert "gradients" in failures(off_by_5e_5(ill_conditioned(), "model.norm.weight"))
    with patch.object(Plain, "in_float64", side_effect=RuntimeError("no such kernel")):
        report = off_by_5e_5(tied(), "model.norm.weight")
    assert "gradients" in failures(report) and report.notes[0].endswith("float64: no such kernel")


@pytest.mark.parametrize(("family", "attention"), [("llama", "eager"), ("mixtral", "sdpa")])
def test_the_float64_reference_never_rounds_to_fp32(family, attention):
    """Rounding to FP32 on the way puts a difference quotient with this step off by several percent."""
    plain = Plain(zoo.causal_lm(family, attn=attention, num_hidden_layers=1), None).in_float64()
    gradients = plain.run(STEPS[0][:1]).gradients
    weights = {name: value.clone() for name, value in plain.weights().items()}
    losses = []
    for step in (1e-7, -1e-7):
        plain.load({name: value + step * gradients[name] for name, value in weights.items()})
        losses.append(plain.run(STEPS[0][:1]).loss)
    slope = sum(float(gradient.square().sum()) for gradient in gradients.values())
    assert (losses[0] - losses[1]) / 2e-7 == pytest.approx(slope, rel=1e-7)


DBRX = {
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2, "moe_loss_weight": 0.1},
    "d_model": 32,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("jetmoe", {"kv_channels": 8, "num_local_experts": 4, "aux_loss_coef": 0.1}), ("dbrx", DBRX)],
)
def test_the_reference_adds_the_balancing_loss_that_transformers_does(family, settings):
    model, batch = zoo.causal_lm(family, num_hidden_layers=1, **settings), STEPS[0][0]
    report = maingrad.verify(model, Strategy(precision="fp32"), [[batch]], device="cpu")
    assert report, str(report)
    if "router_logits" not in model.base_model._can_record_outputs:
        pytest.skip(f"this transformers has no balancing loss for {family}")
    own = model(**batch, output_router_logits=True, use_cache=False)
    assert own.aux_loss > 1
    assert Plain(model, None).run([batch]).loss == pytest.approx(own.loss.item(), rel=1e-6)


def test_a_mixture_of_experts_that_was_cut_down_to_its_dense_layers():
    model = zoo.causal_lm("qwen3_moe", mlp_only_layers=[0, 1, 2], router_aux_loss_coef=0.1)
    assert maingrad.verify(model, Strategy(precision="fp32"), [STEPS[0][:1]], device="cpu")


def wrong_by(factor, add=linear.add_product):
    """Plants a fault in the weight-gradient GEMM."""
    return patch.object(
        linear, "add_product", lambda to, left, right, **how: add(to, left * factor, right, **how)
    )


def test_a_kernel_that_is_wrong_on_every_layout_is_caught_by_plain_pytorch():
    with wrong_by(1.125):
        assert failures(maingrad.verify(tied(), Strategy(precision="bf16"), STEPS, device="cpu")) == {
            "one process"
        }


def test_only_a_narrow_miss_of_a_noisy_bound_asks_for_another_run():
    def report(factor):
        with wrong_by(factor):
            return maingrad.verify(tied(), Strategy(precision="bf16"), STEPS[:1], device="cpu")

    (bound,) = (check.bound for check in report(1).checks if check.name == "one process")
    narrow, wide = report(1 + 1.2 * bound), report(1 + 4 * bound)
    assert not narrow and "another seed" in str(narrow)
    assert not wide and "another seed" not in str(wide)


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


def test_the_report_says_when_16_bits_sent_a_token_to_another_expert_and_only_then():
    def report(gap):
        """Only the last two experts compete, for the second place. With a tiny gap, bf16 has them tied."""
        model = zoo.causal_lm("mixtral", num_hidden_layers=1, num_local_experts=3)
        model.model.embed_tokens.weight.data[:, 0] = 1
        router = model.model.layers[0].mlp.gate.weight.data.zero_()
        router[:, 0] = torch.tensor([1, 0.5, 0.5 + gap])
        return maingrad.verify(model, Strategy(precision="bf16"), STEPS[:1], device="cpu")

    # Whichever expert wins a tie, one of the two signs has the other win in fp32.
    notes = [note for gap in (1e-5, -1e-5) for note in report(gap).notes if "expert" in note]
    assert (
        len(notes) == 1 and "sent 66 token(s) of a layer to other experts, and plain bf16 sent 66" in notes[0]
    )
    with wrong_by(1.5):
        faulty = report(0.25)
    assert failures(faulty) == {"one process"} and "expert" not in " ".join(faulty.notes)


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

    assert main([*flags, "--layers", "1", "--learning_rate", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["notes"][0].startswith("No weight moved")
    with patch.object(Plain, "run", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)):
        assert main(flags) == 2
    assert re.search("ran out of memory.*--layers", capsys.readouterr().err)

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
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_a_gpu(precision):
    report = maingrad.verify(tied(), Strategy(precision=precision, recompute=True), device="cuda")
    assert report, str(report)
