"""A wrapper that other code displaces is put back, or named."""

from functools import partial
from types import MethodType

import pytest
import torch
import transformers
import zoo
from spawns import run_each
from splitting import lm, sequence_loss, small

import maingrad

pytestmark = pytest.mark.xdist_group("displaced")

LAYOUTS = {"cp": {"cp": 2}, "sp": {"tp": 2, "sequence_parallel": True}, "pp": {"pp": 2}}


def change_of_mode(model):
    model.eval().train()


def kernels_at_a_change_of_mode(model):
    """As on a GPU, where transformers finds kernels for some layers."""

    def kernelize(_, mode):
        norm = model.model.norm
        norm.forward = MethodType(lambda self, hidden: type(self).forward(self, hidden), norm)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model.lm_head), "train", kernelize)
        model.train()


def own_forward_again(model):
    for module in model.model.modules():
        module.forward = MethodType(type(module).forward, module)


def wrapped_by_the_user(model):
    def around(forward):
        return lambda *args, **kwargs: forward(*args, **kwargs)

    model.model.norm.forward = around(model.model.norm.forward)


def replaced(model):
    """As patches usually do, it keeps the old forward, to undo the patch later."""
    layer = model.model.layers[1]
    layer.old_forward, layer.forward = layer.forward, lambda hidden_states, **_: hidden_states


CHANGES = [change_of_mode, kernels_at_a_change_of_mode, own_forward_again, wrapped_by_the_user]


def _before_and_after(folder, layout):
    model, batches = transformers.LlamaForCausalLM.from_pretrained(folder), zoo.token_batches(0, lengths=(8,))
    strategy = maingrad.Strategy(precision="fp32", **layout)
    engine = maingrad.Engine(
        model, torch.optim.SGD(model.parameters(), lr=0), strategy, loss_fn=sequence_loss
    )
    found = {}
    for change in (None, *CHANGES):
        if change:
            change(model)
        found[change] = engine.evaluate(batches).loss, engine.train_step(batches).grad_norm
    if "pp" in layout:  # only one stage would raise, and so end the job
        return found
    replaced(model)
    with pytest.raises(maingrad.MaingradError) as caught:
        engine.train_step(batches)
    return found | {replaced: str(caught.value)}


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    small().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return run_each(2, {name: partial(_before_and_after, folder, LAYOUTS[name]) for name in LAYOUTS})


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_stays_the_same(layout, change, on_two_ranks):
    assert all(found[change] == found[None] for found in on_two_ranks[layout])


@pytest.mark.parametrize("layout", ["cp", "sp"])
def test_another_forward_in_a_split_model_is_refused_by_name(layout, on_two_ranks):
    assert all("forward of model.layers.1 was replaced" in found[replaced] for found in on_two_ranks[layout])


def test_another_forward_in_a_whole_model_runs_with_a_warning():
    engine = lm().engine()
    replaced(engine.model)
    with pytest.warns(UserWarning, match="forward of model.layers.1 was replaced"):
        engine.accumulate(zoo.token_batches(0))
    assert not engine.full_gradients()["model.layers.1.mlp.up_proj.weight"].any()
