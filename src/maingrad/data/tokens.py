"""Turns documents into samples: windows of token ids."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_DOCUMENTS_PER_CALL = 512


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """256 tokens: a byte's id is its value, and 255, which UTF-8 never uses, ends a text."""
    end = "<|endoftext|>"
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items() if byte < 255} | {end: 255}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end)


def encode(documents: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    """Each document's ids: one start token if the tokenizer adds one, the whole text, one end token."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    starts_with_bos = tokenizer("a")["input_ids"][:1] == [bos]
    remaining = iter(documents)
    while batch := list(islice(remaining, _DOCUMENTS_PER_CALL)):
        # verbose=False: a document may be longer than the model's context, for it is cut into windows.
        encoded = tokenizer(
            batch, add_special_tokens=False, truncation=False, return_attention_mask=False, verbose=False
        )
        for ids in encoded["input_ids"]:
            start = [bos] if starts_with_bos and ids[:1] != [bos] else []
            end = [eos] if eos is not None and ids[-1:] != [eos] else []
            yield start + ids + end


class Windows:
    """Documents cut into samples of at most `max_length` tokens.

    A window's first token is no target, so neighbours share one token. Every token but a document's first
    is then a target exactly once.
    """

    def __init__(self, documents: Iterable[list[int]], max_length: int) -> None:
        pieces = [np.empty(0, dtype=np.int32)]
        bounds: list[tuple[int, int]] = []
        end = 0
        for ids in documents:
            begin, end = end, end + len(ids)
            pieces.append(np.asarray(ids, dtype=np.int32))
            bounds += [(at, min(at + max_length, end)) for at in range(begin, end - 1, max_length - 1)]
        self.tokens = np.concatenate(pieces)
        self._bounds = np.asarray(bounds, dtype=np.int64)

    def __len__(self) -> int:
        return len(self._bounds)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start, stop = self._bounds[index]
        ids = torch.from_numpy(self.tokens[start:stop]).long()
        return {"input_ids": ids, "labels": ids}
