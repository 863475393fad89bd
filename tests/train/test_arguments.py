"""The checks of TrainingArguments, and the sizes that follow from it."""

import math

import pytest

from maingrad import MaingradError, TrainingArguments


@pytest.mark.parametrize(
    ("micro", "accumulation", "total", "expected"),
    [
        (None, None, None, (8, 16)),
        (3, 4, None, (3, 24)),
        (None, None, 6, (3, 6)),
        (4, None, 7, (4, 7)),
        (None, 3, 12, (2, 12)),
        (2, 3, 12, (2, 12)),
    ],
)
def test_batch_sizes_on_two_replicas(micro, accumulation, total, expected):
    arguments = TrainingArguments(
        per_device_train_batch_size=micro, gradient_accumulation_steps=accumulation, global_batch_size=total
    )
    assert arguments.batch_sizes(2, usual=8) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_steps": "5"}, "max_steps must be a whole number, not '5'"),
        ({"max_steps": True}, "max_steps must be a whole number"),
        ({"learning_rate": math.nan}, "learning_rate must be zero or a positive number"),
        ({"report_to": ["mlflow"]}, "report_to must be tensorboard or wandb"),
        ({"power": 2}, "power=2 would have no effect"),
        ({"lora_alpha": 8}, "it needs lora_rank"),
        ({"eval_data": "a", "eval_fraction": 0.1}, "give only one"),
    ],
)
def test_arguments_are_checked_in_python_too(options, cause):
    with pytest.raises(MaingradError, match=cause):
        TrainingArguments(**options)
