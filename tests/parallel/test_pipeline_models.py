"""What a model's own forward does around its blocks is kept under pp, or else refused."""

import re
from dataclasses import replace
from functools import partial

import families
import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case, assert_close, assert_ranks_match
from safetensors.torch import load_file
from spawns import recordings, run_each
from splitting import if_peft
from torch import nn
from torch.utils.checkpoint import checkpoint

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.runtime.engine_plan import plan_engine

pytestmark = pytest.mark.xdist_group("pipeline models")

WIDTH = 8


def padded_batches(step):
    batches = zoo.token_batches(step, (9, 5, 7))
    batches[0]["attention_mask"] = torch.ones(2, 9, dtype=torch.long)
    batches[0]["attention_mask"][1, 6:], batches[0]["labels"][1, 6:] = 0, -100
    batches[2]["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    return batches


def unpacked_batches(step):
    return padded_batches(step)[:2]


def family(name, batches=padded_batches, **changes):
    return Case({"pp": 3}, partial(zoo.causal_lm, name, **changes), batches, steps=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.penalty = torch.zeros(())

    def forward(self, hidden, extra=0, state=None):
        if not hasattr(self, "table"):
            self.table = torch.linspace(1, 2, WIDTH).view(1, 1, -1)
        hidden = hidden + torch.tanh(self.inner(hidden) * self.table.to(hidden) + extra)
        penalty = self.penalty = self.gate(hidden).float().square().mean()
        if isinstance(state, Queue):
            hidden = hidden + state.pop()
        elif isinstance(state, list):
            state.append(penalty)
        elif state is not None:
            state.total = state.total + penalty
        return hidden, penalty


class State:
    def __init__(self):
        self.total = torch.zeros(())


class Queue(list):
    """Each block takes a value out."""


class Net(nn.Module):
    """A language model with one habit that a pipeline has to notice."""

    def __init__(self, habit):
        super().__init__()
        torch.manual_seed(0)
        self.habit = habit
        self.head = nn.Linear(WIDTH, zoo.VOCABULARY)
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.embed, self.positions = nn.Embedding(zoo.VOCABULARY, WIDTH), nn.Embedding(16, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.embed.requires_grad_(habit != "frozen bias")
        self.positions.requires_grad_(habit != "frozen bias")

    def forward(self, input_ids):
        habit, total = self.habit, 0
        hidden = first = self.embed(input_ids) * 2
        bias = self.positions(torch.arange(input_ids.shape[1]))
        state = {"list": [], "object": State(), "queue": Queue([bias] * 4)}.get(habit)
        by_layer = torch.stack([first.sin(), first.cos(), first.tanh(), first.square()], 2)
        for number, layer in enumerate(self.layers[::-1] if habit == "reversed" else self.layers):
            if habit in ("checkpoint", "reentrant"):
                hidden, _ = checkpoint(layer, hidden, use_reentrant=habit == "reentrant")
            elif habit == "slices":
                hidden, _ = layer(hidden, by_layer[:, :, number])
            elif habit == "residual":
                hidden = hidden + layer(hidden)[0]
            elif habit == "pre-norm":
                hidden = hidden + layer(hidden * 0.5)[0]
            elif habit == "branch" and hidden.sum() > 1e9:
                continue
            elif habit == "early exit" and number == 2:
                break
            elif habit == "borrowed weight" and number == 3 and input_ids.shape[1] == 5:
                hidden, _ = layer(hidden, self.layers[2].inner.weight[0])
            else:
                extras = {"bias": bias, "frozen bias": bias, "first": first, "own bias": bias * number}
                hidden, penalty = layer(hidden, extras.get(habit, 0), state=state)
                total = total + penalty if habit == "returned" else total
        if habit == "attribute":
            total = sum(layer.penalty for layer in self.layers)
        elif state is not None:
            total = sum(state) if habit == "list" else state.total
        hidden = self.norm(hidden + first if habit == "skip" else hidden)
        logits = hidden @ self.embed.weight.t() if habit == "tied by hand" else self.head(hidden)
        return logits, total


def loss_and_penalty(output, labels):
    loss, count = zoo.next_token_loss(output[0], labels)
    return loss + output[1] * count, count


def net(habit, **strategy):
    batches = partial(zoo.token_batches, lengths=(9, 5, 7))
    case = Case(model=partial(Net, habit), batches=batches, loss_fn=loss_and_penalty, steps=1)
    return case.using(**{"pp": 2, "pp_cuts": [2]} | strategy)


def in_place():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)) for _ in range(2)]
    shared = nn.Linear(WIDTH, WIDTH)
    tied = [nn.Sequential(shared, nn.Dropout(0.0)) for _ in range(2)]
    middle = [layers[0], tied[0], layers[1], nn.ELU(inplace=True), tied[1]]
    return nn.Sequential(nn.Flatten(), nn.Linear(6, WIDTH), *middle, nn.Linear(WIDTH, 3), nn.Tanh())


def lora():
    import peft

    model = zoo.causal_lm()
    # The first stage has nothing to train.
    targets = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1, 2]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def adapters_only(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def t5():
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=zoo.VOCABULARY, dropout_rate=0.0, use_cache=False, **shape)
    return transformers.T5ForConditionalGeneration(config)


def t5_batches(step):
    return [batch | {"decoder_input_ids": batch["input_ids"].flip(1)} for batch in padded_batches(step)[:2]]


def bart():
    torch.manual_seed(0)
    shape = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_layers": 2, "decoder_attention_heads": 2}
    config = transformers.BartConfig(vocab_size=zoo.VOCABULARY, dropout=0.0, use_cache=False, **shape)
    return transformers.BartForCausalLM(config)


INTERLEAVED = {"pp_schedule": "interleaved", "pp_chunks": 2, "pp_cuts": []}
ZERO_BUBBLE = {"pp_schedule": "zero_bubble"}
HABITS = ["bias", "frozen bias", "first", "residual", "returned", "attribute", "object", "list", "slices"]
TWO_RANKS = {
    **{habit: net(habit, **INTERLEAVED) for habit in HABITS},
    **{f"{one} in bf16": net(one, precision="bf16", **ZERO_BUBBLE) for one in ("bias", "first", "returned")},
    "skip": net("skip", pp_shared="embed"),
    "tied by hand": net("tied by hand", pp_shared="embed"),
    "own bias": net("own bias", pp_shared="positions", **INTERLEAVED),
    "in-place layers": replace(REGRESSION, model=in_place).using(pp=2, **INTERLEAVED),
    "an encoder and a decoder with relative biases": Case(
        {"pp": 2, "pp_shared": ["shared", "*coder.final_layer_norm"]} | INTERLEAVED,
        t5,
        t5_batches,
        zoo.next_token_loss,
        steps=1,
    ),
    "a norm that is declared after the blocks and runs before them": Case(
        {"pp": 2}, bart, partial(zoo.token_batches, lengths=(6, 4)), zoo.next_token_loss, steps=1
    ),
}
FAMILIES = ["qwen3", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "granite", "cohere", "mixtral"]
ADAPTERS = Case(model=lora, batches=partial(zoo.token_batches, lengths=(5, 4)), optimizer=adapters_only)
THREE_RANKS = {
    **{name: family(name) for name in FAMILIES},
    "bloom, whose blocks return tuples": family("bloom"),
    # In transformers 5.17 plain OPT lets packed documents see each other, so it is no reference for them.
    "opt, which declares its last layers first": family(
        "opt", unpacked_batches, ffn_dim=48, word_embed_proj_dim=16, dropout=0.0
    ),
    "mixtral, recomputed in bf16": family("mixtral").using(recompute=True, precision="bf16", **ZERO_BUBBLE),
    **{
        f"gemma 4, whose blocks share keys and have inputs of their own, {title}": Case(
            {"pp": 3} | options, partial(families.build, "gemma4_text"), padded_batches, steps=1
        )
        for title, options in {"cut early": {"pp_cuts": [1, 2]}, "recomputed": {"recompute": True}}.items()
    },
    **if_peft({"adapters on a frozen model": ADAPTERS.using(pp=3, **ZERO_BUBBLE)}),
}
ONE_REPLICA_GATHERS = {
    "1f1b": net("borrowed weight", zero=3),
    "zero bubble": net("borrowed weight", zero=3, **ZERO_BUBBLE),
}
REFUSED_MODELS = {
    "skip": (net("skip"), "embed.weight on another pipeline stage.*pp_shared"),
    "skip, interleaved": (net("skip", **INTERLEAVED), "pp_shared"),
    "tied by hand": (net("tied by hand"), "embed.weight on another pipeline stage.*pp_shared"),
    "own bias": (net("own bias"), "layers.3 needs.*positions.weight"),
    "pre-norm": (net("pre-norm"), "layers.3 needs.* on another pipeline stage"),
    "branch": (net("branch"), "__bool__.*embed.weight"),
    "queue": (net("queue"), "take values out of a container"),
    "reversed": (net("reversed"), "out of turn"),
    "early exit": (net("early exit"), "ended without calling any of layers.2"),
    "checkpoint": (net("checkpoint"), "recompute=True"),
    "reentrant": (net("reentrant"), "recompute=True"),
}
REFUSED_CALLS = {
    "forward": "train_step",
    "backward": "train_step",
    "another stage's weight": "full_parameters",
    "output_attentions": "output_attentions would give only",
    "different batches": "different micro-batches",
    "a bad label": "a label is 500",
}


def message(action):
    with pytest.raises(MaingradError) as caught:
        action()
    return str(caught.value)


def refused_step(case):
    return message(partial(case.engine().train_step, case.batches(0)))


def refused_calls():
    case, found = Case(batches=partial(zoo.token_batches, lengths=(4, 6, 5))).using(pp=2, zero=3), {}
    engine, batches = case.engine(), case.batches(0)
    found["before"] = engine.evaluate(batches)
    found["forward"] = message(lambda: engine.model(batches[0]["input_ids"]))
    found["backward"] = message(lambda: engine.backward(torch.ones(1, requires_grad=True), 1))
    weight = engine.model.model.layers[2 if engine.rank < 2 else 0].input_layernorm.weight
    found["another stage's weight"] = message(weight.sum)
    found["output_attentions"] = message(lambda: engine.evaluate([batches[0] | {"output_attentions": True}]))
    found["different batches"] = message(lambda: engine.evaluate(case.batches(engine.rank)))
    found["after"] = engine.evaluate(batches)
    # Only the last stage of one replica can notice this one.
    wrong = batches[1] | {"labels": torch.full_like(batches[1]["labels"], 500)}
    found["a bad label"] = message(lambda: engine.train_step([batches[0], wrong][: 1 + engine.dp_rank] * 2))
    return found


@pytest.fixture(scope="module")
def on_two_ranks():
    return run_each(2, recordings(TWO_RANKS))


@pytest.fixture(scope="module")
def on_three_ranks():
    return run_each(3, recordings(THREE_RANKS))


@pytest.fixture(scope="module")
def on_four_ranks():
    refused = {name: partial(refused_step, case) for name, (case, _) in REFUSED_MODELS.items()}
    return run_each(4, recordings(ONE_REPLICA_GATHERS) | refused | {"calls": refused_calls})


@pytest.mark.parametrize("name", TWO_RANKS)
def test_what_blocks_share_with_the_code_around_them_crosses_stages(name, on_two_ranks):
    assert_ranks_match(TWO_RANKS[name], on_two_ranks[name])


@pytest.mark.parametrize("name", THREE_RANKS)
def test_a_family_on_three_stages_matches_the_reference(name, on_three_ranks):
    assert_ranks_match(THREE_RANKS[name], on_three_ranks[name])


@pytest.mark.parametrize("name", ONE_REPLICA_GATHERS)
def test_a_gather_that_only_one_replica_needs(name, on_four_ranks):
    assert_ranks_match(ONE_REPLICA_GATHERS[name], on_four_ranks[name])


@pytest.mark.parametrize("name", REFUSED_MODELS)
def test_a_forward_that_cannot_cross_stages_is_refused_on_every_rank(name, on_four_ranks):
    assert all(re.search(REFUSED_MODELS[name][1], found) for found in on_four_ranks[name])


@pytest.mark.parametrize("name", REFUSED_CALLS)
def test_a_call_that_cannot_work_is_refused_on_every_rank(name, on_four_ranks):
    assert all(REFUSED_CALLS[name] in found[name] for found in on_four_ranks["calls"])


def test_a_refused_schedule_leaves_no_message_behind(on_four_ranks):
    assert all(found["after"] == found["before"] for found in on_four_ranks["calls"])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.first = nn.BatchNorm1d(6, affine=False), nn.BatchNorm1d(6, momentum=None)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(4))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.last(hidden)[:, :3]


def statistics(case, folder):
    engine = case.engine()
    engine.train_step(case.batches(0))
    engine.save(folder / "checkpoint")
    engine.train_step(case.batches(1))
    engine.load(folder / "checkpoint")
    engine.train_step(case.batches(2))
    engine.export(folder / "model")
    engine.train_step(case.batches(3))
    return load_file(folder / "model" / "model.safetensors"), engine.evaluate(case.batches(4)).loss


def test_running_statistics_move_as_in_one_process(tmp_path):
    case = replace(REGRESSION, model=Normed, optimizer=partial(_sgd, 0.1))
    expected, loss = statistics(case, tmp_path / "alone")
    staged = case.using(pp=2, pp_schedule="interleaved", pp_chunks=2)
    for found, staged_loss in run_ranks(2, statistics, staged, tmp_path / "staged"):
        assert "last.running_mean" in found
        assert_close(found, expected, 1e-5)
        assert staged_loss == pytest.approx(loss, rel=1e-5)


def _sgd(rate, model):
    return torch.optim.SGD(model.parameters(), lr=rate)


def engine_plan(model, **options):
    return plan_engine(model, {}, Strategy(**options), 1024, torch.bfloat16)


def test_cuts_count_the_head():
    with torch.device("meta"):
        small, large = (zoo.causal_lm(num_hidden_layers=11, vocab_size=size) for size in (8, 1200))
    assert engine_plan(small, pp=2).stages.cuts == (6,)
    # The head costs as much as five blocks, and the embedding nothing.
    assert engine_plan(large, pp=2).stages.cuts == (8,)
    assert engine_plan(large, pp=2, pp_cuts=[3]).stages.cuts == (3,)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"pp": 4}, "at least 4 blocks, and the model has 3"),
        ({"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2}, "pp=2 x pp_chunks=2 needs at least 4"),
        ({"pp": 2, "pp_schedule": "interleaved"}, "would be 1f1b: set pp_chunks=2"),
        ({"pp": 2, "pp_cuts": [1, 2]}, r"1 rising number\(s\) from 1 to 2, such as \[1\]"),
        ({"pp": 2, "pp_cuts": [3]}, "from 1 to 2"),
        ({"pp": 2, "pp_cuts": [0]}, "from 1 to 2"),
        ({"pp": 2, "pp_cuts": "1"}, "each item of pp_cuts must be a whole number"),
        ({"pp_cuts": [1]}, "no effect"),
        ({"pp": 2, "pp_shared": ["*.mlp"]}, "is in a block"),
        ({"pp": 2, "pp_shared": ["nothing"]}, "no module matches"),
    ],
)
def test_options_that_cannot_work(options, pattern):
    with pytest.raises(maingrad.MaingradError, match=pattern):
        engine_plan(zoo.causal_lm(), **options)


def test_the_models_own_checkpointing_is_refused_at_once():
    model = zoo.causal_lm()
    model.gradient_checkpointing_enable()
    with pytest.raises(MaingradError, match="recompute=True"):
        engine_plan(model, pp=2)
