"""Whole runs of DPO, KTO and distillation: on any layout, resumed, with LoRA, and what they refuse."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from objectives import PAIRS, RECORDS, objective_run
from peft import LoraConfig, get_peft_model
from ranks import close_groups, run_ranks
from runs import FP32, column, metrics, tiny_config, train
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from maingrad import MaingradError, Strategy, Trainer, TrainingArguments
from maingrad.cli import main
from maingrad.data import byte_tokenizer

OBJECTIVES = ("dpo", "kto", "distill")
# The second step has two samples, so a replica may have none. The checkpoint falls between two records.
RUN = {"global_batch_size": 5, "max_steps": 4, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
RUN |= {"logging_steps": 2, "save_steps": 3, "eval_steps": 2}
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.0}
_TIMINGS = ("time_", "tokens_per_second", "step_seconds", "mfu", "peak_memory", "expert_imbalance")


def evaluated_run(folder, objective, *family, **options):
    return objective_run(folder, objective, *family, eval_data=folder / "data.jsonl", **RUN | options)


def assert_same_run(folder, expected):
    for record, other in zip(metrics(folder), metrics(expected), strict=True):
        record, other = (
            {k: v for k, v in one.items() if not k.startswith(_TIMINGS)} for one in (record, other)
        )
        assert record == pytest.approx(other, rel=2e-5, abs=2e-6), folder
    found, wanted = (load_file(next(one.glob("*model.safetensors"))) for one in (folder, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def train_each(jobs):
    for arguments, layout in jobs:
        train(arguments, replace(FP32, **layout))
        close_groups()


def check_layouts(tmp_path, world, cases):
    """Each case runs alone in micro-batches of 5, then in ones of 2: anew, and from the checkpoint."""
    jobs, pairs = [], []
    for at, (objective, layout, family, options) in enumerate(cases):
        folder = tmp_path / f"{at}-{objective}"
        train(arguments := evaluated_run(folder, objective, family, per_device_train_batch_size=5, **options))
        shutil.copytree(folder / "out", folder / "resumed")
        shutil.rmtree(folder / "resumed" / "checkpoint-4")
        for name, resume in (("new", None), ("resumed", "auto")):
            changes = {"output_dir": folder / name, "resume_from_checkpoint": resume}
            jobs.append((replace(arguments, per_device_train_batch_size=2, **changes), layout))
            pairs.append((folder / name, folder / "out"))
    run_ranks(world, train_each, jobs, timeout=400)
    for pair in pairs:
        assert_same_run(*pair)


def test_the_layout_and_the_micro_batch_change_no_metric_and_no_weight(tmp_path):
    cases = [
        ("dpo", {"pp": 2}, "llama", {"loss_type": ["sigmoid", "sft"]}),
        ("kto", {"zero": 3}, "llama", {}),
        ("distill", {"tp": 2}, "llama", {"packing": True, "max_length": 20}),
    ]
    check_layouts(tmp_path, 2, cases)
    assert min(column(tmp_path / "1-kto" / "out", "eval_kl")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_nor_do_mixed_layouts_experts_or_adapters(tmp_path, objective):
    adapters = {"lora_rank": 2, "other": objective == "distill"}
    cases = [
        (objective, {"tp": 2, "pp": 2}, "llama", {}),
        (objective, {"cp": 2, "zero": 2}, "llama", {}),
        (objective, {"ep": 2, "zero": 1}, "mixtral", {"config": EXPERTS}),
        (objective, {"tp": 2, "zero": 3}, "llama", adapters),
    ]
    check_layouts(tmp_path, 4, cases)


def train_reproducibly(arguments):
    return train(arguments, replace(FP32, reproducible=True)).log_history


@pytest.mark.slow
def test_reproducible_kto_has_the_same_bits_on_more_replicas(tmp_path):
    arguments = evaluated_run(tmp_path, "kto", per_device_train_batch_size=1)
    train_reproducibly(arguments)
    run_ranks(3, train_reproducibly, replace(arguments, output_dir=tmp_path / "three"))
    for name in ("loss", "kl", "rewards/margins"):
        assert column(tmp_path / "three", name) == column(tmp_path / "out", name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "three")}) == 1


def log_ratios(model, reference):
    """Of each pair's chosen and rejected answer."""

    def log_prob(one, prompt, answer):
        ids = torch.tensor([[*(prompt + answer).encode(), 255]])
        labels = ids.masked_fill(torch.arange(ids.numel()) < len(prompt), -100)
        return -one(ids, labels=labels).loss.item() * (len(answer) + 1)

    return torch.tensor(
        [[log_prob(model, p, one) - log_prob(reference, p, one) for one in sides] for p, *sides in PAIRS]
    )


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4, "merge_lora": True}], ids=["whole", "lora"])
def test_the_reference_is_the_model_as_it_starts_and_the_export_prefers_the_chosen(tmp_path, options):
    options |= {"other": False, "global_batch_size": 7, "logging_steps": 1, "learning_rate": 1e-2}
    trainer = Trainer(args=evaluated_run(tmp_path, "dpo", **options), strategy=FP32)
    first, *_, last = trainer.train().log_history
    assert (trainer._reference.engine is trainer.engine) == ("lora_rank" in options)
    assert first["loss"] == pytest.approx(math.log(2)) and first["rewards/margins"] == pytest.approx(
        0, abs=1e-6
    )
    assert first["num_tokens"] == sum(len(good + bad) + 2 for _, good, bad in PAIRS)
    ratios = log_ratios(*(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "model")))
    assert last["eval_rewards/chosen"] == pytest.approx(0.1 * ratios[:, 0].mean().item(), abs=1e-5)
    assert last["eval_rewards/accuracies"] == 1 and (ratios[:, 0] > ratios[:, 1]).all()


def adapted(folder, *, new=True):
    base = AutoModelForCausalLM.from_pretrained(folder / "model")
    return get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=new))


def train_own(arguments, model):
    parts = {"train_dataset": RECORDS["dpo"], "tokenizer": byte_tokenizer(), "model": model}
    return train(replace(arguments, model_name_or_path=None, data=()), **parts).log_history


def test_adapters_of_an_earlier_stage_are_part_of_the_reference(tmp_path):
    arguments = objective_run(tmp_path, "dpo", other=False, max_steps=1)
    [record] = train_own(arguments, adapted(tmp_path, new=False))
    assert record["rewards/chosen"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("part", "trained"), [("norm", True), ("lora_A", False)])
def test_the_reference_stays_put_whichever_weights_of_a_peft_model_are_trained(tmp_path, part, trained):
    options = {"global_batch_size": 7, "max_steps": 2, "logging_steps": 1, "learning_rate": 0.05}
    arguments, model = objective_run(tmp_path, "dpo", other=False, **options), adapted(tmp_path)
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad = trained
    first, second = train_own(arguments, model)
    assert second["logps/chosen"] - 10 * second["rewards/chosen"] == pytest.approx(first["logps/chosen"])


@pytest.mark.parametrize("new", [True, False])
def test_a_resume_keeps_the_adapters_in_the_reference_or_out_of_it(tmp_path, new):
    arguments = objective_run(tmp_path, "dpo", other=False, max_steps=1, save_steps=1)
    train_own(arguments, adapted(tmp_path, new=new))
    again = replace(arguments, max_steps=2, resume_from_checkpoint="auto")
    with pytest.raises(MaingradError, match="had other weights"):
        train_own(again, adapted(tmp_path, new=not new))


@pytest.mark.parametrize("rank", [None, 2])
def test_a_resume_that_leaves_the_named_reference_out_is_refused(tmp_path, rank):
    train(arguments := objective_run(tmp_path, "dpo", max_steps=1, save_steps=1, lora_rank=rank))
    again = replace(arguments, max_steps=2, resume_from_checkpoint="auto")
    with pytest.raises(MaingradError, match=r"other\) had other weights"):
        train(replace(again, ref_model_name_or_path=None))
    assert train(again).global_step == 2


def test_predict_gives_the_students_logits_and_is_refused_for_ranked_answers(tmp_path):
    trainer = Trainer(args=objective_run(tmp_path, "distill"), strategy=FP32)
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = student(torch.tensor([[*b"2+2=4", 255]])).logits[0]
    torch.testing.assert_close(trainer.predict(RECORDS["distill"])[0], expected)
    for objective in ("dpo", "kto"):
        with pytest.raises(MaingradError, match="which `predict` does not take"):
            Trainer(args=objective_run(tmp_path, objective, other=False)).predict(RECORDS[objective])


@pytest.mark.parametrize("disabled", [None, False])
def test_dropout_is_off_by_default_and_the_export_keeps_its_config(tmp_path, disabled):
    options = {"config": {"attention_dropout": 0.5, "initializer_range": 0.2}, "disable_dropout": disabled}
    [record] = train(objective_run(tmp_path, "dpo", other=False, max_steps=1, **options)).log_history
    assert (abs(record["rewards/chosen"]) < 1e-6) == (disabled is None)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["attention_dropout"] == 0.5


def test_an_fp32_run_from_bf16_weights_exports_what_it_has_learned(tmp_path):
    arguments = evaluated_run(tmp_path, "dpo", other=False, learning_rate=1e-5)
    start = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="bfloat16")
    start.save_pretrained(tmp_path / "model")
    margin = train(arguments).log_history[-1]["eval_rewards/margins"]
    start = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    chosen, rejected = log_ratios(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), start).T
    assert 0.1 * (chosen - rejected).mean().item() == pytest.approx(margin, rel=0.01)


def test_a_resume_needs_the_reference_that_the_run_began_with(tmp_path):
    train(
        arguments := objective_run(
            tmp_path, "dpo", other=False, max_steps=1, save_steps=1, learning_rate=0.01
        )
    )
    again = replace(arguments, max_steps=2, resume_from_checkpoint="auto")
    shutil.copytree(tmp_path / "out", tmp_path / "export", ignore=shutil.ignore_patterns("checkpoint-*"))
    with pytest.raises(MaingradError, match="Resume with the --model that the run began with"):
        train(replace(again, model_name_or_path=tmp_path / "export"))
    train(again, Strategy(precision="bf16"))
    assert train(replace(again, max_steps=3, ref_model_name_or_path=tmp_path / "export")).global_step == 3


def test_preference_files_may_be_weighted_but_not_streamed(tmp_path):
    arguments = objective_run(tmp_path, "kto", other=False, max_steps=1, global_batch_size=4)
    (pairs := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(one) + "\n" for one in RECORDS["dpo"]))
    mixed = replace(arguments, data=(*arguments.data, pairs), data_weights=(1, 3), eval_fraction=0.3)
    assert train(mixed).log_history[0]["loss"] == pytest.approx(0.5)
    with pytest.raises(MaingradError, match="does not read a stream"):
        Trainer(args=replace(arguments, streaming=True))


def test_the_best_step_may_go_by_a_reward(tmp_path):
    state = train(evaluated_run(tmp_path, "dpo", metric_for_best_model="rewards/margins"))
    assert state.best_metric == max(column(tmp_path / "out", "eval_rewards/margins"))


def test_a_checkpoint_of_another_objective_is_refused(tmp_path):
    train(arguments := objective_run(tmp_path, "dpo", max_steps=1, save_steps=1))
    with pytest.raises(MaingradError, match="its objective is dpo, not kto"):
        train(replace(arguments, objective="kto", resume_from_checkpoint="auto"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.2}, "needs objective=dpo or kto or distill"),
        ({"objective": "dpo", "temperature": 2.0}, "needs objective=distill"),
        ({"objective": "dpo", "desirable_weight": 2.0}, "needs objective=kto"),
        ({"objective": "dpo", "loss_type": "kto"}, "has no loss_type kto. It has: sigmoid"),
        ({"objective": "dpo", "loss_type": "aot"}, "loss_type must be sigmoid or"),
        ({"objective": "dpo", "loss_type": ["sigmoid", "nll"]}, "nll is for objective=sft"),
        ({"objective": "kto", "loss_type": "ipo"}, "It has: kto, apo_zero_unpaired"),
        ({"objective": "dpo", "loss_weights": [1, 2]}, "one weight for each"),
        ({"objective": "dpo", "label_smoothing": 0.1}, "needs loss_type=robust"),
        ({"objective": "dpo", "loss_type": "exo_pair"}, "needs a label_smoothing"),
        ({"objective": "dpo", "beta": 0}, "positive"),
        ({"objective": "distill", "beta": 2}, "between 0 and 1"),
        ({"objective": "kto", "packing": True}, "packing=True .* needs objective=sft or distill"),
        ({"objective": "dpo", "assistant_only_loss": False}, "the answers alone"),
        ({"objective": "dpo", "lora_rank": 2, "lora_dropout": 0.1}, "needs disable_dropout=false"),
    ],
)
def test_an_option_that_would_not_act_is_refused(options, message):
    with pytest.raises(MaingradError, match=message):
        TrainingArguments(**options)


def test_what_cannot_work_is_refused_before_a_weight_is_read(tmp_path):
    arguments = objective_run(tmp_path, "distill")
    for name, changes in {"wide": {"vocab_size": 300}, "short": {"max_position_embeddings": 8}}.items():
        AutoModelForCausalLM.from_config(tiny_config(**changes)).save_pretrained(tmp_path / name)
    tiny_config().save_pretrained(tmp_path / "empty")
    adapted(tmp_path).save_pretrained(tmp_path / "adapters")
    causes = {"wide": "300, not 256", "short": "--max_length 8", "empty": "no weights"}
    for name, message in (causes | {"adapters": "only adapters.*--merge_lora"}).items():
        with pytest.raises(MaingradError, match=message):
            Trainer(args=replace(arguments, teacher_model_name_or_path=tmp_path / name))
    with pytest.raises(MaingradError, match="needs a teacher"):
        Trainer(args=replace(arguments, teacher_model_name_or_path=None))
    with pytest.raises(MaingradError, match="leave loss_fn and compute_metrics out"):
        Trainer(args=arguments, compute_metrics=lambda *_: {})
    arguments = objective_run(tmp_path, "dpo")
    with pytest.raises(MaingradError, match="leave data_collator out"):
        Trainer(args=arguments, data_collator=list)
    with pytest.raises(MaingradError, match="needs preference records"):
        Trainer(args=replace(arguments, data=()))


@pytest.mark.parametrize(("objective", "title"), [("dpo", "rejected"), ("kto", "undesirable")])
def test_the_preview_shows_each_answer_with_its_side(tmp_path, capsys, objective, title):
    arguments = objective_run(tmp_path, objective, other=False)
    flags = f"--model {arguments.model_name_or_path} --data {arguments.data[0]} --data_cache_dir {tmp_path}/c"
    assert main(["train", *flags.split(), "--objective", objective, "--preview", "7"]) == 0
    assert f"sample 2 of 7, {title}: 8 tokens, 4 trained\nsky:⟦ no<|endoftext|>⟧" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_gpu_gives_the_cpus_run(tmp_path, objective):
    train(arguments := evaluated_run(tmp_path, objective, per_device_train_batch_size=2))
    train(replace(arguments, device="cuda", output_dir=tmp_path / "gpu"), replace(FP32, compile=False))
    assert_same_run(tmp_path / "gpu", tmp_path / "out")


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_more_micro_batches_add_no_host_sync(tmp_path, simulated, objective):
    counts = []
    for rows in (6, 6, 1):
        options = {"global_batch_size": 6, "max_steps": 1, "per_device_train_batch_size": rows}
        arguments = objective_run(tmp_path / str(len(counts)), objective, device="cuda", **options)
        trainer = Trainer(args=arguments, strategy=Strategy(compile=False))
        simulated.clear_counts()
        trainer.train()
        counts.append(dict(simulated.syncs))
    assert counts[2] == counts[1]
