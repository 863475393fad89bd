"""The pipeline schedules: idle time and live activations, and step time beside torch.distributed.pipelining.

    python benchmarks/pipeline.py                          # the figures that follow from the action lists
    torchrun --nproc-per-node 2 benchmarks/pipeline.py     # and the step times

Both engines train the same Llama, cut at the same layers, with AdamW and clipping. The head is not tied and
all micro-batches have one shape, because the peer can do neither. Their steps alternate, so that a busy
machine slows both, and the run fails if their losses part.
"""

import argparse
import copy
import os
import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed import pipelining

import maingrad
from maingrad.plan.schedule import Pipe, idle_fraction, peak_activations, timeline

SCHEDULES = {
    "gpipe": (1, pipelining.ScheduleGPipe),
    "1f1b": (1, pipelining.Schedule1F1B),
    "interleaved": (2, pipelining.ScheduleInterleaved1F1B),
    "zero_bubble": (1, pipelining.ScheduleInterleavedZeroBubble),
}


def print_plans():
    print("| Stages | Micro-batches | Schedule | Idle | Textbook | Peak activations |\n" + "|---" * 6 + "|")
    for p, m in ((2, 8), (4, 8), (8, 32)):
        for name, (chunks, _) in SCHEDULES.items():
            pipe = Pipe(name, p, chunks)
            textbook = (p - 1) / ((3 if name == "zero_bubble" else chunks) * m + p - 1)
            peak = max(peak_activations(pipe, m, stage) for stage in range(p))
            idle = idle_fraction(timeline(pipe, m))
            print(f"| {p} | {m} | `{name}` | {idle:.1%} | {textbook:.1%} | {peak:g} |")


class Part(nn.Module):
    """What the peer needs written by hand for each family."""

    def __init__(self, model, start, stop):
        super().__init__()
        trunk = model.model
        self.embed = trunk.embed_tokens if start == 0 else nn.Identity()
        self.layers, self.rotary = trunk.layers[start:stop], trunk.rotary_emb
        self.head = nn.Sequential(*[trunk.norm, model.lm_head] * (stop == len(trunk.layers)))

    def forward(self, inputs):
        hidden = self.embed(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


def next_token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def peer(model, name, cuts, micro_batches, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    spans = list(pairwise([0, *cuts, len(model.model.layers)]))
    parts = {chunk: Part(model, *spans[chunk]).to(device) for chunk in range(rank, len(spans), ranks)}
    stages = [pipelining.PipelineStage(part, chunk, len(spans), device) for chunk, part in parts.items()]
    kind = SCHEDULES[name][1]
    single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    schedule = kind(stages[0] if single else stages, micro_batches, loss_fn=next_token_loss)
    parameters = [parameter for part in parts.values() for parameter in part.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step(ids):
        losses = []
        inputs = [ids] * (rank == 0)
        schedule.step(*inputs, target=ids if rank == ranks - 1 else None, losses=losses, return_outputs=False)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        sums = torch.stack([norm.square(), sum(losses, norm.new_zeros(())).detach() / micro_batches])
        dist.all_reduce(sums)
        nn.utils.clip_grads_with_norm_(parameters, 1.0, sums[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return sums[1].item()

    return step


def compare(name, options):
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    twin = copy.deepcopy(model)
    strategy = maingrad.Strategy(
        precision="fp32",
        compile=False,
        pp=int(os.environ["WORLD_SIZE"]),
        pp_schedule=name,
        pp_chunks=SCHEDULES[name][0],
    )
    engine = maingrad.Engine(
        model, torch.optim.AdamW(model.parameters(), lr=1e-4), strategy, max_grad_norm=1.0
    )
    theirs = peer(twin, name, engine._engine_plan.stages.cuts, options.micro_batches, engine.device)
    steps = (
        lambda ids: engine.train_step([{"input_ids": x, "labels": x} for x in ids.split(options.rows)]).loss,
        lambda ids: theirs(ids.to(engine.device)),
    )

    seconds = ([], [])
    for number in range(options.steps + 2):
        shape = (options.micro_batches * options.rows, options.length)
        ids = torch.randint(options.vocabulary, shape, generator=torch.Generator().manual_seed(number))
        losses = []
        for step, times in zip(steps, seconds, strict=True):
            dist.barrier()
            start = time.perf_counter()
            losses.append(step(ids))
            if engine.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()
            times.append(time.perf_counter() - start)
        assert abs(losses[0] - losses[1]) < 1e-3 * losses[1], losses
    return [statistics.median(times[2:]) for times in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes = {"width": 256, "layers": 8, "vocabulary": 4096, "length": 256, "rows": 2, "micro_batches": 8}
    for name, default in (sizes | {"steps": 7}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=list(SCHEDULES))
    options = parser.parse_args()
    first = os.environ.get("RANK", "0") == "0"
    if first:
        print_plans()
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    if first:
        print("\n| Schedule | maingrad, ms | torch.distributed.pipelining, ms | Ratio |\n" + "|---" * 4 + "|")
    for name in options.schedules:
        ours, theirs = compare(name, options)
        if first:
            print(f"| `{name}` | {ours * 1000:.0f} | {theirs * 1000:.0f} | {ours / theirs:.2f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
