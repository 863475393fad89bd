"""Tensor and sequence parallel against the reference, on real ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import Case, assert_close, assert_ranks_match, errors, plain_gradients
from spawns import recordings, run_each
from splitting import (
    FAMILIES,
    TIED,
    checkpointed,
    if_peft,
    lm,
    padded_and_packed,
    partly_frozen,
    sequence_loss,
    small,
    with_lora,
)
from torch import nn

import maingrad
from maingrad.comm.group import Group, Work
from maingrad.parallel.tensor import linear as split_linear

pytestmark = pytest.mark.xdist_group("tensor parallel")

MODES = {"tp": {"sequence_parallel": False}, "sp": {"sequence_parallel": True}}


def in_both_modes(tp, cases):
    return {
        f"{name}, {mode}": case.using(tp=tp, **MODES[mode]) for name, case in cases.items() for mode in MODES
    }


class InPlace(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.up_proj, self.down_proj = network.up_proj, network.down_proj

    def forward(self, x):
        x *= 2
        return self.down_proj(self.up_proj(x).tanh())


def steered_and_in_place():
    model = small()
    trunk = model.model
    trunk.steer = nn.Linear(32, 32)
    trunk.layers[0].register_forward_hook(lambda _, args, output: output + trunk.steer(output))
    trunk.layers[1].mlp = InPlace(trunk.layers[1].mlp)
    return model


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head, self.qkv, self.out = 4, nn.Linear(16, 48), nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        heads = [
            t.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        ]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """Its columns do not share their input, and one output is changed in place."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.slope = nn.Linear(16, 21), nn.Linear(16, 21), nn.PReLU()
        self.down = nn.Linear(21, 16)

    def forward(self, x):
        return self.down(self.slope(self.up(x).relu_() - 0.1) * self.gate(x.tanh())).add_(x)


def own_model():
    # With some weights the slope's one gradient nearly cancels, and plain fp32 is itself 1e-5 from float64.
    torch.manual_seed(3)
    return nn.Sequential(
        *(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 16), nn.BatchNorm1d(16), Gated(), nn.Linear(16, 3))
    )


def own_language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(zoo.VOCABULARY, 16), CausalAttention(), nn.Linear(16, zoo.VOCABULARY))


def pairs(step):
    return [(batch["input_ids"], batch["labels"]) for batch in zoo.token_batches(step, lengths=(6, 3))]


TP, SP = {"tp": 2}, {"tp": 2, "sequence_parallel": True}
STRADDLING = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 3}
ONE_STEP = replace(TIED, steps=1)
UNEVEN = replace(TIED, batches=partial(zoo.token_batches, lengths=(7, 4, 5))).using(**TP)
MLP_PLAN = ["0=colwise", "2=rowwise", "*.up=colwise", "*.gate=colwise", "*.down=rowwise"]
MLP_PLAN += ["PReLU=replicated_with_grad_allreduce", "5=colwise_gather_output"]
LM_PLAN = {"0": "embedding_rowwise", "*.qkv": "qkv_colwise", "*.out": "rowwise", "*.norm": "replicated"}

TWO_RANKS = in_both_modes(
    2,
    {family: lm(family) for family in FAMILIES}
    | if_peft(
        {f"LoRA on {name}": replace(lm(), model=partial(with_lora, name)) for name in ("qwen2", "phi3")}
    )
    | {
        "olmo2, whose own plan gathers outputs": lm("olmo2"),
        "bf16": ONE_STEP.using(precision="bf16"),
        "fp16": ONE_STEP.using(precision="fp16", initial_loss_scale=16.0),
        "O1 with recomputation": ONE_STEP.using(precision="bf16", amp_level="O1", recompute=True),
        "keep_fp32": ONE_STEP.using(
            precision="bf16", keep_fp32=["*RMSNorm", "*.1.mlp", "*.0.self_attn.k_proj", "lm_head"]
        ),
        "frozen weights": replace(lm(), model=partly_frozen),
        "reentrant checkpointing": replace(lm(), model=partial(checkpointed, True)),
        "non-reentrant checkpointing": replace(lm(), model=partial(checkpointed, False)),
        "padding and packing": replace(lm("mistral"), batches=padded_and_packed),
        "a loss_fn": replace(lm(), loss_fn=sequence_loss),
    },
) | {
    "key-value heads that straddle ranks": lm("qwen2", **STRADDLING).using(**TP),
    "fused key-value heads that straddle ranks": lm("phi3", **STRADDLING).using(**SP),
    "granite, by its own plan": lm("granite").using(**SP),
    "stablelm, which has no plan": lm("stablelm").using(**SP),
    "opt, which has no plan": lm(
        "opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, pad_token_id=0
    ).using(**TP),
    "replicated experts": lm("mixtral").using(**TP, tp_plan={"*.mlp": "replicated"}),
    "transposed weights in bf16": lm("gpt2").using(**TP, precision="bf16"),
    "a layer between blocks, and an input changed in place": replace(lm(), model=steered_and_in_place).using(
        **SP, tp_plan={"*.steer": "replicated_with_grad_allreduce"}
    ),
    "a user's MLP": Case(TP | {"tp_plan": MLP_PLAN}, own_model, zoo.vector_batches, zoo.squared_error),
    "a user's language model": Case(TP | {"tp_plan": LM_PLAN}, own_language_model, pairs),
}
FOUR_RANKS = in_both_modes(
    4,
    {
        "two key-value heads with q/k norms": lm("qwen3"),
        "two fused key-value heads": lm("phi3"),
        "one key-value head and an uneven MLP": lm("qwen2", num_key_value_heads=1, intermediate_size=50),
    },
) | {
    "data parallel": UNEVEN,
    "zero 1 with offload": UNEVEN.using(zero=1, sequence_parallel=True, offload=True),
    "zero 2": replace(UNEVEN, model=partial(small, "qwen3", num_key_value_heads=1)).using(zero=2),
    "zero 3 with recomputation": UNEVEN.using(zero=3, sequence_parallel=True, recompute=True),
}


def _masks(options):
    """What dropout kept: of the embeddings, of the heads' own values, and of the attention's output."""
    model = small("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    block = model.transformer.h[1]
    block.mlp.act = nn.Dropout(0.5)
    kept = {}
    for name, module in {
        "start": model.transformer.drop,
        "shard": block.mlp.act,
        "end": block.mlp.dropout,
    }.items():
        module.register_forward_hook(
            lambda _, args, out, name=name: kept.setdefault(name, []).append(out != 0)
        )
    engine = maingrad.Engine(model, zoo.adamw(model), maingrad.Strategy(precision="fp32", **options))
    engine.accumulate(zoo.token_batches(0, lengths=(8,)))
    return {name: masks[0] for name, masks in kept.items()}, engine.full_gradients()


def _unequal_gradients():
    """As kernels that are not deterministic give. Returns the weights that each rank has whole."""
    model = small("gpt2")
    model.transformer.wpe.weight.register_hook(lambda grad: grad + 1e-3 * torch.distributed.get_rank())
    engine = maingrad.Engine(model, zoo.adamw(model), maingrad.Strategy(precision="fp32", tp=2))
    for step in range(2):
        engine.train_step(zoo.token_batches(step, lengths=(5,)))
    return model.transformer.wpe.weight.detach().clone()


def _order_of_backward():
    model = small(num_hidden_layers=1)
    engine = maingrad.Engine(model, zoo.adamw(model), maingrad.Strategy(precision="fp32", tp=2))
    loss = model.model(input_ids=torch.arange(6)[None], use_cache=False).last_hidden_state.square().sum()
    events, all_reduce, add_outer = [], Group.all_reduce, split_linear.add_outer

    def start(group, tensor):
        events.append("start")
        return Work([all_reduce(group, tensor)], lambda: events.append("wait"))

    Group.all_reduce = start
    split_linear.add_outer = lambda *operands: (events.append("weight"), add_outer(*operands))
    engine.backward(loss, 1)
    Group.all_reduce, split_linear.add_outer = all_reduce, add_outer
    return events


PROMPT = torch.arange(3, 8)[None]


def tied_phi3():
    return small("phi3", tie_word_embeddings=True)


def _hand_written_loop(mode, folder):
    model = tied_phi3()
    engine = maingrad.Engine(
        model, zoo.adamw(model), maingrad.Strategy(precision="fp32", **TP, **MODES[mode])
    )
    for batch in zoo.token_batches(0, lengths=(7, 4)):
        engine.backward(*zoo.next_token_loss(model(batch["input_ids"]), batch["labels"]))
    tokens = model.generate(PROMPT, max_new_tokens=4, do_sample=False)
    found = {"tokens": tokens, "gradients": engine.full_gradients(), "export": folder / mode}
    found["elements"] = sum(parameter.numel() for parameter in model.parameters())
    engine.export(found["export"])
    with pytest.raises(Exception) as unknown_token:
        model(torch.tensor([[zoo.VOCABULARY]]))
    weight = model.model.norm.weight if mode == "sp" else model.lm_head.weight
    with pytest.raises(maingrad.MaingradError) as direct_use:
        engine.backward(model(tokens).logits.sum() + weight.square().sum(), 1)
    return found | {"unknown token": unknown_token.type, "direct use": str(direct_use.value)}


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    loops = {mode: partial(_hand_written_loop, mode, tmp_path_factory.mktemp(mode)) for mode in MODES}
    return run_each(
        2, recordings(TWO_RANKS) | loops | {"copies": _unequal_gradients, "order": _order_of_backward}
    )


@pytest.fixture(scope="module")
def on_four_ranks():
    masks = {
        (mode, again): partial(_masks, TP | MODES[mode] | {"recompute": again})
        for mode in MODES
        for again in (False, True)
    }
    return run_each(4, recordings(FOUR_RANKS) | masks)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_match_the_reference(name, on_two_ranks):
    assert_ranks_match(TWO_RANKS[name], on_two_ranks[name])


@pytest.mark.parametrize("name", FOUR_RANKS)
def test_four_ranks_match_the_reference(name, on_four_ranks):
    assert_ranks_match(FOUR_RANKS[name], on_four_ranks[name])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("mode", "replicated"), [("tp", {"start", "end"}), ("sp", {"start"})])
def test_ranks_share_dropout_masks_only_for_replicated_activations(
    mode, replicated, recompute, on_four_ranks
):
    first, second, other_replica, _ = (masks for masks, _ in on_four_ranks[mode, recompute])
    assert {name for name in first if torch.equal(first[name], second[name])} == replicated
    assert not any(torch.equal(first[name], other_replica[name]) for name in first)


@pytest.mark.parametrize("mode", MODES)
def test_recomputation_draws_the_same_masks_again(mode, on_four_ranks):
    assert_close(on_four_ranks[mode, True][0][1], on_four_ranks[mode, False][0][1], 0)


def test_replicated_weights_stay_equal_though_their_gradients_differ(on_two_ranks):
    assert torch.equal(*on_two_ranks["copies"])


def test_one_all_reduce_for_each_group_of_columns_overlaps_their_weight_gradients(on_two_ranks):
    gate_and_up, q_k_and_v = "start weight weight wait", "start weight weight weight wait"
    assert " ".join(on_two_ranks["order"][0]) == f"weight {gate_and_up} weight {q_k_and_v}"


@pytest.mark.parametrize("mode", MODES)
def test_a_hand_written_loop_has_the_plain_gradients(mode, on_two_ranks):
    expected = plain_gradients(tied_phi3(), zoo.token_batches(0, lengths=(7, 4)))[0]
    assert_close(on_two_ranks[mode][1]["gradients"], expected, 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_generation_gives_the_plain_tokens(mode, on_two_ranks):
    expected = tied_phi3().generate(PROMPT, max_new_tokens=4, do_sample=False)
    assert torch.equal(on_two_ranks[mode][1]["tokens"], expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_token_beyond_the_vocabulary_fails_as_in_one_process(mode, on_two_ranks):
    assert [rank["unknown token"] for rank in on_two_ranks[mode]] == [IndexError] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_reads_a_weight_with_a_partial_gradient_is_refused(mode, on_two_ranks):
    assert all("directly" in rank["direct use"] for rank in on_two_ranks[mode])


def test_only_the_norms_are_replicated(on_two_ranks):
    plain = tied_phi3()
    norms = sum(parameter.numel() for parameter in plain.parameters() if parameter.dim() == 1)
    assert sum(rank["elements"] for rank in on_two_ranks["sp"]) == plain.num_parameters() + norms


def test_an_export_is_the_whole_model(on_two_ranks):
    exported = transformers.AutoModelForCausalLM.from_pretrained(on_two_ranks["sp"][0]["export"])
    tokens = on_two_ranks["sp"][0]["tokens"]
    assert (exported.config.num_attention_heads, exported.config.num_key_value_heads) == (4, 2)
    assert torch.equal(exported(tokens).logits, tied_phi3()(tokens).logits)


SMOL = "HuggingFaceTB/SmolLM2-135M"
_WATCHED = ("model.norm.weight", "layers.0.self_attn.k_proj.weight", "layers.29.mlp.down_proj.weight")


def _text():
    ids = torch.tensor([[504, 3575, 282, 4649, 314, 7042, 30, 48000, 17, 20000, 198]])
    return [{"input_ids": ids, "labels": ids}]


def _smol_lm():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(SMOL))
    strategy = maingrad.Strategy(precision="fp32", tp=3, sequence_parallel=True)
    engine = maingrad.Engine(model, torch.optim.SGD(model.parameters(), lr=0.0), strategy, weights=SMOL)
    engine.accumulate(_text())
    gradients = {name: value for name, value in engine.full_gradients().items() if name.endswith(_WATCHED)}
    return gradients, engine.step()


@pytest.mark.slow
def test_smol_lm_with_its_real_weights():
    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{SMOL} cannot be downloaded")
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(name.endswith(_WATCHED))

    def gradients():
        ids = _text()[0]["input_ids"]
        loss = nn.functional.cross_entropy(plain(ids, use_cache=False).logits[0, :-1], ids[0, 1:])
        watched = {name: value for name, value in plain.named_parameters() if value.requires_grad}
        return dict(zip(watched, torch.autograd.grad(loss, list(watched.values())), strict=True)), loss.item()

    single, _ = gradients()
    plain.double()
    exact, loss = gradients()
    found, result = run_ranks(3, _smol_lm, timeout=300)[0]
    # With these weights plain FP32 is itself 2.7e-5 off, so no other order of sums can be within 1e-5 of it.
    assert_close(found, exact, 1.5 * max(errors(single, exact).values()))
    assert result.loss == pytest.approx(loss, rel=1e-5)
