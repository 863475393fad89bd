"""The logits of each sample of a data set, in its order, on every rank."""

import operator
import warnings
from collections.abc import Mapping, Sized
from typing import Any

import torch

from maingrad.comm.world import World
from maingrad.data.batches import eval_batches
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.train.datasets import Collate


def predict(engine: Engine, world: World, samples: Any, collate: Collate, size: int) -> list[torch.Tensor]:
    sizes = {"micro_batch_size": size, "dp_rank": engine.dp_rank, "dp_size": engine.dp_size}
    calls = eval_batches(samples, lambda some: (some, collate(some)), **sizes)
    numbers: Any = range(len(samples))
    senders = world.host.fold({engine.dp_rank: world.rank}, lambda lower, higher: higher | lower)
    found: dict[int, torch.Tensor] = {}
    for call, places in zip(calls, eval_batches(numbers, list, **sizes), strict=True):
        outputs = engine.predict([batch for _, batch in call])
        own: dict[int, torch.Tensor] = {}
        with world.together():
            for (some, batch), at, output in zip(call, places, outputs, strict=True):
                own |= dict(zip(at, _by_sample(engine.model, some, batch, output), strict=True))
        found |= world.host.fold(own if senders[engine.dp_rank] == world.rank else {}, operator.or_)
    return [found[number] for number in numbers]


def warn_if_unaligned(records: Any, samples: Sized) -> None:
    if isinstance(records, Sized) and len(records) != len(samples):
        warnings.warn(
            f"{len(records):,} records gave {len(samples):,} samples, so the predictions do not line up with "
            "them: text is skipped, split and packed as for training. Give records of input_ids instead",
            stacklevel=1,
        )


def _by_sample(model: Any, samples: list[Any], batch: Any, output: Any) -> list[torch.Tensor]:
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if not torch.is_tensor(logits) or len(logits) != len(samples):
        raise MaingradError(
            "the model's output has no row of logits for each sample: use trainer.engine.predict"
        )
    rows = list(logits.to("cpu", torch.float32))
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    key = "labels" if decodes else "input_ids"
    tokens = batch.get(key) if isinstance(batch, Mapping) else None
    if logits.dim() == 3 and torch.is_tensor(tokens) and tokens.shape == logits.shape[:2]:
        mask = None if decodes else batch.get("attention_mask")
        if mask is not None and mask.shape == tokens.shape:
            rows = [row[real.bool().cpu()] for row, real in zip(rows, mask, strict=True)]
        elif all(isinstance(sample, Mapping) and key in sample for sample in samples):
            rows = [row[: len(sample[key])] for row, sample in zip(rows, samples, strict=True)]
    return [row.clone() for row in rows]  # a view would be sent with its whole micro-batch
