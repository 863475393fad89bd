"""Tensor, sequence and context parallel: memory per rank, and step time beside DTensor's parallelize_module.

    torchrun --nproc-per-node 2 benchmarks/tensor_parallel.py

State is the weights, masters, gradients and AdamW's moments. Activations are what autograd keeps of one
micro-batch. Both are counted from the tensors' storages, and divided by those of a rank with the whole model.

The peer splits the same layers, the vocabulary and the loss too, and has FP32 weights, under autocast where
the precision is 16-bit. The steps alternate, so that a busy machine slows both, and the run fails if the
losses part.
"""

import argparse
import copy
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import maingrad

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
RATE = 1e-4


def build_engine(model, options, **layout):
    model = copy.deepcopy(model)
    strategy = maingrad.Strategy(precision=options.precision, compile=False, **layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    return maingrad.Engine(model, optimizer, strategy, device=options.device), optimizer


def storages(tensors):
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def memory(engine, optimizer, batch):
    """The bytes of state and of saved activations, on the rank that has most."""
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        engine.train_step([batch])
    weights = list(engine.model.parameters())
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    moments = [value for state in optimizer.state.values() for value in state.values()]
    state = storages([*weights, *masters, *moments, *(weight.main_grad for weight in weights)])
    activations = sum(size for place, size in storages(saved).items() if place not in state)
    sizes = torch.tensor([sum(state.values()), activations], dtype=torch.float64, device=engine.device)
    dist.all_reduce(sizes, dist.ReduceOp.MAX)
    return sizes


class Peer:
    def __init__(self, model, options, device):
        self.model, self.device, self.dtype = (
            copy.deepcopy(model).to(device),
            device,
            DTYPES[options.precision],
        )
        plan = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        }
        for name, style in model.config.base_model_tp_plan.items():
            plan[f"model.{name}"] = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}[style]()
        parallelize_module(self.model, init_device_mesh(device.type, (dist.get_world_size(),)), plan)
        # A fused step cannot take DTensors and plain tensors in one list.
        parameters = list(self.model.parameters())
        groups = [{"params": [p for p in parameters if (p.dim() > 1) == split]} for split in (False, True)]
        self.optimizer = torch.optim.AdamW(groups, lr=RATE, fused=True)

    def train_step(self, batches):
        count = sum(batch["labels"][:, 1:].numel() for batch in batches)
        total = 0
        for batch in batches:
            targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100).to(self.device)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = self.model(batch["input_ids"].to(self.device), use_cache=False).logits
            with loss_parallel():
                loss = (
                    F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum") / count
                )
                loss.backward()
            total += loss.detach().to_local()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)


def timed(step, batches, device):
    dist.barrier()
    start = time.perf_counter()
    loss = step(batches)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, loss


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="bf16" if gpu else "fp32")
    sizes = {"hidden": 512, "layers": 8, "vocabulary": 8192, "length": 256, "micro_batches": 2, "steps": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks < 2:
        parser.error("start two or more ranks with torchrun")

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.hidden,
        intermediate_size=3 * options.hidden,
        num_hidden_layers=options.layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(options.vocabulary, (options.micro_batches, 1, options.length))
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens]

    whole = memory(*build_engine(model, options), batches[0])
    say = print if dist.get_rank() == 0 else lambda *_: None
    say(f"{model.num_parameters() / 1e6:.1f}M parameters, {ranks} x {options.device}, {options.precision}\n")
    say("| Layout | State | Saved activations |\n|---|---|---|")
    say(f"| whole model | {whole[0] / 2**20:.0f} MiB | {whole[1] / 2**20:.0f} MiB |")
    layouts = {
        f"tp {ranks}": {"tp": ranks},
        f"tp {ranks}, sequence parallel": {"tp": ranks, "sequence_parallel": True},
        f"cp {ranks}": {"cp": ranks},
    }
    for name, layout in layouts.items():
        state, activations = (memory(*build_engine(model, options, **layout), batches[0]) / whole).tolist()
        say(f"| {name} | {state:.3f} x | {activations:.3f} x |")

    engines = {name: build_engine(model, options, **layout)[0] for name, layout in layouts.items()}
    device = engines[f"tp {ranks}"].device
    steps = {"DTensor": Peer(model, options, device).train_step}
    steps |= {name: lambda b, engine=engine: engine.train_step(b).loss for name, engine in engines.items()}
    seconds = {name: [] for name in steps}
    for _ in range(options.steps + 1):
        losses = []
        for name, step in steps.items():
            elapsed, loss = timed(step, batches, device)
            seconds[name].append(elapsed)
            losses.append(loss)
        if max(losses) - min(losses) > (1e-4 if options.precision == "fp32" else 2e-2) * losses[0]:
            raise SystemExit(f"the losses differ: {dict(zip(steps, losses, strict=True))}")
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    say("\n| Layout | Step | Of DTensor's |\n|---|---|---|")
    for name, median in medians.items():
        say(f"| {name} | {median * 1e3:.0f} ms | {median / medians['DTensor']:.2f} x |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
