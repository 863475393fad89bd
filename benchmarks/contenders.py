"""maingrad and its peers, each at its best settings.

A contender makes a `step(batches)`, whose result has a `loss` that the caller may read or leave.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import logging

import maingrad

ADAMW = {"lr": 1e-4, "weight_decay": 0.1}
CLIP = 1.0


class Ours:
    def __init__(self, workload, model, **changes):
        strategy = maingrad.Strategy(**workload.strategy | changes)
        optimizer = self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        self.engine = maingrad.Engine(model, optimizer, strategy, max_grad_norm=CLIP, device=workload.device)

    def __call__(self, batches):
        return self.engine.train_step([batch | {"labels": batch["input_ids"]} for batch in batches])


class _Result(NamedTuple):
    mean: torch.Tensor

    @property
    def loss(self):
        return self.mean.item()


def _loss(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1).float(), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def _clip(groups):
    """torch's own clipping cannot add up the norms of DTensors on different meshes."""
    if len(groups) == 1:
        torch.nn.utils.clip_grad_norm_(*groups, CLIP)
        return
    norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in groups]
    total = torch.stack([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, CLIP, total)


def _loop(workload, model, *, forward=None, around=lambda last: nullcontext(), accumulate=None):
    """The plain PyTorch loop, with fused AdamW, and on a GPU a compiled loss."""
    device, by_mesh = workload.device, defaultdict(list)
    for parameter in model.parameters():
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], fused=True, **ADAMW)
    criterion = torch.compile(_loss) if device == "cuda" else _loss
    forward = forward or (lambda batch: criterion(model(**batch).logits, batch["input_ids"]))

    def step(batches):
        total = torch.zeros((), device=device)
        for number, batch in enumerate(batches, 1):
            if device == "cuda":
                batch = {
                    key: value.pin_memory().to(device, non_blocking=True) for key, value in batch.items()
                }
            with around(number == len(batches)):
                loss = forward(batch) / len(batches)
                loss.backward()
            total += loss.detach()
        _clip(list(by_mesh.values()))
        optimizer.step()
        # Gradients that a CUDA graph made would be overwritten by its next replay, so those are kept.
        optimizer.zero_grad(set_to_none=not accumulate)
        if workload.ranks > 1:
            dist.all_reduce(total)
        return _Result(total / workload.ranks)

    return step


def _without_masks(workload, model):
    """transformers' own attention, under a name that has no mask code, so that it takes the causal kernel.

    The mask code waits for the device in every forward, and within torch.compile it makes a dense mask.
    Packed rows need it.
    """
    if not workload.packed:
        AttentionInterface.register("causal", sdpa_attention_forward)
        model.config._attn_implementation = "causal"
    return model


def _blocks(model):
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def _compile_blocks(workload, model):
    if workload.device == "cuda":
        for block in _blocks(_without_masks(workload, model)):
            block.compile()
    return model


def autocast(workload, model):
    model.to(workload.device)
    model.forward = torch.autocast(workload.device, torch.bfloat16)(model.forward)
    return _loop(workload, _compile_blocks(workload, model))


def autocast_graphs(workload, model):
    for parameter in _without_masks(workload, model).to(workload.device).parameters():
        parameter.grad = torch.zeros_like(parameter)

    @torch.compile(mode="reduce-overhead")
    def compiled(batch):
        with torch.autocast(workload.device, torch.bfloat16):
            return _loss(model(**batch).logits, batch["input_ids"])

    def forward(batch):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(batch)

    return _loop(workload, model, forward=forward, accumulate=True)


def plain_bf16(workload, model):
    """No FP32 masters or gradients: faster than the exact peers, and not exact."""
    for parameter in model.to(workload.device).parameters():
        parameter.data = parameter.data.bfloat16()
    return _loop(workload, _compile_blocks(workload, model))


def ddp(workload, model):
    model = DistributedDataParallel(model.to(workload.device), gradient_as_bucket_view=True)
    return _loop(workload, model, around=lambda last: nullcontext() if last else model.no_sync())


def fsdp2(workload, model):
    options = workload.strategy
    compute = torch.bfloat16 if options["precision"] == "bf16" else torch.float32
    shard = partial(
        fsdp.fully_shard,
        mesh=init_device_mesh(workload.device, (workload.ranks,)),
        mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32),
        offload_policy=fsdp.CPUOffloadPolicy() if options.get("offload") else fsdp.OffloadPolicy(),
    )
    # Against ZeRO-3 it must shard as much. Otherwise its weights and gradients stay whole on the device
    # through a step, as maingrad's do: under offload they then cross to the host once, not at each pass.
    frugal = options.get("zero") == 3
    if options.get("recompute"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in _blocks(_compile_blocks(workload, model)):
        shard(block, reshard_after_forward=frugal)
    shard(model, reshard_after_forward=False)

    def around(last):
        model.set_reshard_after_backward(last or frugal)
        model.set_requires_gradient_sync(last or frugal)
        return nullcontext()

    return _loop(workload, model, around=around)


def fsdp2_whole(workload, model):
    return fsdp2(replace(workload, strategy=workload.strategy | {"zero": 0}), model)


def _distributed(model, **config):
    """transformers splits a model only while it loads one."""
    weights = model.state_dict()
    logging.disable_progress_bar()
    return model.from_pretrained(
        None, config=model.config, state_dict=weights, distributed_config=config
    ).train()


def transformers_ep(workload, model):
    """Tokens travel by all-to-all, and FSDP2 shards the other weights."""
    return _loop(workload, _distributed(model, ep_size=workload.ranks, fsdp_size=workload.ranks))


def transformers_ep_all_reduce(workload, model):
    """Every rank takes all ranks' tokens through its own experts, and tensor parallel splits the rest."""
    model = _distributed(
        model, ep_size=workload.ranks, tp_size=workload.ranks, ep_implementation="all_reduce"
    )

    def forward(batch):
        ids = torch.cat([batch["input_ids"]] * workload.ranks)
        dist.all_gather(list(ids.chunk(workload.ranks)), batch["input_ids"])
        return _loss(model(input_ids=ids).logits, ids)

    return _loop(workload, model, forward=forward)


CONTENDERS = {
    "maingrad": Ours,
    "maingrad-fp32": partial(Ours, precision="fp32"),
    "maingrad-compact": partial(Ours, compact_masters=True),
    "autocast": autocast,
    "autocast-graphs": autocast_graphs,
    "fsdp2": fsdp2,
    "fsdp2-whole": fsdp2_whole,
    "transformers-ep": transformers_ep,
    "transformers-ep-all-reduce": transformers_ep_all_reduce,
    "ddp": ddp,
    "plain-bf16": plain_bf16,
}
