"""Muon gives each matrix of a stack of experts the update that torch gives a lone matrix."""

from dataclasses import replace
from itertools import pairwise

import pytest
import resuming
import torch
from mixtures import moe
from ranks import run_ranks
from reference import assert_close, record
from spawns import each, on
from torch import nn

from maingrad import MaingradError
from maingrad.optim import muon


def with_stacks(model):
    parameters = dict(model.named_parameters())
    stacks = [
        parameters.pop(name) for name in list(parameters) if name.endswith(("gate_up_proj", "down_proj"))
    ]
    optimizer = torch.optim.Muon([parameters.pop("lm_head.weight")], lr=0.02)
    optimizer.add_param_group({"params": stacks})
    return [optimizer, torch.optim.AdamW(parameters.values(), lr=1e-2)]


class Unstacked:
    """torch's Muon, on a parameter for each matrix."""

    def __init__(self, stack, **settings):
        self.matrices = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
        self.optimizer = torch.optim.Muon(self.matrices, **settings)

    def update(self, before, gradients):
        for matrix, weight, gradient in zip(self.matrices, before, gradients, strict=True):
            matrix.data, matrix.grad = weight.clone(), gradient.clone()
        self.optimizer.step()
        return torch.stack(self.matrices).detach() - before


SETTINGS = [
    {},
    {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 2.0},
    {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 30.0, "lr": torch.tensor(0.1)},
]


@pytest.mark.parametrize("shape", [(5, 8, 24), (5, 24, 8)], ids=["wide", "tall"])
@pytest.mark.parametrize("settings", SETTINGS, ids=["default", "momentum", "iteration"])
def test_a_stack_follows_every_setting(shape, settings, monkeypatch):
    monkeypatch.setattr(muon, "_ELEMENTS", 2 * 8 * 24)
    torch.manual_seed(0)
    stack, settings = torch.randn(shape), {"lr": 0.1} | settings
    ours, plain = torch.optim.Muon([{"params": []}], **settings), Unstacked(stack, **settings)
    ours.add_param_group({"params": [stack]})
    for _ in range(3):
        before = stack.clone()
        stack.grad = torch.randn(shape) * torch.arange(5)[:, None, None]  # the first expert has no token
        expected = plain.update(before, stack.grad)
        muon.step_stacks(ours)
        assert_close({"update": stack - before}, {"update": expected}, BOUND)


# The iteration is in bf16, and would magnify another rounding in a machine's batched GEMM.
BOUND = 0.05
MUON = replace(moe(), optimizer=with_stacks, max_grad_norm=None)
EP = MUON.using(ep=2)


@each(
    on(1, MUON, replace(moe("gpt_oss"), optimizer=with_stacks, max_grad_norm=None).using(precision="bf16")),
    on(2, EP, MUON.using(zero=3), EP.using(zero=2, offload=True)),
    on(4, EP.using(zero=1), EP.using(zero=3, offload=True), EP.using(pp=2), marks=[pytest.mark.slow]),
)
def test_each_expert_gets_torchs_update_on_any_layout(scenario):
    assert_updates(scenario.result()[0])


def assert_updates(records):
    stacks = {name: value for name, value in records[0].before.items() if value.dim() == 3}
    assert len(stacks) == 4
    for name, stack in stacks.items():
        plain = Unstacked(stack, lr=0.02)
        for seen in records:
            expected = plain.update(seen.before[name], seen.gradients[name])
            assert_close({name: seen.after[name] - seen.before[name]}, {name: expected}, BOUND)


@pytest.mark.gpu
def test_the_gemms_of_a_stack_do_not_grow_with_its_experts(simulated, host_kernels):
    assert_updates(record(replace(MUON, device="cuda", steps=1)))
    assert simulated.launches["baddbmm"] == 4 * 5 * 2  # 4 stacks, 5 iterations


def test_the_momentum_resumes_on_any_other_ep(tmp_path):
    legs = run_ranks(
        2, resuming.relay, [EP, MUON.using(zero=2), EP.using(zero=3, offload=True)], tmp_path, 0
    )[0]
    legs += resuming.relay([MUON], tmp_path, 3)
    assert legs[0][3]["momentum_buffer of model.layers.0.mlp.experts.down_proj"].flatten(1).any(1).all()
    for saved, loaded in pairwise(legs):
        resuming.assert_same(loaded[1], saved[3])


def _carried_momentum():
    def with_momentum(model):
        optimizers = with_stacks(model)
        for stack in optimizers[0].param_groups[1]["params"]:
            optimizers[0].state[stack]["momentum_buffer"] = stack.detach().clone()
        return optimizers

    return resuming.state(replace(EP, optimizer=with_momentum).engine())


def test_momentum_from_before_the_engine_is_split_by_ep():
    state, name = run_ranks(2, _carried_momentum)[0], "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(state[f"momentum_buffer of {name}"], state[f"parameter {name}"])


def test_a_vector_under_muon_is_refused():
    def with_a_vector(model):
        optimizer = torch.optim.Muon([model.lm_head.weight])
        optimizer.add_param_group({"params": [model.model.norm.weight]})
        return optimizer

    with pytest.raises(MaingradError, match=r"give model\.norm\.weight to AdamW"):
        replace(MUON, optimizer=with_a_vector).engine()
