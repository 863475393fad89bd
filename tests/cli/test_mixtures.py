"""Other trainers' keys for weights and streams."""

import json

import pytest
from configs import shared

from maingrad import MaingradError

FACTORY = "finetuning_type: full\ndataset: x/a,x/b\n"
HUB = ("x/a", "x/b")


@pytest.mark.parametrize(
    ("content", "data", "weights"),
    [
        ('input_dir: "0.3 a 0.7 b"', ("a", "b"), (0.3, 0.7)),
        ("data_path: [1, a, 2e-1, b]", ("a", "b"), (1, 0.2)),
        ("data_path: a b", ("a", "b"), ()),
        (FACTORY + "mix_strategy: interleave_under\ninterleave_probs: 0.9,0.1", HUB, (0.9, 0.1)),
        (FACTORY + "mix_strategy: interleave_over", HUB, (1, 1)),
        (FACTORY + "mix_strategy: concat\ninterleave_probs: 0.9,0.1", HUB, ()),
        ("train_dataset_path: a,b\ntrain_dataset_prob: 3,1\nmix_strategy: random", ("a", "b"), (3, 1)),
        ("datasets: [{path: x/a, fraction: 0.8}, {path: x/b, fraction: 0.2}]", HUB, (0.8, 0.2)),
        (
            "dataset_mixture: {seed: 0, datasets: [{id: x/a, config: c, columns: [text], weight: 1.0}]}",
            ("x/a#c",),
            (),
        ),
    ],
)
def test_weights_are_translated_unless_a_flag_names_other_data(load, content, data, weights):
    arguments = load(content)[0]
    assert (arguments.data, arguments.data_weights) == (data, weights)
    arguments = load(content, "--data mine")[0]
    assert (arguments.data, arguments.data_weights) == (("mine",), ())


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('input_dir: "0.3 a b"', "a weight before each path"),
        (FACTORY + "mix_strategy: interleave_under\ninterleave_probs: 1", "1 number.*2 source"),
        ("datasets: [{path: x/a, fraction: 0.8}, {path: x/b}]", "give each data set one"),
        ("dataset_mixture: {datasets: [{id: x/a, weight: 0.5}]}", "the part of the data set that is read"),
    ],
)
def test_weights_with_another_meaning_are_refused(load, content, said):
    with pytest.raises(MaingradError, match=said):
        load(content)


def test_a_file_streams_unless_it_needs_the_whole_data(load):
    content = FACTORY + "streaming: true\nbuffer_size: 128\n"
    arguments = load(content + "max_steps: 9")[0]
    assert (arguments.streaming, arguments.shuffle_buffer) == (True, 128)
    assert load("dataset_name: x/a\ndataset_streaming: true\nmax_steps: 9")[0].streaming
    for rest in ("num_train_epochs: 1", "max_steps: 9\nval_size: 0.1"):
        arguments, _, notes = load(content + rest)
        assert not arguments.streaming and "the data is tokenised first" in notes


def test_paddlenlps_own_file_takes_weighted_token_files(load):
    content = json.loads(shared("configs/paddlenlp/gpt3_pretrain_argument.json").read_text())
    arguments = load(json.dumps(content | {"input_dir": "2 data/web 1 data/books"}), "--model x/y")[0]
    assert (arguments.data, arguments.data_weights) == (("data/web", "data/books"), (2, 1))
