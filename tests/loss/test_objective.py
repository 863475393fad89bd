"""The objective, with no engine, against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from maingrad import MaingradError
from maingrad.comm.group import Group
from maingrad.loss.objective import Objective, checked_loss
from maingrad.plan.model import ModelPlan

LABELS = torch.tensor([[4, 1, -100, 2], [0, -100, -100, 3]])
LOGITS = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
EXPECTED = F.cross_entropy(LOGITS[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten(), reduction="sum")


def loss_of(output, batch, loss_fn=None, **plan):
    objective = Objective(
        ModelPlan(**plan), loss_fn, torch.device("cpu"), Group(), lambda loss: None, None, False
    )
    return objective.loss(output, objective.prepare(batch), torch.zeros((), dtype=torch.float64))


@pytest.mark.parametrize(
    "output",
    [LOGITS, (LOGITS, None), {"logits": LOGITS}, SimpleNamespace(logits=LOGITS)],
    ids=["tensor", "tuple", "mapping", "attribute"],
)
def test_the_default_loss_sums_the_cross_entropy_of_the_next_tokens(output):
    loss = loss_of(output, {"labels": LABELS})
    assert (loss.root, loss.count) == (pytest.approx(EXPECTED), 3)


def test_shift_labels_are_not_shifted_again():
    loss = loss_of(LOGITS, {"shift_labels": F.pad(LABELS[:, 1:], (0, 1), value=-100)})
    assert (loss.root, loss.count) == (pytest.approx(EXPECTED), 3)


def test_a_loss_fn_gets_the_labels_as_they_were_given():
    loss = loss_of(LOGITS, (LOGITS, LABELS), lambda output, labels: (labels.sum(), torch.tensor(8)))
    assert (loss.root, loss.count) == (LABELS.sum(), 8)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS + 1, "a label is -99"),
        (LABELS.clamp(min=5), "a label is 5, but the model has 5 logits"),
        (LABELS[:, 1:], "one label for each input token"),
        (LABELS.float(), "token ids of shape"),
    ],
    ids=["negative", "too large", "shifted", "floats"],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(MaingradError, match=message):
        loss_of(LOGITS, {"labels": labels})


@pytest.mark.parametrize("count", [-1, torch.tensor(-1), torch.ones(2), float("nan"), None], ids=repr)
def test_a_count_that_is_no_number_of_targets_is_refused(count):
    with pytest.raises(MaingradError, match="count must be the number of targets"):
        checked_loss(torch.ones(()), count)
