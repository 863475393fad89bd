"""Compiled blocks give what the plain path gives."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import (
    REGRESSION,
    Case,
    assert_close,
    assert_matches,
    check,
    plain_gradients,
    record,
    record_all,
)
from spawns import each, on
from torch import nn
from torch._dynamo.utils import counters

from maingrad.kernels import merged
from maingrad.kernels.matmul import EmulatedMatmuls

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
    stacked, widths = merged.stacked, set()

    def watched(weights):
        matrix = stacked(weights)
        widths.add((len(matrix), matrix.data_ptr() == weights[0].data_ptr()))
        return matrix

    monkeypatch.setattr(merged, "stacked", watched)
    check(1, Case({"compile": True}, partial(zoo.causal_lm, "qwen2"), EVEN))
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    assert widths == {(32 + 16, True), (32 + 16 + 16, True), (48 + 48, True)}  # and none needed a copy


def _sharded(cases):
    torch._dynamo.lookup_backend = without_code_generation()
    return record_all(cases)


HALF = Case({"compile": True, "precision": "bf16"}, batches=EVEN)


@each(on(2, HALF.using(zero=3, recompute=True, bucket_mb=0.001), HALF.using(zero=1), run_all=_sharded))
def test_compiled_blocks_under_sharding_and_recomputation(scenario, traced):
    assert_matches(scenario.case, scenario.result()[0])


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


def test_a_loop_of_the_users_own_keeps_whole_graphs_at_a_second_shape(traced):
    case = Case().using(precision="bf16", compile=True, recompute=True)
    engine = case.engine()
    for batch in zoo.token_batches(0, lengths=(8, 5)):
        engine.backward(*zoo.next_token_loss(engine.model(batch["input_ids"]), batch["labels"]))
        assert all(parameter.grad is not None for parameter in engine.model.parameters())
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 2


def test_a_projection_that_is_frozen_later_stays(traced):
    engine = replace(REGRESSION, model=edits).using(compile=True).engine()
    before = engine.model[0].b.weight.requires_grad_(False).clone()
    engine.train_step(zoo.vector_batches(0, sizes=(4,)))
    assert torch.equal(engine.model[0].b.weight, before)


def test_the_table_says_whether_a_model_that_checkpoints_itself_is_compiled(traced, recwarn):
    def checkpointing():
        model = zoo.causal_lm(num_hidden_layers=1)
        model.gradient_checkpointing_enable()
        return model

    engine = Case({"compile": True}, checkpointing).engine()
    engine.accumulate(EVEN(0)[:1])
    compiled = counters["stats"]["unique_graphs"] > 0  # it depends on the version of transformers
    assert ("compiled blocks" in engine.describe()["fast paths"]) == compiled
    assert any("use recompute instead" in str(warning.message) for warning in recwarn) != compiled


def test_a_compiler_that_fails_is_reported_once_and_left_out(monkeypatch):
    def broken(name):
        raise RuntimeError("no C++ compiler")

    engine = REGRESSION.using(compile=True).engine()
    monkeypatch.setattr(torch._dynamo, "lookup_backend", broken)
    with pytest.warns(UserWarning, match=r"without torch\.compile: .*no C\+\+ compiler") as caught:
        engine.accumulate(zoo.vector_batches(0))
    assert sum("torch.compile" in str(warning.message) for warning in caught) == 1
    assert_close(engine.full_gradients(), record(REGRESSION)[0].gradients, 0)


def attributes_after_a_break(x):
    for _ in range(1):
        torch._dynamo.graph_break()  # in a loop, so the compiler gives up on the whole function
    return x.permute(1, 0).sum().item(), x.shape, x.dtype


def test_code_between_graph_breaks_reads_the_right_attributes_under_a_precision_mode():
    """Compiled by itself, a mode's `__torch_function__` gave a tensor's shape when asked for its dtype."""
    x = torch.ones(2, 4, dtype=torch.float16)
    with EmulatedMatmuls(torch.float16):
        found = torch.compile(attributes_after_a_break, backend="eager")(x)
    assert found == (8, x.shape, x.dtype)
