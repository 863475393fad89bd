"""The balancing loss and the experts' loads, from what the routers chose.

Within a block a router's results are only noted, which compiles and can be recomputed. All arithmetic comes
after the blocks. Only sums for each expert go between ranks and between pipeline stages.
"""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.compat import in_backward, next_sequence_number
from maingrad.errors import MaingradError
from maingrad.hf.routers import SWITCH
from maingrad.kernels.cross_entropy import IGNORED
from maingrad.loss.objective import Count
from maingrad.optim.loads import Loads
from maingrad.plan.model import ModelPlan, Router, inside
from maingrad.plan.stages import PARTIAL_OUTPUTS
from maingrad.state.backward_scan import Visit, scan_backward
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import ByName, Method, Wrapper, uncompiled

_Call = tuple["NotingRouter", torch.Tensor, torch.Tensor | None, bool]
"""A router, its scores, the experts that it chose if it returns them, and whether autograd was on."""


class Notes:
    """The running block's calls of routers. It is empty at each block's start, so blocks share a graph."""

    def __init__(self) -> None:
        self.calls: tuple[_Call, ...] = ()

    def take(self) -> tuple[_Call, ...]:
        calls, self.calls = self.calls, ()
        return calls


class NotingRouter(Wrapper):
    def __init__(self, module: nn.Module, notes: Notes, layer: int, form: Router, *, partial: bool) -> None:
        """`partial` says that the tp ranks' gradients are summed there, as under sequence parallel."""
        super().__init__(module)
        self._notes, self.layer, self.form, self.partial = notes, layer, form, partial

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.__wrapped__(*args, **kwargs)
        if not torch.compiler.is_compiling() and in_backward():  # a note would keep what is recomputed
            return output
        tensors = [one for one in (output if isinstance(output, tuple) else [output]) if torch.is_tensor(one)]
        scores = tensors[-1 if self.form.scores_last or not tensors[0].is_floating_point() else 0]
        indices = [one for one in tensors if one.dim() > 1 and not one.is_floating_point()]
        chosen = indices[0] if indices and indices[0].shape[-1] == self.form.top_k else None
        self._notes.calls += ((self, scores, chosen, torch.is_grad_enabled()),)
        return output


def note_routers(model: nn.Module, plan: ModelPlan, summed: Collection[str]) -> Notes:
    """Goes inside compilation and recomputation. `summed` are the parameters whose gradients tp sums."""
    notes = Notes()
    for layer, (name, form) in enumerate(plan.routers.items()):
        module = model.get_submodule(name)
        partial = any(key in summed for key, _ in module.named_parameters(name))
        NotingRouter(module, notes, layer, form, partial=partial)
    return notes


class _Choice(NamedTuple):
    router: NotingRouter
    scores: torch.Tensor
    chosen: torch.Tensor | None
    real: torch.Tensor | None
    """[rows, length] of the whole micro-batch: false for padding."""

    def logits(self) -> torch.Tensor:
        """[tokens, experts], in FP32."""
        form, scores = self.router.form, self.scores.float()
        if form.product_keys:
            scores = (scores[0, :, :, None] + scores[1, :, None, :]).flatten(1)
        elif form.probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return scores.flatten(0, -2)


@dataclass(eq=False)
class Routing:
    """One forward's choices, or those of one pipeline chunk's part in it."""

    balancer: "Balancer"
    labels: Any
    driven: bool
    """Whether the engine, and not the user's loop, called the model."""
    train: bool
    own_loss: bool = True
    """Whether the user's code gets the model's output."""
    weight: float = 0.0
    offered: bool = False
    """Whether the loss_fn finds the balancing loss in the output, to add it itself."""
    real: torch.Tensor | None = None
    choices: list[_Choice] = field(default_factory=list)
    arrived: Sequence[torch.Tensor] = ()
    """From the stage before. If the loss is wanted, the last is the earlier chunks' `sums`."""
    _shares: dict[object, torch.Tensor] = field(default_factory=dict)

    @property
    def wanted(self) -> bool:
        return bool(self.weight or self.offered) and bool(self.balancer.plan.routers)

    def sums(self) -> torch.Tensor:
        """Over all layers so far and all real tokens, each expert's choices, probabilities, and tokens."""
        if not self.balancer.reproducible:
            own = self._sums_of(self.choices)
            return own + self.arrived[-1] if self.arrived else own
        # Layer by layer, so that it is all one where the pipeline is cut.
        earlier = self.arrived[-1] if self.arrived else self._sums_of([])
        return sum((self._sums_of([choice]) for choice in self.choices), earlier)

    def _sums_of(self, choices: Sequence[_Choice]) -> torch.Tensor:
        balancer = self.balancer
        experts = next(iter(balancer.plan.routers.values())).experts
        by_kind = {False: balancer.loads.by_layer.new_zeros(3, experts, dtype=torch.float32)}
        for choice in choices:
            logits, form = choice.logits(), choice.router.form
            if logits.shape[1] != experts:
                raise MaingradError(
                    f"{type(choice.router.module).__name__} returns no logits in this version of "
                    "transformers, so it has no balancing loss: upgrade, or leave out router_aux_loss_coef"
                )
            # As in transformers, these are the highest logits, whatever a bias or groups made of them.
            highest = logits.detach().topk(form.top_k).indices
            share = self._share(choice, highest, torch.float32)
            chosen = logits.new_zeros(experts).scatter_add_(0, highest.flatten(), share.flatten())
            chosen = chosen / form.top_k if form.product_keys else chosen
            probabilities = (logits.softmax(-1) * share[:, :1]).sum(0)
            own = torch.stack([chosen, probabilities, share[:, 0].sum().expand(experts)])
            by_kind[choice.router.partial] = by_kind.get(choice.router.partial, 0) + own
        sums = by_kind[False] + Cut(balancer.tp).sum(by_kind[True]) if True in by_kind else by_kind[False]
        if balancer.cp.size > 1:
            sums = Cut(balancer.cp).replicate(Cut(balancer.cp).sum(sums))
        return sums

    def loss(self) -> torch.Tensor:
        sums = self.sums()
        chosen, probabilities, tokens = sums[0].detach(), sums[1], sums[2].detach().clamp(min=1)
        return (chosen * probabilities / tokens.square()).sum() * len(tokens)

    def offer(self, output: Any) -> None:
        if self.offered and self.wanted and isinstance(output, MutableMapping):
            output["aux_loss"] = self.loss()

    def added_to(self, root: torch.Tensor, count: Count, output: Any) -> torch.Tensor:
        """A sum of losses, with the balancing loss once for each of its targets."""
        if not self.weight:
            return root
        # A model with routers that are not known computes it itself.
        loss = self.loss() if self.wanted else output.get("aux_loss") if isinstance(output, Mapping) else None
        if not isinstance(loss, torch.Tensor):
            return root
        total = loss.float() * count
        if not self.balancer.tp.rank:
            self.balancer.loads.losses.add(total)
        return root + self.weight * total

    @torch.no_grad()
    def add_loads(self) -> None:
        for choice in self.choices:
            router, chosen = choice.router, choice.chosen
            if router.partial or not self.balancer.tp.rank:
                chosen = choice.logits().topk(router.form.top_k).indices if chosen is None else chosen
                share = self._share(choice, chosen.flatten(0, -2), torch.float64)
                loads = self.balancer.loads.by_layer[router.layer]
                loads.scatter_add_(0, chosen.flatten().long(), share.flatten())

    def _share(self, choice: _Choice, chosen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Like `chosen`: 1 for the real tokens that this rank counts, and 0 for the others."""
        key = id(choice.real), choice.router.partial, chosen.shape, dtype
        if key not in self._shares:
            own = self.balancer.own_tokens(choice, len(chosen), exact=self.wanted)
            self._shares[key] = own.reshape(-1, 1).expand_as(chosen).to(dtype).contiguous()
        return self._shares[key]


class Balancer:
    """Goes outside all other wrappers of the blocks and of the transformers model."""

    def __init__(
        self,
        model: nn.Module,
        plan: ModelPlan,
        strategy: Strategy,
        notes: Notes,
        loads: Loads,
        groups: tuple[Group, Group],
    ) -> None:
        """`groups` are tp's and cp's."""
        self.plan, self.loads, (self.tp, self.cp) = plan, loads, groups
        self._notes, self.reproducible = notes, strategy.reproducible
        self._sliced, self._staged = strategy.cp > 1 or strategy.sequence_parallel, strategy.pp > 1
        self._routing: Routing | None = None
        self._pending: list[tuple[range, Routing]] = []
        """The forwards of the user's loop that await a backward, each with its autograd nodes' numbers."""
        holders = (next((b for b in plan.blocks if inside(name, b)), name) for name in plan.routers)
        for name in dict.fromkeys(holders):
            Wrapper(model.get_submodule(name), self._collecting)
        if plan.core is not None and (
            plan.routers or plan.auxiliary_coefficient or plan.outputs_router_logits
        ):
            _Core(model.get_submodule(plan.core), self)

    @contextmanager
    def driving(self, labels: Any, *, counts: bool, own_loss: bool) -> Iterator[Routing]:
        """Around a forward that the engine runs. `labels` are the `Objective`'s."""
        with self._recording(Routing(self, labels, True, torch.is_grad_enabled(), own_loss)) as routing:
            yield routing
        if routing.train and counts:
            routing.add_loads()

    @contextmanager
    def in_own_loop(self, first_node: int) -> Iterator[None]:
        """Around any other forward. Those before `first_node` are of an earlier step."""
        self._pending = [entry for entry in self._pending if entry[0].start >= first_node]
        first, train = next_sequence_number(), torch.is_grad_enabled()
        with self._recording(Routing(self, None, False, train)) as routing:
            yield
        if routing.choices:
            self._pending.append((range(first, next_sequence_number()), routing))

    def for_own_loop(self, root: torch.Tensor, count: Count) -> torch.Tensor:
        """Counts the forwards that the user's loss comes from, and adds their mean balancing loss."""
        pending = self._pending

        def forward_of(node: int) -> Visit:
            return next(((at, at) for at, (nodes, _) in enumerate(pending) if node in nodes), None)

        found = set(scan_backward([root], forward_of).entries.values()) if pending else set()
        if not found and any(vars(self.loads.options).values()) and count:
            raise MaingradError(
                "the experts cannot be balanced by this loss, since it comes from no call of the whole model "
                "with gradients: call model(...), outside any reentrant checkpoint"
            )
        self._pending = [entry for at, entry in enumerate(pending) if at not in found]
        for _, routing in (pending[at] for at in sorted(found)):
            routing.add_loads()
            root = routing.added_to(root, count / len(found), None)
        return root

    @contextmanager
    def _recording(self, routing: Routing) -> Iterator[Routing]:
        routing.weight = routing.train * (self.loads.options.router_aux_loss_coef or 0.0)
        self._routing = routing
        try:
            yield routing
        finally:
            self._routing = None

    @uncompiled
    def _collecting(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._notes.take()
        try:
            return forward(*args, **kwargs)
        finally:
            calls, routing = self._notes.take(), self._routing
            if routing is not None and (routing.train or routing.wanted):
                if routing.weight and not all(call[3] for call in calls):
                    raise MaingradError(
                        "the balancing loss gets no gradient through reentrant checkpointing: turn that off, "
                        "and use Strategy(recompute=True)"
                    )
                for router, scores, chosen, _ in calls:
                    kept = scores if routing.wanted else scores.detach()
                    routing.choices.append(_Choice(router, kept, chosen, routing.real))

    def enter(self, given: Mapping[str, Any]) -> dict[str, bool]:
        """At a call of the transformers model. Returns the keywords that switch its own loss on or off."""
        plan, routing, asked = self.plan, self._routing, given.get(SWITCH)
        coefficient, rate = vars(self.loads.options).values()
        on = plan.outputs_router_logits if asked is None else asked
        driven = routing is not None and routing.driven
        fused = routing is not None and not routing.own_loss
        if routing is not None and driven and on and coefficient is None:
            routing.weight = plan.auxiliary_coefficient * (fused and routing.train)
            routing.offered = bool(plan.auxiliary_coefficient) and not fused
        if routing is not None and plan.routers and not plan.shifts_labels:
            labels = routing.labels if driven else given.get("labels")
            routing.real = real_tokens(given, labels, shifted=fused, guess=not (routing.wanted or rate))
        if asked and self._staged and not fused:
            raise MaingradError(PARTIAL_OUTPUTS.format(SWITCH))
        if not on or (asked and not fused):
            return {}
        replaced = driven and not plan.balances_itself and (fused or self._sliced or self._staged)
        if coefficient is not None or replaced:
            return {SWITCH: False}
        # Some families read only the keyword.
        return {SWITCH: True} if plan.auxiliary_coefficient and (driven or torch.is_grad_enabled()) else {}

    def own_tokens(self, choice: _Choice, tokens: int, *, exact: bool) -> torch.Tensor:
        """For each of the router's tokens, whether it is real and in this rank's slice of the sequence."""
        if (real := choice.real) is not None:
            context = Cut.evenly(self.cp, 1, real.shape[1])
            sequence = Cut.evenly(self.tp if choice.router.partial else Group(), 1, context.size)
            own = sequence.own(context.own(real))
            for cut in (sequence, context):  # the router may see what the ranks have gathered
                own = own if own.numel() == tokens else cut.spread(own)
            if own.numel() == tokens:
                return own
        if (self._sliced or choice.router.partial) and (exact or self.loads.options.router_bias_update_rate):
            raise MaingradError(
                f"cannot tell which tokens {type(choice.router.module).__name__} routes on this rank, so its "
                "experts cannot be balanced: use zero, ep or pp instead of tp and cp"
            )
        return choice.scores.new_ones(tokens)


class _Core(ByName):
    def __init__(self, module: nn.Module, balancer: Balancer) -> None:
        super().__init__(module)
        self._balancer = balancer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._changed(args, kwargs, self._balancer.enter(self._named(args, kwargs)))
        return self.__wrapped__(*args, **kwargs)


def real_tokens(given: Mapping[str, Any], labels: Any, *, shifted: bool, guess: bool) -> torch.Tensor | None:
    """False for the zeros of a mask, and for the document without targets that pads a packed row.

    With `guess`, a row that has neither is taken to end with its last label.
    """
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not torch.is_tensor(inputs) or inputs.dim() < 2:
        return None
    positions: Any = given.get("position_ids")
    shape, mask = inputs.shape[:2], given.get("attention_mask")
    if torch.is_tensor(mask) and mask.shape == shape:
        return mask != 0
    packed = torch.is_tensor(positions) and positions.shape in (shape, (1, shape[1]))
    if not (packed or guess) or not torch.is_tensor(labels) or labels.shape != shape:
        return torch.ones(shape, dtype=torch.bool, device=inputs.device)
    labelled = (labels.roll(1, 1) if shifted else labels) != IGNORED
    if not packed:
        return labelled.flip(1).cumsum(1).flip(1) > 0
    documents: torch.Tensor = (positions.diff(dim=1, prepend=positions[:, :1] - 1) != 1).cumsum(1)
    padding = (documents == documents[:, -1:]) & (documents > 0)
    return ~padding | (padding & labelled).any(1, keepdim=True)
