"""Compiled blocks and graphs give what the plain path gives."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case, assert_close, assert_matches, check, plain_gradients, record
from torch import nn
from torch._dynamo.utils import counters

from maingrad import MaingradError
from maingrad.kernels import merged

EVEN = partial(zoo.token_batches, lengths=(8, 8, 8, 8))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


def without_code_generation(backend="aot_eager"):
    """Everything is still traced, forward and backward; only the slow C++ compiler is left out."""
    lookup = torch._dynamo.lookup_backend
    return lambda name: lookup(backend if name == "inductor" else name)


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(torch._dynamo, "lookup_backend", without_code_generation())


def test_one_inductor_graph_serves_all_blocks_and_merges_projections(monkeypatch):
    stacked, widths = merged._stacked, set()

    def watched(weights):
        matrix = stacked(weights)
        widths.add((len(matrix), matrix.data_ptr() == weights[0].data_ptr()))
        return matrix

    monkeypatch.setattr(merged, "_stacked", watched)
    check(1, Case({"compile": True}, partial(zoo.causal_lm, "qwen2"), EVEN))
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    assert widths == {(32 + 16 + 16, True), (48 + 48, True)}  # and neither needed a copy


def _sharded(cases):
    torch._dynamo.lookup_backend = without_code_generation()
    return [record(case) for case in cases]


def test_compiled_blocks_under_sharding_and_recomputation(traced):
    case = Case({"compile": True, "precision": "bf16"}, batches=EVEN)
    cases = [case.using(zero=3, recompute=True, bucket_mb=0.001), case.using(zero=1)]
    for case, records in zip(cases, run_ranks(2, _sharded, cases)[0], strict=True):
        assert_matches(case, records)


def test_the_parts_of_a_merged_product_are_not_copied_for_backward(monkeypatch):
    shapes = []
    # This backend has Inductor's choice of what to save.
    monkeypatch.setattr(
        torch._dynamo, "lookup_backend", without_code_generation("aot_eager_decomp_partition")
    )
    engine = Case({"compile": True}, partial(zoo.causal_lm, num_hidden_layers=1)).engine()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append(t.shape), t)[1], lambda t: t):
        engine.accumulate(EVEN(0, lengths=(7,)))
    # The product of gate and up, and the input of down.
    assert [shape for shape in shapes if shape[-1:] in ((48,), (96,)) and shape[0] != 32] == [
        (14, 96),
        (14, 48),
    ]


def test_a_recomputation_takes_the_graph_of_its_forward(monkeypatch):
    """Though a graph for all shapes, which saves other tensors, has been compiled in between."""
    lookup = torch._dynamo.lookup_backend

    def inductor(module, inputs):
        for_all_shapes = not all(map(torch.is_tensor, inputs))
        return lookup("eager" if for_all_shapes else "aot_eager")(module, inputs)

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda n: inductor if n == "inductor" else lookup(n))
    engine, batches = REGRESSION.using(compile=True, recompute=True).engine(), zoo.vector_batches(0)[:2]
    for loss in [zoo.squared_error(engine.model(inputs), labels) for inputs, labels in batches]:
        engine.backward(*loss)
    assert_close(engine.full_gradients(), plain_gradients(zoo.mlp(), batches, zoo.squared_error)[0], 1e-5)


class Edits(nn.Module):
    """Changes the shared input between two projections, and the result of a third."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 3).requires_grad_(name != "a") for name in "abc")
        self.frozen = nn.Linear(6, 3).requires_grad_(False)

    def forward(self, x):
        x = x.clone()
        first = self.a(x)
        x += 1
        return first + self.frozen(x) + self.b(x).relu_().view(-1).view(-1, 3) * self.c(x)


def edits():
    torch.manual_seed(0)
    return nn.Sequential(Edits())


def test_projections_are_not_merged_across_a_change_of_their_input(traced):
    case = replace(REGRESSION, model=edits).using(compile=True)
    check(1, case)
    engine = case.engine()
    engine.train_step(case.batches(0))
    twin = copy.deepcopy(engine.model)
    twin(torch.ones(2, 6)).sum().backward()
    assert twin[0].c.weight.grad is not None


def test_a_projection_that_is_frozen_later_stays(traced):
    engine = replace(REGRESSION, model=edits).using(compile=True).engine()
    before = engine.model[0].b.weight.requires_grad_(False).clone()
    engine.train_step(zoo.vector_batches(0, sizes=(4,)))
    assert torch.equal(engine.model[0].b.weight, before)


def test_a_compiler_that_fails_is_reported_once_and_left_out(monkeypatch):
    def broken(name):
        raise RuntimeError("no C++ compiler")

    engine = REGRESSION.using(compile=True).engine()
    monkeypatch.setattr(torch._dynamo, "lookup_backend", broken)
    with pytest.warns(UserWarning, match=r"without torch\.compile: .*no C\+\+ compiler") as caught:
        engine.accumulate(zoo.vector_batches(0))
    assert sum("torch.compile" in str(warning.message) for warning in caught) == 1
    assert_close(engine.full_gradients(), record(REGRESSION)[0].gradients, 0)


class Rerun:
    """Stands in for CUDA: a replay runs again on the tensors that were recorded, so it misses any others."""

    def __init__(self, faulty=False):
        self.replays, self._faulty = 0, faulty

    def rehearse(self, run):
        run()

    def record(self, run):
        def replay():
            self.replays += 1
            if not self._faulty:
                run()

        return replay


def with_graphs(case, recorder):
    engine = case.engine()
    engine._executor.graphs = engine._graphs(recorder)
    return engine


def same_training(case, recorder):
    engines = [with_graphs(case, recorder), case.engine()]
    for step in range(3):
        ours, plain = (engine.train_step(case.share(engine, step)) for engine in engines)
        assert ours == plain
    assert_close(*(engine.full_parameters() for engine in engines), 0)
    return recorder.replays


def test_graphs_take_the_frequent_shape_and_follow_the_loss_scale():
    options = {"precision": "fp16", "initial_loss_scale": 4, "loss_scale_growth_interval": 1}
    case = Case(options, batches=partial(zoo.token_batches, lengths=(8, 8, 5, 8, 8)))
    assert same_training(case, Rerun()) == 1 + 3 * 4


def even_with(step, **more):
    return [batch | more for batch in EVEN(step)]


def test_a_switch_in_the_batch_is_part_of_its_shape():
    assert same_training(Case(batches=partial(even_with, use_cache=False)), Rerun()) == 1 + 3 * 4


def _graphs_on_ranks():
    case = Case({"zero": 1}, batches=EVEN)
    return [same_training(case.using(overlap=overlap), Rerun()) for overlap in (True, False)]


def test_the_backward_that_hides_the_reduction_is_not_replayed():
    assert run_ranks(2, _graphs_on_ranks) == [[1 + 2, 1 + 6]] * 2


@pytest.mark.parametrize(
    ("case", "faulty", "reason"),
    [
        (Case(batches=EVEN), True, "did not repeat the loss"),
        (Case(model=partial(zoo.causal_lm, attention_dropout=1e-6), batches=EVEN), False, "dropout"),
        (Case(batches=EVEN, loss_fn=zoo.next_token_loss), False, "loss_fn"),
        (Case(batches=partial(even_with, num_items_in_batch=7)), False, "a batch holds more"),
    ],
)
def test_what_a_graph_would_get_wrong_falls_back(case, faulty, reason):
    with pytest.warns(UserWarning, match=f"without CUDA graphs: .*{reason}"):
        assert same_training(case, Rerun(faulty)) == faulty


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_pre_hook"])
def test_a_hook_or_a_bad_label_is_not_replayed_over(register):
    recorder, seen = Rerun(), []
    engine = with_graphs(Case(), recorder)
    engine.train_step(EVEN(0))
    replays, batch = recorder.replays, EVEN(1)[0]
    with pytest.raises(MaingradError, match="a label is 101"):
        engine.train_step([batch | {"labels": torch.full_like(batch["labels"], 101)}])
    getattr(engine.model.model.norm, register)(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="would not call the hooks"):
        engine.train_step(EVEN(1))
    assert (recorder.replays, len(seen)) == (replays, 4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:maingrad runs without")
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"offload": True}])
def test_compiled_and_captured_on_a_gpu(options):
    case = Case({"compile": True, **options}, batches=EVEN, device="cuda", steps=3)
    check(1, case)
    replayed, plain = (case.using(precision="bf16").engine() for _ in range(2))
    plain._executor.graphs = None
    for engine in (replayed, plain):
        engine.accumulate(EVEN(0))
    assert replayed._executor.graphs._graphs
    assert_close(replayed.full_gradients(), plain.full_gradients(), 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_overflow_within_a_graph_skips_the_step_and_leaves_nothing_behind(device):
    case = Case({"precision": "fp16", "initial_loss_scale": 4, "compile": "auto"}, device=device)
    engine = case.engine() if device == "cuda" else with_graphs(case, Rerun())
    assert not engine.train_step(EVEN(0)).skipped and engine._executor.graphs._graphs
    before, scaler = engine.full_parameters(), engine._stepper.scaler
    scaler.scale = 2.0**30
    assert engine.train_step(EVEN(1)).skipped
    assert_close(engine.full_parameters(), before, 0)
    scaler.scale = 4.0
    assert not engine.train_step(EVEN(1)).skipped
