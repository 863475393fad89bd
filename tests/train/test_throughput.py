"""The measured peak, the count of FLOPs, and the MFU that follows from them."""

import time
from dataclasses import replace
from types import SimpleNamespace

import families
import pytest
import torch
from runs import column, tiny_config, tiny_run, train
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from maingrad.train.throughput import FlopCounter, Utilisation, peak_flops


def test_the_cpus_peak_leaves_out_the_time_in_which_others_have_the_core(monkeypatch):
    clock = [0.0]

    def product(left, right):
        clock[0] += {torch.float32: 0.04, torch.bfloat16: 0.02}[left.dtype]
        return left

    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(time, "perf_counter", lambda: 5 * clock[0])
    single, half = (peak_flops(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16))
    assert (single, half) == pytest.approx((2 * 512**3 / 0.04, 2 * 512**3 / 0.02))


def test_a_step_that_beats_a_measured_peak_raises_it_and_a_given_peak_stands():
    measured, given = Utilisation(100, given=False), Utilisation(100, given=True)
    assert [measured.of(flops, 2) for flops in (100, 400, 100)] == [0.5, 1, 0.25]
    assert given.of(400, 2) == 2


def test_a_given_peak_stands_even_if_a_step_beats_it(tmp_path):
    train(replace(tiny_run(tmp_path), max_steps=1, peak_tflops=1e-12))
    assert column(tmp_path / "out", "mfu")[0] > 1


def test_a_peak_that_was_measured_too_low_gives_no_mfu_above_1(tmp_path, monkeypatch):
    monkeypatch.setattr("maingrad.train.loop.peak_flops", lambda device, dtype: 1.0)
    train(replace(tiny_run(tmp_path), max_steps=2, logging_steps=1, peak_tflops=None))
    first, second = column(tmp_path / "out", "mfu")
    assert first == 1 and 0 < second <= 1


def test_mfu_counts_no_attention_that_packing_or_a_window_rules_out():
    def flops(*batches, **config):
        counter = FlopCounter(AutoModelForCausalLM.from_config(tiny_config("mistral", **config)), causal=True)
        counter.add(batches)
        return counter.take()

    def row(length):
        return {"input_ids": torch.zeros(1, length, dtype=torch.long)}

    packed = row(12) | {"position_ids": torch.tensor([[*range(5), *range(7)]])}
    assert flops(packed, sliding_window=None) == flops(row(5), row(7), sliding_window=None)
    # Beyond the window, each token meets 4 keys in 2 layers of width 16: 12 FLOPs for each, and its weights.
    weights = 6 * (2 * (4 * 16 * 16 + 3 * 16 * 32) + 16 * 256)
    assert flops(row(21), sliding_window=4) - flops(row(20), sliding_window=4) == weights + 12 * 4 * 2 * 16


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("qwen3_moe", "gpt_oss", "jetmoe", "dbrx", "aria_text")),
        ("qwen2_moe", {"mlp_only_layers": [1]}),
        ("hunyuan_v1_moe", {"moe_topk": [2] * 4}),
    ],
    ids=str,
)
def test_a_mixtures_flops_are_those_that_torch_counts_for_a_loop_over_the_chosen_experts(family, config):
    model = families.build(family, **config, attn="eager")
    model.config._experts_implementation = "eager"
    ids, ours = torch.arange(4)[None], FlopCounter(model, causal=False)
    ours.add([{"input_ids": ids}])
    with FlopCounterMode(display=False) as theirs:
        model(ids, use_cache=False).logits.sum().backward()
    assert ours.take() == pytest.approx(theirs.get_total_flops(), rel=0.02)


def test_attention_is_counted_for_a_plain_module_whose_config_has_the_usual_names():
    model = torch.nn.Identity()
    model.config = SimpleNamespace(hidden_size=16, num_hidden_layers=2)
    counter = FlopCounter(model, causal=False)
    counter.add([{"input_ids": torch.zeros(1, 10, dtype=torch.long)}])
    assert counter.take() == 12 * 16 * 10**2 * 2
