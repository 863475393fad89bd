"""The index of Llama-70B's checkpoint on many ranks: its commit, and what one rank needs to open it.

    python benchmarks/checkpoint_index.py [--ranks 8 128 1024] [--tp 1] [--folder DIR]

One process plays each rank of a ZeRO 3 job in turn, with the model's real shapes and the engine's real
layout, for the masters and AdamW's moments. The data files are holes of the right size: no byte of a tensor
is written or read. All else is the product's own code. "open" ends when the rank knows each of its reads, and
has the checksum for each; it starts with the index out of the page cache.
"""

import argparse
import os
import tempfile
import time
import tracemalloc
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from maingrad import Strategy
from maingrad.checkpoint import Checkpoint, Part, list_checkpoints, prune_checkpoints
from maingrad.checkpoint.datafile import BLOCK, OpenFile, lay_out
from maingrad.checkpoint.folder import Staging
from maingrad.checkpoint.index import DataFile, data_file
from maingrad.checkpoint.manifest import Manifest, join_manifests
from maingrad.optim.groups import memberships
from maingrad.plan.regions import regions
from maingrad.runtime.engine_plan import plan_engine

SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
SIZES |= {"num_attention_heads": 64, "num_key_value_heads": 8}
MOMENTS = ("exp_avg", "exp_avg_sq")


@cache
def llama():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES))
    return model, memberships([torch.optim.AdamW(model.parameters())], dict(model.named_parameters()))


@cache
def without_bytes(shape):
    return torch.zeros(()).expand(shape)


class Job:
    def __init__(self, ranks, **strategy):
        self.engine_plan = plan_engine(*llama(), Strategy(**strategy), ranks, torch.bfloat16)
        self.layouts = cache(self.engine_plan.layouts)

    def parts(self, rank, saving=False):
        mesh, shards = self.engine_plan.mesh, self.engine_plan.policy.shards
        place = mesh.place(rank)
        for layout in self.layouts(place.tp):
            copies = mesh.tp // (len(set(layout.like.boxes)) or 1)
            if place.pp not in mesh.stages(layout.like) or (saving and place.tp % copies):
                continue
            for slot in layout.slots:
                spec, span = slot.spec, slot.within(layout.shard(place.dp % shards))[0]
                names = [f"parameter/{spec.name}", *(f"optimizer/{spec.name}/{key}" for key in MOMENTS)]
                for region in regions(spec, place.tp, span):
                    corner, data = tuple(start for start, _ in region.box), without_bytes(region.shape)
                    yield from (Part(name, spec.shape, corner, data) for name in names)

    def values(self):
        """The engine's values that have an item for each parameter."""
        names = [spec.name for spec in self.engine_plan.specs]
        values = {"model": {"parameters": [{"name": name, "dtype": "BF16", "aliases": []} for name in names]}}
        values["groups"] = [{"optimizer": "AdamW", "parameters": names}]
        for name in names:
            moments = {key: {"$stored": f"optimizer/{name}/{key}"} for key in MOMENTS}
            values[f"optimizer/{name}"] = {"step": {"$tensor": ["F32", [], [1.0]]}, **moments}
        return values


def write_hole(path, parts):
    header, starts = lay_out(parts)
    size = len(header) + sum(part.data.nbytes for part in parts)
    with path.open("xb") as file:
        file.truncate(size)
    return DataFile(path.name, size, BLOCK, [0] * -(-size // BLOCK)), starts


def look_up_checksums(file, spans):
    """In place of `OpenFile.verify`, which would go on to read the blocks."""
    blocks = {block for start, stop in spans for block in range(start // BLOCK, -(-stop // BLOCK))}
    return [file._file.checksums[block] for block in blocks]


def measured(work, *arguments):
    """Seconds, the process's own seconds, and MB read."""

    def now():
        return (
            time.perf_counter(),
            time.process_time(),
            int(Path("/proc/self/io").read_text().split()[1]) / 1e6,
        )

    before = now()
    work(*arguments)
    return [after - earlier for earlier, after in zip(before, now(), strict=True)]


def show(name, figures):
    print(f"{name:52}" + "".join(f"{figure:10.2f}" for figure in figures), flush=True)


def save(folder, ranks, tp):
    job, staging = Job(ranks, zero=3, tp=tp), Staging(folder)

    def describe(rank, parts):
        manifest = Manifest(parts, {} if rank else job.values())
        manifest.written(parts, *write_hole(staging.path / data_file(rank, 0), parts))
        manifest.write(staging.path, rank)

    each = [measured(describe, rank, list(job.parts(rank, saving=True))) for rank in range(ranks)]
    os.sync()
    show("each rank's header and manifest (median)", sorted(each)[ranks // 2])
    show("commit", measured(lambda: staging.commit(join_manifests(staging.path, ranks, 0, BLOCK))))
    staging.close()


def open_as(folder, rank, ranks, parts):
    with patch.object(OpenFile, "verify", look_up_checksums):
        Checkpoint(folder, rank=rank, ranks=ranks).verify(parts)


def run(folder, ranks, tp):
    print(f"\n{f'saved by {ranks} ranks, tp={tp}':52}{'seconds':>10}{'of CPU':>10}{'MB read':>10}")
    save(folder, ranks, tp)
    index = [path for path in folder.iterdir() if path.suffix != ".safetensors"]
    layouts = {
        "the same layout": (ranks, {"zero": 3, "tp": tp}),
        "ZeRO 3 on 3/4 of the ranks": (max(1, ranks * 3 // 4), {"zero": 3}),
        "tp=8 with ZeRO 3": (-(-ranks // 8) * 8, {"zero": 3, "tp": 8}),
        "tp=4, pp=2 with ZeRO 1": (-(-ranks // 8) * 8, {"zero": 1, "tp": 4, "pp": 2}),
    }
    readers = {
        name: (size // 2, size, list(Job(size, **strategy).parts(size // 2)))
        for name, (size, strategy) in layouts.items()
    }
    for name, reader in readers.items():
        for path in index:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        show(f"open, for {name}", measured(open_as, folder, *reader))
    show("pruning's look at it", measured(prune_checkpoints, folder.parent, 1))
    show("pruning's check of it, before a deletion", measured(list_checkpoints, folder.parent))
    tracemalloc.start()
    open_as(folder, *readers["the same layout"])
    sizes = ", ".join(f"{path.name} has {path.stat().st_size / 1e6:.1f} MB" for path in sorted(index))
    print(f"{sizes}; opening allocates {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at its peak")
    tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--tp", type=int, default=1, help="of the job that saves")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory(dir=options.folder, prefix="maingrad-") as root:
            run(Path(root, "checkpoint-1"), ranks, options.tp)


if __name__ == "__main__":
    main()
