"""Tensor and sequence parallel against the reference, on real ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import Case, assert_close, check, errors, plain_gradients
from splitting import (
    FAMILIES,
    TIED,
    checkpointed,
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

BOTH = (False, True)


def test_families():
    check(2, *(lm(name).using(tp=2, sequence_parallel=both) for name in FAMILIES for both in BOTH))


def test_fewer_key_value_heads_than_ranks():
    """T3: q/k norms, two key-value heads on four ranks, and a vocabulary of 101."""
    cases = [lm("qwen3"), lm("phi3"), lm("qwen2", num_key_value_heads=1, intermediate_size=50)]
    check(4, *(case.using(tp=4, sequence_parallel=both) for case in cases for both in BOTH))


def test_key_value_heads_that_straddle_ranks():
    shape = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 3}
    check(2, lm("qwen2", **shape).using(tp=2), lm("phi3", **shape).using(tp=2, sequence_parallel=True))


def test_families_that_are_not_listed():
    """Granite and OLMo 2 bring plans, the latter with gathered outputs. StableLM and OPT bring none."""
    cases = [lm(name).using(tp=2, sequence_parallel=True) for name in ("granite", "olmo2", "stablelm")]
    opt = lm("opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, pad_token_id=0)
    experts = lm("mixtral").using(tp=2, tp_plan={"*.mlp": "replicated"})
    check(2, *cases, lm("olmo2").using(tp=2), opt.using(tp=2), experts)


def test_with_data_parallel_and_every_stage():
    uneven = replace(TIED, batches=partial(zoo.token_batches, lengths=(7, 4, 5))).using(tp=2)
    check(
        4,
        uneven,
        uneven.using(zero=1, sequence_parallel=True, offload=True),
        replace(uneven, model=partial(small, "qwen3", num_key_value_heads=1)).using(zero=2),
        uneven.using(zero=3, sequence_parallel=True, recompute=True),
    )


def test_sixteen_bits():
    options = [
        {"precision": "bf16"},
        {"precision": "fp16", "initial_loss_scale": 16.0},
        {"precision": "bf16", "amp_level": "O1", "recompute": True},
        {"precision": "bf16", "keep_fp32": ["*RMSNorm", "*.1.mlp", "*.0.self_attn.k_proj", "lm_head"]},
    ]
    once = replace(TIED, steps=1)
    cases = [once.using(tp=2, sequence_parallel=both, **option) for option in options for both in BOTH]
    check(2, *cases, lm("gpt2").using(tp=2, precision="bf16"))


def test_frozen_weights_checkpointing_masks_and_a_loss_fn():
    models = [partly_frozen, partial(checkpointed, True), partial(checkpointed, False)]
    cases = [replace(lm(), model=model) for model in models]
    cases += [replace(lm("mistral"), batches=padded_and_packed), replace(lm(), loss_fn=sequence_loss)]
    check(2, *(case.using(tp=2, sequence_parallel=both) for case in cases for both in BOTH))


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


def test_a_layer_between_blocks_and_an_input_changed_in_place():
    case = replace(lm(), model=steered_and_in_place)
    check(2, case.using(tp=2, sequence_parallel=True, tp_plan={"*.steer": "replicated_with_grad_allreduce"}))


def test_lora():
    pytest.importorskip("peft")
    cases = [replace(lm(), model=partial(with_lora, family)) for family in ("qwen2", "phi3")]
    check(2, *(case.using(tp=2, sequence_parallel=both) for case in cases for both in BOTH))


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


def test_a_plan_for_any_module():
    plan = ["0=colwise", "2=rowwise", "*.up=colwise", "*.gate=colwise", "*.down=rowwise"]
    plan += ["PReLU=replicated_with_grad_allreduce", "5=colwise_gather_output"]
    vectors = Case(model=own_model, batches=zoo.vector_batches, loss_fn=zoo.squared_error)
    styles = {"0": "embedding_rowwise", "*.qkv": "qkv_colwise", "*.out": "rowwise", "*.norm": "replicated"}
    tokens = Case(model=own_language_model, batches=pairs)
    check(2, vectors.using(tp=2, tp_plan=plan), tokens.using(tp=2, tp_plan=styles))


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


def _all_masks():
    return [
        _masks({"tp": 2, "sequence_parallel": both, "recompute": again}) for both in BOTH for again in BOTH
    ]


def test_dropout():
    """T4. Ranks 0 and 1 are one replica."""
    ranks = run_ranks(4, _all_masks)
    for run, shared in enumerate([{"start", "end"}] * 2 + [{"start"}] * 2):
        first, second, replica, _ = (rank[run][0] for rank in ranks)
        assert {name for name in first if torch.equal(first[name], second[name])} == shared
        assert not any(torch.equal(first[name], replica[name]) for name in first)
    for run in (0, 2):  # recomputation draws the same masks again
        assert_close(ranks[0][run + 1][1], ranks[0][run][1], 0)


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


def _in_use(folder):
    """A hand-written loop, generation and export."""
    found = {"copies": _unequal_gradients(), "order": _order_of_backward()}
    for both in BOTH:
        model = small("phi3", tie_word_embeddings=True)
        strategy = maingrad.Strategy(precision="fp32", tp=2, sequence_parallel=both)
        engine = maingrad.Engine(model, zoo.adamw(model), strategy)
        for batch in zoo.token_batches(0, lengths=(7, 4)):
            engine.backward(*zoo.next_token_loss(model(batch["input_ids"]), batch["labels"]))
        tokens = model.generate(torch.arange(3, 8)[None], max_new_tokens=4, do_sample=False)
        found[both] = engine.full_gradients(), tokens
        engine.export(folder / str(both))
        with pytest.raises(IndexError):
            model(torch.tensor([[zoo.VOCABULARY]]))
        weight = model.model.norm.weight if both else model.lm_head.weight
        with pytest.raises(maingrad.MaingradError, match="directly"):
            engine.backward(model(tokens).logits.sum() + weight.square().sum(), 1)
    return found | {"elements": sum(parameter.numel() for parameter in model.parameters())}


def test_in_use(tmp_path):
    first, second = run_ranks(2, _in_use, tmp_path)
    assert torch.equal(first["copies"], second["copies"])
    # One sum for gate and up, and one for q, k and v, each behind their weights' gradients.
    assert (
        " ".join(first["order"]) == "weight start weight weight wait weight start weight weight weight wait"
    )

    plain = small("phi3", tie_word_embeddings=True)
    gradients = plain_gradients(plain, zoo.token_batches(0, lengths=(7, 4)))[0]
    tokens = plain.generate(torch.arange(3, 8)[None], max_new_tokens=4, do_sample=False)
    for both in BOTH:
        assert_close(second[both][0], gradients, 1e-5)
        assert torch.equal(second[both][1], tokens)
    norms = sum(parameter.numel() for parameter in plain.parameters() if parameter.dim() == 1)
    assert first["elements"] + second["elements"] == plain.num_parameters() + norms
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "True")
    assert (exported.config.num_attention_heads, exported.config.num_key_value_heads) == (4, 2)
    assert torch.equal(exported(tokens).logits, plain(tokens).logits)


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
