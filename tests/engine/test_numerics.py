"""Normalisation and precision: the numeric rules, case by case."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import zoo
from paths import FIXTURES
from ranks import on_ranks, run_ranks
from reference import REGRESSION, Case, assert_close, check, errors, plain_gradients
from spawns import each, on
from torch import nn

import maingrad
from maingrad import Engine, Strategy

STAGES = (0, 1, 2, 3)


class Scale(nn.Module):
    def __init__(self, size=1, value=1.0):
        super().__init__()
        self.w = nn.Parameter(torch.full((size,), value))

    def forward(self, x):
        return self.w * x


def summed(output, labels):
    return output.float().sum(), 1


def scale_engine(model=None, optimizer=torch.optim.AdamW, arguments=None, **strategy):
    model = model or Scale()
    return Engine(
        model,
        optimizer(model.parameters()),
        Strategy(**strategy),
        loss_fn=summed,
        device="cpu",
        **arguments or {},
    )


def numbers(*values):
    return [(torch.tensor(value, dtype=torch.float32), None) for value in values]


class NoKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 8)
        self.lm_head = nn.Linear(8, zoo.VOCABULARY)

    def forward(self, input_ids):
        return self.lm_head(self.mix(self.embed(input_ids)).tanh())


def ragged(step, rows):
    ids = torch.randint(zoo.VOCABULARY, (8, 201), generator=torch.Generator().manual_seed(step))
    targets = torch.tensor([1, 2, 7, 20, 55, 90, 150, 200])[:, None]
    labels = ids.masked_fill(torch.arange(201) > targets, -100)
    return [{"input_ids": i, "labels": y} for i, y in zip(ids.split(rows), labels.split(rows), strict=True)]


def in_rows(rows):
    batches = partial(ragged, rows=rows)
    return [Case(model=model, batches=batches, steps=1) for model in (zoo.causal_lm, NoKeywords)]


@each(on(1, *in_rows(1), *in_rows(8)), on(2, *in_rows(1)))
def test_samples_weigh_by_their_targets(scenario):
    scenario.check()


def ten_by_four(step):
    return zoo.token_batches(0, lengths=range(3, 13))[4 * step : 4 * step + 4]


def test_a_short_last_step():
    check(1, Case(batches=ten_by_four, steps=3))


def _gradients_and_norms():
    seen = []
    for stage in STAGES:
        for offload in (False, True):
            model = nn.Sequential(nn.Linear(1, 1, bias=False))
            engine = scale_engine(model, precision="bf16", zero=stage, offload=offload)
            for _ in range(2):
                engine.accumulate(numbers([1], [2], [4], [8])[engine.dp_rank :: engine.dp_size])
                seen += [engine.full_gradients()["0.weight"].item(), engine.step().grad_norm]
    return seen


@pytest.mark.parametrize("world", [1, 2, 5])
def test_the_mean_is_taken_once(world):
    assert run_ranks(world, _gradients_and_norms) == [[3.75] * 32] * world


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("model", [Scale, partial(nn.Linear, 1, 1)])
def test_a_long_sum_does_not_stall(model, level):
    engine = scale_engine(model(), precision="bf16", amp_level=level)
    engine.accumulate(numbers([1]) * 1024)
    assert {parameter.main_grad.item() for parameter in engine.model.parameters()} == {1024}


def test_repeats_of_a_token_are_summed_in_fp32():
    model = zoo.causal_lm("gemma3_text").get_input_embeddings()  # a subclass with a forward of its own
    for module in (model, nn.Embedding(4, 2)):
        engine = scale_engine(module, precision="bf16")
        engine.accumulate([(torch.ones(1001, dtype=torch.long), None)])
        scale = getattr(module, "embed_scale", torch.ones(())).bfloat16().item()
        assert module.weight.main_grad[1, 0].item() == 1001 * scale


class Twice(Scale):
    def forward(self, x):
        return self.w * x[0] + self.w * x[1]


def test_tied_uses_are_summed_in_fp32():
    engine = scale_engine(Twice(), precision="bf16")
    engine.accumulate(numbers([256, 1]))
    assert engine.model.w.main_grad.item() == 257


def test_buffers_keep_their_bits():
    before = zoo.causal_lm().model.rotary_emb.inv_freq
    after = Case().using(precision="bf16").engine().model.model.rotary_emb.inv_freq
    assert after.dtype == torch.float32 and torch.equal(before, after)


def test_masters_start_from_the_weights_as_given_and_keep_small_updates():
    engine = scale_engine(Scale(value=1.001), partial(torch.optim.SGD, lr=1e-4), precision="bf16")
    engine.train_step(numbers([1]))
    assert engine.full_parameters()["w"].item() == pytest.approx(1.0009, rel=1e-7)
    assert engine.model.w.item() == 1


def _overflow_on_one_rank(precision, stage):
    model = nn.Sequential(nn.Linear(200, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    strategy = Strategy(precision=precision, zero=stage, offload=stage == 2)
    engine = Engine(model, optimizer, strategy, loss_fn=summed, scheduler=scheduler, device="cpu")

    def state():
        moments = [value.tolist() for state in optimizer.state.values() for value in state.values()]
        return moments, optimizer.param_groups[0]["lr"], engine.full_parameters()["0.weight"].tolist()

    good = torch.ones(200)
    bad = good.index_fill(0, torch.tensor(199), math.inf if engine.rank == 1 else 1.0)
    assert not engine.train_step([(good, None)]).skipped
    before, scale = state(), engine.loss_scale
    assert engine.train_step([(bad, None)]).skipped
    assert state() == before
    assert engine.loss_scale == (scale / 2 if precision == "fp16" else 1)
    result = engine.train_step([(good, None)])
    assert not result.skipped and result.grad_norm == pytest.approx(math.sqrt(603))
    assert optimizer.param_groups[0]["lr"] == 0.025


@on_ranks(3)
def test_one_overflow_skips_everywhere():
    for precision in ("fp16", "bf16"):
        for stage in STAGES:
            _overflow_on_one_rank(precision, stage)


def _norms_in_fp16():
    engines = [scale_engine(Scale(10_000), precision="fp16", zero=stage) for stage in STAGES]
    return [engine.train_step(numbers([50])).grad_norm for engine in engines]


def test_a_large_fp16_norm_is_finite():
    assert [_norms_in_fp16(), *run_ranks(2, _norms_in_fp16)] == [pytest.approx([5000] * 4)] * 3


def test_a_step_without_targets_changes_nothing():
    engine = Case().using(precision="fp16").engine()
    before, batch = engine.full_parameters(), zoo.token_batches(0)[0]
    for batches in ([], [batch | {"labels": torch.full_like(batch["labels"], -100)}]):
        result = engine.train_step(batches)
        assert (result.count, result.skipped, engine.loss_scale) == (0, True, 256) and math.isnan(result.loss)
    assert_close(engine.full_parameters(), before, 0)


class Poisoned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = Scale(), Scale(value=0.0), Scale()

    def forward(self, x):
        return self.third(self.second(self.first(x)).sqrt())


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"precision": "bf16"}, 3), ({"precision": "fp16", "initial_loss_scale": 4, "min_loss_scale": 1}, 5)],
)
def test_a_run_that_keeps_skipping_stops_and_names_the_parameter(options, steps):
    engine = scale_engine(Poisoned(), max_skipped_steps=3, **options)
    for _ in range(steps - 1):
        assert engine.train_step(numbers([1])).skipped
    with pytest.raises(maingrad.DivergenceError, match=r"3 steps in a row.*gradient of second\.w"):
        engine.train_step(numbers([1]))


def paddle_trace(name):
    """Recorded from PaddlePaddle 3.3.1."""
    return json.loads((FIXTURES / "paddle" / name).read_text())


def test_paddles_loss_scale_traces():
    reference = paddle_trace("paddle_loss_scale.json")
    assert reference["traces"]
    for trace in reference["traces"]:
        engine = scale_engine(
            precision="fp16",
            initial_loss_scale=trace["init_loss_scaling"],
            loss_scale_growth_interval=trace["incr_every_n_steps"],
            loss_scale_hysteresis=trace["decr_every_n_nan_or_inf"],
        )
        scales = []
        for overflow in reference["overflow"]:
            assert engine.train_step(numbers([math.inf if overflow else 1e-3])).skipped == bool(overflow)
            scales.append(engine.loss_scale)
        assert scales == trace["scale_after_step"]


@pytest.mark.parametrize("options", [{}, {"offload": True}])
def test_paddles_clipped_adamw_trace(options):
    trace = paddle_trace("paddle_adamw.json")
    model = Scale(8)
    model.w.data = torch.tensor(trace["w0"])
    settings = {key: trace[key] for key in ("lr", "betas", "eps", "weight_decay")}
    clip = {"max_grad_norm": trace["clip_global_norm"]}
    engine = scale_engine(model, partial(torch.optim.AdamW, **settings), clip, precision="fp32", **options)
    for gradient, expected in zip(trace["grads"], trace["w_after_step"], strict=True):
        engine.train_step(numbers(gradient))
        assert_close(engine.full_parameters(), {"w": torch.tensor(expected)}, 1e-6)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()), nn.Linear(8, 3))


NORMED = replace(REGRESSION, model=normed)


@each(on(2, NORMED.using(zero=3), NORMED.using(precision="bf16", recompute=True)))
def test_batch_norm_on_replicas(scenario):
    scenario.check()


def test_batch_norm_stays_in_fp32_and_is_not_moved_twice_by_recomputation():
    case = NORMED
    engines = [case.using(precision="bf16", recompute=again).engine() for again in (False, True)]
    for engine in engines:
        engine.train_step(case.batches(0))
    plain, again = (engine.model[1][0] for engine in engines)
    assert plain.weight.dtype == torch.float32 and engines[0].model[0].weight.dtype == torch.bfloat16
    assert torch.equal(plain.running_var, again.running_var) and again.num_batches_tracked == 5


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_gradients_are_as_near_to_fp32_as_plain_pytorchs(precision, level):
    batches, dtype = zoo.token_batches(0), {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    exact = plain_gradients(zoo.causal_lm(), batches)[0]
    plain = plain_gradients(zoo.causal_lm().to(dtype), batches)[0]
    engine = Case().using(precision=precision, amp_level=level).engine()
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), exact, 1.5 * max(errors(plain, exact).values()))


class Shifted(nn.Module):
    """An FP32 buffer makes the activations FP32 on their way to 16-bit layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("shift", torch.randn(6))
        self.norm, self.attention = nn.LayerNorm(6), nn.MultiheadAttention(6, 2)
        self.out = nn.Linear(6, 3)

    def forward(self, x):
        x = self.norm(x + self.shift) + self.shift
        return self.out(self.attention(x, x, x)[0] + self.shift)


@each(on(2, *(replace(REGRESSION, model=Shifted).using(precision=name, zero=3) for name in ("fp32", "bf16"))))
def test_fp32_buffers_mix_with_16_bit_layers(scenario):
    scenario.check()


def _evaluate():
    results = []
    for stage in STAGES:
        engine = Case().using(zero=stage).engine()
        everything = zoo.token_batches(0, lengths=range(3, 10), rows=1)
        trained = engine.evaluate(iter(everything[dist.get_rank() :: 2]))
        results.append((trained, engine.evaluate(everything[:1] if engine.rank else [])))
        assert engine.model.training
    return results


def test_evaluation_counts_each_sample_once():
    everything = zoo.token_batches(0, lengths=range(3, 10), rows=1)
    expected = [plain_gradients(zoo.causal_lm(), batches)[1:] for batches in (everything, everything[:1])]
    for results in run_ranks(2, _evaluate):
        for pair in results:
            assert [(result.loss, result.count) for result in pair] == [pytest.approx(e) for e in expected]
