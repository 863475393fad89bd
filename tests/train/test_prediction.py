"""Trainer.predict against the model, one sample at a time."""

from functools import partial

import pytest
import torch
import transformers
from ranks import close_groups, run_ranks
from runs import FP32, tiny_config

from maingrad import MaingradError, Strategy, Trainer, TrainingArguments
from maingrad.data import byte_tokenizer

LAYOUTS = [{"zero": 3}, {"tp": 2}, {"cp": 2}, {"pp": 2}]


def samples(**fields):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 200, (length,), generator=generator) for length in (5, 2, 9, 4, 3, 7, 6)]
    return [{"input_ids": row.tolist()} | fields for row in rows]


def built(kind=transformers.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    return kind.from_config(tiny_config(**config))


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def predicted(folder, model, data, strategy=FP32, device="cpu", **parts):
    arguments = TrainingArguments(output_dir=folder / "out", device=device, per_device_train_batch_size=3)
    return Trainer(model, arguments, strategy, train_dataset=data, **parts).predict(data)


def alone(model, data):
    with torch.no_grad():
        return [model.eval()(torch.tensor([sample["input_ids"]])).logits[0] for sample in data]


def on_each_layout(folder, device):
    found = []
    for layout in LAYOUTS:
        strategy = Strategy(precision="fp32", compile=False, **layout)
        found.append(predicted(folder, loaded(folder), samples(), strategy, device))
        close_groups()
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_rank_gets_each_samples_logits_in_order_on_any_layout(tmp_path, device):
    built().save_pretrained(tmp_path / "model")
    for found in run_ranks(2, on_each_layout, tmp_path, device):
        torch.testing.assert_close(found, [alone(built(), samples())] * len(LAYOUTS))


def test_a_classifier_with_as_many_classes_as_tokens_keeps_them_all(tmp_path):
    model = partial(built, transformers.AutoModelForSequenceClassification, num_labels=9, pad_token_id=0)
    torch.testing.assert_close(predicted(tmp_path, model(), samples(label=1)), alone(model(), samples()))


def test_padding_on_the_left_is_left_out(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.padding_side = "left"
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    found = predicted(tmp_path, built(), samples(), data_collator=collator)
    torch.testing.assert_close(found, alone(built(), samples()))


def test_a_skipped_record_of_text_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="3 records gave 2 samples"):
        predicted(tmp_path, built(), [{"text": text} for text in ("a", "", "b")], tokenizer=byte_tokenizer())


def test_an_output_without_logits_points_to_the_engine(tmp_path):
    model = built(transformers.AutoModel)
    with pytest.raises(MaingradError, match=r"trainer\.engine\.predict"):
        predicted(tmp_path, model, samples(), loss_fn=lambda output, labels: (output[0].sum(), 1))
