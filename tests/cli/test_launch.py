"""How a rank of the command line exits."""

import subprocess
import sys

ALONE = """
import os, signal, sys, time, torch, torch.distributed as dist
from maingrad import MaingradError
from maingrad.cli import launch
from maingrad.train.watch import Watch

def work(rank, error):
    store = dist.FileStore(f"{sys.argv[1]}/{error.__name__}", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    watch = Watch(rank, 2)
    if rank == 0:
        signal.pause()
    dist.all_reduce(torch.ones(1), async_op=True)  # which nobody joins, so the group cannot be closed
    with watch.guard():
        raise error("only here")

launch._GRACE_SECONDS = 999
for error in (MaingradError, ValueError, KeyboardInterrupt):
    ranks = []
    for rank in range(2):
        ranks.append(os.fork())
        if not ranks[-1]:
            signal.alarm(60)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
            sys.exit(launch.on_ranks(lambda: work(rank, error), None, []))
    status = os.waitstatus_to_exitcode(os.waitpid(ranks[1], 0)[1])
    print(status, "alone" * (os.waitpid(ranks[0], os.WNOHANG) == (0, 0)), flush=True)
    os.kill(ranks[0], signal.SIGKILL)
"""


def test_a_rank_that_fails_alone_says_why_and_exits_without_waiting_for_the_others(tmp_path):
    command = [sys.executable, "-c", ALONE, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.stdout.splitlines() == ["2 alone", "1 alone", "130 alone"], result.stderr
    assert "maingrad: error: only here" in result.stderr and "ValueError: only here" in result.stderr
