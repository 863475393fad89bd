"""maingrad.auto under data, tensor, pipeline and 2 x 2 x 2 placements, against one process."""

import os
import subprocess
import sys

import pytest
from paths import ROOT
from placed import Case, judge, train_all
from ranks import run_ranks

PRECISIONS = [("fp32", "O2"), ("bf16", "O2"), ("bf16", "O1"), ("fp16", "O2"), ("fp16", "O1")]
DATA, TENSOR, PIPELINE, ALL = (1, 2, 1), (1, 1, 2), (2, 1, 1), (2, 2, 2)
EXAMPLE = ROOT / "examples" / "semi_automatic.py"
UNCOMPILED = {"compile": False}


def check(world, cases):
    for outcomes in run_ranks(world, train_all, cases, timeout=600):
        for case, outcome in zip(cases, outcomes, strict=True):
            judge(case, outcome)


def every_precision(shape):
    """Eager and static, with the sharding stages in turn."""
    return [
        Case(shape, *precision, stage=(at + static) % 4, static=static, options=UNCOMPILED if static else {})
        for at, precision in enumerate(PRECISIONS)
        for static in (False, True)
    ]


def test_data_tensor_and_pipeline_in_every_precision():
    check(2, [case for shape in (DATA, TENSOR, PIPELINE) for case in every_precision(shape)])


def test_two_by_two_by_two():
    check(8, every_precision(ALL))


def test_options():
    offloaded = {"zero": 3, "offload": True, "offload_weights": True}
    cases = [Case(DATA, stage=stage, optimizer="AdamW", options={"bucket_mb": 1e-4}) for stage in range(4)]
    cases += [
        Case(DATA, "bf16", stage=3, options={"recompute": True, "overlap": False}),
        Case(DATA, stage=3, optimizer="AdamW", options=offloaded),
        Case(PIPELINE, "bf16", "O1", options={"recompute": True}),
        Case(
            PIPELINE, static=True, options={"pp": 2, "pp_schedule": "gpipe", "overlap": False, **UNCOMPILED}
        ),
    ]
    check(2, cases)


def test_compiled():
    cases = [
        Case(DATA, "fp16", "O1", stage=3, static=True),
        Case(TENSOR, "bf16", static=True),
        Case(PIPELINE, static=True, options={"recompute": 0.5}),
    ]
    check(2, cases)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "shape", "backend"), [(2, PIPELINE, "inductor"), (8, ALL, "aot_eager")])
def test_compiled_at_length(world, shape, backend):
    check(world, [Case(shape, stage=1, static=True, backend=backend)])


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--static"]])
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
