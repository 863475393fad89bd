"""Time to the first step, memory, and the reader's speed, as a corpus that is not tokenised first grows.

    python benchmarks/streams.py [--gigabytes 1 10] [--formats bin jsonl parquet] [--tokenizer NAME]

Each corpus is one generated file, which is dropped from the page cache before each measurement and deleted
afterwards. A run of a tiny Llama is timed from the start of its process, and so is its resume. The reader is
timed alone, in CPU time, beside a peer that only slices a memory map or only parses and tokenises.
"""

import argparse
import json
import os
import random
import resource
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

from tokenise import documents, peak_megabytes, word_tokenizer

LENGTH, STEP, STEPS, READ_STEPS = 1024, 8, 20, 300
VOCABULARY = 4096


def write(path, gigabytes):
    """The same 16 MB, over and over."""
    import numpy as np
    import pyarrow.parquet

    texts, chance = list(documents(16)), np.random.default_rng(0)
    copies = max(1, round(gigabytes * 1e3 / 16))
    if path.suffix == ".parquet":
        table = pyarrow.table({"text": texts})
        with pyarrow.parquet.ParquetWriter(path, table.schema, compression="none") as file:
            for _ in range(copies):
                file.write_table(table)
        return
    sizes = chance.integers(10, 990, 16_000, np.int32)
    block = chance.integers(0, VOCABULARY, sizes.sum(), np.uint16).tobytes()
    if path.suffix == ".jsonl":
        block = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    with open(path, "wb") as file:
        file.writelines([block] * copies)
    if path.suffix == ".bin":
        sizes = np.tile(sizes, copies)
        offsets = 2 * (np.cumsum(sizes, dtype=np.int64) - sizes)
        with open(path.with_suffix(".idx"), "wb") as file:
            file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1))
            file.writelines([sizes, offsets, np.arange(len(sizes) + 1)])


def save_model(folder, name):
    from transformers import AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(name) if name else word_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(vocab_size=len(tokenizer), **sizes).save_pretrained(folder)


def trainer_of(path, steps, *callbacks):
    from maingrad import Trainer, TrainingArguments

    arguments = TrainingArguments(
        model_name_or_path=path.parent / "model",
        output_dir=path.parent / "out",
        data=path,
        streaming=True,
        packing=True,
        max_length=LENGTH,
        global_batch_size=STEP,
        max_steps=steps,
        save_steps=STEPS,
        resume_from_checkpoint="auto",
        device="cpu",
        peak_tflops=1,
    )
    return Trainer(args=arguments, callbacks=callbacks)


def train(path, steps):
    from maingrad import Callback

    ends = []

    class Clock(Callback):
        def on_step_end(self, trainer):
            ends.append((time.time(), time.process_time()))

    assert trainer_of(path, steps, Clock()).train().global_step == steps
    return {"first": ends[0][0], "cpu": ends[0][1], "peak": peak_megabytes(resource.RUSAGE_SELF)}


def peer(path, tokenizer):
    """Yields counts of tokens."""
    import numpy as np
    import pyarrow.parquet
    import torch

    if path.suffix == ".bin":
        ids = np.memmap(path, np.uint16, "r")
        while True:
            start = random.randrange(len(ids) - LENGTH)
            yield len(torch.from_numpy(ids[start : start + LENGTH].astype(np.int64)))
    with open(path, "rb") as file:
        if path.suffix == ".jsonl":
            texts = (json.loads(line)["text"] for line in file)
        else:
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(use_threads=False)
            texts = (text for batch in batches for text in batch["text"].to_pylist())
        yield from (len(tokenizer(text)["input_ids"]) for text in texts)


def read(path):
    from maingrad.data import StepBatches
    from maingrad.train.mixing import order_of

    trainer = trainer_of(path, 1)
    data, share = trainer._data, {"micro_batch_size": STEP, "dp_rank": 0, "dp_size": 1, "prefetch": 0}
    batches = StepBatches(data.train, order_of(data.train, STEP, trainer.args), data.collate, **share)
    ours = (int((batches.take()[0]["labels"] >= 0).sum()) for _ in range(READ_STEPS))
    theirs = islice(peer(path, trainer.tokenizer), STEP * READ_STEPS * (1 if path.suffix == ".bin" else 4))
    found = {}
    for name, counts in (("ours", ours), ("peer", theirs)):
        evict(path)
        start, wall = time.process_time(), time.perf_counter()
        tokens = sum(counts)
        found[name] = tokens / (time.process_time() - start)
        found[f"{name} wall"] = tokens / (time.perf_counter() - wall)
    return found | {"peak": peak_megabytes(resource.RUSAGE_SELF)}


def evict(path):
    for one in path.parent.glob("corpus.*") if hasattr(os, "posix_fadvise") else ():
        with open(one, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def apart(task, path, *more):
    """In a process of its own, whose peak memory starts at this one's."""
    evict(path)
    start, command = time.time(), [sys.executable, __file__, "--task", json.dumps([task, str(path), *more])]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) or {}
    return found | {"first": found.get("first", start) - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--formats", nargs="+", choices=["bin", "jsonl", "parquet"], default=["bin", "jsonl"])
    parser.add_argument("--tokenizer", default="", help="a Hugging Face name or folder")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.task:
        name, path, *more = flags.task
        with redirect_stdout(None if name == "train" else sys.stderr):
            found = {one.__name__: one for one in (write, save_model, train, read)}[name](Path(path), *more)
        print(json.dumps(found))
        return

    titles = "Format|GB|First step, s (CPU)|Resumed|Peak, MB|Reader, M tokens/CPU s|Of the peer's|M tokens/s"
    print(f"| {titles.replace('|', ' | ')} |\n" + "|---" * 8 + "|")
    for suffix in flags.formats:
        for gigabytes in flags.gigabytes:
            with tempfile.TemporaryDirectory() as folder:
                apart("save_model", Path(folder, "model"), flags.tokenizer)
                apart("write", path := Path(folder, f"corpus.{suffix}"), gigabytes)
                first, again = (apart("train", path, steps) for steps in (STEPS, STEPS + 1))
                reader, size = apart("read", path), path.stat().st_size / 1e9
            starts = " | ".join(f"{run['first']:.1f} ({run['cpu']:.1f})" for run in (first, again))
            print(
                f"| {suffix} | {size:.1f} | {starts} "
                f"| {first['peak']:.0f} | {reader['ours'] / 1e6:.2f} | {reader['ours'] / reader['peer']:.2f} "
                f"| {reader['ours wall'] / 1e6:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
