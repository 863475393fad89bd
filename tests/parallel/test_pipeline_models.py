"""What a model's own forward does around its blocks is kept under pp, or else refused."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case, assert_close, check
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.runtime.engine_plan import plan_engine

WIDTH = 8


def padded_batches(step):
    batches = zoo.token_batches(step, (9, 5, 7))
    batches[0]["attention_mask"] = torch.ones(2, 9, dtype=torch.long)
    batches[0]["attention_mask"][1, 6:], batches[0]["labels"][1, 6:] = 0, -100
    batches[2]["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    return batches


def unpacked_batches(step):
    return padded_batches(step)[:2]


def test_families():
    families = ["qwen3", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "granite", "cohere", "mixtral"]
    models = [partial(zoo.causal_lm, family) for family in families]
    # OPT declares its last layers before its blocks, and Bloom's blocks return tuples.
    opt = partial(zoo.causal_lm, "opt", ffn_dim=48, word_embed_proj_dim=16, dropout=0.0)
    models.append(partial(zoo.causal_lm, "bloom"))
    cases = [Case(model=model, batches=padded_batches, steps=1).using(pp=3) for model in models]
    # In transformers 5.17 plain OPT lets packed documents see each other, so it is no reference for them.
    cases.append(Case(model=opt, batches=unpacked_batches, steps=1).using(pp=3))
    check(3, *cases, cases[7].using(recompute=True, precision="bf16", pp_schedule="zero_bubble"))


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
        if isinstance(state, list):
            state.append(penalty)
        elif state is not None:
            state.total = state.total + penalty
        return hidden, penalty


class State:
    def __init__(self):
        self.total = torch.zeros(())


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
        state = {"list": [], "object": State()}.get(habit)
        for number, layer in enumerate(self.layers[::-1] if habit == "reversed" else self.layers):
            if habit in ("checkpoint", "reentrant"):
                hidden, _ = checkpoint(layer, hidden, use_reentrant=habit == "reentrant")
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


def test_what_blocks_and_the_code_around_them_share():
    interleaved = {"pp_schedule": "interleaved", "pp_chunks": 2, "pp_cuts": []}
    habits = ["bias", "frozen bias", "first", "residual", "returned", "attribute", "object"]
    check(
        2,
        *(net(habit, **interleaved) for habit in habits),
        *(net(habit, precision="bf16", pp_schedule="zero_bubble") for habit in ("bias", "first", "returned")),
        net("skip", pp_shared="embed"),
        net("tied by hand", pp_shared="embed"),
        net("own bias", pp_shared="positions", **interleaved),
        replace(REGRESSION, model=in_place).using(pp=2, **interleaved),
    )


def test_a_gather_that_only_one_replica_needs():
    check(4, net("borrowed weight", zero=3), net("borrowed weight", zero=3, pp_schedule="zero_bubble"))


def lora():
    peft = pytest.importorskip("peft")
    model = zoo.causal_lm()
    # The first stage has nothing to train.
    targets = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1, 2]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def test_adapters_on_a_frozen_model():
    pytest.importorskip("peft")
    case = Case(model=lora, batches=partial(zoo.token_batches, lengths=(5, 4)), optimizer=adapters_only)
    check(3, case.using(pp=3, pp_schedule="zero_bubble"))


def adapters_only(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def t5():
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=zoo.VOCABULARY, dropout_rate=0.0, use_cache=False, **shape)
    return transformers.T5ForConditionalGeneration(config)


def t5_batches(step):
    return [batch | {"decoder_input_ids": batch["input_ids"].flip(1)} for batch in padded_batches(step)[:2]]


def test_an_encoder_and_a_decoder_with_relative_biases():
    case = Case(model=t5, batches=t5_batches, loss_fn=zoo.next_token_loss, steps=1)
    shared = ["shared", "*coder.final_layer_norm"]
    check(2, case.using(pp=2, pp_schedule="interleaved", pp_chunks=2, pp_shared=shared))


def bart():
    torch.manual_seed(0)
    shape = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_layers": 2, "decoder_attention_heads": 2}
    config = transformers.BartConfig(vocab_size=zoo.VOCABULARY, dropout=0.0, use_cache=False, **shape)
    return transformers.BartForCausalLM(config)


def test_a_norm_that_is_declared_after_the_blocks_and_runs_before_them():
    batches = partial(zoo.token_batches, lengths=(6, 4))
    check(2, Case({"pp": 2}, bart, batches, zoo.next_token_loss, steps=1))


def message(action):
    with pytest.raises(MaingradError) as caught:
        action()
    return str(caught.value)


def refusals(habits):
    found = {}
    for habit in habits:
        case = net(habit)
        found[habit] = message(partial(case.engine().train_step, case.batches(0)))

    case = net("skip", pp_schedule="interleaved", pp_chunks=2, pp_cuts=[])
    found["interleaved"] = message(partial(case.engine().train_step, case.batches(0)))

    case = Case(batches=partial(zoo.token_batches, lengths=(4, 6, 5))).using(pp=2, zero=3)
    engine, batches = case.engine(), case.batches(0)
    expected = engine.evaluate(batches)
    found["call"] = message(lambda: engine.model(batches[0]["input_ids"]))
    found["backward"] = message(lambda: engine.backward(torch.ones(1, requires_grad=True), 1))
    weight = engine.model.model.layers[2 if engine.rank < 2 else 0].input_layernorm.weight
    found["weight"] = message(weight.sum)
    found["attentions"] = message(lambda: engine.evaluate([batches[0] | {"output_attentions": True}]))
    found["data"] = message(lambda: engine.evaluate(case.batches(engine.rank)))
    assert engine.evaluate(batches) == expected  # a refused schedule leaves no message behind
    # Only the last stage of one replica can notice this one.
    wrong = batches[1] | {"labels": torch.full_like(batches[1]["labels"], 500)}
    found["label"] = message(lambda: engine.train_step([batches[0], wrong][: 1 + engine.dp_rank] * 2))
    return found


def test_refusals_reach_every_rank():
    expected = {
        "skip": "embed.weight on another pipeline stage.*pp_shared",
        "tied by hand": "embed.weight on another pipeline stage.*pp_shared",
        "own bias": "layers.3 needs.*positions.weight",
        "pre-norm": "layers.3 needs.* on another pipeline stage",
        "branch": "__bool__.*embed.weight",
        "list": "fill a container",
        "reversed": "out of turn",
        "early exit": "ended without calling any of layers.2",
        "checkpoint": "recompute=True",
        "reentrant": "recompute=True",
    }
    ranks = run_ranks(4, refusals, list(expected))
    expected |= {"call": "train_step", "backward": "train_step", "weight": "full_parameters"}
    expected |= {"attentions": "output_attentions would give only"}
    expected |= {"data": "different micro-batches", "label": "a label is 500", "interleaved": "pp_shared"}
    for found in ranks:
        for name, pattern in expected.items():
            with pytest.raises(MaingradError, match=pattern):
                raise MaingradError(found[name])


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


def test_running_statistics(tmp_path):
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
        ({"pp": 2, "pp_cuts": "1"}, "list of block numbers"),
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
