"""benchmarks/counts.py and activations.py, against figures that follow from a model's shape."""

import json
import subprocess
import sys

import pytest
from paths import ROOT

HIDDEN, INNER, LAYERS, VOCABULARY, TOKENS, MICRO_BATCHES = 512, 1024, 2, 2048, 512, 8
PARAMETERS = VOCABULARY * HIDDEN + HIDDEN + LAYERS * (4 * HIDDEN**2 + 3 * HIDDEN * INNER + 2 * HIDDEN)
# The hollow device takes its process over.
SCRIPT = f"""
import counts, json, workloads

config = workloads.llama({HIDDEN}, {INNER}, {LAYERS}, 8, 8, {VOCABULARY})
workloads.WORKLOADS["T"] = workloads.Workload("", config, 1, {TOKENS}, (), {MICRO_BATCHES})
found = {{}}
for case, contender in (("plain", "autocast"), ("dp", "maingrad")):
    (step, read), (_, unread), _ = counts.count(*counts.rows("T", case, [contender])[0][1:])
    found[contender] = dict(
        waits=[read.total(), unread.total()], launches=step.launches, kernels=step.kernels,
        inductor=step.inductor, gradients=counts.on_gradients(step), wire=step.wire.total(),
    )
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.gpu
def test_the_counts_are_those_of_the_models_shape(simulated):
    folder = ROOT / "benchmarks"
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=folder, stdout=subprocess.PIPE, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    peer, ours, blocks = found["autocast"], found["maingrad"], LAYERS * MICRO_BATCHES

    assert peer["waits"] == [1, 0] and peer["launches"] == sum(peer["kernels"].values())
    # Each micro-batch but the first reads and writes every gradient.
    assert peer["gradients"]["aten.add_"] == (MICRO_BATCHES - 1) * 2 * 4 * PARAMETERS
    assert ours["gradients"]["aten._foreach_norm"] == pytest.approx(4 * PARAMETERS, rel=0.01)
    assert ours["wire"] == pytest.approx(2 * 7 / 8 * 4 * PARAMETERS, rel=0.01)
    assert ours["launches"] < sum(ours["kernels"].values()) / 2  # seven of eight micro-batches are replayed
    for counts in (peer, ours):
        assert counts["kernels"]["aten._scaled_dot_product_cudnn_attention"] == blocks
        # SwiGLU's forward reads the gate and the up projection, and writes their product, in 16 bits.
        swiglu = [
            moved for name, moved in counts["inductor"].items() if "silu" in name and "backward" not in name
        ]
        assert swiglu == [blocks * 3 * 2 * TOKENS * INNER]


ACTIVATIONS = f"""
import json, simcuda.hollow, activations, workloads

config = workloads.llama({HIDDEN}, {INNER}, 8, 8, 8, {VOCABULARY})
workload = workloads.Workload("", config, 1, 8192, (), 1)
print(json.dumps({{case: activations.measure(workload, case) for case in activations.CASES}}))
"""


@pytest.mark.slow
@pytest.mark.gpu
def test_the_activation_bytes_of_compiled_blocks_are_those_of_the_shape_and_the_plan(simulated):
    command = [sys.executable, "-c", ACTIVATIONS]
    done = subprocess.run(command, cwd=ROOT / "benchmarks", stdout=subprocess.PIPE, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    kept, stream = {case: one["kept"] for case, one in found.items()}, 8192 * HIDDEN * 2
    assert kept["recompute"] == pytest.approx(9 * stream, rel=0.05)  # each block's input, and the last output
    assert kept["both"] == pytest.approx(3 * stream, rel=0.1)  # the embedding's output lives on too
    assert kept["nothing"] - kept["mlp"] == pytest.approx(8 * 3 * 8192 * INNER * 2, rel=0.05)
    assert kept["offload"] == pytest.approx(kept["nothing"] / 8 + 2 * stream, rel=0.05)
    for one in found.values():
        assert one["planned peak"] == pytest.approx(one["peak"], rel=0.15)
