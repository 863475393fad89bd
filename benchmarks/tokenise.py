"""Peak memory and speed of tokenising, as the input grows tenfold.

    python benchmarks/tokenise.py [--megabytes 100 1000] [--formats jsonl txt] [--tokenizer NAME]

Each run is a process of its own, on a generated file that is deleted afterwards. It tokenises, packs, and
loads again from the cache. The default tokenizer looks up whole words: it is quick, and memory is the point.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = [f"{random.Random(at).getrandbits(64):016x}"[: 5 + at % 11] for at in range(5000)]


def documents(megabytes):
    generator, size = random.Random(0), 0
    lines = [" ".join(generator.choices(WORDS, k=12)) for _ in range(5000)]
    while size < megabytes * 1e6:
        text = "\n".join(generator.choices(lines, k=generator.randint(1, 30)))
        size += len(text)
        yield text


def write(path, megabytes):
    with open(path, "w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["id", "text"])
            writer.writerows(enumerate(documents(megabytes)))
        elif path.suffix == ".json":
            for at, text in enumerate(documents(megabytes)):
                file.write(("," if at else "[") + json.dumps({"text": text}))
            file.write("]")
        else:
            for text in documents(megabytes):
                file.write((json.dumps({"text": text}) if path.suffix == ".jsonl" else text) + "\n")


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: at for at, word in enumerate(dict.fromkeys(["</s>", "?", *WORDS]))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def peak_megabytes(who):
    return resource.getrusage(who).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path, name, workers):
    from transformers import AutoTokenizer

    from maingrad.data import DataOptions, load_samples

    tokenizer = AutoTokenizer.from_pretrained(name) if name else word_tokenizer()
    options = DataOptions(data_cache_dir=str(path.parent / "cache"), packing=True, dataset_num_proc=workers)
    before, seconds = peak_megabytes(resource.RUSAGE_SELF), []
    for _ in range(2):
        start = time.perf_counter()
        samples = load_samples(path, tokenizer, 2048, options, progress=True)
        seconds.append(time.perf_counter() - start)
    return {
        "input_mb": path.stat().st_size / 1e6,
        "tokens": samples.counts.tokens,
        "before_mb": before,
        "peak_mb": peak_megabytes(resource.RUSAGE_SELF),
        "worker_mb": peak_megabytes(resource.RUSAGE_CHILDREN),
        "first_s": seconds[0],
        "cached_s": seconds[1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument(
        "--formats", nargs="+", choices=["jsonl", "json", "csv", "txt"], default=["jsonl", "txt"]
    )
    parser.add_argument("--tokenizer", default="", help="a Hugging Face name or folder")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        print(json.dumps(measure(flags.measure, flags.tokenizer, flags.workers)))
        return

    print(
        "| Format | Input, MB | Tokens | Before, MB | Peak, MB | Ratio | Worker, MB | First, s | Again, s |"
    )
    print("|---" * 9 + "|")
    for suffix in flags.formats:
        first = None
        for megabytes in flags.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"data.{suffix}"), megabytes)
                command = [sys.executable, __file__, *sys.argv[1:], "--measure", str(path)]
                row = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            first = first or row["peak_mb"]
            print(
                f"| {suffix} | {row['input_mb']:,.0f} | {row['tokens']:,} | {row['before_mb']:.0f} "
                f"| {row['peak_mb']:.0f} | {row['peak_mb'] / first:.2f} | {row['worker_mb']:.0f} "
                f"| {row['first_s']:.1f} | {row['cached_s']:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
