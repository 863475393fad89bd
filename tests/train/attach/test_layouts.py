"""An attached trainer against the stock one with a process for each replica: weights, and every log."""

from dataclasses import replace

import datasets
import pytest
import torch
from safetensors.torch import load_file
from trainers import Run, assert_same, build, on_ranks, outcome, train

KINDS = ("Trainer", "SFT", "DPO", "GRPO")
MOE = {"family": "qwen3_moe"}
TP, CP, ZERO3 = {"tp": 2}, {"cp": 2}, {"zero": 3}
TWENTY = {"max_steps": 20, "eval_strategy": "steps", "eval_steps": 10, "include_num_input_tokens_seen": "all"}
ONE_STEP = {"max_steps": 1, "warmup_steps": 0, "optim": "sgd", "learning_rate": 0.1}
# Of a step's relative error: 10 times the dtype's unit roundoff.
BOUNDS = {"bf16": 0.04, "fp16": 0.005}


def cases(title, world, replicas, runs, *marks):
    """The runs share two spawns, which the first of their tests starts."""
    group = {"world": world, "replicas": replicas, "runs": runs}
    marks = [*marks, pytest.mark.xdist_group(f"attach {title}")]
    return [pytest.param(group, at, id=f"{title}: {run}", marks=marks) for at, run in enumerate(runs)]


def results(group, at, models):
    if "found" not in group:
        stock = {repr(run.stock()): run.stock() for run in group["runs"]}
        group["found"] = None  # a failure costs its time once
        expected = dict(zip(stock, on_ranks(group["replicas"], [*stock.values()], models), strict=True))
        found = on_ranks(group["world"], group["runs"], models)
        group["found"] = [
            (one, expected[repr(run.stock())][0]) for run, one in zip(group["runs"], found, strict=True)
        ]
    assert group["found"], "the ranks failed: see the first test of this group"
    return group["found"][at]


slow = pytest.mark.slow
LORA = {"target_modules": "all-linear", "init_lora_weights": False}
FP32 = [
    *cases("20 steps, tp", 2, 1, [Run(kind, TP, TWENTY) for kind in KINDS], slow),
    *cases("20 steps, zero 3", 2, 2, [Run(kind, ZERO3, TWENTY) for kind in KINDS], slow),
    *cases(
        "replicas",
        2,
        2,
        [
            Run("Trainer", {}, {"average_tokens_across_devices": False, "max_grad_norm": 0.0}),
            Run("Trainer", {"zero": 1}, {"optim": "adafactor", "label_smoothing_factor": 0.1}),
            Run(
                "SFT", {"zero": 2}, {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 5}
            ),
            Run("SFT", {"zero": 3, "ep": 2}, **MOE),
            Run("DPO", {"ep": 2}, **MOE),
            Run("DPO", {"zero": 3, "offload": True, "offload_weights": True}),
            Run("DPO", ZERO3, lora=LORA),
            Run("GRPO", {"ep": 2}, **MOE),
            Run("GRPO", {"zero": 2, "offload": True}, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
            Run("GRPO", ZERO3, {"ds3_gather_for_generation": False}, lora=LORA),
        ],
        slow,
    ),
    *cases(
        "one replica",
        2,
        1,
        [
            Run("Trainer", CP, {"gradient_checkpointing": True}),
            Run("Trainer", TP, lora=LORA),
            Run("SFT", CP, {"packing": True, "max_length": 40}),
            Run(
                "SFT",
                TP,
                {"loss_type": "dft"},
                lora={"modules_to_save": ["lm_head"], "target_modules": ["q_proj"]},
                **MOE,
            ),
            Run("DPO", TP | {"sequence_parallel": True}, {"use_weighting": True}, family="gemma2"),
            Run("DPO", CP, {"gradient_checkpointing": False}),
            Run("GRPO", CP, {"num_iterations": 2}),
            Run("GRPO", TP, {"entropy_coef": 0.1, "top_entropy_quantile": 0.5}, family="gemma2", lora=LORA),
        ],
        slow,
    ),
    *cases(
        "mixed",
        4,
        2,
        [Run("GRPO", TP | ZERO3), Run("SFT", TP | {"ep": 2}, **MOE), Run("DPO", CP | ZERO3)],
        slow,
    ),
]


@pytest.mark.parametrize(("group", "at"), FP32)
def test_weights_and_logs_match_the_stock_trainers(group, at, models):
    found, expected = results(group, at, models)
    for rank in found:
        assert_same(rank, expected)
    assert_trained(expected, models / group["runs"][at].family)


def assert_trained(result, folder):
    assert all(entry["grad_norm"] > 0 for entry in result["logs"] if "grad_norm" in entry)
    for name, weight in load_file(folder / "model.safetensors").items():
        assert name not in result["weights"] or (result["weights"][name] - weight).abs().max() > 3e-4


def test_each_trainer_under_tp_and_zero_3(models, tmp_path):
    """One spawn, against one process: a step has the same samples on two replicas as on one."""
    runs = [
        Run("DPO", TP),
        Run("GRPO", TP),
        Run("Trainer", TP),
        Run("SFT", ZERO3, {"gradient_accumulation_steps": 1}),
    ]
    for run, found in zip(runs, on_ranks(2, runs, models), strict=True):
        expected = train(replace(run, strategy=None, args={}), models, tmp_path / run.kind)
        assert_trained(expected, models / "llama")
        for rank in found:
            # TRL's other logs are means of batches' means.
            assert_same(*(one if run.strategy == TP else losses(one) for one in (rank, expected)))


def losses(result, *kept):
    kept = kept or ("loss", "grad_norm", "learning_rate", "num_tokens", "epoch")
    logs = [entry for entry in result["logs"] if "loss" in entry]
    return result | {"logs": [{key: entry[key] for key in kept} for entry in logs]}


def update(result, folder):
    before = load_file(folder / "model.safetensors")
    return torch.cat(
        [(weight - before[name]).flatten() for name, weight in sorted(result["weights"].items())]
    )


def same_samples(run, models, output):
    """GRPO's completions do not depend on the precision here."""

    def rollout(prompts, trainer):
        ids = [[97, 32 + len(prompt[0]["content"])] for prompt in prompts]
        return {
            "prompt_ids": ids,
            "completion_ids": [[40 + at, 50, 60 + at] for at in range(len(ids))],
            "logprobs": None,
        }

    trainer, attached = build(run, models, output, **{"rollout_func": rollout} if run.kind == "GRPO" else {})
    trainer.train()
    return outcome(trainer, output) | {"dtype": attached and next(trainer.model.parameters()).dtype}


@slow
@pytest.mark.parametrize(("precision", "bound"), BOUNDS.items())
@pytest.mark.parametrize(
    ("replicas", "layouts"),
    [
        (1, [CP, TP, TP | {"offload": True}, TP]),
        (2, [ZERO3, {"ep": 2}, ZERO3 | {"offload": True}, {"zero": 2}]),
    ],
    ids=["one replica", "two"],
)
def test_a_step_in_16_bits_is_the_stock_fp32_step_but_for_rounding(
    precision, bound, replicas, layouts, models
):
    runs = [
        Run(kind, layout, ONE_STEP | {precision: True}, **MOE if "ep" in layout else {})
        for kind, layout in zip(KINDS, layouts, strict=True)
    ]
    expected = on_ranks(replicas, [replace(run.stock(), args=ONE_STEP) for run in runs], models, same_samples)
    found = on_ranks(2, runs, models, same_samples)
    for run, ranks, (stock, *_) in zip(runs, found, expected, strict=True):
        ours, exact = (update(one, models / run.family) for one in (ranks[0], stock))
        assert 0 < (ours - exact).norm() / exact.norm() < bound, run
        assert ranks[0]["logs"][0]["grad_norm"] == pytest.approx(stock["logs"][0]["grad_norm"], rel=bound)
        assert ranks[0]["dtype"] == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]


@pytest.mark.gpu
@slow
def test_on_a_gpu(models, host_kernels):
    """Against the stock trainer on the CPU. GRPO samples on the GPU, so its reference is one rank there."""
    short = {"max_steps": 2}
    runs = [
        Run("Trainer", ZERO3 | {"offload": True}, short | {"gradient_accumulation_steps": 1}),
        Run("SFT", ZERO3, short | {"gradient_accumulation_steps": 1}),
        Run("DPO", TP | {"compile": False}, short),
        Run("GRPO", TP | {"compile": False}, short | {"max_completion_length": 3}),
    ]
    stock = [Run(run.kind, None, short | {"use_cpu": True}) for run in runs[:3]]
    expected = on_ranks(1, [*stock, replace(runs[3], strategy={"compile": False})], models, only_trained)
    for ranks, (reference,) in zip(on_ranks(2, runs, models, only_trained), expected, strict=True):
        assert ranks[0]["device"] == "cuda"
        assert_same(*(losses(one, "loss", "grad_norm") for one in (ranks[0], reference)))


@pytest.mark.gpu
@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_a_gpu_in_16_bits(precision, models, tmp_path):
    """With Triton's kernels and compiled blocks."""
    found = only_trained(Run("DPO", {}, ONE_STEP | {precision: True}), models, tmp_path / "ours")
    expected = only_trained(Run("DPO", None, ONE_STEP | {"use_cpu": True}), models, tmp_path / "stock")
    ours, exact = (update(one, models / "llama") for one in (found, expected))
    assert found["device"] == "cuda" and (ours - exact).norm() / exact.norm() < BOUNDS[precision]
    assert found["logs"][0] == pytest.approx(expected["logs"][0], rel=BOUNDS[precision], abs=0.01)


def only_trained(run, models, output):
    trainer, _ = build(run, models, output)
    trainer.train()
    return outcome(trainer, output) | {"device": trainer.model.device.type}


def some_without_labels(run, models, output):
    rows = [{"input_ids": [5 + at, 6, 7], "labels": [-100, -100, 7 if at % 3 else -100]} for at in range(6)]
    trainer, _ = build(run, models, output, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    return outcome(trainer, output)


@slow
def test_a_micro_batch_with_no_label_or_with_fewer_than_the_ranks(models):
    args = {"per_device_train_batch_size": 1, "dataset_kwargs": {"skip_prepare_dataset": True}}
    runs = [Run("SFT", layout, args) for layout in (TP, CP | ZERO3)]
    ((expected,),) = on_ranks(1, [runs[0].stock()], models, some_without_labels)
    for ranks in on_ranks(2, runs, models, some_without_labels):
        assert_same(ranks[1], expected)
