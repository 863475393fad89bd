"""Translates other trainers' keys for weighted sources and for streams."""

import glob
import os
import re
from collections.abc import Sequence

from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.translation import FLAG, Translation
from maingrad.data.options import RANKING

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", re.I)
_EPOCH = "an epoch is as long as all sources together, and a source that runs out starts again"


def blended(keys: Translation) -> None:
    """Megatron's and PaddleNLP's list of token files, each perhaps after its weight."""
    for key in keys.present("input_dir data_path train_data_path valid_data_path"):
        given = keys.take(key, Sequence[str])
        words = [word for one in given for word in ([one] if os.path.exists(one) else one.split())]
        weighted = len(words) > 1 and _NUMBER.fullmatch(words[0]) and not os.path.exists(words[0])
        numbers, paths = (words[::2], words[1::2]) if weighted else ([], words)
        if weighted and (len(words) % 2 or not all(map(_NUMBER.fullmatch, numbers))):
            keys.refuse(key, "it takes paths, or a weight before each path")
        elif key == "valid_data_path":
            keys.set(key, eval_data=paths)
            if len(numbers) > 1:
                keys.differs(key, "evaluation takes each sample once")
        elif weighted and keys.settings.priority("data") <= keys.priority(key):
            keys.set(key, data=paths, data_weights=list(map(float, numbers)))
        else:
            keys.set(key, data=paths)
            if key == "input_dir" and len(glob.glob("*idx*", root_dir=paths[0] if paths else ".")) > 1:
                keys.differs(key, "a folder's token files count by their size, not equally")


def interleaved(keys: Translation) -> None:
    """LLaMA-Factory's and PaddleFormers' weights, which `mix_strategy` turns on."""
    strategy, sources = keys.take("mix_strategy", str) or "concat", keys.settings.get("data", ())
    if not re.fullmatch("concat|random|interleave_(under|over|once)", strategy):
        keys.refuse("mix_strategy", "it takes concat, random, interleave_under or interleave_over")
    weighs = strategy != "concat" and len(sources) > 1 and keys.settings.priority("data") != FLAG
    weights = [1.0] * len(sources)
    for key in keys.present("interleave_probs train_dataset_prob eval_dataset_prob"):
        if not all(map(_NUMBER.fullmatch, words := keys.words(key))):
            keys.refuse(key, "it takes a number for each data set")
        elif weighs and key != "eval_dataset_prob":
            weights = list(map(float, words))
        elif len(set(words)) < 2:
            keys.ignore(key, "no data set is weighted")
        else:
            keys.differs(key, "data sets are joined, each sample once in an epoch. See --data_weights")
    if weighs:
        keys.set("mix_strategy", data_weights=weights)
        keys.differs("mix_strategy", _EPOCH)
    elif keys.given("mix_strategy"):
        keys.ignore("mix_strategy", "the data sets are joined")


def share(keys: Translation, one: str) -> float | None:
    """TRL's `fraction` of a listed data set. open-r1's `weight` is something else: the part that is read."""
    if one.startswith("dataset_mixture"):
        why = "it is the part of the data set that is read. Give shares of the samples with --data_weights"
        keys.refuse_unless_off({why: ("weight", "1")}, one)
    fraction: float | None = keys.take(f"{one}.fraction", float)
    return fraction


def weights(
    keys: Translation, key: str, shares: list[float | None], trains: bool, sources: int
) -> dict[str, list[float | None]]:
    if not any(shares) or len(shares) == 1:
        return {}
    if not trains or None in shares or len(shares) != sources:
        keys.refuse(key, "fraction is for training data: give each data set one, and one path")
        return {}
    keys.differs(f"{key}.fraction", _EPOCH)
    return {"data_weights": shares}


def streamed(keys: Translation, dialect: Dialect) -> None:
    settings = keys.settings
    # These need the whole data, which the token cache gives.
    whole = any(map(settings.get, ("eval_fraction", "max_train_samples", "dataloader_drop_last")))
    whole |= settings.get("max_steps") in (None, -1) or settings.get("objective") in RANKING
    whole |= "epoch" in (settings.get("save_steps"), settings.get("logging_steps"))
    why = "the data is tokenised first, as a stream has no epochs, no held-out part and no preferences"
    if (on := keys.take("dataset_streaming", bool)) is not None:
        keys.set_if(on and not whole, "dataset_streaming", why if on else "it is off", streaming=True)
    if whole and dialect.foreign and settings.get("streaming"):
        keys.discard(why, "streaming")
    if (size := keys.take("buffer_size", int)) is not None:
        shuffles = settings.get("streaming") and settings.get("shuffle", True)
        keys.set_if(shuffles, "buffer_size", "no stream is shuffled", shuffle_buffer=size)
