"""Log-probabilities on today's checkpoints, on random layouts, and on a GPU."""

from dataclasses import replace
from functools import partial

import families
import pytest
import torch
import transformers
import zoo
from reference import Case, assert_close, assert_ranks_match, plain_log_probs, record, record_all
from spawns import each, on
from splitting import small

from tests.engine.test_random_layouts import draw, refusal
from tests.loss import test_tokens
from tests.loss.test_tokens import (
    BANNING,
    CAPPED,
    EXPERTS,
    LORA,
    TIED,
    preference,
    student,
    with_extras,
)

GPU = [pytest.mark.gpu]


def pretrained(family, folder):
    options = {"dtype": torch.float32, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / family, **options)
    for name, parameter in model.named_parameters():
        # The decays' gradients nearly cancel: the weights' last bits move plain PyTorch's by 1e-5.
        parameter.requires_grad_(not name.endswith(("linear_attn.A_log", "linear_attn.dt_bias")))
    return model.train()


def trained_and_read(case):
    return record(case), test_tokens.frozen(case).log_probs(case.batches(0))


def assert_trained_and_read(case, ranks):
    assert_ranks_match(case, [records for records, _ in ranks])
    model = case.model().eval()
    expected = [plain_log_probs(model, batch) for batch in case.batches(0)]
    for _, found in ranks:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in families.NAMED if name in families.names()])
def test_a_checkpoint_of_today_trains_on_log_probabilities(family, tmp_path):
    families.build(family).save_pretrained(tmp_path / family)
    batches = partial(with_extras, batches=partial(zoo.token_batches, lengths=(16, 9)))
    case = Case(
        model=partial(pretrained, family, tmp_path), batches=batches, token_loss_fn=preference, steps=1
    )
    cases = [case.using(**layout) for layout in ({"zero": 3}, {"tp": 2}, {"cp": 2}, {"pp": 2})]
    for one, ranks in zip(cases, on(2, *cases, run_all=READ_TOO).results(), strict=True):
        assert_trained_and_read(one, ranks)


def drawn_batches(one, step):
    return with_extras(step, lambda step: one.steps()[step])


def drawn(seeds):
    """The layouts of `test_random_layouts`, in FP32."""
    by_world = {}
    for one in map(draw, seeds):
        kept = {k: v for k, v in one.strategy.items() if "loss_scale" not in k and k != "compact_masters"}
        one = replace(one, strategy=kept | {"precision": "fp32", "amp_level": "O2", "compile": False})
        if 1 < one.world <= 4 and refusal(one) is None:
            case = Case(
                one.strategy, one.model, partial(drawn_batches, one), token_loss_fn=preference, steps=1
            )
            by_world.setdefault(one.world, []).append(case)
    return [on(world, *cases, run_all=READ_TOO, marks=SLOW, timeout=900) for world, cases in by_world.items()]


READ_TOO = partial(record_all, run=trained_and_read)


@each(*drawn(range(40)), name=lambda case: f"seed {case.model.__self__.seed}")
def test_a_random_layout_trains_on_log_probabilities(scenario):
    assert_trained_and_read(scenario.case, scenario.result())


def on_gpu(case, **layout):
    return replace(case, device="cuda:0", steps=1).using(**layout)


ON_GPUS = [on_gpu(TIED, pp=2), on_gpu(CAPPED, tp=2), on_gpu(BANNING, cp=2, zero=3), on_gpu(EXPERTS, ep=2)]


def on_the_host(case):
    replica, replicas, found = test_tokens.readings(case)
    assert all(tensor.is_cuda for pair in found for tensors in pair for tensor in tensors)
    return replica, replicas, [[[tensor.cpu() for tensor in tensors] for tensors in pair] for pair in found]


@pytest.mark.usefixtures("host_kernels")
@each(on(2, *ON_GPUS, on_gpu(TIED, zero=3, precision="bf16"), marks=GPU, timeout=400))
def test_gpus_train_on_log_probabilities(scenario):
    scenario.check()


@pytest.mark.usefixtures("host_kernels")
@each(on(2, *ON_GPUS[:2], run_all=partial(record_all, run=on_the_host), marks=GPU, timeout=400))
def test_gpus_read(scenario):
    test_tokens.test_every_rank_of_a_replica_reads_plain_pytorchs_values(scenario)


@pytest.mark.usefixtures("host_kernels")
@each(
    on(
        2,
        student(on_gpu(CAPPED), 0.3, tp=2),
        student(on_gpu(BANNING), 0.0, zero=3),
        run_all=test_tokens.all_distilled,
        marks=GPU,
        timeout=400,
    ),
    name=lambda pair: str(pair[0].strategy),
)
def test_gpus_distil(scenario):
    test_tokens.test_distillation_has_plain_pytorchs_loss_and_gradients(scenario)


@pytest.mark.gpu
def test_labels_on_the_device_give_the_same_and_the_host_does_not_wait(host_kernels):
    engine, batches = on_gpu(TIED).engine(), with_extras(0, zoo.token_batches)
    moved = [batch | {"labels": batch["labels"].cuda()} for batch in batches]
    engine.train_step(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found, expected = engine.log_probs(moved), engine.log_probs(batches)
        engine.accumulate(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_reading_between_replays_of_a_graph_changes_nothing(host_kernels):
    case = Case({"compile": True}, small, partial(zoo.token_batches, lengths=(8, 8, 8)), device="cuda")
    with torch.compiler.set_stance("force_eager"):
        ours, plain = case.engine(), case.engine()
        for step in range(3):
            found = ours.log_probs(case.batches(step))
            ours.predict(case.batches(step))
            assert ours.train_step(case.batches(step)) == plain.train_step(case.batches(step))
    assert "CUDA graphs" in ours.describe()["fast paths"] and found[0].any()
    assert_close(ours.full_parameters(), plain.full_parameters(), 0)


@pytest.mark.slow
def test_compiled_blocks_notice_that_the_adapters_are_off():
    values, interrupted, plain = test_tokens.with_adapters_off(LORA.using(compile=True))
    expected = [plain_log_probs(small().eval(), batch) for batch in LORA.batches(0)]
    torch.testing.assert_close(values, expected, rtol=1e-5, atol=1e-5)
    assert_close(interrupted, plain, 1e-6)
