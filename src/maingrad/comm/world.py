"""Joining the job, and making groups within it."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from maingrad.comm.group import FULLY_CONNECTED, Group, Traffic, default_variable
from maingrad.comm.phases import Phases
from maingrad.compat import HashStore
from maingrad.errors import MaingradError
from maingrad.plan.spec import Partition


class Difference(NamedTuple):
    """Rank 0's value, the lowest rank whose value differs, and that value."""

    first: Any
    rank: int
    other: Any


class World:
    """All ranks of the job. Its groups are its own, so two engines never share a queue of collectives."""

    def __init__(self, device: torch.device, timeout: timedelta | None, *, alone: bool = False) -> None:
        """`alone` makes a world of this process only, whatever job it is a rank of."""
        self.device = device
        joined = _started() and not alone
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.traffic = Traffic()
        self.phases = Phases(device)
        self._timeout = timeout
        self._groups: dict[tuple[Partition | None, str], Group] = {}
        self.everyone: Partition = (tuple(range(self.size)),)
        self.host = self.group(self.everyone, "host")

    def group(self, partition: Partition, purpose: str = "state") -> Group:
        """This rank's group of a partition, connected. All ranks ask for the same ones in the same order.

        Each purpose has its own communicator. Those for ``"host..."`` carry CPU tensors, so that control
        messages never wait for a GPU. Those for ``"to ..."`` are point-to-point links.
        """
        # Every step asks for `everyone`, and hashing that would take time linear in the world size.
        key = (None if partition == self.everyone else partition, purpose)
        if key not in self._groups:
            self._groups[key] = self._make(partition, purpose)
        return self._groups[key]

    def link(self, sender: int, receiver: int) -> Group:
        """A communicator for this direction. All ranks ask for it, and the others get a group of one."""
        return self.group(((min(sender, receiver), max(sender, receiver)),), f"to {receiver}")

    def _make(self, partition: Partition, purpose: str) -> Group:
        host = purpose.startswith("host")
        device = torch.device("cpu") if host else self.device
        backend = "nccl" if device.type == "cuda" else "gloo"
        if self.size > 1 and dist.get_backend() == "fake":
            backend = "fake"
        own = None
        # torch names groups by a counter, so every rank must create all of them. Non-members never connect.
        for ranks in partition:
            if len(ranks) > 1:
                with _few_sockets(len(ranks)):
                    # A subgroup does not inherit the timeout.
                    made = dist.new_group(list(ranks), timeout=self._timeout, backend=backend)
                own = made if self.rank in ranks else own
        group = Group(own, self.traffic, host=host)
        if purpose.startswith("to "):
            group.connect_neighbours(device)
        else:
            group.connect(device, all_to_all=purpose.startswith("activations"))
        return group

    def first(self, value: Any) -> Any:
        """Rank 0's small Python value."""
        return self.host.fold(value, lambda lower, higher: lower)

    def difference(self, value: Any) -> Difference | None:
        """None if all ranks have equal values."""

        def combine(lower: list[tuple[int, Any]], higher: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
            return [lower[0], *(entry for entry in lower + higher if entry[1] != lower[0][1])][:2]

        (_, first), *odd = self.host.fold([(self.rank, value)], combine)
        return Difference(first, *odd[0]) if odd else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body, which must not communicate, raises MaingradError on any rank, all ranks raise it."""
        own = None
        try:
            yield
        except MaingradError as error:
            own = error
        if first := self.host.fold(own, lambda lower, higher: lower or higher):
            raise own or first


def join(device: str | torch.device | None = None, timeout: float | None = None) -> World:
    """Joins the default process group if there is one, starts one under torchrun, and else runs alone."""
    chosen = _choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    limit = None if timeout is None else timedelta(seconds=timeout)
    if not _started() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if missing:
            raise MaingradError(f"WORLD_SIZE is set but {missing[0]} is not: start the ranks with torchrun")
        with _few_sockets(int(os.environ["WORLD_SIZE"])):
            _start("nccl" if chosen.type == "cuda" else "gloo", limit)
    return World(chosen, limit)


def _few_sockets(size: int) -> AbstractContextManager[None]:
    """A large gloo group that is created within it connects only the pairs of ranks that communicate."""
    return default_variable("TORCH_GLOO_LAZY_INIT", "1") if size > FULLY_CONNECTED else nullcontext()


def _start(backend: str, limit: timedelta | None) -> None:
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        dist.init_process_group(backend, timeout=limit)
        return
    # torchrun keeps its store when it restarts the ranks, and with it the addresses of the dead ones.
    options: dict[str, Any] = {} if limit is None else {"timeout": limit}
    store, rank, size = next(rendezvous("env://", **options))
    fresh = PrefixStore(_name_attempt(store, rank, size), store)
    dist.init_process_group(backend, timeout=limit, store=fresh, rank=rank, world_size=size)


def _name_attempt(store: Store, rank: int, size: int) -> str:
    """A new store prefix, from rank 0. torchrun's restart count is no use: each node keeps its own."""
    if rank:
        name: str = store.get(f"maingrad/answer/{store.add('maingrad/asked', 1)}").decode()
        store.add(f"{name}/told", 1)
        return name
    name, answered = f"maingrad/{uuid.uuid4().hex}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while (told := store.add(f"{name}/told", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise MaingradError(f"only {told + 1} of {size} ranks joined the job within the timeout")
        asked = store.add("maingrad/asked", 0)
        for ticket in range(answered + 1, asked + 1):
            store.set(f"maingrad/answer/{ticket}", name)
        answered = asked
        time.sleep(0.02)
    return name


def default_group() -> tuple[object, str]:
    """The default group and its device type. DTensor needs one even on one rank, so it starts one."""
    if not _started():
        device = join().device
        if not _started():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    return dist.group.WORLD, "cuda" if on_gpu else "cpu"


def job_size() -> int:
    """The number of ranks, or 0 before they have joined."""
    return dist.get_world_size() if _started() else 0


def leave() -> None:
    """Ends the default process group, and with it every other."""
    if _started():
        dist.destroy_process_group()


def _started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _choose_device(asked: str | torch.device | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    if str(asked).split(":")[0] not in ("cpu", "cuda"):
        raise MaingradError(f"device must be cpu, cuda or cuda:N, not {str(asked)!r}")
    if str(asked).startswith("cpu"):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if not gpus:
        raise MaingradError(f"device {asked} was asked for, but torch finds no GPU: use device cpu")
    index = torch.device(asked).index
    if index is None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if ranks > gpus:
            raise MaingradError(
                f"{ranks} ranks were started on a machine with {gpus} GPUs: start at most {gpus}, "
                "or use device cpu"
            )
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= gpus:
        raise MaingradError(f"there is no GPU {index}: this machine has {gpus}")
    return torch.device("cuda", index)
