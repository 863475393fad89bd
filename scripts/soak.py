"""Kills a random rank of `maingrad train` at random moments, and checks what the restarted runs end with.

    python scripts/soak.py --kills 100
    python scripts/soak.py --elastic --kills 50

Each run must end with the bits of one that was never stopped: weights, optimizer state and logged losses.
With --elastic, one reproducible run on a streamed mixture takes all the kills, and each restart has 1 to 7
ranks and another ZeRO stage. The ranks are forked from this process, which has already imported torch, and
talk over loopback.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

import numpy as np
import torch._dynamo  # noqa: F401 (each rank's optimizer would import it)
import transformers.models.llama.modeling_llama as llama
from torch.distributed import TCPStore
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import maingrad.train.trainer  # noqa: F401
from maingrad import cli
from maingrad.checkpoint import Checkpoint
from maingrad.train.watch import read_heartbeats

LOOPBACK = "127.0.0.1"
STEPS = 8
EXACT = r"step$|loss|grad_norm|num_tokens|epoch|weights"
LAYOUTS = ["--zero 1 --precision fp16", "--zero 2 --offload", "--zero 3", "--tp 2", "--pp 2"]


def prepare(folder, mixture=()):
    """The flags of a tiny run with dropout and shuffling, over more than two epochs."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama.LlamaConfig(vocab_size=256, attention_dropout=0.1, **sizes).save_pretrained(folder / "model")
    records = [
        json.dumps({"text": f"{number} squared is {number**2}" * (1 + number % 2)}) for number in range(13)
    ]
    (folder / "data.jsonl").write_text("\n".join(records))
    paths = [
        "--model",
        folder / "model",
        *(mixture or ["--data", folder / "data.jsonl"]),
        "--data_cache_dir",
        folder / "cache",
    ]
    rest = (
        f"--device cpu --precision bf16 --max_length 32 --max_steps {STEPS} --per_device_train_batch_size 1 "
        "--global_batch_size 4 --save_steps 2 --save_total_limit 1 --resume_from_checkpoint auto "
        "--logging_steps 1 --peak_tflops 1"
    )
    return [*map(str, paths), *rest.split()]


def prepare_mixture(folder):
    """A file that is read in several lanes, a compressed one that is repeated, and a token file."""

    def lines(count, longest):
        texts = (f"{number} cubed is {number**3}. " * (1 + number % longest) for number in range(count))
        return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()

    paths = [folder / name for name in ("web.jsonl", "books.jsonl.gz", "code.npy")]
    paths[0].write_bytes(lines(200_000, 7))
    paths[1].write_bytes(gzip.compress(lines(40, 3)))
    np.save(paths[2], np.arange(999, dtype=np.uint16) ** 2 % 256)
    rest = "--data_weights 0.5 0.3 0.2 --streaming --shuffle_buffer 100 --packing"
    return ["--data", *map(str, paths), *rest.split(), "--reproducible"]


def run_rank(rank, size, listener, log, flags):
    port = listener.getsockname()[1]
    listener.close()
    os.environ |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(["train", *flags]))


class Job:
    """Ranks and their store, as a launcher would start them."""

    def __init__(self, size, flags, out):
        self.out, self.log = out, out.with_suffix(".log")
        self.log.write_text("")
        listener, fork = socket.create_server((LOOPBACK, 0)), multiprocessing.get_context("fork")
        arguments = (size, listener, self.log, [*flags, "--output_dir", str(out)])
        self.ranks = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(size)]
        for rank in self.ranks:
            rank.start()
        # After the forks, for the store has a thread.
        port = listener.getsockname()[1]
        self.store = TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        del self.store

    def posts(self):
        return read_heartbeats(self.store, len(self.ranks))

    def saving(self):
        return any(self.out.glob(".checkpoint-*.partial"))

    def until(self, condition):
        """False if a rank ended first."""
        while all(rank.is_alive() for rank in self.ranks):
            if condition():
                return True
            time.sleep(0.001)
        return False

    def ended(self, seconds):
        deadline = time.monotonic() + seconds
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        return not any(rank.is_alive() for rank in self.ranks)

    def require(self, holds, what):
        if not holds:
            sys.exit(f"FAILED: {what}. The run is in {self.out}, and it said:\n{self.log.read_text()}")

    def finish(self, steps=STEPS):
        """All that must not depend on the kills."""
        self.require(
            self.ended(600) and not any(rank.exitcode for rank in self.ranks), "the run did not end well"
        )
        checkpoint = Checkpoint(self.out / f"checkpoint-{steps}")
        checkpoint.values["engine"].pop("replicas")
        lines = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        return {
            "files": sorted(os.listdir(self.out)),
            "model": (self.out / "model.safetensors").read_bytes(),
            "tensors": {name: checkpoint.tensor(name).numpy().tobytes() for name in checkpoint.tensors},
            "values": {key: value for key, value in checkpoint.values.items() if key != "extra"},
            "metrics": [{key: line[key] for key in line if re.match(EXACT, key)} for line in lines],
        }


def kill_one(job, phases, seconds, options, chance):
    """Returns what the victim was doing, or None if the job ended first."""
    victim, moment = chance.randrange(len(job.ranks)), chance.randint(1, phases)
    in_save, delay = chance.random() < 0.3, chance.random() * seconds / phases
    if not job.until(lambda: job.posts()[victim].number >= moment and (not in_save or job.saving())):
        return None
    time.sleep(0 if in_save else delay)
    saving = job.saving()
    job.ranks[victim].kill()
    job.ranks[victim].join()
    if job.ranks[victim].exitcode >= 0:
        return None
    start, phase = time.monotonic(), job.posts()[victim].name
    if options.grace is not None:
        job.ended(options.grace)
    else:
        # Ending takes a roll call, and a save in the background may have its own wait to sit out.
        job.require(job.ended(options.timeout + 15), f"the others outlived rank {victim}, killed in {phase}")
        said = job.log.read_text()
        lost = any(rank.exitcode > 0 for rank in job.ranks)
        job.require(
            not lost or f"rank {victim} stopped answering in {phase}" in said, f"rank {victim} was not named"
        )
    return re.sub(r"step \d+", "a step", phase), saving, time.monotonic() - start


def soak(options, folder):
    chance, common = random.Random(options.seed), [*prepare(folder), "--timeout", str(options.timeout)]
    get_checkpoint_conversion_mapping("llama")  # builds a table that each export would build again
    references = {}
    for number, layout in enumerate(options.layout or LAYOUTS):
        start = time.monotonic()
        with Job(options.nproc, common + shlex.split(layout), folder / f"whole-{number}") as job:
            references[layout] = job.finish(), job.posts()[0].number, time.monotonic() - start

    kills, runs = [], 0
    while len(kills) < options.kills:
        layout, out, before = chance.choice(list(references)), folder / "run", len(kills)
        (expected, phases, seconds), flags = references[layout], common + shlex.split(layout)
        # A third of the restarts are killed again.
        while len(kills) == before or (len(kills) < options.kills and chance.random() < 1 / 3):
            with Job(options.nproc, flags, out) as job:
                if (kill := kill_one(job, phases, seconds, options, chance)) is None:
                    job.finish()
                    break
            kills.append(kill)
        with Job(options.nproc, flags, out) as job:
            found = job.finish()
            differing = [key for key in expected if found[key] != expected[key]]
            job.require(not differing, f"under {layout}, these differ from the whole run's: {differing}")
        shutil.rmtree(out)
        if len(kills) > before:
            runs += 1
            print(
                f"{len(kills):4} kills: {layout}, in {'; '.join(kill[0] for kill in kills[before:])}",
                flush=True,
            )

    in_saves = sum(kill[1] for kill in kills)
    print(f"\n{len(kills)} kills in {runs} runs, {in_saves} of them while a save was under way.")
    for phase, count in Counter(kill[0] for kill in kills).most_common():
        print(f"{count:4} in {phase}")
    waits = sorted(kill[2] for kill in kills)
    print(
        f"The other ranks ended after {waits[len(waits) // 2]:.1f} s (median), and {waits[-1]:.1f} s at most."
    )
    print("Every run ended with the bits of the one that was never stopped.")


def soak_elastic(options, folder):
    # More steps than the starts can make before their kills.
    chance, steps, out = random.Random(options.seed), 5 * options.kills + 4, folder / "run"
    flags = [*prepare(folder, prepare_mixture(folder)), "--timeout", str(options.timeout)]
    flags += ["--max_steps", str(steps), "--global_batch_size", "12", "--save_steps", "1"]
    get_checkpoint_conversion_mapping("llama")
    with Job(1, flags, folder / "whole") as job:
        expected = job.finish(steps)
    zero = 0
    for number in range(options.kills + 1):
        size, zero = chance.randint(1, 7), (zero + chance.randint(1, 3)) % 4
        with Job(size, [*flags, "--zero", str(zero)], out) as job:
            if number == options.kills:
                found = job.finish(steps)
                differing = [key for key in expected if found[key] != expected[key]]
                job.require(not differing, f"these differ from the whole run's: {differing}")
                break
            print(f"{number + 1:4}: {size} rank(s), ZeRO {zero}, {kill_any(job, chance)}", flush=True)
    print(f"After {options.kills} kills in {steps} steps, the run has the bits of one process that had none.")


def kill_any(job, chance):
    """While it starts, or after a few steps. The others end as under a launcher."""

    def logged():
        return re.findall(r"^step +(\d+)/", job.log.read_text(), re.M)

    wanted, in_save, start = chance.choice([0, 1, 2, 3, 3, 4]), chance.random() < 0.3, time.monotonic()
    delay, victim = chance.random(), chance.choice(job.ranks)

    def due():
        if not wanted:
            return logged() or time.monotonic() - start > delay * len(job.ranks)
        return len(logged()) >= wanted + (in_save and not job.saving()) * 2

    job.require(job.until(due), "the run ended before its kill")
    time.sleep(0 if in_save else delay / 20)
    saving = job.saving()
    victim.kill()
    job.ended(chance.random() / 5)
    if not logged():
        return "killed before its first step"
    return f"killed after step {logged()[-1]}" + ", in a save" * saving


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--elastic", action="store_true", help="one run, whose ranks and ZeRO stage change")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--layout", action="append", help='flags, as --layout="--zero 3"; may be repeated')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=30, help="of the runs")
    parser.add_argument(
        "--grace", type=float, help="end the other ranks after these seconds, as a launcher does"
    )
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="maingrad-soak-"))
    if options.kills < 1 or options.nproc < 2:
        parser.error("it needs at least one kill and two ranks")
    if options.elastic and (options.layout or options.grace is not None or options.nproc != 2):
        parser.error("--elastic chooses its own ranks, layouts and grace")
    (soak_elastic if options.elastic else soak)(options, folder)
    shutil.rmtree(folder)  # A failure leaves it, to be looked at.


if __name__ == "__main__":
    main()
