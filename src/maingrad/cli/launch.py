"""Starts local ranks with torch's launcher, and prints an error once however many ranks raise it."""

import argparse
import atexit
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from maingrad.errors import MaingradError
from maingrad.train.signals import STOPS, handling

if TYPE_CHECKING:
    from maingrad.train.watch import Heartbeat

_REFUSED = 2
_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 15
_TERMINATE_SECONDS = 2
# Set for the ranks that we start. One that has lost a peer exits with _LOST, and we print the error.
_LAUNCHED = "MAINGRAD_LAUNCHED"
_LOST = 75
# A rank's status in place of its command's 1, which would look like a crash.
_CHECK_FAILED = 76
# `python -m` would let a file in the user's folder, say tokenize.py, shadow an installed module, and
# PYTHONSAFEPATH needs Python 3.11.
_RANK = "import sys; sys.path = [*filter(None, sys.path)]; from maingrad.cli import main; sys.exit(main())"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start this many ranks on this machine")


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first() -> bool:
    """Whether this process prints before the ranks have joined: our launcher, or else rank 0."""
    return _LAUNCHED not in os.environ and os.environ.get("RANK", "0") == "0"


def refuse(error: MaingradError, *, alone: bool = False) -> int:
    """Prints a user's mistake, once on each machine, and returns the exit status."""
    if not alone and is_rank() and os.environ.get("LOCAL_RANK", "0") != "0":
        # Local rank 0 normally has the same error, and the launcher stops us when it exits. Exiting now
        # could get it stopped before it has printed. If nobody stops us, only this rank has the error.
        with handling([signal.SIGTERM], lambda *_: os._exit(_REFUSED)):
            time.sleep(_GRACE_SECONDS)
    print(f"maingrad: error: {error}", file=sys.stderr, flush=True)
    return _REFUSED


def on_ranks(work: Callable[[], int], nproc: int | None, argv: Sequence[str]) -> int:
    """Does `work` on every rank and returns the exit status. New ranks get here by running `argv` again."""
    if nproc is not None and nproc < 1:
        raise MaingradError(f"nproc must be a whole number of at least 1, not {nproc}")
    if is_rank():
        started = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        if nproc not in (None, started):
            raise MaingradError(f"--nproc is {nproc}, but a launcher has started {started}: leave it out")
    elif nproc is not None and nproc > 1:
        return _start_ranks(nproc, argv)

    failure: list[int] = []
    # Handlers run in reverse, so this one comes after those of the libraries that the work loads.
    atexit.register(_exit_at_once, failure)

    from maingrad.comm.world import job_size, leave
    from maingrad.train.watch import RankLostError, failed_alone

    status, returned = 1, False
    try:
        status, returned = work(), True
        if status == 1 and _LAUNCHED in os.environ:
            status = _CHECK_FAILED
    except MaingradError as error:
        # Before leaving: a rank that lost its peers would bury the message under a traceback.
        status = refuse(error, alone=failed_alone())
    except RankLostError as error:
        if error.orphaned or (error.first and _LAUNCHED not in os.environ):
            print(f"maingrad: error: {error}\n" * error.first, end="", file=sys.stderr, flush=True)
        # A group with a lost rank cannot be closed, nor a thread that waits on one be joined.
        os._exit(_LOST)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        status = stop.code or 0
    finally:
        # Perhaps only this rank raised. Destroying a group is collective in NCCL, and in gloo it waits for
        # the collectives in flight, so the groups are then left open.
        if returned or job_size() <= 1:
            leave()
        elif is_rank():
            failure.append(status)
        if not failure:
            atexit.unregister(_exit_at_once)
    return status


def _exit_at_once(failure: Sequence[int]) -> None:
    """Before the interpreter closes the groups, and after it has waited for a save that is being written."""
    if failure:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(failure[0])


def rank_environment(nproc: int) -> dict[str, str]:
    """What each of `nproc` local ranks needs on top of this process's environment."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = str(max(1, cores // nproc))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        **{name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")},
    }


def _start_ranks(nproc: int, argv: Sequence[str]) -> int:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

    from maingrad.train.watch import read_heartbeats

    # Left to itself, the store would listen on every interface, whatever address it is given.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = rank_environment(nproc) | {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        _LAUNCHED: "1",
    }
    handlers = {number: signal.getsignal(number) for number in (*STOPS, signal.SIGHUP, signal.SIGQUIT)}
    with ExitStack() as cleanup:
        for number, handler in handlers.items():
            cleanup.callback(signal.signal, number, handler)
        # The ranks say what went wrong; torch would add a line for each process that it ends.
        logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        context = start_processes(
            "maingrad",
            sys.executable,
            args=dict.fromkeys(range(nproc), ("-u", "-c", _RANK, *argv)),
            envs={rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)},
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        )
        cleanup.callback(context.close, signal.SIGTERM, timeout=_TERMINATE_SECONDS)
        assert isinstance(context, SubprocessContext)
        ranks = [context.subprocess_handlers[rank].proc for rank in range(nproc)]

        def forward(number: int, frame: object) -> None:
            # torch's own handler would kill the ranks after 30 s, however long the step and the save take.
            for rank in ranks:
                rank.send_signal(number if number in STOPS else signal.SIGTERM)

        for number, handler in handlers.items():
            # Under nohup, a hang-up stays ignored.
            ignored = number == signal.SIGHUP and handler == signal.SIG_IGN
            signal.signal(number, handler if ignored else forward)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(map(_failed, codes)):
            time.sleep(0.05)
        beats = read_heartbeats(store, nproc)
    return _status(codes, beats)


def _failed(code: int | None) -> bool:
    return code not in (None, 0, *(128 + number for number in STOPS))


def _status(codes: Sequence[int | None], beats: "list[Heartbeat]") -> int:
    """The job's exit status, from those of the ranks that had ended when the first one failed."""
    from maingrad.train.watch import blame

    if not any(map(_failed, codes)):
        return max(code or 0 for code in codes)
    if _REFUSED in codes:
        return _REFUSED
    if _CHECK_FAILED in codes:
        return 1
    causes = [(rank, code) for rank, code in enumerate(codes) if code and _failed(code) and code != _LOST]
    if not causes:
        print(f"maingrad: error: {blame(beats)}", file=sys.stderr)
        return 1
    rank, code = min(causes, key=lambda cause: cause[1] > 0)
    ending = f"exited with status {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
    message = f"rank {rank} {ending} in {beats[rank].phase}" + " (out of memory?)" * (code == -signal.SIGKILL)
    if code == -signal.SIGABRT and len(beats) > len(causes):
        # NCCL aborts the ranks that waited, and the one that they waited for is still running.
        gave_up = [beat._replace(ending="waited") if codes[at] else beat for at, beat in enumerate(beats)]
        message += f". If that was NCCL's timeout, {blame(gave_up)}"
    print(f"maingrad: error: {message}", file=sys.stderr)
    return 128 - code if -code in STOPS else 1
