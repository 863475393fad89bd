"""Sources in fixed shares."""

import random
from collections import Counter
from fractions import Fraction

import pytest
from corpora import Replicas, arguments_in, texts, write_indexed, write_texts

from maingrad import MaingradError
from maingrad.data.mixture import apportion


def test_each_step_and_each_total_is_within_one_sample_of_its_share():
    chance = random.Random(0)
    for _ in range(120):
        weights = [chance.randint(1, chance.choice([3, 12, 1000])) for _ in range(chance.randint(1, 9))]
        shares, size = [Fraction(weight, sum(weights)) for weight in weights], chance.randint(1, 12)
        drawn = [0] * len(shares)
        for step in range(1, 40):
            counts = apportion(shares, drawn, size)
            drawn = [total + count for total, count in zip(drawn, counts, strict=True)]
            assert sum(counts) == size
            for share, count, total in zip(shares, counts, drawn, strict=True):
                assert abs(count - share * size) < 1 and abs(total - share * size * step) < 1


@pytest.fixture
def three(tmp_path):
    """Each source's samples' targets start with its letter."""
    files = [
        write_texts(tmp_path / f"{mark}.jsonl", texts(n, "-" + mark, longest=5))
        for mark, n in (("a", 7), ("b", 30))
    ]
    tokens = write_indexed(tmp_path / "c", [[[1]], *([[99, *[number] * 14]] for number in range(5))])
    return arguments_in(tmp_path, data=[*files, tokens], data_weights=[0.5, 0.2, 0.3])


def test_each_source_has_its_share_and_its_own_epochs(three):
    job = Replicas(three, 1)
    samples = job.samples(100)
    for mark, size, total in ((b"a", 7, 50), (b"b", 30, 20), (b"c", 5, 30)):
        own = [one for one in samples if one.startswith(mark)]
        epochs = [tuple(own[at : at + size]) for at in range(0, total, size)]
        assert len(own) == total and len(set(own)) == min(size, total)
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs) and len(set(epochs)) > total // size / 2
    tokens = Counter()
    for one in samples:
        tokens[one[:1]] += len(one)
    assert [one["counts"]["tokens"] for one in job.save()[1]] == [tokens[m] for m in (b"a", b"b", b"c")]


def test_micro_batches_and_a_resume_do_not_depend_on_the_replicas(three):
    expected = Replicas(three, 11, micro=2).micro_batches(12)
    saved = None
    for at, replicas in zip(range(0, 12, 3), (3, 7, 2, 5), strict=True):
        job = Replicas(three, 11, replicas, micro=2, saved=saved, workers=2 * (replicas == 2))
        assert job.micro_batches(3) == expected[at : at + 3]
        saved = job.save()
        for batches in job.batches:
            batches.close()
    assert Replicas(three, 11, 2, micro=3).samples(4) == Replicas(three, 11).samples(4)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"data": ["a", "b"], "data_weights": [1]}, "1 number.*2 source"),
        ({"data": ["a", "a"], "data_weights": [1, 2]}, "Name each once"),
        ({"data": ["a", "b"], "data_weights": [1, 0]}, "a positive number"),
        ({"data_weights": [1]}, "0 source"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, options, said):
    with pytest.raises(MaingradError, match=said):
        arguments_in(tmp_path, **options)
