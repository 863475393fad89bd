"""A `token_loss_fn` with its batches, and a frozen engine that reads the same log-probabilities."""

from functools import partial

import torch
import torch.nn.functional as F
from reference import assert_ranks_match, plain_log_probs, record, record_all
from splitting import padded_and_packed

import maingrad


def preference(log_probs, extras):
    """Not a sum over tokens: it couples a micro-batch's rows, and weighs each place."""
    rewards = (log_probs * extras["weights"]).sum(1)
    return -F.logsigmoid(0.1 * (rewards[0] - rewards[-1]) + extras["margin"]) - 0.01 * rewards.sum(), 1


def with_extras(step, batches=padded_and_packed):
    generator = torch.Generator().manual_seed(step)
    found = batches(step)
    found.append(found[0] | {"labels": torch.full_like(found[0]["labels"], -100)})
    weights = (torch.rand(batch["labels"][:, 1:].shape, generator=generator) for batch in found)
    return [
        batch | {"extras": {"weights": w, "margin": 0.2}} for batch, w in zip(found, weights, strict=True)
    ]


def frozen(case, model=None, **arguments):
    strategy = maingrad.Strategy(**{"precision": "fp32", "compile": False} | case.strategy)
    return maingrad.Engine((model or case.model)(), None, strategy, device=case.device, **arguments)


def trained_and_read(case):
    return record(case), frozen(case).log_probs(case.batches(0))


def assert_trained_and_read(case, ranks):
    assert_ranks_match(case, [records for records, _ in ranks])
    model = case.model().eval()
    expected = [plain_log_probs(model, batch) for batch in case.batches(0)]
    for _, found in ranks:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


READ_TOO = partial(record_all, run=trained_and_read)
