"""``reproducible=True``: every layout has the bits of the smallest one with the same tp, cp and ep.

Each seed is one draw. ``MAINGRAD_SEEDS=0:300 pytest tests/engine/test_reproducible.py -k draw`` runs a range.
That those bits are also right is for test_random_layouts.py, which draws the option too.
"""

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import zoo
from ranks import close_groups, run_ranks

from maingrad import Engine, Strategy
from maingrad.state.digest import MODULUS, piece_term

SEEDS = range(*map(int, os.environ.get("MAINGRAD_SEEDS", "0:4").split(":")))
KEPT = ("precision", "amp_level", "tp", "cp", "ep", "sequence_parallel", "initial_loss_scale", "reproducible")
"""What the reference shares with a run. All else is layout."""
LENGTHS = [(9, 5, 12, 7, 3, 11, 6, 10), (8, 13), (6, 9, 4, 7, 12)]

llama = partial(zoo.causal_lm, attention_dropout=0.1, num_hidden_layers=4)
tied = partial(llama, tie_word_embeddings=True)
gpt2 = partial(zoo.causal_lm, "gpt2", resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1, num_hidden_layers=4)
mixtral = partial(llama, "mixtral", router_jitter_noise=0.0)


def tokens(step):
    return zoo.token_batches(step, LENGTHS[step])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


@dataclass(frozen=True)
class Run:
    strategy: dict = field(default_factory=dict)
    model: object = tied
    optimizer: object = zoo.adamw
    options: dict = field(default_factory=dict)
    batches: object = tokens
    steps: range = range(3)
    own_loop: bool = False

    def smallest(self):
        kept = {key: value for key, value in self.strategy.items() if key in KEPT}
        world = kept.get("tp", 1) * math.lcm(kept.get("cp", 1), kept.get("ep", 1))
        return world, replace(self, strategy=kept)


def trace(run, load=None, save=None):
    """Every figure of a run, with tensors as bytes; and this rank's digests of the optimizer's state."""
    model = run.model()
    strategy = Strategy(**{"reproducible": True} | run.strategy)
    engine = Engine(
        model, run.optimizer(model), strategy, **{"max_grad_norm": 0.5, "device": "cpu"} | run.options
    )
    if load:
        engine.load(load)
    found = {}
    for step in run.steps:
        batches = run.batches(step)[engine.dp_rank :: engine.dp_size]
        if run.own_loop:
            for inputs, labels in batches:
                engine.backward(*zoo.squared_error(model(inputs), labels))
            result = engine.step()
        elif step == 1:
            engine.accumulate(batches)
            found |= {f"gradient of {k}": _bytes(v) for k, v in engine.full_gradients().items()}
            result = engine.step()
        else:
            result = engine.train_step(batches)
        found[f"step {step}"] = repr(result), engine.loss_scale
    if save:
        engine.save(save)
    found["evaluation"] = engine.evaluate(run.batches(0)[engine.dp_rank :: engine.dp_size])
    found |= {name: _bytes(value) for name, value in engine.full_parameters().items()}
    found |= {
        name: _bytes(value) for name, value in model.named_buffers() if strategy.pp == 1 or "e_score" in name
    }
    state = {
        f"{key} of {piece.spec.name}": piece_term(piece.spec, engine.rank, piece.span, value.reshape(-1))
        for updater in engine._stepper.updaters
        for piece in updater.pieces
        for key, value in updater.optimizer.state[piece.master].items()
        if piece.bucket.peers.first and key != "step"
    }
    return found, state


def _bytes(tensor):
    return tensor.float().cpu().numpy().tobytes()


def trace_all(runs, **folders):
    found = []
    for run in runs:
        try:
            found.append(trace(run, **folders))
        except Exception as error:
            raise AssertionError(f"in {run}") from error
        close_groups()
    return found


def traces(world, runs, **folders):
    """One for each run, on which all ranks agree."""
    ranks = (
        run_ranks(world, trace_all, runs, timeout=900, **folders)
        if world > 1
        else [trace_all(runs, **folders)]
    )
    whole = []
    for parts in zip(*ranks, strict=True):
        assert all(found == parts[0][0] for found, _ in parts)
        state = sum((Counter(terms) for _, terms in parts), Counter())
        whole.append(
            parts[0][0] | {name: total % MODULUS for name, total in state.items() if total % MODULUS}
        )
    return whole


def differences(found, expected):
    return [name for name, value in found.items() if expected.get(name) != value]


def assert_same_bits(world, *runs):
    references = defaultdict(list)
    for size, run in (run.smallest() for run in runs):
        references[size] += [run] * (run not in references[size])
    expected = {size: traces(size, some) for size, some in references.items()}
    faults = []
    for run, found in zip(runs, traces(world, runs), strict=True):
        size, reference = run.smallest()
        assert any("skipped=False" in found[f"step {step}"][0] for step in run.steps)
        if odd := differences(found, expected[size][references[size].index(reference)]):
            faults.append(f"{run} on {world}: {len(odd)} differ, as {odd[:4]}")
    assert not faults, "\n".join(faults)


BF16, FP16, FP32 = ({"precision": name} for name in ("bf16", "fp16", "fp32"))


def test_three_replicas_at_every_stage():
    assert_same_bits(
        3,
        Run(BF16),
        Run(BF16 | {"zero": 1, "bucket_mb": 0.01, "recompute": True}),
        Run(BF16 | {"zero": 2, "offload": True, "overlap": False}),
        Run(BF16 | {"zero": 3, "bucket_mb": 0.002, "offload_activations": True}),
        Run(FP16 | {"zero": 2, "initial_loss_scale": 2.0**16}, gpt2),
        Run(FP32 | {"zero": 1}, optimizer=zoo.muon_and_adamw),
    )


def test_without_it_the_same_comparison_fails():
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(2, Run(FP32 | {"reproducible": False}, steps=range(1)))


@pytest.mark.slow
@pytest.mark.parametrize("world", [5, 7, 9])
def test_more_replicas_than_micro_batches(world):
    """Above 8 ranks, gloo takes the collectives that NCCL takes."""
    assert_same_bits(
        world, *(Run(BF16 | {"zero": zero}) for zero in range(4)), Run({"zero": 2}, optimizer=sgd)
    )


def test_pipelines():
    assert_same_bits(
        4,
        Run(BF16 | {"pp": 2, "zero": 3, "pp_cuts": [1]}),
        Run(BF16 | {"pp": 4, "pp_schedule": "zero_bubble"}),
        Run(BF16 | {"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2, "zero": 1}),
        Run(BF16 | {"pp": 2, "pp_schedule": "zero_bubble", "zero": 2}, llama),
        Run(BF16 | {"zero": 2, "zero_group": 2}),
    )


def test_mixtures():
    assert_same_bits(4, Run(BF16 | {"ep": 2, "zero": 2}, mixtral), Run(BF16 | {"pp": 2}, mixtral))
