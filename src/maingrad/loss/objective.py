"""From the user's batch to the model's arguments, and from its output to a summed loss and a count."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.comm.same_batches import digest_of
from maingrad.compat import tree_map_only
from maingrad.errors import MaingradError
from maingrad.kernels.cross_entropy import IGNORED, head_loss
from maingrad.loss.distill import Distillation
from maingrad.loss.head import DeferredLogits
from maingrad.loss.tokens import Tokens, labelled
from maingrad.plan.model import ModelPlan

Count = float | torch.Tensor
LossFunction = Callable[[Any, Any], tuple[torch.Tensor, Count]]
TokenLoss = Callable[[torch.Tensor, Any], tuple[torch.Tensor, Count]] | Distillation
Reader = Callable[[Any], object]
Annotate = Callable[[dict[str, Any], torch.Tensor | None], dict[str, Any]]
"""Adds to a batch's keywords while they, and the default loss's targets, are still on the host."""


@dataclass(frozen=True)
class MicroBatch:
    """On the device. Unless a loss_fn takes them, `labels` are already shifted, and counted."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    count: Count = 0
    highest: int = 0
    """The largest label, if the labels came on the CPU."""
    digest: int = 0
    """A checksum of the batch, where a replica has several ranks that must get the same one."""
    given: Any = None
    """The batch as the user gave it."""
    stand_in: bool = False
    """Whether it counts for nothing, and runs only so that this replica's experts serve the others."""
    extras: Any = None
    places: torch.Tensor | None = None
    """For a loss by tokens, those that have a label."""


@dataclass(frozen=True)
class Loss:
    root: torch.Tensor
    """Backward starts here. Its value omits the fused loss, which adds itself to the step's sums."""
    count: Count


@dataclass
class Objective:
    plan: ModelPlan
    loss_fn: LossFunction | None
    device: torch.device
    context: Group
    """The context-parallel ranks. Each has the model's whole output, and their losses are summed."""
    check_loss: Callable[[torch.Tensor], None]
    annotate: Annotate | None
    digests: bool
    token_loss_fn: TokenLoss | None = None
    reader: Reader | None = None
    """For a forward whose result is no loss: it gets the `Tokens`, or the output if it `reads_output`."""
    reads_output: bool = False
    vocabulary: int = 0
    """The width of the logits that the default loss saw last."""

    @property
    def needs_output(self) -> bool:
        """Whether the model must make its logits. Otherwise the labels are next tokens."""
        return self.loss_fn is not None if self.reader is None else self.reads_output

    def prepare_each(self, micro_batches: Iterable[Any]) -> Iterator[MicroBatch]:
        if isinstance(micro_batches, Mapping | torch.Tensor | str) or not isinstance(micro_batches, Iterable):
            raise MaingradError(
                f"expected a list of micro-batches, not a {type(micro_batches).__name__}: pass [batch]"
            )
        return map(self.prepare, micro_batches)

    def prepare(self, batch: Any) -> MicroBatch:
        bare = self.reader is not None and torch.is_tensor(batch)
        args, kwargs, labels = _parts((batch, None) if bare else batch)
        given = dict(batch) if isinstance(batch, Mapping) else batch
        count: Count = 0
        highest, extras, places = 0, None, None
        by_token = self.token_loss_fn is not None or (self.reader is not None and not self.reads_output)
        if by_token:
            extras, given = kwargs.pop("extras", {}), (args or dict(kwargs), labels)
            if kwargs.get("shift_labels") is not None:
                raise MaingradError('log-probabilities need "labels", unshifted, and no "shift_labels"')
            if self.plan.not_causal:
                raise MaingradError(
                    f"log-probabilities are those of the next token, which {self.plan.not_causal} does not "
                    "predict: use engine.predict, or a loss_fn(output, labels)"
                )
        elif "extras" in kwargs and not self.needs_output and self.plan.core is not None:
            message = 'this Engine has no token_loss_fn, so "extras" go to the model, which may ignore them'
            warnings.warn(message, stacklevel=1)
        if not self.needs_output:
            labels, count, highest = self._targets(labels, kwargs.pop("shift_labels", None))
            places = labelled(labels) if by_token else None
        elif self.plan.shifts_labels and torch.is_tensor(labels) and _lacks_decoder_inputs(args, kwargs):
            kwargs["labels"] = labels.contiguous()  # Families differ, and many shift them only in forward.
        digest = digest_of((args, sorted(kwargs.items()), labels, extras)) if self.digests else 0
        if self.annotate is not None and not args:
            kwargs = self.annotate(kwargs, None if self.needs_output else labels)
        parts = tree_map_only(torch.Tensor, self._move, (args, kwargs, labels, extras, places))
        args, kwargs, labels, extras, places = parts
        return MicroBatch(args, kwargs, labels, count, highest, digest, given, extras=extras, places=places)

    def loss(self, output: Any, batch: MicroBatch, total: torch.Tensor) -> Loss:
        """`total` is the float64 sum that the fused loss adds to."""
        if self.reader is not None:
            self.reader(output if self.reads_output else self._tokens(output, batch))
            return Loss(total.new_zeros(()), 0)
        if self.loss_fn is not None:
            return self.once(_returned("loss_fn", self.loss_fn(output, batch.labels)))
        count, function = 0 if self.context.rank else batch.count, self.token_loss_fn
        if function is None:
            return Loss(self._cross_entropy(self._logits(output, batch), batch, total), count)
        tokens = self._tokens(output, batch)
        if batch.stand_in:  # the user's function, which may keep metrics, sees each micro-batch once
            return Loss(tokens.log_probs().sum(), 0)
        if isinstance(function, Distillation):
            return Loss(function.loss(tokens, batch.extras, total), count)
        return self.once(_returned("token_loss_fn", function(tokens.log_probs(), batch.extras)))

    def _tokens(self, output: Any, batch: MicroBatch) -> Tokens:
        return Tokens.of(self._logits(output, batch), batch.labels, batch.places, self.context)

    def once(self, loss: Loss) -> Loss:
        """Counts a user's loss, which every cp rank has whole, once: the others run backward with zeros."""
        self.check_loss(loss.root)
        if not self.context.rank:
            return loss
        with torch.set_grad_enabled(loss.root.requires_grad):
            return Loss(loss.root * 0, 0)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        cuda = self.device.type == "cuda"
        if cuda and tensor.is_cpu and not tensor.requires_grad and not tensor.is_pinned():
            # A copy from pageable memory would synchronise with the GPU.
            # Pinning keeps the strides, and fails on those of an expanded tensor: a clone has no overlap.
            tensor = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
        return tensor.to(self.device, non_blocking=cuda)

    def _targets(self, labels: Any, shifted: Any) -> tuple[torch.Tensor, Count, int]:
        if self.plan.not_causal:
            raise MaingradError(
                f"the default loss predicts the next token, which {self.plan.not_causal} does not do: "
                "give the Engine a loss_fn(output, labels) that returns (loss_sum, count)"
            )
        given = labels if shifted is None else shifted
        if given is None:
            raise MaingradError('the batch has no "labels": for a language model they are the input_ids')
        if not isinstance(given, torch.Tensor) or given.is_floating_point() or given.dim() != 2:
            found = f"{given.dtype} {list(given.shape)}" if torch.is_tensor(given) else type(given).__name__
            raise MaingradError(
                f"the default loss needs labels that are token ids of shape (batch, length), not {found}. "
                "For another task, give the Engine a loss_fn(output, labels) that returns (loss_sum, count)"
            )
        targets = given.long() if shifted is not None else F.pad(given.long()[:, 1:], (0, 1), value=IGNORED)
        counted = targets != IGNORED
        if not targets.is_cpu:
            return targets, counted.sum(), 0
        real = targets[counted]
        if len(real) and real.min() < 0:
            lowest = int(real.min())
            raise MaingradError(f"a label is {lowest}: labels are token ids, or {IGNORED} to be ignored")
        return targets, len(real), int(real.max()) if len(real) else 0

    def _logits(self, output: Any, batch: MicroBatch) -> torch.Tensor:
        logits, targets = _logits(output), batch.labels
        if logits.shape[:-1] != targets.shape:
            raise MaingradError(
                f"labels of shape {list(targets.shape)} do not fit logits of shape {list(logits.shape)}: the "
                "default loss needs one label for each input token, not shifted"
            )
        self.vocabulary = logits.shape[-1]
        if batch.highest >= self.vocabulary:
            raise MaingradError(f"a label is {batch.highest}, but the model has {self.vocabulary} logits")
        return logits

    def _cross_entropy(self, logits: torch.Tensor, batch: MicroBatch, total: torch.Tensor) -> torch.Tensor:
        targets = batch.labels
        cut = Cut.evenly(self.context, 1, targets.shape[1])
        if cut.group.size > 1:
            targets = cut.own(targets, IGNORED)
        if isinstance(logits, DeferredLogits):
            if not logits.call.materialized:
                hidden = cut.split(logits.call.hidden, partial=True)
                return head_loss(hidden, logits.call.head, logits.transform, targets, total)
            logits = logits.value()
        logits = cut.split(logits, partial=True)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def _returned(name: str, result: Any) -> Loss:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise MaingradError(
            f"{name} must return (loss_sum, count): the targets' sum, not their mean, and how "
            f"many there are. It returned a {type(result).__name__}"
        )
    return checked_loss(*result)


def checked_loss(loss_sum: Any, count: Any) -> Loss:
    if not isinstance(loss_sum, torch.Tensor) or loss_sum.numel() != 1:
        found = f"shape {list(loss_sum.shape)}" if torch.is_tensor(loss_sum) else type(loss_sum).__name__
        raise MaingradError(f"loss_sum must be a tensor with one element, not of {found}: sum it")
    if isinstance(count, torch.Tensor) and count.numel() == 1:
        if not count.is_cpu:  # checking it would synchronise with the GPU
            return Loss(loss_sum, count)
        count = count.item()
    if not (isinstance(count, numbers.Real) and 0 <= float(count) < 2**53):
        raise MaingradError(f"count must be the number of targets in loss_sum, not {count!r}")
    return Loss(loss_sum, cast(float, count))


def _parts(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    if isinstance(batch, Mapping):
        kwargs = dict(batch)
        return (), kwargs, kwargs.pop("labels", None)
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, labels = batch
        if isinstance(inputs, Mapping):
            return (), dict(inputs), labels
        return tuple(inputs) if isinstance(inputs, tuple) else (inputs,), {}, labels
    raise MaingradError(
        f"a micro-batch must be a mapping or an (inputs, labels) pair, not a {type(batch).__name__}. "
        "The engine takes a list of them: pass [batch] for one"
    )


def _lacks_decoder_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    given = (kwargs.get("decoder_input_ids"), kwargs.get("decoder_inputs_embeds"), *args[2:3])
    return all(one is None for one in given)


def _logits(output: Any) -> torch.Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, torch.Tensor):
        raise MaingradError(
            f"the default loss finds no logits in a {type(output).__name__}: give the Engine a loss_fn"
        )
    return logits
