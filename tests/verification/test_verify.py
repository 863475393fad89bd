"""verify passes right layouts, and catches each fault that is planted in the engine."""

import dataclasses
import os
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import families
import pytest
import torch
import zoo
from ranks import run_ranks
from reference import assert_close
from torch import nn

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.comm.group import Group, Work
from maingrad.kernels import linear
from maingrad.optim.stepper import Stepper
from maingrad.parallel.expert.dispatch import _AllToAll
from maingrad.plan.mesh import Mesh
from maingrad.runtime.model_runner import ModelRunner
from maingrad.verification.plain import Plain
from maingrad.verification.watched import ObservedEngine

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
    backward = ModelRunner._backward

    def faulty(self, loss, action):
        scale = self._scale
        self._scale = scale * (action.micro_batch != 1 or self.executor.replica[1] == 1)
        backward(self, loss, action)
        self._scale = scale

    return patch.object(ModelRunner, "_backward", faulty)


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
    with_ranks = Mesh.with_ranks

    def faulty(mesh, specs, shards):
        def without_later_stages(spec):
            later = frozenset(rank for rank in range(mesh.size) if mesh.place(rank).pp)
            return dataclasses.replace(spec, ranks=dataclasses.replace(spec.ranks, repeating=later))

        placed = with_ranks(mesh, specs, shards)
        return [without_later_stages(spec) if len(mesh.stages(spec)) > 1 else spec for spec in placed]

    return patch.object(Mesh, "with_ranks", faulty)


def norm_counted_twice():
    """Every rank counts the whole of what it holds, and so the norms' weights count once for each."""

    def faulty(self):
        return sum(bucket.grad_shard.double().square().sum() for bucket in self.store.buckets) / dp(self)

    def dp(stepper):
        return min(bucket.peers.holders for bucket in stepper.store.buckets)

    return patch.object(Stepper, "_sum_of_squares", faulty)


def evaluation_of_one_replica():
    evaluate = ModelRunner.evaluate

    def faulty(self, batches, sums):
        evaluate(self, batches, sums)
        if self.executor.replica[0]:
            sums.clear()

    return patch.object(ModelRunner, "evaluate", faulty)


def evaluation_with_the_weights_before_the_update():
    """Under ZeRO, as if it did not wait for the other rank's shard."""
    observe, evaluate, old = ObservedEngine.observe, ObservedEngine.evaluate, {}

    def remembering(self, *arguments, **keywords):
        old.setdefault(id(self), self.model.model.layers[0].mlp.down_proj.weight.detach().clone())
        return observe(self, *arguments, **keywords)

    def faulty(self, batches):
        layer = self.model.model.layers[0].mlp.down_proj
        with layer.register_forward_hook(lambda _, inputs, __: inputs[0] @ old[id(self)].T):
            return evaluate(self, batches)

    return patch.multiple(ObservedEngine, observe=remembering, evaluate=faulty)


def wrappers_lost_in(mode):
    """Once the model is put in this mode, its MLPs' last layers no longer sum over the tp ranks."""
    train = nn.Module.train

    def faulty(self, training=True):
        if training == mode and hasattr(self, "down_proj") and "forward" in vars(self.down_proj):
            unwrapped = partial(nn.Linear.forward, self.down_proj)
            self.down_proj.register_forward_hook(lambda _, inputs, __: unwrapped(*inputs))
        return train(self, training)

    return patch.object(nn.Module, "train", faulty)


def wrappers_lost_in_train():
    return wrappers_lost_in(True)


def wrappers_lost_in_eval():
    return wrappers_lost_in(False)


def evaluation_that_spoils_the_next_step():
    evaluate = ModelRunner.evaluate

    def faulty(self, batches, sums):
        evaluate(self, batches, sums)
        self._stepper.sums.add(sums.loss.clone(), 0)

    return patch.object(ModelRunner, "evaluate", faulty)


def loss_off_by_a_percent():
    """Only the reported value, in training and in evaluation: the gradients are right."""
    observe, evaluate = ObservedEngine.observe, ObservedEngine.evaluate

    def off(result):
        return dataclasses.replace(result, loss=1.01 * result.loss)

    def faulty(*arguments, **keywords):
        seen = observe(*arguments, **keywords)
        return dataclasses.replace(seen, result=off(seen.result))

    return patch.multiple(ObservedEngine, observe=faulty, evaluate=lambda *given: off(evaluate(*given)))


def dropped_token():
    """The last that a rank sends to the experts arrives as zeros."""
    start = _AllToAll.start

    def faulty(self, tokens, *routing):
        kept = torch.arange(len(tokens)) < len(tokens) - len(routing)
        return start(self, tokens * kept[:, None], *routing)

    return patch.object(_AllToAll, "start", faulty)


def routing_gradient_that_does_not_return():
    launch = _AllToAll.launch

    def faulty(self, tensors, *, back):
        return launch(self, [tensors[0], *(one * (not back) for one in tensors[1:])], back=back)

    return patch.object(_AllToAll, "launch", faulty)


def different_experts_summed():
    """As if the ranks held copies of the same ones."""
    with_ranks = Mesh.with_ranks

    def faulty(mesh, specs, shards):
        placed = with_ranks(mesh, specs, shards)
        return [dataclasses.replace(spec, ranks=placed[0].ranks) for spec in placed]

    return patch.object(Mesh, "with_ranks", faulty)


experts = partial(zoo.causal_lm, "mixtral", num_hidden_layers=2)

# Each case is a model, a layout, a fault or None, and the check that must catch it.
PLANTED = [
    (tied, {"precision": "fp32", "zero": 3}, dropped_micro_batch, "gradients"),
    (tied, {"precision": "bf16", "zero": 1}, dropped_micro_batch, "gradients"),
    (tied, {"precision": "bf16"}, reduction_in_16_bits, "gradients"),
    # Here activations round differently, which would hide it from the comparison of the gradients.
    (tied, {"precision": "bf16", "cp": 2}, reduction_in_16_bits, "reduction"),
    (tied, {"precision": "bf16", "pp": 2}, missing_tied_sum, "gradients"),
    (tied, {"precision": "bf16", "tp": 2}, norm_counted_twice, "clipping norm"),
]
SOUND = [(tied, strategy, None, None) for _, strategy, _, _ in PLANTED]
PLANTED += [
    (tied, {"precision": "fp32"}, evaluation_of_one_replica, "evaluation"),
    (tied, {"precision": "fp32", "zero": 1}, evaluation_with_the_weights_before_the_update, "evaluation"),
    (tied, {"precision": "fp32"}, evaluation_that_spoils_the_next_step, "loss"),
    (tied, {"precision": "bf16", "tp": 2}, wrappers_lost_in_train, "gradients"),
    (tied, {"precision": "bf16", "tp": 2}, wrappers_lost_in_eval, "gradients"),
    (experts, {"precision": "bf16", "tp": 2}, loss_off_by_a_percent, "loss"),
    (experts, {"precision": "fp32", "ep": 2}, different_experts_summed, "gradients"),
    (experts, {"precision": "bf16", "ep": 2}, different_experts_summed, "gradients"),
    (experts, {"precision": "fp32", "ep": 2}, dropped_token, "loss"),
    (experts, {"precision": "bf16", "ep": 2}, routing_gradient_that_does_not_return, "gradients"),
]
ILL_CONDITIONED = [
    (ill_conditioned, {"precision": "fp32", "tp": 2}, None, None),
    (ill_conditioned, {"precision": "fp32", "zero": 3}, dropped_micro_batch, "gradients, float64"),
    (ill_conditioned, {"precision": "fp32"}, reduction_in_16_bits, "gradients, float64"),
    (ill_conditioned, {"precision": "fp32", "pp": 2}, missing_tied_sum, "gradients, float64"),
    (ill_conditioned, {"precision": "fp32", "tp": 2}, norm_counted_twice, "clipping norm"),
]
CASES = SOUND + PLANTED + ILL_CONDITIONED
on_two_ranks = pytest.mark.xdist_group("verify on two ranks")


def case_id(case):
    _, strategy, fault, _ = case
    return "-".join(
        [*(f"{key}={value}" for key, value in strategy.items()), fault.__name__ if fault else "sound"]
    )


def verify_each():
    found = []
    for model, strategy, fault, _ in CASES:
        with (fault or nullcontext)():
            found.append(maingrad.verify(model(), Strategy(**strategy), STEPS, device="cpu"))
    return found


@pytest.fixture(scope="module")
def report_of():
    by_rank = run_ranks(2, verify_each, timeout=900)

    def report(case):
        first, second = (reports[CASES.index(case)] for reports in by_rank)
        assert first.to_json() == second.to_json()
        return first

    return report


@on_two_ranks
@pytest.mark.parametrize("case", SOUND, ids=case_id)
def test_a_sound_layout_passes_and_names_its_gradient_paths(report_of, case):
    report = report_of(case)
    assert not failures(report) and "float64" not in str(report), str(report)
    assert "model.embed_tokens.weight" in report.fused
    assert {"model.norm.weight", "model.layers.0.input_layernorm.weight"} <= set(report.through_autograd)
    assert sum("_proj" in name for name in report.fused) == 14


@on_two_ranks
@pytest.mark.parametrize("case", PLANTED, ids=case_id)
def test_a_planted_fault_is_caught(report_of, case):
    report = report_of(case)
    assert case[3] in failures(report) and "float64" not in str(report), str(report)


@on_two_ranks
def test_a_missing_sum_of_tied_gradients_is_traced_to_that_weight(report_of):
    report = report_of(next(case for case in PLANTED if case[2] is missing_tied_sum))
    gradients = next(check for check in report.checks if check.name == "gradients")
    assert [name for name, error in gradients.errors.items() if error > 1e-6] == ["model.embed_tokens.weight"]


@on_two_ranks
def test_where_fp32_cannot_reach_its_bound_float64_passes_a_sound_layout(report_of):
    report = report_of(ILL_CONDITIONED[0])
    assert not failures(report) and report.notes[0].startswith("The float64 yardstick was used"), str(report)
    checks = {check.name: check for check in report.checks}
    in_float64 = checks["gradients, float64"]
    assert checks["gradients"].bound == 1e-5 < in_float64.bound < 1e-3
    assert f"{in_float64.bound / 3:.1e}, and this layout by {in_float64.error:.1e}" in report.notes[0]


@on_two_ranks
@pytest.mark.parametrize("case", ILL_CONDITIONED[1:], ids=case_id)
def test_where_fp32_cannot_reach_its_bound_float64_still_catches_a_fault(report_of, case):
    report = report_of(case)
    assert case[3] in failures(report), str(report)
    assert report.notes[0].startswith("The float64 yardstick was used"), str(report)


def off_by_5e_5(model, name):
    observe = ObservedEngine.observe

    def faulty(*arguments, **keywords):
        seen = observe(*arguments, **keywords)
        seen.sums[name] *= 1 + 5e-5
        return seen

    with patch.object(ObservedEngine, "observe", faulty):
        return maingrad.verify(model, Strategy(precision="fp32"), STEPS[:1], device="cpu")


def test_a_small_fault_misses_the_fp32_bound():
    report = off_by_5e_5(tied(), "model.layers.0.self_attn.q_proj.weight")
    assert failures(report) == {"gradients"} and not report.notes


def test_a_well_conditioned_tensor_keeps_the_fp32_bound_in_an_ill_conditioned_model():
    assert "gradients" in failures(off_by_5e_5(ill_conditioned(), "model.norm.weight"))


def test_a_model_that_does_not_run_in_float64_keeps_the_fp32_bound():
    with patch.object(Plain, "in_float64", side_effect=RuntimeError("no such kernel")):
        report = off_by_5e_5(tied(), "model.norm.weight")
    assert "gradients" in failures(report) and report.notes[0].endswith("float64: no such kernel")


@pytest.mark.parametrize(("family", "attention"), [("llama", "eager"), ("mixtral", "sdpa")])
def test_the_float64_reference_never_rounds_to_fp32(family, attention):
    """Rounding to FP32 on the way puts a difference quotient with this step off by several percent."""
    model = zoo.causal_lm(family, attn=attention, num_hidden_layers=1)
    model.config.output_router_logits = False  # the balancing loss is reported apart
    plain = Plain(model, None).in_float64()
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


@pytest.mark.skipif(families.OLDER, reason="this transformers has no sound balancing loss for them")
@pytest.mark.parametrize(
    ("family", "settings"),
    [("jetmoe", {"kv_channels": 8, "num_local_experts": 4, "aux_loss_coef": 0.1}), ("dbrx", DBRX)],
)
def test_the_reference_adds_the_balancing_loss_that_transformers_does(family, settings):
    model, batch = (
        zoo.causal_lm(family, num_hidden_layers=1, output_router_logits=True, **settings),
        STEPS[0][0],
    )
    report = maingrad.verify(model, Strategy(precision="fp32"), [[batch]], device="cpu")
    assert report, str(report)
    own = model(**batch, output_router_logits=True, use_cache=False)
    assert own.aux_loss > 1
    own.loss.backward()
    expected = {name: p.grad.clone() for name, p in model.named_parameters()}
    model.zero_grad()
    assert_close(Plain(model, None).run([batch]).gradients, expected, 1e-5)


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


@pytest.mark.parametrize("model", [tied, experts], ids=["dense", "experts"])
def test_a_16_bit_loss_that_is_off_by_a_percent_on_every_layout_is_caught_by_plain_pytorch(model):
    with loss_off_by_a_percent():
        report = maingrad.verify(model(), Strategy(precision="bf16"), STEPS, device="cpu")
    assert failures(report) == {"loss, one process", "evaluation"}


def test_updates_that_the_16_bit_weights_round_away_do_not_widen_the_bound_on_the_loss():
    """So it is with a pretrained model. In fp32 the second step's loss is percents lower."""
    model = zoo.causal_lm(num_hidden_layers=2, hidden_size=256, initializer_range=0.1).bfloat16()
    report = maingrad.verify(model, Strategy(precision="bf16"), [STEPS[0]] * 2, device="cpu")
    (check,) = (check for check in report.checks if check.name == "evaluation")
    assert check.passed and check.bound < 0.01, str(report)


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
def test_what_cannot_be_verified_is_refused(model, arguments, message):
    with pytest.raises(MaingradError, match=message):
        maingrad.verify(model(), device="cpu", **arguments)


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_on_a_gpu_it_passes_and_restores_the_deterministic_settings(precision, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    report = maingrad.verify(tied(), Strategy(precision=precision, recompute=True), device="cuda")
    assert report, str(report)
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ and not torch.are_deterministic_algorithms_enabled()


class Moody(nn.Module):
    """It keeps a running mean for eval mode, and with `pair` returns a second result only in training."""

    def __init__(self, pair):
        super().__init__()
        self.pair, self.layers = pair, zoo.mlp()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        output = self.layers(x)
        if not self.training:
            return output - self.mean
        self.mean.lerp_(output.detach().mean(0), 0.5)
        return (output, output.sum()) if self.pair else output


def test_a_models_own_running_statistic_does_not_fail_the_evaluation():
    steps = [zoo.vector_batches(step) for step in range(2)]
    report = maingrad.verify(
        Moody(False), Strategy(precision="fp32"), steps, loss_fn=zoo.squared_error, device="cpu"
    )
    assert report and "evaluation" in [check.name for check in report.checks], str(report)


def test_a_model_that_plain_pytorch_cannot_evaluate_is_verified_with_a_note():
    def loss_fn(output, labels):
        first, _ = output
        return zoo.squared_error(first, labels)

    steps = [zoo.vector_batches(step) for step in range(2)]
    report = maingrad.verify(Moody(True), Strategy(precision="fp32"), steps, loss_fn=loss_fn, device="cpu")
    assert report and any("evaluation was not checked" in note for note in report.notes), str(report)
