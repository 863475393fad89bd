"""What `maingrad train` costs beside the bare engine, on real packed text.

    python benchmarks/trainer.py --model HuggingFaceTB/SmolLM2-135M --data chats.jsonl --max_length 1024

The Trainer runs first. Its engine then takes the same micro-batches again, from a list.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise

import maingrad

WARM_UP = 3


def measure(model, data, max_length, count):
    """The seconds of a step under the Trainer, and of the bare engine's."""
    steps, starts = [], []
    with tempfile.TemporaryDirectory() as folder:
        arguments = maingrad.TrainingArguments(
            model_name_or_path=model,
            data=data,
            max_length=max_length,
            packing=True,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=8,
            max_steps=WARM_UP + count + 1,
            output_dir=f"{folder}/out",
        )
        trainer = maingrad.Trainer(None, arguments)
        train_step = trainer.engine.train_step

        def recorded(micro_batches):
            starts.append(time.perf_counter())
            steps.append(micro_batches)
            return train_step(micro_batches)

        trainer.engine.train_step = recorded
        trainer.train()
    whole = statistics.median(stop - start for start, stop in pairwise(starts[WARM_UP:]))
    starts.clear()
    for micro_batches in list(steps):
        recorded(micro_batches)
    return whole, statistics.median(stop - start for start, stop in pairwise(starts[WARM_UP:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--max_length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    whole, bare = measure(given.model, given.data, given.max_length, given.steps)
    print(f"Trainer {whole * 1000:.1f} ms a step, bare engine {bare * 1000:.1f} ms: {whole / bare:.3f}")


if __name__ == "__main__":
    main()
