"""The trainer's arguments, callbacks, predictions and generation."""

import math
import random

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import gather_object
from trainers import Run, assert_same, build, on_ranks, outcome, records

import maingrad
from maingrad import MaingradError

PROMPTS = torch.tensor([[97, 32, 98], [111, 114, 32]])


class Events(transformers.TrainerCallback):
    """Every event, with the first norm weight as it then was."""

    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        def note(args, state, control, model, **_):
            self.seen.append((name, state.global_step, round(model.model.norm.weight.sum().item(), 4)))
            control.should_training_stop |= name == "on_step_end" and state.global_step == 2

        return note if name.startswith("on_") else super().__getattribute__(name)


def test_callbacks_see_what_they_see_in_the_stock_trainer(models, tmp_path):
    args = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "epoch"}
    seen = []
    for strategy in (None, {}):
        trainer, attached = build(
            Run("Trainer", strategy, args), models, tmp_path / str(strategy), callbacks=[events := Events()]
        )
        assert strategy is None or attached.engine is None
        trainer.train()
        seen.append(events.seen)
    assert seen[0] == seen[1] and trainer.state.global_step == 2
    assert len({weight for *_, weight in seen[0]}) == 2 and isinstance(attached.engine, maingrad.Engine)


@pytest.mark.parametrize(
    ("kind", "strategy", "args", "message"),
    [
        ("Trainer", {"pp": 2}, {}, "pp=2.*Use zero=3, tp or cp"),
        ("Trainer", {"reproducible": True}, {}, "scales each loss by the number of replicas"),
        ("Trainer", {"tp": 2}, {}, "needs a multiple of 2 ranks"),
        ("Trainer", {}, {"auto_find_batch_size": True}, "set per_device_train_batch_size"),
        ("Trainer", {}, {"optim": "adamw_bnb_8bit"}, "use one of adamw_torch"),
        ("Trainer", {}, {"bf16_full_eval": True}, "bf16_full_eval"),
        ("Trainer", {"compile": False}, {"torch_compile": True}, "compile=False"),
        ("Trainer", {"precision": "fp16"}, {"bf16": True}, "bf16=True.*precision='fp16'"),
        ("SFT", {"precision": "fp32"}, {"bf16": None}, "the default in TRL.*set bf16=False"),
        ("GRPO", {}, {"cast_lm_head_to_fp32": True}, "keep_fp32"),
    ],
    ids=str,
)
def test_a_conflict_is_refused_with_a_remedy(kind, strategy, args, message, models, tmp_path):
    with pytest.raises(MaingradError, match=message):
        build(Run(kind, strategy, args), models, tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", "ds.json", r"Strategy\(zero"),
        ("fsdp", True, r"Strategy\(zero=3"),
        ("use_vllm", True, "transformers generates"),
        ("use_liger_kernel", True, "use_liger_kernel"),
        ("push_to_hub", True, 'hub_strategy="end"'),
        ("_n_gpu", 2, "torchrun"),
    ],
)
def test_what_cannot_be_set_up_here_is_refused_too(name, value, message, models, tmp_path):
    trainer, _ = build(Run("Trainer", None, {"save_strategy": "steps"}), models, tmp_path)
    setattr(trainer.args, name, value)
    with pytest.raises(MaingradError, match=message):
        maingrad.attach(trainer)
    assert type(trainer.accelerator).__name__ == "Accelerator"


def test_wrong_calls_are_refused(models, tmp_path, monkeypatch):
    trainer, _ = build(Run("Trainer", None), models, tmp_path)
    for arguments, message in [
        ((trainer.model,), "transformers.Trainer"),
        ((trainer, {"zero": 3}), "Strategy"),
    ]:
        with pytest.raises(MaingradError, match=message):
            maingrad.attach(*arguments)
    with monkeypatch.context() as patch, pytest.raises(MaingradError, match="use_cpu=True"):
        patch.setenv("WORLD_SIZE", "2")
        maingrad.attach(trainer)
    maingrad.attach(trainer)
    with pytest.raises(MaingradError, match="attached already"):
        maingrad.attach(trainer)
    trainer.accelerator.backward = lambda loss: None
    with pytest.raises(MaingradError, match=r"accelerator\.backward"):
        trainer.train()


@pytest.mark.parametrize(
    ("strategy", "args", "expected"),
    [
        ({}, {}, {"precision": "fp32", "recompute": 1}),
        ({}, {"bf16": None, "gradient_checkpointing": False}, {"precision": "bf16", "recompute": False}),
        ({"precision": "bf16", "recompute": 0.5}, {}, {"precision": "bf16", "recompute": 0.5}),
        (
            {},
            {"torch_compile": True, "gradient_checkpointing_kwargs": {"offload": True}},
            {"compile": True, "offload_activations": True},
        ),
    ],
    ids=str,
)
def test_the_trainers_arguments_reach_the_engine(strategy, args, expected, models, tmp_path):
    trainer, attached = build(Run("DPO", strategy, args), models, tmp_path)
    assert math.isclose(trainer.evaluate()["eval_loss"], math.log(2), rel_tol=1e-6)  # as its reference
    assert {name: getattr(attached.engine.strategy, name) for name in expected} == expected
    assert trainer.ref_model.dtype == trainer.model.dtype


def test_a_model_in_bf16_trains_in_bf16_with_masters(models, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama", dtype=torch.bfloat16)
    trainer, attached = build(Run("Trainer", {}, {"learning_rate": 1e-5}), models, tmp_path, model=model)
    trainer.train()
    assert attached.engine.strategy.precision == "bf16"
    assert (model.model.norm.weight == 1).all() and (
        attached.engine.full_parameters()["model.norm.weight"] != 1
    ).all()


def test_a_skipped_step_holds_the_scheduler_back(models, tmp_path):
    strategy = {"precision": "fp16", "initial_loss_scale": 2.0**22}
    trainer, attached = build(Run("Trainer", strategy, {"fp16": True, "max_steps": 12}), models, tmp_path)
    trainer.train()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history[:-1]]
    skipped = sum(not math.isfinite(norm) for norm in norms)
    assert 0 < skipped < 11 and attached.engine.loss_scale == 2.0 ** (22 - skipped)
    assert trainer.lr_scheduler.last_epoch == 12 - skipped


def test_an_optimizer_and_a_scheduler_of_the_users_own_and_a_second_train(models, tmp_path):
    results = []
    for strategy in (None, {}):
        model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        trainer, _ = build(Run("Trainer", strategy), models, tmp_path, model=model, optimizers=optimizers)
        trainer.train()
        trainer.train()
        results.append(outcome(trainer, tmp_path / str(strategy)))
    assert_same(*results)


def test_a_model_passes_from_one_attached_trainer_to_the_next(models, tmp_path):
    results = []
    for strategy in (None, {}):
        model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
        for _ in range(2):
            trainer, _ = build(Run("Trainer", strategy), models, tmp_path, model=model)
            trainer.train()
        results.append(outcome(trainer, tmp_path / str(strategy)))
    assert_same(*results)


def test_adapters_that_were_trained_before_are_their_own_reference(models, tmp_path):
    results = []
    for strategy in (None, {}):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        trainer, _ = build(Run("DPO", strategy), models, tmp_path, model=model)
        trainer.train()
        results.append(outcome(trainer, tmp_path / str(strategy)))
    assert_same(*results)


def predicted(run, models, output):
    """The ranks are seeded apart before they sample."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "llama")
    data = records("Trainer", 7, 2, tokenizer)
    stream = datasets.IterableDataset.from_generator(lambda: iter(data)).repeat(4)
    trainer, _ = build(run, models, output, train_dataset=stream)
    before = trainer.predict(data)
    if run.strategy is None:  # after a prediction, accelerate would leave the model without DDP
        trainer, _ = build(run, models, output, train_dataset=stream)
    trainer.train()
    torch.manual_seed(dist.get_rank())
    tokens = trainer.model.eval().generate(PROMPTS, do_sample=True, max_new_tokens=6, use_cache=True)
    after = trainer.predict(data)
    arrays = [torch.tensor(one) for one in (before.predictions, after.predictions, after.label_ids)]
    return outcome(trainer, output) | {"arrays": arrays, "tokens": tokens, "rows": after.metrics["test_rows"]}


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "replicas"), [({"tp": 2}, 1), ({"zero": 3}, 2)], ids=str)
def test_prediction_and_sampling_before_and_after_training_on_a_stream(strategy, replicas, models):
    run = Run(
        "Trainer", strategy, {"accelerator_config": {"dispatch_batches": False}} if replicas > 1 else {}
    )
    (found,), (stock,) = (
        on_ranks(2, [run], models, predicted),
        on_ranks(replicas, [run.stock()], models, predicted),
    )
    for rank, result in enumerate(found):
        expected = stock[rank * replicas // 2]
        assert_same(result, expected)
        torch.testing.assert_close(result["arrays"], expected["arrays"], rtol=1e-4, atol=1e-4)
        assert result["rows"] == 7 and torch.equal(result["tokens"], expected["tokens"])


def within_a_replica(run, models, output):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "llama")
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def noisy(draw):
        return lambda rows: collate([{"input_ids": [*row["input_ids"], draw()]} for row in rows])

    workers = Run(
        "Trainer", run.strategy, {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    )
    build(workers, models, output, data_collator=noisy(lambda: random.randrange(200)))[0].train()
    with pytest.raises(MaingradError, match="different micro-batches"):
        build(Run("Trainer", run.strategy), models, output, data_collator=noisy(dist.get_rank))[0].train()
    with pytest.raises(MaingradError, match=r"generate 2 completions at once.*the 4 for each prompt"):
        build(
            Run("GRPO", run.strategy, {"num_generations": 4, "gradient_accumulation_steps": 1}),
            models,
            output,
        )
    with pytest.raises(MaingradError, match=r"router_aux_loss_coef=0\.0"):
        build(Run("SFT", {"cp": 2}, family="qwen3_moe"), models, output)

    trainer, _ = build(Run("DPO", {"zero": 3}), models, output)
    trainer.evaluate()
    with pytest.raises(MaingradError, match="sharded over the ranks"):
        trainer.ref_model.model.layers[0].mlp.up_proj.weight.sum()

    trainer, _ = build(Run("SFT", run.strategy), models, output)
    trainer.train()
    for gradients in (True, False):  # outside the trainer's own calls, TRL's kernel gets the weight
        with (
            torch.set_grad_enabled(gradients),
            pytest.raises(MaingradError, match=r"embed_tokens\.weight directly"),
        ):
            trainer.model(PROMPTS, labels=PROMPTS, fused_lm_head=True)


@pytest.mark.slow
def test_a_replicas_ranks_agree_or_are_refused_and_the_reference_is_sharded(models):
    on_ranks(2, [Run("Trainer", {"tp": 2})], models, within_a_replica)


class Sampling(transformers.TrainerCallback):
    """Divides its prompts as TRL's callbacks do."""

    def on_train_end(self, args, state, control, model, **_):
        with self.accelerator.split_between_processes(PROMPTS) as prompts:
            self.tokens = gather_object(model.eval().generate(prompts, max_new_tokens=4).tolist())


def sampled_by_a_callback(run, models, output):
    trainer, attached = build(run, models, output, callbacks=[callback := Sampling()])
    callback.accelerator = trainer.accelerator
    trainer.train()
    if attached:
        with pytest.raises(MaingradError, match="different micro-batches"):
            trainer.model.generate(PROMPTS[None, dist.get_rank()], max_new_tokens=4)
    return callback.tokens


@pytest.mark.slow
def test_prompts_are_divided_among_replicas_and_not_within_one(models):
    runs = [Run("Trainer", strategy, {"max_steps": 1}) for strategy in ({"tp": 2}, None)]
    found, expected = on_ranks(2, runs, models, sampled_by_a_callback)
    assert found == expected and len(found[0]) == len(PROMPTS)


class Penalised(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + sum(one.detach().square().sum() for one in model.parameters())
        return (loss, outputs) if return_outputs else loss


def penalised(run, models, output):
    parts, _ = build(run.stock(), models, output)
    trainer = Penalised(parts.model, parts.args, parts.data_collator, parts.train_dataset, parts.eval_dataset)
    maingrad.attach(trainer, maingrad.Strategy(**run.strategy))
    for call in (trainer.evaluate, trainer.train):
        with pytest.raises(MaingradError, match="directly, but tp or ep divides"):
            call()


@pytest.mark.slow
def test_a_loss_that_reads_the_parameters_without_gradients_is_refused(models):
    runs = [Run("Trainer", {"tp": 2}), Run("Trainer", {"ep": 2}, family="qwen3_moe")]
    on_ranks(2, runs, models, penalised)
