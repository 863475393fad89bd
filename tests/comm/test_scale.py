"""A rank's Python, messages and sockets do not grow with the job."""

import gc
import math
import operator
import os
import runpy
import sys
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from traceback import walk_stack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import zoo
from paths import ROOT
from ranks import run_ranks
from reference import REGRESSION, Case, check
from runs import column, tiny_run, train

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.comm.group import FULLY_CONNECTED
from maingrad.comm.hops import plan_hops
from maingrad.comm.world import join
from maingrad.train import watch

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("size", [*range(1, 34), 100, 1000])
def test_hops_bring_every_value_to_every_rank_in_rank_order_over_few_links(size):
    plans = [deque(plan_hops(rank, size)) for rank in range(size)]
    assert max(map(len, plans)) <= math.log2(size) + 2
    assert max(len({hop.peer for hop in plan}) for plan in plans) <= math.ceil(math.log2(size))
    values = [[rank] for rank in range(size)]
    # Both ends must be at the hop at once, as if every send blocked.
    while met := [r for r, plan in enumerate(plans) if plan and plans[plan[0].peer][0].peer == r]:
        before, hops = list(values), {rank: plans[rank].popleft() for rank in met}
        for rank, hop in hops.items():
            assert hop.receives == hops[hop.peer].sends
            if hop.receives:
                lower, higher = sorted((rank, hop.peer))
                values[rank] = before[hop.peer] if hop.whole else before[lower] + before[higher]
    assert not any(plans) and values == [list(range(size))] * size


def executed_lines(function):
    """Of maingrad's own source, but for the hops of an agreement, which grow by one as the job doubles."""
    source, count = str(Path(maingrad.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal count
        if event != "call":
            count += event == "line"
            return trace
        ours = frame.f_code.co_filename.startswith(source)
        return trace if ours and all(f.f_code.co_name != "_fold" for f, _ in walk_stack(frame)) else None

    gc.collect()  # or an earlier engine's finalisers would be counted
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def _steps_on_the_fake_group(sizes):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "scale.py"))
    dist.destroy_process_group()
    found = defaultdict(list)
    for layout in benchmark["LAYOUTS"]:
        for ranks in sizes:
            engine, step = benchmark["first_rank"](layout, ranks, blocks=2, micro_batches=1)
            step()
            found[layout].append((executed_lines(step), engine._world.traffic.payload["agreement"]))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return found


def test_a_step_on_2048_ranks_runs_no_more_python_than_on_512_and_agrees_in_as_many_bytes():
    # On both, every bucket ends in padding, which takes a few lines to clear.
    (found,) = run_ranks(1, _steps_on_the_fake_group, (512, 2048))
    assert len(found) >= 5
    for layout, ((few, small_payload), (many, large_payload)) in found.items():
        assert 500 < many <= few, (layout, few, many)
        assert small_payload == large_payload > 0, layout


def sockets():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return sum(link.startswith("socket:") for link in links)


SIZE = 11
TERMS = torch.randn(SIZE, 50, generator=torch.Generator().manual_seed(0))
BOUNDS = {"even": range(0, 4 * SIZE + 1, 4), "uneven": [0, *accumulate(r % 3 * (r > 2) for r in range(SIZE))]}


def _host_collectives():
    before, world = sockets(), join("cpu")
    rank, odd = world.rank, {5: "odd", 9: "other"}.get(world.rank, "usual")
    found = {
        "exchange": world.host.exchange("x" * rank * 999),
        "fold": world.host.fold(f"{rank},", operator.add),
        "first": world.first(rank + 7),
        "difference": [world.difference(value) for value in ("same", odd, rank == 0)],
        "maximum": world.host.maximum(torch.tensor([rank, -rank])).tolist(),
    }
    with pytest.raises(MaingradError) as failure, world.together():
        if rank in (3, 8):
            raise MaingradError(f"rank {rank}")

    sent, isend = [], dist.isend
    with patch.object(dist, "isend", lambda t, **options: sent.append(t.nbytes) or isend(t, **options)):
        world.first("x" * 1000)
    total = TERMS[rank].clone()
    with patch.object(dist, "all_reduce", None):  # gloo's ring
        world.host.all_reduce(total).wait()
    found |= {"failure": str(failure.value), "sent": sent, "total": total, "sockets": sockets() - before}

    group = world.group(world.everyone)
    for name, bounds in BOUNDS.items():
        own, numbers = slice(bounds[rank], bounds[rank + 1]), torch.arange(1.0, bounds[-1] + 1)
        whole = numbers * (rank + 1)
        group.reduce_scatter(whole, bounds).wait()
        found["reduced", name] = whole[own].clone()
        whole.zero_()[own] = numbers[own]
        group.all_gather(whole, bounds).wait()
        found["gathered", name] = whole
    return found | {"variables": {"TORCH_GLOO_LAZY_INIT", "NCCL_RUNTIME_CONNECT"} & os.environ.keys()}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(SIZE, _host_collectives)


@linux
@pytest.mark.xdist_group("eleven ranks")
class TestElevenRanks:
    @pytest.mark.parametrize(
        ("collective", "expected"),
        [
            ("exchange", ["x" * rank * 999 for rank in range(SIZE)]),
            ("fold", "".join(f"{rank}," for rank in range(SIZE))),
            ("first", 7),
            ("difference", [None, ("usual", 5, "odd"), (True, 1, False)]),
            ("maximum", [SIZE - 1, 0]),
        ],
        ids=["exchange", "fold", "first", "difference", "maximum"],
    )
    def test_every_rank_gets_the_result(self, ranks, collective, expected):
        assert [found[collective] for found in ranks] == [expected] * SIZE

    def test_a_rank_raises_its_own_error_or_else_the_first(self, ranks):
        assert [found["failure"] for found in ranks] == [f"rank {8 if r == 8 else 3}" for r in range(SIZE)]

    def test_a_value_travels_in_few_messages_that_do_not_grow(self, ranks):
        assert all(len(f["sent"]) <= 2 * (math.log2(SIZE) + 1) and max(f["sent"]) < 1100 for f in ranks)

    def test_a_sum_has_the_same_bits_on_every_rank(self, ranks):
        torch.testing.assert_close(ranks[0]["total"], TERMS.sum(0))
        assert all(torch.equal(found["total"], ranks[0]["total"]) for found in ranks)

    def test_a_rank_opens_few_sockets(self, ranks):
        # One of them listens.
        assert max(found["sockets"] for found in ranks) <= 1 + math.ceil(math.log2(SIZE))

    @pytest.mark.parametrize("name", BOUNDS)
    def test_reduce_scatter_leaves_each_rank_its_part_of_the_sum(self, ranks, name):
        expected = torch.arange(1.0, BOUNDS[name][-1] + 1) * sum(range(SIZE + 1))
        assert torch.equal(torch.cat([found["reduced", name] for found in ranks]), expected)

    @pytest.mark.parametrize("name", BOUNDS)
    def test_all_gather_fills_in_the_other_parts(self, ranks, name):
        expected = torch.arange(1.0, BOUNDS[name][-1] + 1)
        assert all(torch.equal(found["gathered", name], expected) for found in ranks)

    def test_connecting_leaves_the_environment_as_it_was(self, ranks):
        assert not any(found["variables"] - os.environ.keys() for found in ranks)


def test_groups_too_large_to_connect_fully_give_the_same_result():
    ranks = FULLY_CONNECTED + 1
    case = replace(REGRESSION, batches=partial(zoo.vector_batches, sizes=range(1, ranks + 3)), steps=1)
    check(ranks, case.using(zero=3))


def _sockets_of_a_trainer(arguments):
    # Not those of the default group, which the test has made, and which on GPUs is NCCL's.
    before = sockets()
    train(arguments, Strategy(precision="fp32", zero=1))
    groups = len(dist.distributed_c10d._world.pg_map) - 1
    return (sockets() - before) / groups


@linux
def test_a_trainer_that_logs_and_saves_on_12_ranks_has_a_socket_for_few_of_them(tmp_path):
    arguments = replace(tiny_run(tmp_path), max_steps=1, save_steps=1, per_device_train_batch_size=1)
    for_each_group = run_ranks(12, _sockets_of_a_trainer, arguments, timeout=300)
    assert (tmp_path / "out" / "checkpoint-1").is_dir() and column(arguments.output_dir, "mfu")[0] > 0
    # Fully connected, it would be 12.
    assert max(for_each_group) <= 2 + math.log2(12)


def _roll_call():
    rank, reads = dist.get_rank(), []
    guard, read = watch.Watch(rank, 4), watch.read_heartbeats
    guard.enter("step 3")
    dist.barrier()
    if rank == 0:
        return None
    with (
        patch.object(watch, "read_heartbeats", lambda *arguments: reads.append(rank) or read(*arguments)),
        pytest.raises(watch.RankLostError, match=r"^rank 0 stopped answering in step 3") as error,
        guard.guard(),
    ):
        raise dist.DistError("timed out")
    return len(reads), error.value.first


def test_of_the_ranks_that_lose_another_one_reads_all_posts_and_one_reports():
    reads, reports = zip(*run_ranks(4, _roll_call)[1:], strict=True)
    assert sum(reads) == 1 and reports == (True, False, False)


def _connections_made_in_steps(layouts):
    def communicators():
        return sum(map(len, sys.modules["simcuda.nccl"].groups.values()))

    made = []
    for layout in layouts:
        model = partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=6)
        case = Case(model=model, batches=partial(zoo.token_batches, lengths=(4, 4)), device="cuda:0")
        before, engine = communicators(), case.using(**layout).engine()
        at_the_start = communicators()
        engine.train_step(case.share(engine, 0))
        made.append((at_the_start > before, communicators() - at_the_start))
    return made


@pytest.mark.gpu
@pytest.mark.usefixtures("simulated", "host_kernels")
def test_every_nccl_group_and_link_is_connected_before_the_first_step():
    layouts = [{"pp": 3, "pp_schedule": "interleaved", "pp_chunks": 2}, {"zero": 3}]
    assert run_ranks(3, _connections_made_in_steps, layouts, backend="nccl") == [[(True, 0)] * 2] * 3
