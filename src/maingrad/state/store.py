"""Store: this rank's buckets, bound to the model's parameters."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import nn

from maingrad.comm.group import Group
from maingrad.comm.world import World
from maingrad.compat import gradient_hooks, no_subclass_dispatch
from maingrad.errors import MaingradError
from maingrad.kernels.determinism import deterministic
from maingrad.plan.comm_order import Pass
from maingrad.plan.layout import BucketLayout, Slot
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.regions import regions
from maingrad.plan.spec import ParamSpec, Partition, WeightSource
from maingrad.state.backward_scan import scan_backward
from maingrad.state.bucket import Bucket, Peers
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.folding import FoldingBucket
from maingrad.state.gradients import Gradients
from maingrad.state.placed import PlacedParameter
from maingrad.state.weights import Weights


def make_buckets(
    layouts: Sequence[BucketLayout], policy: ShardPolicy, world: World, exact: Collection[str]
) -> list[Bucket]:
    """Those that this rank holds. `exact` names the parameters that lose nothing in their dtype."""
    # Every rank makes every process group, in the order in which the model first needs it.
    kinds = dict.fromkeys(layout.like.ranks for layout in layouts)
    sharing = {ranks for kind in kinds for ranks in kind.sharing}

    def own_group(partition: Partition, purpose: str) -> Group | None:
        found = None
        for ranks in partition:
            # An all-reduce must not queue behind another bucket's gathers on the same ranks.
            group = world.group((ranks,), purpose if ranks in sharing else "state") if ranks[1:] else Group()
            found = group if world.rank in ranks else found
        return found

    peers = {}
    for kind in kinds:
        shares, sums = own_group(kind.sharing, "state"), own_group(kind.holding, "sums")
        folds = own_group(kind.folding, "state") if policy.reproducible else None
        if shares is not None and sums is not None:
            peers[kind] = Peers(shares, sums, world.rank not in kind.repeating, folds or Group())
            peers[kind].folding.connect(world.device, all_to_all=True)
    return [
        (FoldingBucket if policy.reproducible else Bucket)(
            layout,
            policy.of_spec(layout.like),
            peers[layout.like.ranks],
            world.device,
            exact=all(slot.spec.name in exact for slot in layout.slots),
        )
        for layout in layouts
        if layout.like.ranks in peers
    ]


class Store:
    """All lists that are indexed by *position* follow the original model's ``named_parameters()``."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        specs: Sequence[ParamSpec],
        parameters: Sequence[nn.Parameter],
        source: WeightSource,
        policy: ShardPolicy,
        world: World,
        *,
        overlap: bool,
        block_members: Sequence[Iterable[int]],
        replicas: Group | None,
        placed: Sequence[PlacedParameter],
        lockstep: bool = False,
    ) -> None:
        """`replicas` are the ranks with the same buckets, which may differ in their passes and so agree on
        each. It is None where all ranks run one program. `placed` is empty, or has one for each parameter.
        """
        self.buckets, self.specs, self.parameters, self.world = buckets, specs, parameters, world
        self.reproducible = policy.reproducible
        self.homes = {slot.position: (bucket, slot) for bucket in buckets for slot in bucket.layout.slots}
        """By position, for the parameters that this rank holds."""
        for position, parameter in enumerate(parameters):
            if position in self.homes:
                self.write(position, partial(source, specs[position].name))
            view = self._view(position)
            _point(parameter, view)
            parameter.requires_grad_(specs[position].trainable)
            if placed and position in self.homes:
                placed[position].point(view.data)
        for bucket in buckets:
            if bucket.trainable:
                bucket.allocate_gradients()
        self.comms = CommScheduler(
            buckets, policy, replicas or Group(), world.phases, overlap=overlap, lockstep=lockstep
        )
        self.gradients = Gradients(buckets, specs, parameters, placed, self.comms)
        self.weights = Weights(buckets, parameters, placed, self.comms, block_members, replicas)
        self.publish_all()
        # A rank that left with a gather in flight would break the others' connections.
        weakref.finalize(self, _drain, buckets)

    def write(self, position: int, read: Callable[[tuple[slice, ...]], torch.Tensor]) -> None:
        """Sets this rank's piece from `read(index)` of the whole. `publish_all` then all-gathers the rest."""
        bucket, slot = self.homes[position]
        span, (start, stop) = slot.within(bucket.span)
        bucket.await_weights()
        values = bucket.masters.values(slice(start, stop))
        for region in regions(slot.spec, self.world.rank, span):
            region.view(values).copy_(read(region.index))
        bucket.masters.keep(values, slice(start, stop))

    def publish_all(self) -> None:
        """All-gathers every bucket, frozen ones too, after its shards were set from outside."""
        self.weights.rest()
        for index in range(len(self.buckets)):
            self.weights.publish_one(index)
        self.weights.await_all()

    @contextmanager
    def running(
        self, kind: Pass, chunk: int = 0, roots: Sequence[torch.Tensor] | None = ()
    ) -> Iterator[None]:
        """Around one pass over the model. A backward names its `roots`; `PlainBackward` cannot."""
        comms, graph = self.comms, None
        try:
            comms.begin(kind, chunk)
            if kind is Pass.INPUT_GRADIENTS:
                self.gradients.deferred.append([])
            folds = self.reproducible and kind.backward
            with (
                self.kernels(),
                self.gradients.one_micro_batch(chunk, roots or ()) if folds else nullcontext(),
            ):
                if kind.catches_up:
                    self.gradients.catch_up()
                elif kind.backward and comms.order and roots is not None:
                    graph = scan_backward(roots, self.weights.visit_of if self.weights.cycles else None)
                    self.gradients.expect(graph)
                self.weights.begin(graph)
                yield
            comms.drain()
            if folds:
                self.gradients.refuse_late()
        finally:
            comms.abandon()
            self.weights.end()

    def kernels(self) -> AbstractContextManager[None]:
        """Around all that computes a step's result."""
        return deterministic(self.world.device) if self.reproducible else nullcontext()

    def rest(self) -> None:
        """Joins the other ranks' remaining collectives, and frees the gathered weights."""
        self.comms.settle()
        self.weights.keep_edits()
        self.weights.rest()

    def check(self) -> None:
        """Notices what the user's code did to the parameters themselves."""
        with no_subclass_dispatch():
            for position, (bucket, slot) in self.homes.items():
                parameter = self.parameters[position]
                # PEFT unfreezes the adapter that it switches to, also for a forward without gradients.
                if parameter.requires_grad and not slot.spec.trainable and torch.is_grad_enabled():
                    raise MaingradError(
                        f"{slot.spec.name} was frozen when the Engine was built, and has no gradient: "
                        "build the Engine with it trainable, and freeze it afterwards for as long as you like"
                    )
                if bucket.layout.transient:
                    if parameter.untyped_storage() is not bucket.weight.untyped_storage():
                        raise MaingradError(
                            f"{slot.spec.name}.data was replaced, which a sharded weight cannot follow: "
                            "change it in place, or name its module in Strategy(keep_whole=...)"
                        )
                elif parameter.data_ptr() != _address(bucket, slot) and slot.numel:
                    self._take_back(position)
        self.gradients.find_hooks()

    def _take_back(self, position: int) -> None:
        parameter, view = self.parameters[position], self._view(position)
        if (parameter.shape, parameter.dtype, parameter.device) != (view.shape, view.dtype, view.device):
            raise MaingradError(
                f"{self.specs[position].name} became {parameter.dtype} {list(parameter.shape)} on "
                f"{parameter.device} after the Engine was built. The Engine casts and moves it itself: "
                "choose with Strategy(precision=..., keep_fp32=...) and Engine(device=...)"
            )
        parameter.data = view.copy_(parameter.data)

    def _view(self, position: int) -> torch.Tensor:
        spec = self.specs[position]
        shape = spec.local_shape(self.world.rank)
        if position not in self.homes:
            return torch.zeros((), dtype=spec.dtype, device=self.world.device).expand(shape)
        bucket, slot = self.homes[position]
        return bucket.view(slot, shape)


def _address(bucket: Bucket, slot: Slot) -> int:
    return bucket.weight.data_ptr() + slot.offset * bucket.weight.itemsize


def _point(parameter: nn.Parameter, view: torch.Tensor) -> None:
    """The user's optimizer and other code hold the Parameter object, so that must stay."""
    parameter.grad = None
    if parameter.is_meta:
        real = nn.Parameter(view.new_empty(0), parameter.requires_grad)
        vars(real).update(vars(parameter))
        hooks = gradient_hooks(parameter)
        torch.utils.swap_tensors(parameter, real)
        for hook in (hooks or {}).values():
            parameter.register_hook(hook)
    # `.data` keeps the parameter's own version counter: writing a neighbour then upsets no saved tensor.
    parameter.data = view


def _drain(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        with suppress(RuntimeError):  # the process group may be gone
            bucket.await_weights()
