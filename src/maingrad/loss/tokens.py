"""The tokens that have a label, as the head is about to score them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.kernels.cross_entropy import IGNORED, head_log_probs
from maingrad.kernels.head import Head, Transform
from maingrad.loss.head import DeferredLogits


def labelled(targets: torch.Tensor) -> torch.Tensor | None:
    """Their flat places, so that prompts and padding cost the head nothing. On a GPU that would be a sync."""
    if not targets.is_cpu:
        return None
    places = (targets.flatten() != IGNORED).nonzero()[:, 0]
    return places if len(places) else places.new_zeros(1)  # every rank still has a backward to run


@dataclass(frozen=True)
class Tokens:
    """This cp rank's share of them, a row each."""

    inputs: torch.Tensor
    """Of the head. Without one, the model has made the logits itself, and these are they."""
    head: Head | None
    transform: Transform
    targets: torch.Tensor
    places: torch.Tensor
    """Of all ranks' tokens, in the flattened batch."""
    cut: Cut
    shape: torch.Size
    """The batch's."""

    @classmethod
    def of(
        cls, logits: torch.Tensor, targets: torch.Tensor, places: torch.Tensor | None, context: Group
    ) -> "Tokens":
        head, transform = None, Transform()
        if isinstance(logits, DeferredLogits) and not logits.call.materialized:
            head, transform, logits = logits.call.head, logits.transform, logits.call.hidden
        places = torch.arange(targets.numel(), device=targets.device) if places is None else places
        cut = Cut.evenly(context, 0, len(places))
        inputs = cut.split(logits.flatten(0, 1).index_select(0, places), partial=True)
        own = cut.own(targets.flatten()[places], IGNORED)
        return cls(inputs, head, transform, own, places, cut, targets.shape)

    @property
    def vocabulary(self) -> int:
        return self.inputs.shape[1] if self.head is None else self.head.vocabulary

    def log_probs(self) -> torch.Tensor:
        """Of each label but the first of its row, whole on every rank; 0 where it is ignored."""
        if self.head is None:
            own = -F.cross_entropy(self.inputs.float(), self.targets, reduction="none")
        else:
            own = head_log_probs(self.inputs, self.head, self.transform, self.targets)
        values = own.new_zeros(self.shape.numel()).index_copy(
            0, self.places, self.cut.join(own, partial=True)
        )
        return values.view(self.shape)[:, :-1].contiguous()
