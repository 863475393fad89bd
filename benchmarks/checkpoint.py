"""Saving and loading, beside torch.distributed.checkpoint, at two sizes ten times apart.

    python benchmarks/checkpoint.py [--millions 10 100] [--nproc 2] [--folder DIR]

Both hold the FP32 weights and AdamW moments of one Llama, sharded over the ranks: maingrad under ZeRO 3 in
bf16, and the peer under FSDP2. Both sync their files. They take turns; a time is the slowest rank's median.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import maingrad

LAYERS = 12


def llama(millions):
    width = max(1, round((millions * 1e6 / (13 * LAYERS + 8)) ** 0.5 / 8)) * 8
    sizes = {"vocab_size": 4 * width, "hidden_size": width, "intermediate_size": 3 * width}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=LAYERS, num_attention_heads=4))


class Ours:
    def __init__(self, model, ids):
        strategy = maingrad.Strategy(precision="bf16", zero=3, compile=False)
        self.engine = maingrad.Engine(
            model, torch.optim.AdamW(model.parameters()), strategy, device=ids.device
        )
        self.engine.train_step([{"input_ids": ids, "labels": ids}])
        self.save, self.load = self.engine.save, self.engine.load

    def start(self, folder):
        self.engine.save(folder, wait=False)
        return self.engine.finish_save


class Peer:
    def __init__(self, model, ids):
        mesh = init_device_mesh(ids.device.type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())
        model(input_ids=ids, labels=ids).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # Its faster way of staging, which keeps the host copy as we do, needs pinned memory.
        self.writer = dcp.FileSystemWriter("unused", cache_staged_state_dict=ids.is_cuda)

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def start(self, folder):
        return dcp.async_save(self.state(), checkpoint_id=folder, storage_writer=self.writer).result

    def load(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def timed(work, *arguments):
    dist.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    result = work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - start)
    return seconds, result


def slowest(seconds):
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def forget(folder):
    """Takes the files out of the page cache, as on the machine that a job is restarted on."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(contender, folder):
    times = {"save": slowest(timed(contender.save, folder / "now")[0])}
    start = time.perf_counter()
    pause, finish = timed(contender.start, folder / "behind")
    finish()
    times["background save, in all"] = slowest(torch.tensor(time.perf_counter() - start))
    times["background save, the pause"] = slowest(pause)
    forget(folder / "now")
    for name in ("load from the disk", "load from the page cache"):
        times[name] = slowest(timed(contender.load, folder / "now")[0])
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()
    return times


def run(rank, options, root):
    warnings.simplefilter("ignore")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.nproc))
    cuda = torch.cuda.device_count() >= options.nproc
    device = torch.device("cuda", rank) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    store = dist.FileStore(f"{root}/store", options.nproc)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if cuda else "gloo", store=store, rank=rank, world_size=options.nproc
    )
    for millions in options.millions:
        ids, model = torch.arange(8, device=device)[None], llama(millions)
        count = sum(parameter.numel() for parameter in model.parameters())
        contenders, times = [Ours(model, ids), Peer(llama(millions), ids)], defaultdict(lambda: ([], []))
        for _ in range(options.repeats):
            for number, contender in enumerate(contenders):
                for name, seconds in one_round(contender, Path(root, "saved")).items():
                    times[name][number].append(seconds)
        if rank == 0:
            ranks = f"{options.nproc} {device.type} rank(s)"
            print(f"\n{count / 1e6:.1f} million parameters, {12 * count / 1e6:.0f} MB, {ranks}")
            print(f"{'seconds':28}{'maingrad':>10}{'torch':>10}{'ratio':>8}")
            for name, both in times.items():
                ours, theirs = map(statistics.median, both)
                print(f"{name:28}{ours:10.3f}{theirs:10.3f}{ours / theirs:8.2f}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 100], help="of parameters")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="maingrad-") as root:
        torch.multiprocessing.start_processes(run, (options, root), options.nproc, start_method="forkserver")


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["__main__"])
    main()
