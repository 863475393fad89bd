"""Finds, for each module, the best of its ways to be split that passes a trial."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from maingrad.errors import MaingradError, first_line
from maingrad.hf.model_info import lineage
from maingrad.parallel.context.plan import refuse
from maingrad.parallel.proof.specimen import Specimen, find_twins, is_pooled
from maingrad.parallel.proof.trial import Trial, possible_batches
from maingrad.parallel.splitting import plan_splits
from maingrad.parallel.tensor.styles import given_styles, pattern_for
from maingrad.plan.choices import AXES, HINTED, Choice, Choices
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.strategy import Strategy


def prove(
    model: nn.Module,
    plan: ModelPlan,
    strategy: Strategy,
    estimate: Choices,
    device: torch.device,
    dtype: torch.dtype,
) -> Choices:
    """It runs in this process alone. `estimate` has the choices of a plan that was made without a proof."""
    twins = find_twins(model, plan, given_styles(model, strategy.tp_plan))
    search = None
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([device] * (device.type == "cuda")):
            warnings.simplefilter("ignore")
            search = _Prover(model, plan, strategy, twins, device, dtype)
            choices = search.best()
        choices.proved = True
        return choices
    except MaingradError as error:
        if search is not None:
            raise
        if strategy.cp > 1 or strategy.sequence_parallel:
            refuse(strategy, f"the split cannot be proved, because {error}")
        hinted = {choice: HINTED for choice, ways in estimate.offered.items() if HINTED in ways}
        return Choices(hinted, hopeful=(), unproved=str(error))
    finally:
        del search
        _free(model)


def _free(model: nn.Module) -> None:
    """A wrapper and its module refer to each other, so only a collection frees a copy's weights."""
    if any(map(is_pooled, model.parameters())):
        gc.collect()


class _Prover:
    def __init__(
        self,
        model: nn.Module,
        plan: ModelPlan,
        strategy: Strategy,
        twins: Mapping[str, str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._plan, self._strategy, self._reason = plan, strategy, ""
        mesh = Mesh(cp=strategy.cp, tp=strategy.tp)
        self._model, trial = _first_trial(model, plan, mesh, twins, device, dtype)
        if trial.relays:  # then what a block hands to another of its own kind must be tried too
            seconds = {twin: block for block, twin in reversed(list(twins.items())) if block != twin}
            with_seconds = {**twins, **{block: block for block in seconds.values()}}
            self._model, trial = _first_trial(model, plan, mesh, with_seconds, device, dtype)
        # Experts that got no token count as seen if one of their fellows did.
        seen = set(map(pattern_for, trial.seen))
        owners: dict[bool, set[str]] = defaultdict(set)
        for name, _ in self._model.named_parameters():
            owners[pattern_for(name) in seen].update(lineage(name))
        idle = owners[False] - owners[True] - {plan.head or ""}
        self._known = Choices(twins=twins, idle=idle, inputs=trial.inputs, streams_last=trial.streams_last)
        self._trial = trial

    def best(self) -> Choices:
        """Nearly always the first trial passes. Else it starts from the safest ways, and improves on them."""
        if passed := self._try({}, AXES):
            return passed
        if not (current := self._try({}, ())):
            if self._strategy.tp_plan:
                raise MaingradError(
                    f"split as tp_plan says, the model computes something else: {self._reason}"
                )
            raise MaingradError(
                f"the split fails even with every block whole: {self._reason}. Use zero or pp instead"
            )
        for axis in AXES:
            others = {choice: way for choice, way in current.made.items() if choice[0] != axis}
            if len(others) < len(current.made):
                current = self._try(others, [axis]) or self._improved(current, axis)
        return current

    def _improved(self, current: Choices, axis: str) -> Choices:
        """Modules in one place of different blocks go together first: they may share keys and values."""
        done: set[Choice] = set()
        while True:
            roles: dict[object, list[Choice]] = defaultdict(list)
            for choice, ways in current.offered.items():
                if choice[0] == axis and choice not in done:
                    roles[pattern_for(choice[1]), ways].append(choice)
            if not roles:
                return current
            role = next(iter(roles.values()))
            ways = current.offered[role[0]]
            done.update(role)
            for way in ways[:-1]:
                for some in (role, *([choice] for choice in role if len(role) > 1)):
                    if changes := {choice: way for choice in some if current.made[choice] == ways[-1]}:
                        current = self._try(current.made | changes, ()) or current

    def _try(self, ways: Mapping[Choice, str], hopeful: Collection[str]) -> Choices | None:
        choices = replace(self._known, ways=ways, hopeful=hopeful)
        try:
            choices.summed = self._trial.compare(
                *plan_splits(self._model, self._plan, self._strategy, (), choices)
            )
        except Exception as error:  # a model raises anything for shapes that it does not expect
            self._reason = first_line(error)
            return None
        finally:
            _free(self._model)
        choices.ways = choices.made
        return choices


def _first_trial(
    model: nn.Module,
    plan: ModelPlan,
    mesh: Mesh,
    twins: Mapping[str, str],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[nn.Module, Trial]:
    reasons = []
    # Some GPU kernels take only 16 bits.
    for each in dict.fromkeys([torch.float32, dtype if device.type == "cuda" else torch.float32]):
        specimen = Specimen(model, plan.head, twins, device, each)
        # A length at which the last slice is padded, on either axis.
        for batches in possible_batches(model, plan, max(2, 10 // mesh.size) * mesh.size + 1):
            try:
                return specimen.model, Trial(specimen, plan, batches, mesh)
            except Exception as error:
                reasons.append(f" ({first_line(error)})")
    raise MaingradError(f"{type(model).__name__} does not run on made-up inputs{''.join(reasons[:1])}")
