"""Starts local ranks with torch's launcher, and reports a mistake once however many ranks meet it."""

import argparse
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from maingrad.errors import MaingradError

_REFUSED = 2
_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 15


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=int, default=None, metavar="N", help="start this many ranks on this machine"
    )


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def refuse(error: MaingradError) -> int:
    """Print a user's mistake, once on each machine, and return the exit status."""
    if is_rank() and os.environ.get("LOCAL_RANK", "0") != "0":
        # The first rank normally has the same error, and the launcher stops us when it exits. To exit now
        # could get it stopped before it has spoken. If nobody stops us, the error is ours alone.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(_REFUSED))
        time.sleep(_GRACE_SECONDS)
    print(f"maingrad: error: {error}", file=sys.stderr, flush=True)
    return _REFUSED


def on_ranks(work: Callable[[], int], nproc: int | None, argv: Sequence[str]) -> int:
    """Do `work` on every rank and return the exit status. New ranks get here by running `argv` again."""
    if nproc is not None and nproc < 1:
        raise MaingradError(f"nproc must be a whole number of at least 1, not {nproc}")
    if is_rank():
        started = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        if nproc not in (None, started):
            raise MaingradError(f"--nproc is {nproc}, but a launcher has started {started}: leave it out")
    elif nproc is not None and nproc > 1:
        return _start_ranks(nproc, argv)

    from maingrad.comm.world import leave

    try:
        status = work()
    except MaingradError as error:
        # Before leaving: a rank that lost its peers would bury the message under a traceback.
        status = refuse(error)
    leave()
    return status


def rank_environment(nproc: int) -> dict[str, str]:
    """What each of `nproc` local ranks needs on top of this process's environment."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = str(max(1, cores // nproc))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # Or `python -m` lets a file in the user's folder, say tokenize.py, shadow an installed module.
        "PYTHONSAFEPATH": "1",
        **{name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")},
    }


def _start_ranks(nproc: int, argv: Sequence[str]) -> int:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # The launcher's store would listen on every interface, whatever address it is given. A multi-tenant
    # store shares the server that this process already has on its port, so make that one first.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    os.environ.update(rank_environment(nproc))
    # The ranks say what went wrong; the launcher would add a screenful about exit codes.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    with tempfile.TemporaryDirectory(prefix="maingrad-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            max_restarts=0,
            run_id="maingrad",
            rdzv_backend="static",
            rdzv_endpoint=f"{_LOOPBACK}:{store.port}",
            rdzv_configs={"rank": 0},
            logs_specs=DefaultLogsSpecs(log_dir=logs),
        )
        try:
            # The launcher expands `${...}` in arguments, and `$$` is its way to write a plain `$`.
            words = [word.replace("$", "$$") for word in argv]
            elastic_launch(config, sys.executable)("-u", "-m", "maingrad", *words)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            return _failure_status({rank: end.exitcode for rank, end in failure.failures.items()})
    return 0


def _failure_status(codes: dict[int, int]) -> int:
    if _REFUSED in codes.values():
        return _REFUSED
    # The launcher ends the survivors with SIGTERM, so any other ending is nearer the cause.
    rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank] > 0, rank))
    code = codes[rank]
    ending = f"exited with status {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
    hint = " (out of memory?)" if code == -signal.SIGKILL else ""
    print(f"maingrad: rank {rank} {ending}{hint}", file=sys.stderr)
    return 1
