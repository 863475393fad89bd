"""The order of the samples, their batches, and packing."""

import json
import multiprocessing
import os
import random
import signal
import threading
from itertools import zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from maingrad import Engine, MaingradError, Strategy
from maingrad.data import (
    Collator,
    DataOptions,
    SampleOrder,
    StepBatches,
    byte_tokenizer,
    eval_batches,
    hold_out,
    load_samples,
    needs_document_mask,
)
from maingrad.data.packing import best_fit

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def replicas(samples, total, micro, dp_size, collate=list, order=None, **options):
    return [
        StepBatches(
            samples,
            SampleOrder(len(samples), total, seed=3, **(order or {})),
            collate,
            micro_batch_size=micro,
            dp_rank=rank,
            dp_size=dp_size,
            **options,
        )
        for rank in range(dp_size)
    ]


def in_step_order(shares):
    return [sample for turn in zip_longest(*shares, fillvalue=[]) for batch in turn for sample in batch]


@quick
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.integers(0, 40))
def test_a_step_has_the_same_samples_on_any_layout_and_after_a_resume(size, total, micro, dp_size, stop):
    alone = SampleOrder(size, total, seed=3)
    for _ in range(stop):
        alone.take()
    resumed = replicas(range(size), total, micro, dp_size)
    for replica in resumed:
        replica.load_state_dict(json.loads(json.dumps(alone.state_dict())))
    for _ in range(alone.steps_per_epoch + 1):
        assert in_step_order([replica.take() for replica in resumed]) == alone.take()


def test_each_epoch_and_seed_shuffles_all_samples_anew():
    order = SampleOrder(20, 20, seed=0)
    epochs = [order.take(), order.take(), SampleOrder(20, 20, seed=1).take()]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_an_unshuffled_order_can_drop_its_short_last_step():
    order = SampleOrder(7, 3, seed=0, shuffle=False, drop_last=True)
    assert [order.take() for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]
    assert (order.steps_per_epoch, order.position) == (2, 10)


def test_dropping_the_only_step_is_refused():
    with pytest.raises(MaingradError, match="leaves nothing of 2 samples"):
        SampleOrder(2, 3, seed=0, drop_last=True)


def test_a_position_in_other_data_is_refused():
    for other, cause in (
        (SampleOrder(8, 2, 0), "number of samples is 7"),
        (SampleOrder(7, 2, 1), "seed is 0"),
    ):
        with pytest.raises(MaingradError, match=cause):
            other.load_state_dict(SampleOrder(7, 2, 0).state_dict())


def test_ten_micro_batches_in_fours_make_three_steps():
    (replica,) = replicas(range(20), total=8, micro=2, dp_size=1)
    assert [len(replica.take()) for _ in range(replica.order.steps_per_epoch)] == [4, 4, 2]


def test_seven_samples_on_two_replicas_count_once():
    pair = replicas(range(7), total=2, micro=1, dp_size=2)
    steps = [[replica.take() for replica in pair] for _ in range(4)]
    assert sorted(sample for step in steps for sample in in_step_order(step)) == list(range(7))
    assert steps[-1][1] == []


@pytest.mark.parametrize("size", [1, 7, 8, 9, 30])
def test_evaluation_counts_each_sample_once_in_equally_many_calls(size):
    calls = [
        list(eval_batches(range(size), list, micro_batch_size=2, dp_rank=rank, dp_size=2, per_call=2))
        for rank in range(2)
    ]
    assert [sample for call in zip(*calls, strict=True) for sample in in_step_order(call)] == list(
        range(size)
    )


def test_the_held_out_split_is_seeded_and_disjoint():
    train, held = map(list, hold_out(range(50), 0.1, seed=1))
    assert (len(held), sorted(train + held)) == (5, list(range(50)))
    assert held == list(hold_out(range(50), 0.1, seed=1)[1]) != list(hold_out(range(50), 0.1, seed=2)[1])


def test_each_side_of_a_split_needs_a_sample():
    assert [len(part) for part in hold_out(range(3), 0.01)] == [2, 1]
    with pytest.raises(MaingradError, match="cannot hold out"):
        hold_out(range(1), 0.5)


class Watched(list):
    draws_random_numbers = False

    def __getitem__(self, index):
        self.fetched.release()
        return {"input_ids": [super().__getitem__(index)] * 2}


def test_the_saved_position_is_of_the_steps_taken_not_of_those_prefetched():
    samples = Watched(range(20))
    samples.fetched = threading.Semaphore(0)
    (batches,) = replicas(samples, total=2, micro=2, dp_size=1, collate=Collator(), prefetch=3)

    def take():
        return batches.take()[0]["input_ids"][:, 0].tolist()

    with batches:
        take()
        # One step taken and three ahead.
        assert all(samples.fetched.acquire(timeout=60) for _ in range(8))
        state = batches.state_dict()
        assert state["position"] == 2
        following = [take() for _ in range(12)]
        batches.load_state_dict(state)
        assert [take() for _ in range(12)] == following
    order = SampleOrder(20, 2, seed=3, position=2)
    assert following == [order.take() for _ in range(12)]


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_data_sets_random_numbers_survive_workers_layout_and_resume_and_leave_ours_alone():
    def run(dp_size, steps, **options):
        group = replicas(Augmented(), total=4, micro=1, dp_size=dp_size, **options)
        return [in_step_order([replica.take() for replica in group]) for _ in range(steps)]

    before = torch.get_rng_state(), random.getstate()
    alone = run(1, 4)
    assert len({number for step in alone for sample in step for number in sample[1:]}) == 36
    assert run(2, 4) == alone == run(1, 4, workers=1)
    assert run(2, 3, order={"position": 4}) == alone[1:]
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_outlive_stop_signals_and_end_with_close():
    others = set(multiprocessing.active_children())
    (batches,) = replicas(range(20), total=2, micro=2, dp_size=1, order={"shuffle": False}, workers=1)
    with batches:
        batches.take()
        (worker,) = set(multiprocessing.active_children()) - others
        for number in (signal.SIGTERM, signal.SIGINT):
            os.kill(worker.pid, number)
        assert [batches.take() for _ in range(5)][-1] == [[10, 11]]
    assert not worker.is_alive()


def lists(batch):
    return {name: value.tolist() for name, value in batch.items()}


def test_padding_is_ignored_but_a_real_token_with_its_id_is_not():
    rows = [{"input_ids": [5, 0, 7]}, {"input_ids": torch.tensor([6, 0])}]
    assert lists(Collator()(rows)) == {
        "input_ids": [[5, 0, 7], [6, 0, 0]],
        "labels": [[5, 0, 7], [6, 0, -100]],
    }
    batch = Collator(pad_token_id=9, attention_mask=True, pad_to_multiple_of=4)(rows)
    assert batch["input_ids"].tolist() == [[5, 0, 7, 9], [6, 0, 9, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]


def test_a_samples_own_masks_choose_its_labels():
    padded = {"input_ids": [9, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "completion_mask": [1, 0, 0, 1]}
    assert Collator()([padded])["labels"].tolist() == [[-100, -100, -100, 7]]


def test_a_classifiers_batch_gets_an_attention_mask():
    batch = Collator()([{"input_ids": [5, 6], "label": 3}, {"input_ids": [7], "label": 1}])
    assert lists(batch) == {
        "input_ids": [[5, 6], [7, 0]],
        "labels": [3, 1],
        "attention_mask": [[1, 1], [1, 0]],
    }


def test_a_classifiers_position_ids_are_not_taken_for_packing():
    placed = [{"input_ids": ids, "position_ids": range(len(ids)), "label": 0} for ids in ([5, 6], [7])]
    assert Collator()(placed)["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_samples_without_input_ids_are_stacked():
    assert lists(Collator()([{"x": [1.0, 2.0, 3.0], "label": 0}] * 2)) == {
        "x": [[1, 2, 3]] * 2,
        "labels": [0, 0],
    }


def test_pairs_of_inputs_and_labels_are_stacked():
    inputs, labels = Collator()([(torch.ones(3), 1), (torch.zeros(3), 0)])
    assert (inputs.shape, labels.tolist()) == ((2, 3), [1, 0])


def test_a_field_that_makes_no_tensor_is_named():
    with pytest.raises(MaingradError, match="'text' is a str"):
        Collator()([{"input_ids": [1], "text": "a"}])


@quick
@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_loses_nothing_and_leaves_no_two_samples_that_would_fit_in_one(lengths):
    bins = best_fit(lengths, 20)
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    loads = sorted(sum(lengths[index] for index in members) for members in bins)
    assert all(load <= 20 for load in loads) and (len(loads) < 2 or loads[0] + loads[1] > 20)


def tiny(family, attention=None, **config):
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes, **config)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize(
    ("family", "attention", "force_mask"),
    [
        ("llama", "sdpa", False),
        ("llama", "sdpa", True),
        ("llama", "eager", True),
        ("gpt2", "sdpa", False),
        ("gpt_neox", "eager", False),
        ("mpt", "eager", False),
    ],
)
@torch.no_grad()
def test_packed_documents_do_not_see_each_other(tmp_path, family, attention, force_mask):
    pairs = [("first", "answer one"), ("2", "b"), ("the third one", "c d"), ("four", "the longest answer")]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs))
    unpacked, packed = (
        load_samples(
            tmp_path / "a.jsonl", byte_tokenizer(), 40, DataOptions(packing=on, data_cache_dir=tmp_path / "c")
        )
        for on in (False, True)
    )
    model = tiny(family, attention)
    collate = Collator(document_mask=force_mask or needs_document_mask(model, 40), pad_to_multiple_of=16)

    def run(batch):
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        logits, labels = model(**inputs, use_cache=False).logits, batch["labels"][:, 1:].flatten()
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels, reduction="sum")
        return logits, loss.item(), int((labels != -100).sum())

    batch = collate(list(packed))
    assert len(packed) == 2 and ("attention_mask" in batch) == collate.document_mask
    logits, loss, count = run(batch)
    alone = [run(Collator()([sample])) for sample in unpacked]
    assert count == sum(result[2] for result in alone) == packed.counts.targets == 36
    assert loss == pytest.approx(sum(result[1] for result in alone), rel=1e-5)

    second = int((batch["position_ids"][0] == 0).nonzero()[1])
    batch["input_ids"][0, :second] = 7
    changed = run(batch)[0]
    assert torch.equal(changed[0, second:], logits[0, second:])
    assert not torch.equal(changed[0, :second], logits[0, :second])


def test_a_model_that_attends_across_documents_is_refused():
    for family in ("bloom", "mamba"):
        with pytest.raises(MaingradError, match="cannot keep documents apart"):
            needs_document_mask(tiny(family), 64)


def test_a_huge_model_on_the_meta_device_is_probed_without_side_effects():
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    with torch.device("meta"):
        models = [
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=2, **config))
            for family, config in (
                ("llama", {"hidden_size": 16384, "num_attention_heads": 128, "vocab_size": 10**7}),
                ("phi3", {"rope_parameters": longrope}),
            )
        ]
    state = torch.get_rng_state()
    assert [needs_document_mask(model, 64) for model in models] == [False, False]
    assert torch.equal(torch.get_rng_state(), state) and models[0].training


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(32, 8)

    def forward(self, input_ids, **ignored):
        return self.embed(input_ids).cumsum(1)


def test_a_users_own_model_that_ignores_positions_is_refused():
    with pytest.raises(
        MaingradError, match=r"in Recurrent \(with position_ids, its documents see each other"
    ):
        needs_document_mask(Recurrent(), 64)


def _rows(count):
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_ids": torch.randint(256, (3 + at,), generator=generator)} for at in range(count)]
    # As if truncation had removed every target of one.
    return [
        row | {"labels": row["input_ids"].masked_fill(torch.tensor(at == 2), -100)}
        for at, row in enumerate(rows)
    ]


def _through_the_engine():
    model = tiny("llama")
    engine = Engine(
        model, torch.optim.SGD(model.parameters(), lr=0.0), Strategy(precision="fp32"), device="cpu"
    )
    share = {"micro_batch_size": 1, "dp_rank": engine.dp_rank, "dp_size": engine.dp_size}
    steps = []
    with StepBatches(_rows(7), SampleOrder(7, 3, seed=0), Collator(), **share) as batches:
        for _ in range(batches.order.steps_per_epoch):
            engine.accumulate(batches.take())
            steps.append((engine.full_gradients()["lm_head.weight"], engine.step().count))
    counts = [
        sum(
            engine.evaluate(call).count for call in eval_batches(_rows(size), Collator(), per_call=2, **share)
        )
        for size in (1, 7)
    ]
    return steps, counts


def test_short_steps_and_a_sample_without_targets_give_the_reference_on_two_ranks():
    rows, order, model = _rows(7), SampleOrder(7, 3, seed=0), tiny("llama")
    expected = []
    for _ in range(3):
        trained = [rows[at]["input_ids"] for at in order.take() if at != 2]
        count = sum(len(ids) - 1 for ids in trained)
        loss = sum(
            cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum") for ids in trained
        )
        expected.append((torch.autograd.grad(loss / count, model.lm_head.weight)[0], count))
    for steps, counts in run_ranks(2, _through_the_engine):
        assert counts == [2, sum(count for _, count in expected)]
        for (gradient, count), (reference, targets) in zip(steps, expected, strict=True):
            assert count == targets and (gradient - reference).norm() <= 1e-5 * reference.norm()
