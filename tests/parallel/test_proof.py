"""A split is proved before it is used, and what fails is kept whole or refused."""

import re
import warnings
from dataclasses import replace
from functools import partial

import families
import pytest
import torch
import transformers
import zoo
from reference import assert_ranks_match, record
from spawns import run_each
from splitting import lm, small
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import maingrad
from maingrad.comm.threads import ThreadGroup, Threads
from maingrad.parallel.proof import specimen, trial
from maingrad.parallel.proof.search import prove
from maingrad.runtime.engine_plan import plan_engine

pytestmark = pytest.mark.xdist_group("proof")

TP, SP, CP = {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}


def proved(model, **options):
    strategy = maingrad.Strategy(**options)
    plan = partial(plan_engine, model, {}, strategy, strategy.tp * strategy.cp, torch.float32)
    estimate = plan()
    return plan(prove(model, estimate.plan, strategy, estimate.choices, torch.device("cpu"), torch.float32))


class Altered(nn.Module):
    """A feed-forward network with the usual names, which the config's plan splits."""

    def __init__(self, network, how):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = network.gate_proj, network.up_proj, network.down_proj
        self.how = how

    def forward(self, x):
        if self.how == "shifts tokens":
            x = x + x.roll(1, -2)
        inner = self.gate_proj(x).tanh() * self.up_proj(x)
        if self.how == "centres features":
            inner = inner - inner.mean(-1, keepdim=True)
        if self.how == "scales only the gradient":
            scaled = inner * inner.detach().abs().mean(-1, keepdim=True)
            inner = inner + scaled - scaled.detach()
        if self.how == "reads a weight":
            return inner @ self.down_proj.weight.t()
        return self.down_proj(inner)


def altered(how):
    model = small(num_hidden_layers=3)
    model.model.layers[1].mlp = Altered(model.model.layers[1].mlp, how)
    return model


def rolling_blocks(which):
    model = small(num_hidden_layers=3)

    class Rolling(type(model.model.layers[0])):
        def forward(self, hidden_states, **kwargs):
            return super().forward(hidden_states + hidden_states.roll(1, 1), **kwargs)

    for number in which:
        model.model.layers[number].__class__ = Rolling
    model._no_split_modules = {"LlamaDecoderLayer", "Rolling"}
    return model


def reading_a_row(path):
    """The row is in the first rank's shard and has no effect, so that no output or gradient shows it."""
    model = small()

    class Reading(type(model.model)):
        def forward(self, input_ids, **kwargs):
            row = self.get_submodule(path).weight[0]
            embedded = torch.where(input_ids[..., None] < 0, row, self.embed_tokens(input_ids))
            return super().forward(**kwargs | {"inputs_embeds": embedded})

    model.model.__class__ = Reading
    return model


def with_model(build, *args, **options):
    return replace(lm(), model=partial(build, *args)).using(**options)


def batch_norm_in_a_block():
    model = small()
    norm = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(32), nn.Unflatten(0, (2, -1)))
    model.model.layers[1].input_layernorm = norm
    return model


FAILING = {
    "Gemma 3n's sparsity": (
        with_model(families.build, "gemma3n_text", **TP),
        "activations of *.mlp under tp",
    ),
    "centred features": (with_model(altered, "centres features", **SP), "activations of *.mlp under tp"),
    "a wrong gradient": (
        with_model(altered, "scales only the gradient", **TP),
        "activations of *.mlp under tp",
    ),
    "a weight that is read": (with_model(altered, "reads a weight", **TP), "*.mlp under tp"),
    "a row of the embedding": (with_model(reading_a_row, "embed_tokens", **TP), "embed_tokens under tp"),
    "a row of a block": (with_model(reading_a_row, "layers.0.mlp.up_proj", **TP), "*.mlp under tp"),
    "shifted tokens, cp": (with_model(altered, "shifts tokens", **CP), "sequence in *.mlp under cp"),
    "shifted tokens, sp": (with_model(altered, "shifts tokens", **SP), "sequence in *.mlp under sequence"),
    "a block that mixes": (with_model(rolling_blocks, [1], **CP), "sequence in model.layers.* under cp"),
}
RELAY = with_model(families.build, "zaya", **CP)


def _with_words(case):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        table = case.engine().describe()
    return record(case), table, [str(warning.message) for warning in said]


@pytest.fixture(scope="module")
def on_two_ranks():
    scenarios = {name: partial(_with_words, case) for name, (case, _) in FAILING.items()}
    scenarios["relay"] = partial(record, RELAY)
    scenarios["sound"] = partial(_with_words, lm().using(**SP))
    return run_each(2, scenarios | {"BatchNorm": partial(record, with_model(batch_norm_in_a_block, **CP))})


@pytest.mark.parametrize("name", FAILING)
def test_what_fails_the_proof_is_kept_whole_and_trains_exactly(name, on_two_ranks):
    assert_ranks_match(FAILING[name][0], [records for records, _, _ in on_two_ranks[name]])


@pytest.mark.parametrize("name", FAILING)
def test_the_table_and_one_warning_name_what_is_kept_whole(name, on_two_ranks):
    (_, table, said), (_, _, by_other_rank) = on_two_ranks[name]
    assert FAILING[name][1] in table["kept whole"]
    assert [sum(FAILING[name][1] in line for line in lines) for lines in (said, by_other_rank)] == [1, 0]


def test_a_sound_split_is_called_proved_and_nothing_is_kept_whole(on_two_ranks):
    _, table, said = on_two_ranks["sound"][0]
    assert table["split"].startswith("proved") and "kept whole" not in table and not said


def test_state_that_a_block_hands_to_another_of_its_kind_stays_sliced(on_two_ranks):
    assert_ranks_match(RELAY, on_two_ranks["relay"])


def test_batch_norm_in_a_block_sees_the_whole_sequence(on_two_ranks):
    assert_ranks_match(with_model(batch_norm_in_a_block, **CP), on_two_ranks["BatchNorm"])


def test_only_the_kind_of_block_that_fails_is_kept_whole():
    layers = proved(altered("centres features"), **TP).splits.layers
    assert [layers[f"model.layers.{n}.mlp.up_proj"].whole_outside for n in range(3)] == [False, True, False]


def test_an_indexer_that_a_few_tokens_cannot_test_stays_whole_and_sees_the_whole_sequence():
    engine_plan = proved(families.build("deepseek_v32"), **TP, **CP)
    assert not any("indexer" in name for name in engine_plan.splits.layers)
    assert not engine_plan.stack.across


WIDE = {"hidden_size": 64}


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "llama4_text", "gpt_oss"])
def test_weights_that_share_memory_lead_to_the_same_plan(family, monkeypatch):
    """At a published model's size they all do."""
    model = families.build(family, **WIDE)
    separate = proved(model, **SP)
    monkeypatch.setattr(specimen, "_SMALL", 2**9)
    pooled = proved(model, **SP)
    assert (pooled.choices.made, pooled.splits.summed) == (separate.choices.made, separate.splits.summed)


def test_blocks_of_one_kind_share_a_specimen_whose_experts_are_wrapped_once():
    layers = {
        "num_hidden_layers": 6,
        "no_rope_layers": [1] * 6,
        "moe_layers": [*range(6)],
        "layer_types": None,
    }
    assert proved(families.build("llama4_text", **layers), **SP).splits.splits


@pytest.mark.slow
@pytest.mark.parametrize("family", families.NAMED)
def test_at_its_published_size_a_family_passes_its_first_trial(family):
    with maingrad.empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    engine_plan = proved(model, **SP, **CP)
    assert not engine_plan.stack.gathered
    routers = [spec for spec in engine_plan.specs if spec.name.endswith((".gate.weight", ".router.weight"))]
    assert all(spec.partial for spec in routers)


def test_a_recurrence_is_split_by_heads_though_its_output_layer_comes_first():
    engine_plan = proved(families.build("qwen3_5_text", **WIDE), **CP)
    assert "model.layers.0.linear_attn" in engine_plan.stack.by_heads


def test_a_running_sum_in_a_helper_keeps_a_module_from_the_slices():
    class Capacity(Altered):
        def full(self, x):
            return (x[..., :1] > 0).cumsum(-2) > 1000

        def forward(self, x):
            return super().forward(x).masked_fill(self.full(x), 0)

    model = small()
    model.model.layers[1].mlp = Capacity(model.model.layers[1].mlp, None)
    assert list(proved(model, **CP).stack.gathered) == ["model.layers.1.mlp"]


def test_a_closure_around_the_forward_is_left_out_and_hooks_in_the_blocks_are_named():
    model = small()
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
    engine_plan = proved(model, **SP)
    assert engine_plan.choices.proved and not engine_plan.stack.gathered
    assert specimen.left_out(model, engine_plan.plan.blocks) == ["model.layers.1.mlp.act_fn"]


def steered(*, bare=False, trainable=True):
    model = small()
    steer = nn.Parameter(torch.ones(32)) if bare else nn.Linear(32, 32)
    model.model.steer = steer.requires_grad_(trainable)
    return model


def softmax_between():
    return nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 8))


REFUSALS = [
    (softmax_between, TP | {"tp_plan": ["0=colwise", "2=rowwise"]}, "tp_plan says, the model computes some"),
    (partial(rolling_blocks, range(3)), CP, "model.layers.* gives another result on a slice"),
    (steered, SP, "add 'model.steer=replicated_with_grad_allreduce'"),
    (partial(steered, bare=True), SP, "where model.steer is used. Put it in a module"),
]


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_what_cannot_be_kept_whole_is_refused(build, options, message):
    with pytest.raises(maingrad.MaingradError, match=re.escape(message)):
        proved(build(), **options)


def test_a_parameter_between_the_blocks_may_be_frozen_or_have_a_style():
    def summed(model, *tp_plan):
        return {spec.partial for spec in proved(model, tp_plan=tp_plan, **SP).specs if "steer" in spec.name}

    assert summed(steered(), "*.steer=replicated_with_grad_allreduce") == {True}
    assert summed(steered(), "*.steer=replicated") == summed(steered(trainable=False)) == {False}


def test_a_norm_between_split_layers_is_summed_though_its_style_says_otherwise():
    model = nn.Sequential(nn.Linear(8, 8), nn.PReLU(), nn.Linear(8, 8))
    specs = proved(model, tp=2, tp_plan=["0=colwise", "1=replicated", "2=rowwise"]).specs
    assert [spec.name for spec in specs if spec.partial] == ["1.weight"]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, y):
        return self.down(self.up(x + y))


def test_a_model_that_takes_no_made_up_input_keeps_its_plan_and_is_called_unproved():
    engine_plan = proved(TwoInputs(), tp=2, tp_plan=["up=colwise", "down=rowwise"])
    assert "TwoInputs does not run on made-up inputs" in engine_plan.choices.unproved
    assert set(engine_plan.splits.layers) == {"up", "down"}


def test_the_proof_leaves_the_model_its_hooks_and_the_generator_alone():
    model, calls = small("gpt2", resid_pdrop=0.5), []
    model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    weights, state = zoo.named(model), torch.get_rng_state()
    assert proved(model, **SP, **CP).choices.proved
    assert not calls and torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(p, weights[name]) and p.grad is None for name, p in model.named_parameters())


def test_blocks_of_one_kind_are_proved_once():
    twins = proved(small("gemma2", num_hidden_layers=6), **TP).choices.twins
    assert list(twins.values()) == ["model.layers.0", "model.layers.1"] * 3


def test_a_configs_list_of_all_layers_does_not_make_each_a_kind():
    model = small(num_hidden_layers=4)
    model.config.moe_layers = [0, 1, 2, 3]
    assert set(proved(model, **TP).choices.twins.values()) == {"model.layers.0"}


class LargestStorage(TorchDispatchMode):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not result.is_meta:
            self.sizes.append(result.untyped_storage().nbytes() // 4)
        return result


def test_the_proof_holds_neither_the_vocabulary_nor_all_experts(monkeypatch):
    sizes, run = [], trial.Trial._run

    def watched(*args, **kwargs):
        with LargestStorage(sizes):
            return run(*args, **kwargs)

    monkeypatch.setattr(trial.Trial, "_run", watched)
    monkeypatch.setattr(specimen, "_SMALL", 2**13)
    shape = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096, "num_local_experts": 16}
    with maingrad.empty_weights():
        model = small("mixtral", output_router_logits=False, **shape)
    assert proved(model, **SP).splits.experts
    assert max(sizes) < 1.1 * (2 * 512 * 256)  # one expert's gate and up; the table is four times that


def test_a_thread_that_fails_ends_the_others():
    threads = Threads(3)

    def work(rank):
        if rank == 1:
            raise ValueError("the cause")
        ThreadGroup(threads, (0, 1, 2), rank).all_reduce(torch.ones(1))

    with pytest.raises(ValueError, match="the cause"):
        threads.run(work)
