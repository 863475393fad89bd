"""bf16 products as a GPU makes them, on any CPU. Their emulation in FP32 must not be all that works."""

from dataclasses import replace
from functools import partial

import native
import pytest
import torch
import torch.nn.functional as F
import zoo
from reference import Case, assert_ranks_match, errors, plain_gradients
from spawns import recordings, run_each
from torch import nn

from maingrad.kernels.matmul import EmulatedMatmuls

pytestmark = pytest.mark.usefixtures("native_bf16")

BATCHES = zoo.token_batches(0, lengths=(16,))


def lm(family, **changes):
    return Case(
        model=partial(zoo.causal_lm, family, num_hidden_layers=1, **changes), batches=lambda _: BATCHES
    )


class Encoder(nn.Module):
    """torch's attention reads the weight of its `out_proj` itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(zoo.VOCABULARY, 16), nn.Linear(16, zoo.VOCABULARY)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)

    def forward(self, input_ids):
        return self.head(self.layer(self.embedding(input_ids)))


def with_fp32_norm():
    """Every projection then gets FP32, and one that is kept in FP32 answers unlike its siblings."""
    model = zoo.causal_lm(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda module, inputs, output: output.float())
    return model


MODELS = {
    "tied llama": lm("llama", tie_word_embeddings=True),
    "eager attention": lm("gemma2"),
    "fp32 activations": replace(lm("llama"), model=with_fp32_norm),
    "mamba": lm("mamba"),
    "torch's encoder": replace(lm("llama"), model=Encoder, loss_fn=zoo.next_token_loss),
}


def worst_error(case, exact):
    engine = case.engine()
    assert not engine._precision.emulate
    engine.accumulate(BATCHES)
    return max(errors(engine.full_gradients(), exact).values())


@pytest.mark.parametrize("level", ["O2", "O1"])
@pytest.mark.parametrize("model", MODELS)
def test_any_one_module_in_fp32_trains_with_gradients_as_near_as_without(model, level):
    case = MODELS[model].using(precision="bf16", amp_level=level)
    exact = plain_gradients(case.model(), BATCHES, case.loss_fn)[0]
    # Other roundings move the worst tensor's error by chance; a wrong gradient is off by tens of times more.
    bound = 2 * worst_error(case, exact)
    names = [name for name, module in case.model().named_modules() if name and list(module.parameters())]
    found = {name: worst_error(case.using(keep_fp32=[name]), exact) for name in names}
    assert not {name: error for name, error in found.items() if not error <= bound}, bound


def test_an_fp32_head_that_is_tied_leaves_the_blocks_in_16_bits():
    engine, seen = MODELS["tied llama"].using(precision="bf16", keep_fp32=["lm_head"]).engine(), []
    engine.model.model.layers[0].register_forward_hook(lambda module, inputs, _: seen.append(inputs[0].dtype))
    engine.accumulate(BATCHES)
    assert seen == [torch.bfloat16] and engine.model.lm_head.weight.dtype == torch.float32


TWO_BLOCKS = Case(
    {"precision": "bf16"},
    partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=2),
    partial(zoo.token_batches, lengths=(12, 7)),
    steps=1,
)
MIXED = TWO_BLOCKS.using(keep_fp32=["*RMSNorm", "*.1.mlp", "*.0.self_attn.k_proj", "lm_head"])
LAYOUTS = {
    "sp": TWO_BLOCKS.using(tp=2, sequence_parallel=True),
    "cp": TWO_BLOCKS.using(cp=2),
    "sp, O1": TWO_BLOCKS.using(tp=2, sequence_parallel=True, amp_level="O1"),
    "cp, O1": TWO_BLOCKS.using(cp=2, amp_level="O1"),
    "sp, keep_fp32": MIXED.using(tp=2, sequence_parallel=True),
    "cp, keep_fp32": MIXED.using(cp=2),
    "zero 3, keep_fp32": MIXED.using(zero=3, recompute=True),
    "tp, keep_fp32": MIXED.using(tp=2),
    "pp, keep_fp32": MIXED.using(pp=2, pp_schedule="zero_bubble"),
}


@pytest.fixture(scope="module")
def on_two_ranks():
    with pytest.MonkeyPatch.context() as patch:
        native.force(patch.setattr)
        return run_each(2, recordings(LAYOUTS))


@pytest.mark.xdist_group("native bf16")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_one_process(name, on_two_ranks):
    assert_ranks_match(LAYOUTS[name], on_two_ranks[name])


@pytest.mark.parametrize(
    "product",
    [
        torch.matmul,
        F.linear,
        lambda narrow, wide: F.linear(narrow, narrow, bias=wide[0]),
        lambda narrow, wide: F.scaled_dot_product_attention(narrow[None], wide[None], narrow[None]),
    ],
)
def test_the_emulation_refuses_mixed_dtypes_as_the_instructions_do(product):
    with pytest.raises(RuntimeError, match="dtype"), EmulatedMatmuls(torch.bfloat16):
        product(torch.ones(4, 4).bfloat16(), torch.ones(4, 4))


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.filterwarnings("error:maingrad runs without (?!CUDA graphs)")  # the model has a hook
def test_mixed_products_compile_on_a_gpu():
    torch._dynamo.reset()
    case = replace(MODELS["fp32 activations"], device="cuda").using(precision="bf16", recompute=True)
    exact = plain_gradients(case.model(), BATCHES)[0]
    compiled = case.using(keep_fp32=["*.k_proj"], compile=True)
    assert worst_error(compiled, exact) <= 2 * worst_error(case, exact)
