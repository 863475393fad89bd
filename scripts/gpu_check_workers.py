"""Runs each job in a process of its own, so that one may die or hang. As a script, it is that process."""

import contextlib
import faulthandler
import importlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

# Before a deadline, for processes to end and give their memory back.
MARGIN = 15


class Job(NamedTuple):
    name: str
    task: str
    """As "module:function". It returns a value for JSON, and may tell `report` the value so far."""
    arguments: tuple = ()
    limit: float | None = None
    """Seconds without a report, after which it is taken to hang."""


class _Worker:
    """It leads a process group, which holds whatever it starts."""

    def __init__(self, environment, folder, preload):
        self.channel, theirs = Pipe()
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "output")
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", __file__, str(theirs.fileno()), *filter(None, [preload])],
                env=environment | {"TMPDIR": self._scratch.name},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def begin(self, job):
        self.job, self.value = job, None
        self.start = self._heard = time.monotonic()
        with contextlib.suppress(OSError):  # if it has died already, `news` says so
            self.channel.send(job[1:3])

    def _ended(self):
        # It stays a zombie, so that its group's number is nobody else's until `stop`.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def news(self):
        """A status and a note, if there is any news."""
        ended = self._ended()
        with contextlib.suppress(EOFError, OSError):
            if self.channel.poll():
                status, content = self.channel.recv()
                if status == "failed":
                    return status, content
                self.value, self._heard = content, time.monotonic()
                return status, None
        if ended and ended.si_code == os.CLD_EXITED:
            return "failed", f"it exited with status {ended.si_status}"
        if ended:
            memory = ", perhaps for lack of memory" * (ended.si_status == signal.SIGKILL)
            return "failed", f"it was killed by {signal.Signals(ended.si_status).name}{memory}"
        if self.job.limit and time.monotonic() > self._heard + self.job.limit:
            return "failed", f"it had said nothing for {self.job.limit:g} s"
        return None

    def stop(self):
        """Returns the end of its output."""
        os.killpg(self._process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
        patience = time.monotonic() + 2
        while not self._ended() and time.monotonic() < patience:
            time.sleep(0.01)
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()
        with self._scratch:
            return self._log.read_text(errors="replace")[-8000:]


class Workers:
    """One worker is always started ahead, so that no job waits for `preload` to import torch."""

    def __init__(self, environment, folder, preload=None, margin=MARGIN):
        self._new, self._margin = lambda: _Worker(environment, folder, preload), margin
        self._running = []

    def __enter__(self):
        self._spare = self._new()
        return self

    def __exit__(self, *error):
        for worker in (*self._running, self._spare):
            worker.stop()

    def run(self, jobs, deadline, heard, width=1):
        """Starts the jobs in order, `width` at a time, and calls `heard(job, result)` with all news of each.

        A result's status is "running", and in the end "done", "failed", or "not run" if the deadline cut it.
        """
        waiting = list(jobs)
        while self._running or (waiting and time.monotonic() < deadline - self._margin):
            late = time.monotonic() >= deadline - self._margin
            while waiting and len(self._running) < width and not late:
                self._running.append(self._spare)
                self._spare = self._new()
                self._running[-1].begin(waiting.pop(0))
            wait([worker.channel for worker in self._running], 0.1)
            for worker in list(self._running):
                if news := worker.news() or (late and ("not run", "the deadline cut it short")):
                    heard(worker.job, self._result(worker, *news))

    def _result(self, worker, status, note):
        result = {"status": status, "took": round(time.monotonic() - worker.start, 1), "value": worker.value}
        if status != "running":
            self._running.remove(worker)
            output = worker.stop()
            result |= {} if status == "done" else {"note": note, "output": output}
        return result


def _function(task):
    module, name = task.split(":")
    return getattr(importlib.import_module(module), name)


def _serve(descriptor, preload=None):
    os.set_inheritable(int(descriptor), False)
    channel = Connection(int(descriptor))
    faulthandler.register(signal.SIGTERM, os.dup(2), chain=True)  # shows where it hung; pytest takes over 2
    with contextlib.suppress(OSError):  # when memory runs out, this is the process to end
        Path("/proc/self/oom_score_adj").write_text("1000")

    def end_with_the_parent():
        channel.poll(None)
        os.killpg(0, signal.SIGKILL)

    try:
        if preload:
            _function(preload)()
        task, arguments = channel.recv()
        threading.Thread(target=end_with_the_parent, daemon=True).start()
        function = _function(task)
        reports = "report" in inspect.signature(function).parameters
        options = {"report": lambda value: channel.send(("running", value))} if reports else {}
        channel.send(("done", function(*arguments, **options)))
    except BaseException as error:
        traceback.print_exc()
        channel.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0][:300]))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
