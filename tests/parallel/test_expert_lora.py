"""Adapters on stacked experts give what plain PEFT gives, without a delta of the stack's size."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from mixtures import moe
from reference import assert_close, assert_ranks_match, check, record_all
from spawns import each, on
from splitting import compile_with
from torch._dynamo.utils import counters
from torch.nn.utils import parametrize

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")

STACKS = ("experts.gate_up_proj", "experts.down_proj")


def config(rank=4, **settings):
    options = {"r": rank, "lora_alpha": 6, "init_lora_weights": False, "target_modules": ["o_proj"]}
    return peft.LoraConfig(**options | {"target_parameters": list(STACKS)} | settings)


def adapted(family, change=None, **settings):
    model = peft.get_peft_model(moe(family).model(), config(**settings))
    model(torch.arange(3, 6)[None])  # PEFT's first forward reorders the parameters
    if change is not None:
        change(model)
    return model.train()


def two_adapters(model):
    model.add_adapter("second", config(3, use_rslora=True))
    model.base_model.set_adapter(["default", "second"])


def one_of_two(model):
    model.add_adapter("second", config(3))
    model.set_adapter("second")


def merged(model):
    model.merge_adapter()
    model.get_output_embeddings().requires_grad_()


def disabled(model):
    model.base_model.disable_adapter_layers()
    model.get_output_embeddings().requires_grad_()


def lora(family="qwen3_moe", change=None, **settings):
    return replace(moe(family), model=partial(adapted, family, change, **settings))


FAMILIES = [lora(family) for family in ("qwen3_moe", "gpt_oss", "llama4_text")]
STATES = [lora(change=change) for change in (two_adapters, one_of_two, merged, disabled)]
EP = lora("deepseek_v3").using(ep=2)


@each(
    on(1, *FAMILIES, *STATES, lora(target_parameters=["experts.down_proj", "gate.weight"])),
    on(
        2,
        *(case.using(ep=2) for case in (*FAMILIES, *STATES[::2])),
        EP.using(zero=3, recompute=True),
        lora().using(zero=3, precision="bf16"),
        lora().using(pp=2, pp_schedule="zero_bubble"),
    ),
    on(4, EP.using(zero=2, offload=True), EP.using(cp=2), EP.using(tp=2), marks=[pytest.mark.slow]),
)
def test_adapted_experts_match_plain_peft(scenario):
    scenario.check()


def _with_shapes(cases):
    shapes = [{name: p.shape for name, p in case.engine().model.named_parameters()} for case in cases]
    return list(zip(shapes, record_all(cases), strict=True))


TP = [lora(change=two_adapters), lora("gpt_oss").using(sequence_parallel=True), lora("llama4_text")]


@each(on(2, *(case.using(tp=2) for case in TP), run_all=_with_shapes))
def test_tp_splits_adapted_experts_and_one_factor_of_each_adapter(scenario):
    shapes, records = zip(*scenario.result(), strict=True)
    assert_ranks_match(scenario.case, records)
    split = [name for name, whole in records[0][0].before.items() if whole.shape != shapes[0][name]]
    ours = [name for name in split if ".0." in name and ".experts." in name and not name.endswith("bias")]
    assert len([name for name in ours if "second" not in name]) == 4


def _compiled(cases):
    compile_with("aot_eager")
    return record_all(cases)


@each(on(2, EP.using(compile=True, zero=3), run_all=_compiled, marks=[pytest.mark.slow]))
def test_adapted_experts_compile_under_ep(scenario):
    scenario.check()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:maingrad runs without")
def test_adapted_blocks_share_one_graph_that_is_captured(host_kernels):
    torch._dynamo.reset()
    counters.clear()
    # Behind a frozen embedding the first block has no input gradient, and so a graph of its own.
    case = lora(change=lambda model: model.get_input_embeddings().requires_grad_())
    check(1, replace(case, batches=moe(lengths=(8,) * 4).batches, device="cuda").using(compile=True))
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})


def test_no_delta_is_added_to_a_stack(monkeypatch):
    case = lora()
    engine = case.engine()
    monkeypatch.setattr(parametrize, "register_parametrization", lambda *_: pytest.fail("PEFT's delta"))
    assert not engine.train_step(case.batches(0)).skipped


def test_adapters_can_be_switched_off_under_an_engine():
    case, ids = lora(), torch.arange(3, 12)[None]
    engine, plain = case.engine(), case.model()
    with engine.model.disable_adapter(), plain.disable_adapter():
        base = plain(ids).logits
        torch.testing.assert_close(engine.model(ids).logits, base)
    torch.testing.assert_close(engine.model(ids).logits, plain(ids).logits)
    assert not torch.allclose(plain(ids).logits, base, atol=0.01)


def test_a_batch_of_mixed_adapters_is_still_refused():
    model = lora().engine().model.eval()
    with pytest.raises(ValueError, match="mixed"):
        model(torch.arange(3, 12)[None], adapter_names=["default"])


def test_an_adapters_gradient_is_never_rounded():
    """Were it rounded to bf16 in each micro-batch, one micro-batch's would be a bf16 number."""
    case = lora().using(precision="bf16")
    engine, batch = case.engine(), case.batches(0)[:1]
    engine.accumulate(batch)
    for name, parameter in engine.model.named_parameters():
        if ".experts." in name and parameter.requires_grad:
            gradient = parameter.main_grad.clone()
            with pytest.raises(AssertionError):
                assert_close({name: gradient.bfloat16()}, {name: gradient}, 1e-4)
