"""Runs a function on real ranks, forked from a server that has already imported everything."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import native
import torch
import torch.distributed as dist

FAMILIES = "llama qwen2 qwen3 mistral gemma2 gemma3 phi3 gpt2 gpt_neox mixtral granite cohere"
PRELOAD = [
    "torch",
    "torch._dynamo",
    "pytest",
    "torch._inductor.compile_fx",
    "peft",
    "maingrad.train.trainer",
    "maingrad.auto",
    "transformers.models.auto.modeling_auto",
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES.split()),
]


def _machine():
    """What a test has changed about the machine, which its ranks must see too."""
    return native.forced(), "simcuda" in sys.modules and vars(sys.modules["simcuda"].settings)


def _adopt(native_bf16, simulation):
    if native_bf16:
        native.force()
    if simulation:
        vars(sys.modules["simcuda"].settings).update(simulation)


def _main(rank, world, folder, timeout, backend, machine, function, args, kwargs):
    gc.freeze()  # a collection would otherwise touch, and so copy, every page of the server's
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout - 2)  # shows where a rank hangs
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _adopt(*machine)
    torch.set_num_threads(1)
    # With more ranks than cores, a gloo thread that wakes would displace the one whose lock it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        store = dist.FileStore(f"{folder}/store", world)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world, timeout=timedelta(minutes=2)
        )
        result = function(*args, **kwargs)
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
    os._exit(0)


def close_groups():
    """Between cases. The thread of each group that an engine made wakes a hundred times a second."""
    if dist.is_initialized():
        dist.barrier()
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        gc.collect()


def run_ranks(world, function, *args, timeout=120, backend="gloo", **kwargs):
    """Call a module-level `function` on each of `world` ranks, and return their results in rank order."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        job = (world, folder, timeout, backend, _machine(), function, args, kwargs)
        processes = [context.Process(target=_main, args=(rank, *job)) for rank in range(world)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while not any(process.exitcode for process in processes):
                running = [process.sentinel for process in processes if process.exitcode is None]
                if not running:
                    break
                assert wait(running, deadline - time.monotonic()), f"the ranks hung for {timeout} s"
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [f"rank {path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not any(codes), "\n".join([f"exit codes {codes}", *errors])
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world)]


def on_ranks(world):
    """Makes a test of a function that asserts on each of `world` ranks. It may take a shared `folder`."""

    def decorate(body):
        def test(tmp_path):
            folder = (tmp_path,) * body.__code__.co_argcount
            run_ranks(world, _run_body, body.__module__, body.__name__, *folder, timeout=300)

        test.body, test.__doc__ = body, body.__doc__
        return test

    return decorate


def _run_body(module, name, *args):
    getattr(importlib.import_module(module), name).body(*args)
