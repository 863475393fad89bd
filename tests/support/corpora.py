"""Small corpora as other programs store them, and the steps that replicas take of them."""

import json
import random
import struct
from functools import cache, reduce
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import torch
from runs import tiny_config
from transformers import AutoModelForCausalLM

from maingrad import TrainingArguments
from maingrad.data import StepBatches, byte_tokenizer
from maingrad.train.datasets import DataPreparer
from maingrad.train.mixing import order_of, saved_sources

CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8, "uint32": 9}


def write_indexed(prefix, documents, dtype="uint16", lazy=None):
    """A document is a list of sequences. `lazy` is the type of that form's sizes."""
    sequences = [sequence for document in documents for sequence in document]
    sizes, width = [len(one) for one in sequences], np.dtype(dtype).itemsize
    ends, firsts = np.cumsum([0, *sizes]), np.cumsum([0, *map(len, documents)])
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    if lazy:
        head = b"TNTIDX\0\0" + struct.pack("<6Q", 1, CODES[dtype], width, len(sizes), len(sizes), len(firsts))
        arrays = np.arange(len(ends)), ends, np.array(sizes, lazy), firsts
    else:
        head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sizes), len(firsts))
        arrays = np.array(sizes, "int32"), ends[:-1] * width, firsts
    with open(f"{prefix}.idx", "wb") as file:
        file.write(head + b"".join(array.tobytes() for array in arrays))
    return f"{prefix}.bin"


def texts(count, mark="a", seed=0, longest=12):
    """Each is unique, and starts with `mark`."""
    chance = random.Random(seed)
    return [
        f"{mark}{number} " + "é" * (number % 3) + "x" * chance.randrange(longest) for number in range(count)
    ]


def write_texts(path, rows):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in rows), "utf-8")
    return path


@cache
def _parts():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config()), byte_tokenizer()


def arguments_in(folder, **options):
    return TrainingArguments(**{"max_length": 16, "data_cache_dir": str(folder / "cache")} | options)


def prepared(arguments, dataset=None):
    model, tokenizer = _parts()
    return DataPreparer(arguments, model, lambda optional=False: tokenizer).prepare(dataset, None, 0)


class Replicas:
    """Their batches, in one process. `saved` is what `save` gave, perhaps on another number of them."""

    def __init__(self, arguments, total, replicas=1, micro=1, saved=None, dataset=None, **options):
        self.data, self.batches = prepared(arguments, dataset), []
        for rank in range(replicas):
            order = order_of(self.data.train, total, arguments)
            if saved:
                order.load_state_dict(saved[0])
                order.load_sources(saved[1], changed=False)
            share = {"micro_batch_size": micro, "dp_rank": rank, "dp_size": replicas, "prefetch": 0}
            self.batches.append(StepBatches(self.data.train, order, self.data.collate, **share | options))

    def micro_batches(self, steps):
        """Replica r's i-th is taken for the step's (i x replicas + r)-th."""
        dealt = (zip_longest(*(one.take() for one in self.batches)) for _ in range(steps))
        return [[{k: v.tolist() for k, v in b.items()} for row in step for b in row if b] for step in dealt]

    def samples(self, steps):
        """Each one's targets, as bytes."""
        batches = (batch for step in self.micro_batches(steps) for batch in step)
        return [bytes(token for token in row if token >= 0) for batch in batches for row in batch["labels"]]

    def save(self):
        orders = [one.order for one in self.batches]
        parts = iter(["cursors", "own"])

        def fold(_, combine):
            name = next(parts)
            return reduce(combine, ([getattr(state, name) for state in one.states] for one in orders))

        world = SimpleNamespace(size=len(orders), host=SimpleNamespace(fold=fold))
        run = SimpleNamespace(order=orders[0], world=world, engine=SimpleNamespace(dp_size=len(orders)))
        return json.loads(json.dumps([orders[0].state_dict(), saved_sources(run)]))
