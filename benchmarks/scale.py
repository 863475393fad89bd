"""One rank's host time for a step in a large job, against that in a job of 8, on torch's fake process group.

    python benchmarks/scale.py                    4,096 ranks against 8
    python benchmarks/scale.py --ranks 8192 --layouts zero-3

The model has Llama-3-8B's 32 blocks, but is so narrow that its arithmetic costs next to nothing. The time is
the process's CPU time for its fastest step. Nothing is sent, so it leaves out the network's latency. The exit
status is 1 if a ratio is above 1.5.
"""

import argparse
import sys
import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from maingrad import Engine, Strategy
from maingrad.comm.group import Group, Work
from maingrad.comm.p2p import PointToPoint

TARGET = 1.5
SMALL_JOB = 8
LAYOUTS = {
    "dp": {},
    "zero-1": {"zero": 1},
    "zero-2": {"zero": 2},
    "zero-3": {"zero": 3},
    "zero-2-muon": {"zero": 2},
    "tp-2-pp-2": {"tp": 2, "pp": 2},
    "tp-2-pp-2-zero-1": {"tp": 2, "pp": 2, "zero": 1},
}


def gather(whole, own, group, async_op):
    """The fake group's own all-gather and reduce-scatter cut their tensor into a piece for each rank."""
    whole.view(-1, len(own)).copy_(own.clone())
    return dist.broadcast(whole, group=group, group_src=0, async_op=async_op)


def scatter(own, whole, group, async_op):
    return dist.reduce(whole, group=group, group_dst=0, async_op=async_op)


def all_reduce(tensor, plain=dist.all_reduce, **options):
    if tensor.dtype == torch.float64:
        tensor += 1  # the last stage's loss and count, without which the first would skip its update
    return plain(tensor, **options)


def build_optimizers(model, muon):
    if not muon:
        return torch.optim.AdamW(model.parameters())
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2]
    rest = [parameter for parameter in model.parameters() if all(parameter is not one for one in matrices)]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(rest)]


@contextmanager
def fake_peers():
    with (
        patch.object(dist, "all_gather_single", gather, create=True),
        patch.object(dist, "reduce_scatter_single", scatter, create=True),
        patch.object(dist, "all_reduce", all_reduce),
        # The next stage returns every gradient, as zeros.
        patch.object(PointToPoint, "expect_note", lambda post, peer: lambda: (-1, {})),
        patch.object(Group, "receive", lambda group, tensor, peer: Work([], tensor.zero_)),
    ):
        yield


def first_rank(layout, ranks, blocks=32, micro_batches=4):
    """Rank 0's engine, and a function that takes a step among `fake_peers`."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **sizes))
    ids = torch.randint(256, (1, 8))
    strategy = Strategy(precision="fp32", compile=False, **LAYOUTS[layout])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    engine = Engine(model, build_optimizers(model, "muon" in layout), strategy, device="cpu")
    # Fake groups work on, so jobs of two sizes can take turns, and meet the same load on the machine.
    dist.destroy_process_group()

    def step():
        with fake_peers():
            assert not engine.train_step([{"input_ids": ids, "labels": ids}] * micro_batches).skipped

    return engine, step


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def fastest_steps(layout, sizes, steps):
    jobs = [first_rank(layout, ranks)[1] for ranks in sizes]
    turns = [[cpu_seconds(step) for step in jobs] for _ in range(steps)]
    return map(min, zip(*turns, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--steps", type=int, default=8)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    print(f"| Layout | ms on {SMALL_JOB} ranks | ms on {flags.ranks:,} | Ratio |\n|---|---|---|---|")
    ratios = []
    for layout in flags.layouts:
        small, large = fastest_steps(layout, (SMALL_JOB, flags.ranks), flags.steps)
        ratios.append(large / small)
        print(f"| {layout} | {small * 1000:.0f} | {large * 1000:.0f} | {ratios[-1]:.2f} |", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
