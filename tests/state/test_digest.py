"""The digest is the manual's, and does not depend on how a tensor is cut up."""

import itertools
import math
import random
import struct

import pytest
import torch

from maingrad.plan.spec import ParamSpec
from maingrad.state import digest
from maingrad.state.digest import digest_term, piece_term


def factor(dim, index):
    z = (dim * 2**48 + index + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) | 1


def by_the_manual(tensor):
    tensor = torch.atleast_1d(tensor)
    terms = (
        struct.unpack("<i", struct.pack("<f", tensor[at]))[0] * math.prod(map(factor, range(9), at))
        for at in itertools.product(*map(range, tensor.shape))
    )
    return sum(terms) % 2**64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_pieces_add_up_to_the_manuals_digest(device, monkeypatch):
    assert factor(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0
    monkeypatch.setitem(digest._AT_ONCE, device, 7)
    draw = random.Random(0)
    for seed in range(40):
        shape = tuple(draw.randint(1, 6) for _ in range(seed % 4))
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
        flat, spec = whole.view(-1).to(device), ParamSpec("w", shape)
        cuts = itertools.pairwise(sorted([0, len(flat), *draw.choices(range(len(flat)), k=3)]))
        terms = [piece_term(spec, 0, span, flat[slice(*span)]) for span in cuts]
        assert sum(terms) % 2**64 == digest_term(whole.float()) == by_the_manual(whole)


def test_changes_that_keep_the_sums_of_rows_and_columns_show():
    whole = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).bfloat16()
    variants = [whole, whole.T, whole.flip(0), whole.roll(1, 1), -whole, 2 * whole, whole * 0, whole.abs()]
    assert len({digest_term(one) for one in variants}) == len(variants)
    assert digest_term(torch.zeros(0, 3)) == digest_term(torch.zeros(3, 0)) == 0
