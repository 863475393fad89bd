"""Expert parallel gives what plain PyTorch gives, with every other option."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import composition
import pytest
import resuming
import torch
import transformers
import zoo
from mixtures import NAMED, moe
from ranks import on_ranks
from reference import assert_close, assert_matches, plain_gradients, record, record_all
from spawns import each, on
from splitting import compile_with, padded_and_packed, small
from torch._dynamo.utils import counters

import maingrad
from maingrad import MaingradError
from maingrad.comm.group import Group, Work
from maingrad.loading.files import StoredTensor
from maingrad.parallel.expert.routes import sorted_slots, to_rows, to_tokens

EP = moe().using(ep=2)
SHARED = moe("deepseek_v3").using(ep=2)


@each(on(1, *map(moe, NAMED), moe("llama4_text")))
def test_the_grouped_forward_on_one_rank(scenario):
    scenario.check()


@each(on(2, *(moe(family).using(ep=2) for family in (*NAMED, "qwen2_moe", "llama4_text"))))
def test_a_family(scenario):
    scenario.check()


@each(
    on(
        2,
        *(SHARED.using(zero=stage) for stage in (1, 2, 3)),
        SHARED.using(zero=3, recompute=True, offload=True, offload_weights=True),
        SHARED.using(recompute_modules=["*.experts"]),
        SHARED.using(recompute_modules=["*.mlp"], offload_activations=True),
        SHARED.using(cp=2),
        replace(EP, batches=padded_and_packed).using(cp=2, zero=2),
    ),
    on(
        4,
        *(EP.using(zero=stage, bucket_mb=0.01) for stage in range(4)),
        EP.using(zero=3, zero_group=2),
        SHARED.using(ep=4, zero=3),
        SHARED.using(tp=2),
        moe("gpt_oss").using(ep=2, tp=2, sequence_parallel=True, zero=1),
        SHARED.using(ep=4, cp=2),
        SHARED.using(cp=2, tp=2, sequence_parallel=True),
        SHARED.using(pp=2, zero=3),
        EP.using(pp=2, pp_schedule="zero_bubble", recompute=True),
    ),
)
@pytest.mark.slow
def test_with_other_options(scenario):
    scenario.check()


def lengths(case, *lengths):
    return replace(case, batches=partial(zoo.token_batches, lengths=lengths))


@each(
    on(2, lengths(SHARED, 9), lengths(EP, 9, 5, 7).using(zero=3, recompute=True)),
    on(4, lengths(EP, 9).using(zero=2), lengths(EP, 6).using(pp=2), lengths(EP, 9, 4, 5).using(tp=2)),
)
def test_replicas_with_fewer_micro_batches_or_none(scenario):
    scenario.check()


def lopsided():
    """Every token takes the first rank's experts."""
    model = moe("deepseek_v3").model()
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias[:2] += 100
    return model


def frozen_below():
    model = SHARED.model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("1.mlp.shared_experts" in name or "lm_head" in name)
    return model


def nothing_without_targets(output, labels):
    return zoo.next_token_loss(output, labels) if len(labels[0]) > 5 else (torch.zeros(()), 0)


@each(
    on(
        2,
        replace(SHARED, model=lopsided),
        replace(SHARED, model=lopsided).using(recompute=True, zero=3),
        replace(SHARED, model=frozen_below).using(recompute=True),
        replace(EP, loss_fn=nothing_without_targets),
    )
)
def test_a_rank_with_no_token_or_no_gradient(scenario):
    scenario.check()


def all_chosen(family):
    """In 16 bits a last bit could send a token to another expert."""
    return moe(family, num_experts_per_tok=4, **{"topk_group": 2} if "deepseek" in family else {}).using(ep=2)


@each(
    on(
        2,
        *(all_chosen(family).using(precision="bf16") for family in NAMED),
        all_chosen("deepseek_v3").using(precision="fp16", zero=2),
        all_chosen("deepseek_v3").using(precision="bf16", amp_level="O1"),
        all_chosen("deepseek_v3").using(precision="bf16", keep_fp32=["*.shared_experts", "*.1.mlp.experts"]),
    )
)
def test_sixteen_bits_meet_tensor_parallels_bound(scenario):
    scenario.check()


def compiled(case):
    """Also the graphs after the first step, and after all."""
    torch._dynamo.reset()
    counters.clear()
    compile_with("aot_eager_decomp_partition")
    record(replace(case, steps=1))
    first = counters["stats"]["unique_graphs"]
    return record(replace(case, steps=3)), first, counters["stats"]["unique_graphs"]


def when_compiled(world, *cases, **options):
    cases = [lengths(case, 9, 9).using(compile=True) for case in cases]
    return on(world, *cases, run_all=partial(record_all, run=compiled), timeout=900, **options)


@each(
    when_compiled(2, SHARED),
    when_compiled(
        2,
        *(moe(family).using(ep=2) for family in ("mixtral", "gpt_oss", "qwen2_moe", "llama4_text")),
        SHARED.using(recompute=True, zero=3),
        replace(SHARED, model=lopsided).using(recompute=True),
    ),
    when_compiled(4, SHARED.using(tp=2, sequence_parallel=True), EP.using(pp=2)),
)
@pytest.mark.slow
def test_other_loads_need_no_other_graph(scenario):
    for _, first, last in scenario.result():
        assert 0 < first == last
    assert_matches(scenario.case.using(compile=False), scenario.result()[0][0])


def over_nccl(world, *cases, **options):
    return on(world, *(replace(case, device="cuda:0") for case in cases), timeout=900, **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@each(
    over_nccl(
        2,
        *(moe(family).using(ep=2) for family in NAMED),
        lengths(SHARED, 9).using(zero=3, recompute=True, offload=True, offload_activations=True),
        replace(SHARED, model=lopsided),
        all_chosen("qwen2_moe").using(precision="bf16"),
    ),
    over_nccl(
        4,
        SHARED.using(zero=3),
        SHARED.using(tp=2, sequence_parallel=True),
        SHARED.using(pp=2, zero=1),
        lengths(SHARED, 9, 9).using(compile=True),
        marks=[pytest.mark.slow],
    ),
)
def test_on_a_gpu(scenario):
    assert_matches(scenario.case, scenario.result()[0])


@on_ranks(2)
def test_each_rank_holds_half_of_the_experts_and_of_their_state():
    engine = EP.engine()
    engine.train_step(EP.share(engine, 0))
    whole = sum(p.numel() for name, p in EP.model().named_parameters() if "experts" in name)
    (updater,) = engine._stepper.updaters
    pieces = [piece for piece in updater.pieces if "experts" in piece.spec.name]
    assert sum(updater.optimizer.state[piece.master]["exp_avg"].numel() for piece in pieces) == whole / 2
    assert sum(p.main_grad.numel() for n, p in engine.model.named_parameters() if "experts" in n) == whole / 2
    assert "ep 2" in engine.describe()["layout"]


@on_ranks(2)
def test_a_rank_reads_only_its_own_experts(folder):
    plain, rank = moe("mixtral").model(), torch.distributed.get_rank()
    plain.save_pretrained(folder)
    torch.distributed.barrier()
    keys, read = [], StoredTensor.read
    StoredTensor.read = lambda self, *index: keys.append(self.key) or read(self, *index)
    with maingrad.empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(plain.config)
    engine = replace(EP, model=lambda: model).engine(weights=folder)
    numbers = {int(found[1]) for key in keys if (found := re.search(r"experts\.(\d+)", key))}
    assert numbers == {2 * rank, 2 * rank + 1}
    assert_close(engine.full_parameters(), {n: p.detach() for n, p in plain.named_parameters()}, 0)


@on_ranks(4)
def test_a_checkpoint_resumes_on_any_other_ep(folder):
    case = moe("gpt_oss", lengths=(9,))
    engine = resuming.build(case.using(ep=2, tp=2))
    for step, layout in enumerate(
        [{"ep": 4, "zero": 1}, {"zero": 3}, {"ep": 2, "zero": 3}, {"ep": 2, "pp": 2}]
    ):
        resuming.train(engine, case, [step])
        engine.save(folder / str(step))
        saved, engine = resuming.state(engine), resuming.build(case.using(**layout), scramble=True)
        engine.load(folder / str(step))
        resuming.assert_same(resuming.state(engine), saved, layout)


@on_ranks(2)
def test_the_export_is_the_stock_model(folder):
    for family in NAMED:
        engine = moe(family).using(ep=2).engine()
        engine.train_step(EP.share(engine, 0))
        engine.export(folder / family)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / family)
        assert_close({n: p.detach() for n, p in loaded.named_parameters()}, engine.full_parameters(), 0)


@on_ranks(2)
def test_replicas_evaluate_streams_of_different_lengths():
    batches, engine = zoo.token_batches(0), SHARED.engine()
    result = engine.evaluate(iter(batches[:1] if engine.rank else batches[1:]))
    _, loss, count = plain_gradients(SHARED.model(), batches)
    assert (result.loss, result.count) == (pytest.approx(loss, rel=1e-5), count)


@on_ranks(2)
def test_a_stand_in_shifts_no_dropout_mask():
    def gradients(ep):
        engine = moe(attention_dropout=0.5).using(ep=ep).engine()
        engine.accumulate(zoo.token_batches(0, lengths=(9, 7)[: 2 - 2 * engine.rank]))
        engine.accumulate(zoo.token_batches(1, lengths=(8,)))
        return engine.full_gradients()

    assert_close(gradients(2), gradients(1), 1e-5)


@on_ranks(2)
def test_a_loop_of_your_own_trains():
    engine, batches = SHARED.engine(), SHARED.batches(0)
    for batch in batches[engine.rank :: 2]:
        engine.backward(*zoo.next_token_loss(engine.model(batch["input_ids"]), batch["labels"]))
    assert_close(engine.full_gradients(), plain_gradients(SHARED.model(), batches)[0], 1e-5)


@on_ranks(2)
def test_a_loop_that_is_shorter_on_one_replica_is_an_error_on_all():
    for call in (lambda e, batch: e.model(batch["input_ids"]), lambda e, batch: e.accumulate([batch])):
        engine = EP.engine()
        with pytest.raises(MaingradError, match="equally often"):
            engine.step() if engine.rank else call(engine, EP.batches(0)[0])


@on_ranks(2)
def test_replicas_generate_different_texts():
    engine, prompt = SHARED.engine(), torch.tensor([[5, 6 + torch.distributed.get_rank()]])
    options = {"max_new_tokens": 3 + 2 * engine.rank, "do_sample": False}
    found = engine.model.eval().generate(prompt, synced_gpus=True, **options)
    assert found.tolist() == SHARED.model().eval().generate(prompt, **options).tolist()


@on_ranks(4)
def test_a_mistake_in_one_replicas_last_stage_is_an_error_on_all_ranks():
    engine = EP.using(pp=2).engine()
    batches = EP.share(engine, 0)
    batches[0]["labels"][0, 1] = 10_000 if engine.dp_rank else 1
    with pytest.raises(MaingradError, match="a label is 10000"):
        engine.train_step(batches)


@on_ranks(2)
def test_a_loss_that_reads_the_experts_is_refused():
    engine, batch = EP.engine(), EP.batches(0)[0]
    loss, count = zoo.next_token_loss(engine.model(batch["input_ids"]), batch["labels"])
    with pytest.raises(MaingradError, match="down_proj directly"):
        engine.backward(loss + engine.model.model.layers[0].mlp.experts.down_proj.square().sum(), count)


@on_ranks(2)
def test_the_shared_expert_runs_once_and_while_tokens_are_in_flight():
    in_flight, all_to_all = [], Group.all_to_all

    def watched(*arguments):
        in_flight.append(work := all_to_all(*arguments))
        return Work([work], in_flight.pop)

    Group.all_to_all = watched
    for family, name in (("deepseek_v3", "shared_experts"), ("qwen2_moe", "shared_expert")):
        engine, seen = moe(family).using(ep=2).engine(), Counter()

        def forward(module, inputs, output, seen=seen):
            seen["forward", bool(in_flight)] += 1
            output.register_hook(lambda _: seen.update([("backward", bool(in_flight))]))

        engine.model.model.layers[0].mlp.get_submodule(name).up_proj.register_forward_hook(forward)
        engine.train_step(EP.batches(0)[:1])
        assert seen == {("forward", True): 1, ("backward", True): 1}, family


def patched():
    model = EP.model()
    experts = model.model.layers[0].mlp.experts
    experts.forward = partial(type(experts).forward, experts)
    return model


@pytest.mark.parametrize(
    ("model", "optimizer", "ep", "world", "message"),
    [
        (EP.model, zoo.adamw, 4, 6, "does not divide the 6 rank.s. of dp x cp: start a multiple of 4 ranks"),
        (EP.model, zoo.adamw, 3, 6, "does not divide the 4 experts of model.layers.0.mlp.experts: use ep=2"),
        (small, zoo.adamw, 2, 2, "finds no experts in LlamaForCausalLM"),
        (patched, zoo.adamw, 2, 2, "was replaced"),
        (EP.model, partial(resuming.stock, "Adafactor"), 2, 2, "may need all experts at once"),
    ],
)
def test_a_refusal_names_its_cause(model, optimizer, ep, world, message):
    assert re.search(message, composition.refusal(model(), optimizer, {"ep": ep}, world))


@pytest.mark.parametrize("seed", range(8))
def test_a_tokens_rows_are_summed_in_fp32_both_ways(seed):
    generator = torch.Generator().manual_seed(seed)
    (count, k), kept = ((5, 64), (160, 2))[seed // 4], (0, 1, 100, 320)[seed % 4]
    order = sorted_slots(torch.randint(9, (count, k), generator=generator))[:kept]
    rows = torch.rand(kept, 8, generator=generator).bfloat16()
    expected = torch.zeros(count, 8).index_add_(0, order // k, rows.float()).bfloat16()
    tokens = torch.zeros(count, 8, dtype=torch.bfloat16, requires_grad=True)
    to_rows(tokens, order, k).backward(rows)
    for found in (to_tokens(rows, order, k, count), tokens.grad):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
