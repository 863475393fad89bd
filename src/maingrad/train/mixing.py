"""A run's sources together: their order, their part of the opening table, their metrics and saved places."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset

from maingrad.data.batches import SampleOrder, Samples, ShuffleKey, Subset, hold_out, hold_out_evenly
from maingrad.data.mixture import Ingredient, MixedOrder, MixedSamples, SourceState, identity_of, mixed_key
from maingrad.data.streams import Cursor, Stream
from maingrad.data.token_files import TokenFiles
from maingrad.errors import MaingradError
from maingrad.train.arguments import TrainingArguments
from maingrad.train.state import RunState


def check_sampling(sources: Mapping[str, Samples], arguments: TrainingArguments) -> None:
    streams = any(isinstance(one, Stream) for one in sources.values())
    arguments.require("shuffle_buffer", streams and arguments.shuffle, "a stream, and shuffle")
    arguments.require("dataloader_drop_last", len(sources) == 1 and not streams, "an epoch with a short step")
    if streams and arguments.eval_fraction:
        raise MaingradError("eval_fraction cannot hold out a part of a stream. Name a part in eval_data")
    if streams and arguments.max_train_samples:
        raise MaingradError("max_train_samples cannot cut a stream. Use max_records, or max_steps")


def hold_out_each(
    sources: Mapping[str, Samples], arguments: TrainingArguments
) -> tuple[dict[str, Samples], Samples]:
    """What is left of each source, and all that is held out."""
    left: dict[str, Samples] = {}
    held: list[Any] = []
    fraction, total = arguments.eval_fraction or 0, sum(map(len, sources.values()))
    for name, samples in sources.items():
        most = arguments.max_eval_samples and max(1, arguments.max_eval_samples * len(samples) // total)
        if isinstance(samples, TokenFiles):
            left[name], part = hold_out_evenly(samples, fraction, most=most)
        else:
            left[name], part = hold_out(samples, fraction, arguments.seed, most=most)
        held.append(part)
    return left, held[0] if len(held) == 1 else ConcatDataset(held)


def _whole(samples: Any) -> Any:
    return _whole(samples.whole) if isinstance(samples, Subset) else samples


def _lone_key(samples: Samples) -> ShuffleKey:
    return () if isinstance(_whole(samples), TokenFiles) else None


def mixed(sources: Mapping[str, Samples], arguments: TrainingArguments) -> Samples:
    if len(sources) == 1 and not isinstance(alone := next(iter(sources.values())), Stream):
        return alone
    pairs = zip(sources.items(), arguments.data_weights or [1], strict=True)
    return MixedSamples(
        [
            Ingredient(name, one, weight, _whole(one).fingerprint, _lone_key(one))
            for (name, one), weight in pairs
        ]
    )


def order_of(samples: Samples, global_batch_size: int, arguments: TrainingArguments) -> SampleOrder:
    if isinstance(samples, MixedSamples):
        return MixedOrder(samples, global_batch_size, arguments.seed, shuffle=arguments.shuffle)
    sampling = {"shuffle": arguments.shuffle, "drop_last": arguments.dataloader_drop_last}
    order = SampleOrder(len(samples), global_batch_size, arguments.seed, **sampling)
    order._key = _lone_key(samples)
    return order


def check_length(samples: Samples, arguments: TrainingArguments) -> None:
    if not isinstance(samples, MixedSamples) or not samples.streams:
        return
    if not arguments.max_steps:
        sizes = [one.size or 0 for one in samples.sources]
        about = f": an epoch is about {sum(sizes):,.0f} samples" * all(sizes)
        raise MaingradError(f"a stream's length is not known beforehand. Give max_steps, not epochs{about}")
    for name in ("save_steps", "logging_steps"):
        if getattr(arguments, name) == "epoch":
            raise MaingradError(f"{name}=epoch: a stream's epochs have no common end. Give a number of steps")


def last_step(order: SampleOrder, step: int, arguments: TrainingArguments) -> int:
    """Epochs count by the place in the data: a source that was in a mixture is not where the steps say."""
    total = arguments.total_steps(order.steps_per_epoch)
    if arguments.max_steps:
        return total
    epochs, start = divmod(order.position, order.size)
    left = (math.floor if order.drop_last else math.ceil)((order.size - start) / order.global_batch_size)
    return max(step + left + total - (epochs + 1) * order.steps_per_epoch, min(step, total))


def describe_repeats(order: SampleOrder, steps_left: int) -> dict[str, str]:
    """A row for each source: its share, and how often the run goes through it."""
    if not isinstance(order, MixedOrder):
        return {}
    rows, mixture = {}, order.mixture
    for number, (one, share, state) in enumerate(
        zip(mixture.sources, mixture.shares, order.states, strict=True)
    ):
        total = state.taken + float(share * max(steps_left, 0) * order.global_batch_size)
        text = f"{one.name}: {float(share) * 100:.3g}% of the samples, {total:,.0f} in all"
        about = "about " * isinstance(one.samples, Stream)
        text += f", {about}{total / one.size:.3g} epoch(s)" if one.size else ", of an unknown number"
        if isinstance(one.samples, Stream):
            text += f"; read in {len(one.samples.lanes(order.global_batch_size)):,} lane(s)"
        rows[f"share {number + 1}" if len(mixture.sources) > 1 else "stream"] = text
    return rows


def _counts(run: RunState, order: MixedOrder) -> list[Counter[str]]:
    """Each source's, over the whole run. Collective."""

    def added(first: list[Counter[str]], second: list[Counter[str]]) -> list[Counter[str]]:
        return [a + b for a, b in zip(first, second, strict=True)]

    # Every rank of a replica has counted that replica's samples.
    copies = run.world.size // run.engine.dp_size
    sums = run.world.host.fold([state.own for state in order.states], added)
    return added(
        [state.earlier for state in order.states],
        [Counter({name: count // copies for name, count in one.items()}) for one in sums],
    )


def source_metrics(run: RunState) -> dict[str, float]:
    """Collective."""
    if not isinstance(order := run.order, MixedOrder):
        return {}
    counts, metrics = _counts(run, order), dict[str, float]()
    for one, state, own in zip(order.mixture.sources, order.states, counts, strict=True):
        if len(counts) > 1:
            metrics[f"num_tokens/{one.name}"] = own["tokens"]
            metrics |= {f"epoch/{one.name}": state.taken / one.size} if one.size else {}
    for name in ("truncated", "dropped") if order.mixture.streams else ():
        metrics[f"{name}_records"] = sum(own[name] for own in counts)
    return metrics


def saved_sources(run: RunState) -> list[dict[str, Any]] | None:
    """None for a lone source, and an empty list if it keeps the shuffle of a mixture. Collective."""

    def furthest(first: list[dict[int, Cursor]], second: list[dict[int, Cursor]]) -> list[dict[int, Cursor]]:
        return [
            a | {lane: at for lane, at in b.items() if lane not in a or at.place > a[lane].place}
            for a, b in zip(first, second, strict=True)
        ]

    if not isinstance(order := run.order, MixedOrder):
        return [] if order._key else None
    cursors = run.world.host.fold([state.cursors for state in order.states], furthest)
    parts = order.mixture.sources, order.mixture.identities, order.states, _counts(run, order), cursors
    return [
        {"name": one.name, "fingerprint": identity, "taken": state.taken, "drawn": state.drawn}
        | {"counts": dict(counts), "lanes": [[lane, *lanes[lane]] for lane in sorted(lanes)]}
        | {"began_alone": state.began_alone}
        for one, identity, state, counts, lanes in zip(*parts, strict=True)
    ]


class Restored(NamedTuple):
    new: list[str]
    """A mixture's sources that the checkpoint lacks."""
    replaced: bool
    """Whether one source is new and another has gone, so that they may be the same but for a change."""
    position: int | None = None
    """Of a lone source that the checkpoint has."""


def restore_sources(
    order: SampleOrder,
    fingerprint: str | None,
    saved: Mapping[str, Any],
    moved: Collection[str],
    *,
    changed: bool,
) -> Restored:
    """Each source of the `saved` trainer state goes on where it was, unless its held-out part has `moved`."""
    alone = {"name": "the data", "drawn": 0, "counts": {}, "lanes": [], "began_alone": saved["version"] == 1}
    then = saved["order"]
    alone |= {"fingerprint": identity_of(saved["data"], then["size"]), "taken": then["position"]}
    sources = (saved["version"] > 1 and saved["sources"]) or [alone]
    if len(sources) == 1:
        # Tokens are counted by source only where there are several.
        counts = sources[0]["counts"] | {"tokens": int(saved["state"]["num_tokens"])}
        sources = [sources[0] | {"counts": counts}]
    same = [one for one in sources if one["fingerprint"] not in moved]
    if isinstance(order, MixedOrder):
        new = order.load_sources(same, changed=changed)
        return Restored(new, bool(new) and len(order.states) - len(new) < len(sources))
    identity = identity_of(fingerprint, order.size)
    if (found := next((one for one in same if one["fingerprint"] == identity), None)) is None:
        return Restored([], replaced=True)
    if not (state := SourceState.of(found)).began_alone:
        order._key = mixed_key(identity)
    left = -state.taken % order.size
    return Restored([], False, state.taken + left * (order.drop_last and left < order.global_batch_size))
