"""What each pipeline stage holds: exactly, from the engine's own plans, or roughly and much faster."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import layer_config
from maingrad.kernels.head import chunk_rows
from maingrad.parallel.tensor.partition import key_value_heads
from maingrad.plan.comm_order import Op, Pass, comm_order
from maingrad.plan.layout import BucketLayout, aligned
from maingrad.plan.model import inside, inside_any
from maingrad.plan.schedule import Pipe, Timed, peak_activations
from maingrad.plan.spec import ParamSpec
from maingrad.planner.memory import BucketGroup, Mixture, RunShape, Shape, Stage
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.strategy import Strategy
from maingrad.train.model import text_config
from maingrad.train.throughput import active_shares, routing_sizes
from maingrad.transforms.recompute import recomputed_modules


def shape_of(model: nn.Module, engine_plan: EnginePlan, device: torch.device) -> Shape:
    config: Any = text_config(model) and layer_config(model)
    plan, specs, splits = engine_plan.plan, engine_plan.specs, engine_plan.splits
    hidden, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    if not (isinstance(hidden, int) and isinstance(heads, int) and plan.blocks and plan.head):
        raise MaingradError(
            f"plan knows the activations of transformer decoders, and {type(model).__name__} has no "
            "hidden_size and num_attention_heads in its config, no repeated blocks or no head"
        )
    in_blocks, depth = [spec for spec in specs if spec.block is not None], len(plan.blocks)
    shares = active_shares(model)
    norms = sum(
        "norm" in type(module).__name__.lower() for module in model.get_submodule(plan.blocks[0]).children()
    )
    regions = [region for name, region in splits.sublayers.items() if inside(name, plan.blocks[0])]
    ranks = engine_plan.mesh.tp if any(region.attributes or region.settings for region in regions) else 1
    head = splits.layers.get(plan.head)
    vocabulary = config.vocab_size if head is None else max(head.sizes)
    sizes = [(math.prod(spec.shape), spec.trainable) for spec in specs]
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return Shape(
        hidden=hidden,
        queries=heads // ranks,
        key_values=len(key_value_heads(heads, kv_heads, ranks)[0]),
        head_width=getattr(config, "head_dim", None) or hidden // heads,
        matrices=int(_matrices(in_blocks, shares) / depth),
        gated=any("gate" in spec.name or ".w3." in spec.name for spec in specs),
        norms=max(norms, 1),
        head_norms=any(".q_norm." in spec.name for spec in in_blocks),
        regions=sum(inside_any(name, plan.blocks) for name in splits.sublayers) / depth,
        vocabulary=vocabulary,
        splits_vocabulary=head is not None,
        logit_rows=chunk_rows(device, vocabulary),
        keeps_scores=config._attn_implementation == "eager",
        trained=sum(size for size, trained in sizes if trained) / sum(size for size, _ in sizes),
        mixture=_mixture(model, engine_plan, in_blocks, shares, depth),
    )


def _matrices(specs: Iterable[ParamSpec], shares: Mapping[str, float]) -> float:
    return sum(spec.local_numel(0) * shares.get(spec.name, 1) for spec in specs if len(spec.shape) > 1)


def _mixture(
    model: nn.Module,
    engine_plan: EnginePlan,
    specs: Sequence[ParamSpec],
    shares: Mapping[str, float],
    blocks: int = 1,
) -> Mixture:
    """For a mean of the `blocks` that the `specs` make up."""
    routed = {spec.name: spec for spec in specs if spec.name in shares}
    if not routed:
        return Mixture()
    mixture = Mixture(*routing_sizes(model), matrices=_matrices(routed.values(), shares) / blocks)
    if routers := engine_plan.plan.routers.values():
        mixture = mixture._replace(sums=1 + len(routers) * max(router.experts for router in routers))
    forms = {name: form for name, form in engine_plan.plan.experts.items() if f"{name}.down_proj" in routed}
    if not forms:
        return mixture
    name, form = next(iter(forms.items()))
    shared = [one.shared for one in forms.values() if one.shared]
    return mixture._replace(
        layers=len(forms) / blocks,
        split=len(forms.keys() & engine_plan.splits.experts) / blocks,
        width=routed[f"{name}.down_proj"].shape[2 if form.transposed else 1],
        # An expert's input and output. Llama 4 also copies every token for every expert.
        copies=2 * mixture.chosen + bool(form.dense_top_k) * form.count,
        shared=_matrices((spec for spec in specs if inside_any(spec.name, shared)), shares) / blocks,
    )


def exact_stage(
    engine_plan: EnginePlan,
    layouts: Sequence[BucketLayout],
    passes: Sequence[Timed],
    stage: int,
    peer: int,
    recomputed: Sequence[tuple[int, Shape]],
) -> Stage:
    """What the rank holds that is number `peer` along dp x cp, and runs these `passes` in a step."""
    mesh, policy, pipe = engine_plan.mesh, engine_plan.policy, engine_plan.stages.pipe
    own = [layout for layout in layouts if stage in mesh.stages(layout.like)]
    ops: Counter[Op] = Counter()
    for (kind, chunk), times in Counter((one.action.kind, one.action.chunk) for one in passes).items():
        ops.update(dict.fromkeys(comm_order(own, policy, kind, chunk), times))

    groups: Counter[BucketGroup] = Counter()
    gathered: Counter[int] = Counter()
    for index, layout in enumerate(own):
        like = layout.like
        span = layout.shard(peer // like.ep % like.ranks.shards)
        pieces = [(slot.spec.indivisible, *slot.within(span)[1]) for slot in layout.slots]
        group = BucketGroup(
            size=layout.size,
            shard=span[1] - span[0],
            # AdamW keeps two moments, and Muon one.
            moments=sum(aligned(stop - start) * (2 - muon) for muon, start, stop in pieces),
            itemsize=like.dtype.itemsize,
            trainable=like.trainable,
            transient=layout.transient,
            in_block=like.block is not None,
            holders=len(like.ranks.holding[0]),
            # A collective that is in no pass's communication order runs once per step.
            gathers=ops[Op(index, gather=True)] or int(like.trainable or layout.transient),
            scatters=ops[Op(index, gather=False)] or int(like.trainable),
            policy=policy.of_spec(like),
            ep=like.ep,
        )
        if policy.reproducible:
            moves, folds = like.trainable and not layout.folds_in_place, ops[Op(index, gather=False)]
            group = group._replace(scatters=int(moves), folds=folds, folding=len(like.ranks.folding[0]))
        groups[group] += 1
        if layout.transient and like.block is not None:
            gathered[like.block] += layout.size * group.itemsize

    depth = len(engine_plan.plan.blocks)
    blocks = {block for block in range(depth) if engine_plan.stages.chunk_of(block) % mesh.pp == stage}
    waiting = max(
        accumulate((one.action.kind is Pass.INPUT_GRADIENTS) - one.action.kind.catches_up for one in passes)
    )
    carried, aside = _carried(engine_plan, layouts, stage, waiting) if policy.reproducible else (0, 0)
    return Stage(
        [group._replace(buckets=count) for group, count in groups.items()],
        blocks=len(blocks),
        recomputed=Counter(part for block, part in recomputed if block in blocks),
        chunks=pipe.chunks_per_stage,
        first=stage == 0,
        last=stage == mesh.pp - 1,
        in_flight=peak_activations(pipe, 1 + max(one.action.micro_batch for one in passes), stage),
        gathered=max(gathered.values(), default=0),
        deferred=waiting / pipe.chunks_per_stage,
        offloads=engine_plan.strategy.offload_activations,
        carried=carried,
        aside=aside,
    )


def _carried(
    engine_plan: EnginePlan, layouts: Sequence[BucketLayout], stage: int, waiting: int
) -> tuple[int, int]:
    """A `Stage`'s `carried` and `aside`, with so many micro-batches `waiting` for their weight gradients."""
    pipe, head = engine_plan.stages.pipe, engine_plan.plan.head
    sent = aside = 0
    for slot in (slot for layout in layouts if layout.like.trainable for slot in layout.slots):
        (first, *_), last, size = slot.spec.chunks, slot.spec.chunks[-1], slot.numel * torch.float32.itemsize
        own = range(stage, pipe.chunks, pipe.stages)
        sends, receives = sum(first < c <= last for c in own), sum(first <= c < last for c in own)
        sent += sends * size
        # Two sends are in flight while the next is made, and one arrives while the last is used.
        aside += (3 if sends else min(receives, 1)) * size
        if first == last and last in own and head is not None and inside_any(slot.spec.name, [head]):
            aside += waiting * size
    return sent, aside


class RoughModel:
    """A model as equal blocks between an embedding and a head. Fast enough to sort thousands of layouts."""

    def __init__(self, model: nn.Module, engine_plan: EnginePlan, device: torch.device) -> None:
        """`engine_plan` has the tp of those layouts."""
        self._model, self._plan, first = model, engine_plan, engine_plan.plan.blocks[:1]
        self.shape, self.depth = shape_of(model, engine_plan, device), len(engine_plan.plan.blocks)
        self._shares = active_shares(model)
        self.most_ep = math.gcd(*(form.count for form in engine_plan.plan.experts.values()))
        """Every ep must divide it. It is 0 without stacked experts."""
        self.recomputed = cache(self._recomputed)
        children = [name for name, _ in model.get_submodule(*first).named_children()]
        sizes = {f"*.{name}": self._part(f"{first[0]}.{name}").matrices for name in children}
        self.largest_part = tuple(sorted(filter(sizes.get, sizes), key=sizes.__getitem__)[-1:])
        """As a value of `recompute_modules`. It is usually the MLP."""
        self._itemsize = min(spec.dtype.itemsize for spec in engine_plan.specs)
        self._parts: Counter[tuple[str, bool]] = Counter()
        self._tied = False
        stacked = {
            f"{name}.{key}" for name, form in engine_plan.plan.experts.items() for key in form.parameters
        }
        for spec in engine_plan.specs:
            headed = [inside(name, engine_plan.plan.head or "") for name in (spec.name, *spec.aliases)]
            part = "blocks" if spec.block is not None else "last" if headed[0] else "first"
            self._parts["experts" if spec.name in stacked else part, spec.trainable] += spec.local_numel(0)
            self._tied |= any(headed[1:])

    def _recomputed(self, share: float, patterns: Sequence[str]) -> list[tuple[int, Shape]]:
        """Each recomputed module's block, and its shape."""
        blocks, strategy = self._plan.plan.blocks, Strategy(recompute=share, recompute_modules=patterns)
        return [
            (at, self.shape if name == block else self._part(name))
            for name in recomputed_modules(self._model, blocks, strategy)
            for at, block in enumerate(blocks)
            if inside(name, block)
        ]

    def _part(self, name: str) -> Shape:
        """A lone layer or norm counts as empty: it keeps little but its input anyway."""
        module, plan = self._model.get_submodule(name), self._plan
        specs = [] if hasattr(module, "weight") else [spec for spec in plan.specs if inside(spec.name, name)]
        attends = any("Attention" in type(inner).__name__ for inner in module.modules())
        heads = {} if attends else {"queries": 0, "key_values": 0}
        regions = sum(inside(region, name) for region in plan.splits.sublayers)
        matrices, mixture = _matrices(specs, self._shares), _mixture(self._model, plan, specs, self._shares)
        return replace(self.shape, matrices=int(matrices), norms=0, regions=regions, mixture=mixture, **heads)  # type: ignore[arg-type]

    def ends(self, run: RunShape, pipe: Pipe) -> list[Stage]:
        """The first stage, which keeps most activations, and the last, without recomputation."""
        stages, chunks, count = pipe.stages, pipe.chunks_per_stage, run.micro_batches
        if stages == 1:
            return [self._stage(run, self.depth, 1, 1, first=True, last=True)]
        head = run.shape.vocabulary * run.shape.hidden / run.shape.matrices
        share = (self.depth + head) / stages
        first = max(chunks, min(math.floor(share), (self.depth - chunks) // (stages - 1)))
        last = max(chunks, min(math.ceil(share) - head, self.depth - chunks * (stages - 1)))
        lead = count if pipe.schedule == "gpipe" else stages + (stages - 1) / chunks * (chunks > 1)
        return [
            self._stage(run, first, chunks, min(lead, count), first=True, last=False),
            self._stage(run, last, chunks, min(max(lead - stages, 1), count), first=False, last=True),
        ]

    def _stage(
        self, run: RunShape, blocks: float, chunks: int, in_flight: float, *, first: bool, last: bool
    ) -> Stage:
        count, groups, gathered = run.micro_batches, [], 0
        for (part, trained), size in self._parts.items():
            if (part == "first" and not (first or (last and self._tied))) or (part == "last" and not last):
                continue
            in_block, buckets = part in ("blocks", "experts"), 1
            ep = run.mesh.ep if part == "experts" else 1
            policy = run.policy.of_spec(ParamSpec(part, (), ep=ep))
            holders = run.mesh.dp * run.mesh.cp // ep // policy.shards
            if in_block:
                buckets = round(blocks)
                size = int(size * blocks / self.depth / buckets / ep)
                gathered += size * self._itemsize * policy.shard_weights
            shard = size // policy.shards
            gathers = 2 * count if policy.shard_weights and in_block else int(trained or policy.shard_weights)
            scatters = trained * (count if policy.shard_gradients else 1)
            kind = (self._itemsize, trained, policy.shard_weights, in_block, holders)
            group = BucketGroup(size, shard, 2 * shard, *kind, gathers, scatters, policy, ep, buckets)
            if policy.reproducible:
                moves = trained and min(holders, policy.shards) > 1
                group = group._replace(scatters=int(moves), folds=scatters, folding=holders * policy.shards)
            groups.append(group)
        return Stage(groups, blocks, {}, chunks, first, last, in_flight, gathered)


def rough_idle(pipe: Pipe, micro_batches: int) -> float:
    """`idle_fraction` in closed form, in units of a micro-batch through a stage."""
    waits = (pipe.stages - 1) / pipe.chunks_per_stage
    if pipe.schedule == "zero_bubble":
        waits /= 3
    # Too few micro-batches to fill the pipeline leave gaps that no schedule closes.
    waits = max(waits, (pipe.stages - micro_batches) * 2 / 3)
    return waits / (waits + micro_batches)
