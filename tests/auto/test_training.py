"""maingrad.auto under data, tensor, pipeline and 2 x 2 x 2 placements, against one process."""

import os
import subprocess
import sys

import pytest
from paths import ROOT
from placed import ALL, DATA, PIPELINE, TENSOR, UNCOMPILED, Case, every_precision, judge_all_ranks, placed_on
from spawns import each

EXAMPLE = ROOT / "examples" / "semi_automatic.py"


@each(placed_on(2, *(case for shape in (DATA, TENSOR, PIPELINE) for case in every_precision(shape))))
@pytest.mark.slow
def test_data_tensor_and_pipeline_in_every_precision(scenario):
    judge_all_ranks(scenario)


@each(placed_on(8, Case(ALL, "bf16", stage=1), Case(ALL, stage=3, static=True, options=UNCOMPILED)))
def test_pp_dp_and_tp_together(scenario):
    judge_all_ranks(scenario)


@pytest.mark.slow
@each(placed_on(8, *every_precision(ALL)))
def test_pp_dp_and_tp_together_in_every_precision(scenario):
    judge_all_ranks(scenario)


OPTIONS = [
    *(Case(DATA, stage=stage, optimizer="AdamW", options={"bucket_mb": 1e-4}) for stage in range(4)),
    Case(DATA, "bf16", stage=3, options={"recompute": True, "overlap": False}),
    Case(DATA, stage=3, optimizer="AdamW", options={"zero": 3, "offload": True, "offload_weights": True}),
    Case(PIPELINE, "bf16", "O1", options={"recompute": True}),
    Case(PIPELINE, static=True, options={"pp": 2, "pp_schedule": "gpipe", "overlap": False, **UNCOMPILED}),
]


@each(placed_on(2, *OPTIONS))
def test_sharding_offload_recomputation_and_gpipe(scenario):
    judge_all_ranks(scenario)


@each(
    placed_on(2, Case(TENSOR, "bf16", static=True)),
    placed_on(2, Case(PIPELINE, static=True, options={"recompute": 0.5})),
    placed_on(2, Case(DATA, "fp16", "O1", stage=3, static=True)),
)
@pytest.mark.slow
def test_the_compiled_step_matches_one_process(scenario):
    judge_all_ranks(scenario)


@pytest.mark.slow
@each(
    placed_on(2, Case(PIPELINE, stage=1, static=True, backend="inductor")),
    placed_on(8, Case(ALL, stage=1, static=True, backend="aot_eager")),
)
def test_compiled_at_length(scenario):
    judge_all_ranks(scenario)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--static"]])
@pytest.mark.slow
def test_the_example_on_a_gpu(flags):
    assert learns([sys.executable, EXAMPLE, "--steps=30", *flags], os.environ)


def learns(command, environment):
    lines = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    losses = [float(line.split()[-1]) for line in lines.splitlines() if line.startswith("step")]
    return losses[-1] < losses[0] / 2


def test_the_example(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", EXAMPLE, "--steps=30", f"--output={tmp_path}/saved"]
    assert learns(command, {**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (tmp_path / "saved" / "index.json").exists()
