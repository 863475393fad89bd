"""Life in Python: the log's history, named evaluation sets, and a second run on the same model."""

import json
from dataclasses import replace

import pytest
import runs
import torch
from ranks import run_ranks
from transformers import AutoModelForCausalLM

from maingrad import MaingradError, Strategy, Trainer
from maingrad.cli import main

LAYOUTS = [
    Strategy(precision="fp32", zero=3),
    Strategy(precision="fp32", tp=2, sequence_parallel=True),
    Strategy(precision="fp32", pp=2, recompute=True),
    Strategy(precision="fp32", cp=2, zero=1),
]


def quick(folder, **changes):
    return replace(runs.tiny_run(folder), global_batch_size=4, learning_rate=1e-2, warmup_steps=0, **changes)


def loaded(arguments):
    name = arguments.model_name_or_path
    model = AutoModelForCausalLM.from_pretrained(name, use_kernels=False)  # or a GPU would download some
    return model, replace(arguments, model_name_or_path=None, tokenizer_name_or_path=name)


def losses(state):
    return [record["loss"] for record in state.log_history if "loss" in record]


def two_stages(arguments, name, first, second):
    model, arguments = loaded(arguments)
    Trainer(model, replace(arguments, output_dir=f"{arguments.output_dir}/{name}-1"), first).train()
    return losses(
        Trainer(model, replace(arguments, output_dir=f"{arguments.output_dir}/{name}-2"), second).train()
    )


def from_the_export(arguments, strategy=runs.FP32):
    """The second stage's losses, from a new model that has read the first one's folder."""
    folder = arguments.output_dir
    runs.train(replace(arguments, output_dir=f"{folder}/first"), strategy)
    later = replace(arguments, model_name_or_path=f"{folder}/first", output_dir=f"{folder}/second")
    return losses(runs.train(later, strategy))


def stages_on_each_layout(arguments, expected):
    for at, layout in enumerate(LAYOUTS):
        assert two_stages(arguments, at, layout, LAYOUTS[at - 1]) == pytest.approx(expected, rel=1e-5)


def test_a_second_stage_goes_on_from_the_trained_weights_on_another_layout(tmp_path):
    arguments = quick(tmp_path)
    run_ranks(2, stages_on_each_layout, arguments, from_the_export(arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"zero": 3, "offload": True}], ids=["plain", "offload"])
def test_a_second_stage_on_a_gpu(options, tmp_path, host_kernels):
    arguments, strategy = quick(tmp_path, device="cuda"), Strategy(precision="bf16", compile=False, **options)
    expected = from_the_export(arguments, strategy)
    assert two_stages(arguments, "stage", strategy, strategy) == pytest.approx(expected, rel=1e-5)


def test_a_second_stage_in_bf16_starts_from_the_masters(tmp_path):
    arguments = quick(tmp_path)
    model, arguments = loaded(arguments)
    first = Trainer(model, arguments, Strategy(precision="bf16"))
    first.train()
    masters = {name: value.clone() for name, value in first.engine.full_parameters().items()}
    assert any((value != value.bfloat16()).any() for value in masters.values())
    later = replace(arguments, output_dir=tmp_path / "later", learning_rate=0)
    second = Trainer(model, later, Strategy(precision="bf16"))
    second.train()
    torch.testing.assert_close(dict(second.engine.full_parameters()), masters, rtol=0, atol=0)
    with pytest.raises(MaingradError, match="has passed to a later Engine or Trainer"):
        first.evaluate([{"text": "to be"}])


def test_adapters_on_a_trained_model_export_all_that_was_learned(tmp_path):
    arguments = quick(tmp_path)
    model, arguments = loaded(arguments)
    Trainer(model, arguments, runs.FP32).train()
    later = replace(arguments, output_dir=tmp_path / "lora", lora_rank=2, eval_data=arguments.data)
    last = Trainer(model, later, runs.FP32).train().log_history[-1]["eval_loss"]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "lora")
    assert runs.text_loss(exported, range(7)).item() == pytest.approx(last, rel=1e-5)


@pytest.mark.parametrize("new_trainer", [True, False])
def test_a_rerun_cell_trains_on_and_keeps_the_earlier_run(tmp_path, new_trainer):
    arguments = quick(tmp_path)
    expected = from_the_export(replace(arguments, output_dir=tmp_path / "reference"))
    model, arguments = loaded(arguments)
    trainer = Trainer(model, arguments, runs.FP32)
    earlier = losses(trainer.train())
    trainer = Trainer(model, arguments, runs.FP32) if new_trainer else trainer
    assert losses(trainer.train()) == pytest.approx(expected, rel=1e-5)
    assert runs.column(tmp_path / "out" / "earlier-1", "loss") == earlier
    assert (tmp_path / "out" / "earlier-1" / "model.safetensors").exists()


def test_the_history_is_the_metrics_file_also_after_a_resume(tmp_path):
    arguments = quick(tmp_path, max_steps=2, save_steps=2, resume_from_checkpoint="auto")
    runs.train(arguments)
    history = runs.train(replace(arguments, max_steps=4)).log_history
    assert [record["step"] for record in history] == [1, 2, 3, 4]
    assert history == runs.metrics(arguments.output_dir)


def test_each_named_set_has_its_own_loss(tmp_path):
    arguments, parts = quick(tmp_path), {"short": [0, 1], "long": [2, 3, 4]}
    sets = {name: [{"text": runs.TEXTS[at]} for at in rows] for name, rows in parts.items()}
    for name, records in sets.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    state = runs.train(replace(arguments, metric_for_best_model="short_loss"), eval_dataset=sets)
    flags = f"""train --model {arguments.model_name_or_path} --data {arguments.data[0]} --precision fp32
        --output_dir {tmp_path}/flags --data_cache_dir {tmp_path}/cache --peak_tflops 1 --device cpu
        --eval_data short={tmp_path}/short.json long={tmp_path}/long.json"""
    assert main(flags.split()) == 0
    for folder, last in (("out", state.log_history[-1]), ("flags", runs.metrics(tmp_path / "flags")[-1])):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        for key, rows in (("short_loss", [0, 1]), ("long_loss", [2, 3, 4]), ("loss", range(5))):
            assert last[f"eval_{key}"] == pytest.approx(runs.text_loss(model, rows).item(), rel=1e-5)
