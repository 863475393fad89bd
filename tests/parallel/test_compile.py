"""A block under tensor, sequence or context parallel is one graph, and gives what the plain model gives."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from ranks import run_ranks
from reference import Case, assert_close, assert_matches, plain_gradients, record, record_all
from spawns import each, on, run_each
from splitting import FAMILIES, checkpointed, compile_with, lm, padded_and_packed, partly_frozen, with_lora
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func

from maingrad import MaingradError
from maingrad.comm.group import Group, Work
from maingrad.parallel.tensor import linear as split_linear
from maingrad.transforms.compile import Compiled

TP, CP = {"tp": 2, "compile": True}, {"cp": 2, "compile": True}
SP = TP | {"sequence_parallel": True}
STRADDLING = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 49}


def of_lengths(case, *lengths):
    return replace(case, batches=partial(zoo.token_batches, lengths=lengths))


def seven(family="llama", **changes):
    return of_lengths(lm(family, **changes), 7)


def packed(step):
    return padded_and_packed(step)[2:]


def graphs_and_breaks():
    found = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    torch._dynamo.reset()
    counters.clear()
    return found


def _compiled(case, backend="aot_eager_decomp_partition", declined=False):
    stock = torch._dynamo.lookup_backend
    compile_with(backend, declined)
    found = record(case), graphs_and_breaks()
    torch._dynamo.lookup_backend = stock
    return found


def run_compiled(world, cases):
    return run_each(world, {name: partial(_compiled, case) for name, case in cases.items()}, 900)


def checked_counts(case, ranks):
    """The numbers of graphs and of breaks, which must be the same on all ranks."""
    (records, counts), *others = ranks
    assert_matches(case.using(compile=False), records)
    assert all(theirs == counts for _, theirs in others)
    return counts


def compiled(*cases, **options):
    return on(2, *cases, run_all=partial(record_all, run=partial(_compiled, **options)), timeout=900)


def under_each_axis(*cases, **options):
    return [compiled(*(case.using(**axis) for case in cases), **options) for axis in (TP, SP, CP)]


class Edits(nn.Module):
    """Changes its columns' input between them."""

    def __init__(self, breaks):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(6, 9), nn.Linear(6, 9), nn.Linear(9, 6)
        self.breaks = breaks

    def forward(self, x):
        x = x.tanh().clone()
        first = self.up(x)
        x[0].mul_(2)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(first * self.gate(x))


def edits(breaks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), Edits(breaks), Edits(breaks), nn.Linear(6, 3))
    for block in model[1:3]:
        for column in (block.up, block.gate):
            column.weight.requires_grad_(False)  # else backward would need the input as it was
    return model


EDITS = Case(batches=partial(zoo.vector_batches, sizes=(4,)), loss_fn=zoo.squared_error, steps=1).using(
    **TP, tp_plan={"*.up": "colwise", "*.gate": "colwise", "*.down": "rowwise"}, blocks=["Edits"]
)
TWO_RANKS = {
    "tp": seven("qwen2", **STRADDLING).using(**TP, precision="bf16"),
    "cp": replace(lm("gemma2"), batches=packed).using(**CP, zero=3),
    "cp in bf16": replace(lm("gemma2"), batches=packed).using(**CP, zero=3, precision="bf16"),
    "three lengths": of_lengths(lm("gpt2"), 7, 10, 9).using(**SP, recompute=True),
    "a changed input": replace(EDITS, model=partial(edits, False)),
    "a changed input and a break": replace(EDITS, model=partial(edits, True)),
}
FOUR_RANKS = {
    "sp, cp and zero 3": seven("qwen3").using(**SP, cp=2, zero=3, recompute=True),
    "tp in a pipeline": of_lengths(lm(), 7, 7).using(**TP, pp=2, pp_schedule="zero_bubble"),
}
shares_ranks = pytest.mark.xdist_group("compiled parallel blocks")


@pytest.fixture(scope="module")
def counts_of():
    found = run_compiled(2, TWO_RANKS)
    return lambda name: checked_counts(TWO_RANKS[name], found[name])


@pytest.fixture(scope="module")
def on_four_ranks():
    return run_compiled(4, FOUR_RANKS)


@shares_ranks
@pytest.mark.parametrize("name", ["tp", "cp", "cp in bf16"])
def test_all_blocks_share_one_graph_without_a_break(name, counts_of):
    assert counts_of(name) == (1, 0)


@shares_ranks
def test_one_more_graph_serves_all_other_lengths(counts_of):
    assert counts_of("three lengths") == (2, 0)


@shares_ranks
def test_columns_do_not_share_an_input_that_changed(counts_of):
    assert counts_of("a changed input") == (1, 0)


@shares_ranks
def test_columns_do_not_share_an_input_that_changed_across_a_break(counts_of):
    assert counts_of("a changed input and a break")[1] > 0


@shares_ranks
@pytest.mark.parametrize("name", FOUR_RANKS)
@pytest.mark.slow
def test_several_axes_still_make_one_graph(name, on_four_ranks):
    assert checked_counts(FOUR_RANKS[name], on_four_ranks[name]) == (1, 0)


ALIKE = [seven(family) for family in (*FAMILIES, "olmo2") if family != "gemma3_text"]
ALIKE += [seven("phi3", **STRADDLING), seven().using(precision="bf16", amp_level="O1", recompute=True)]
# Here the two blocks differ, if only in that the first one's input needs no gradient.
UNLIKE = [replace(seven(), model=model) for model in (with_lora, partly_frozen)]
UNLIKE += [seven("gemma3_text"), seven().using(precision="bf16", keep_fp32=["*RMSNorm", "*.1.mlp"])]
CHECKPOINTED = [replace(seven(), model=partial(checkpointed, reentrant)) for reentrant in (False, True)]


@pytest.mark.slow
@each(*under_each_axis(*ALIKE))
def test_blocks_that_are_alike_share_one_graph(scenario):
    assert checked_counts(scenario.case, scenario.result()) == (1, 0)


@pytest.mark.slow
@each(*under_each_axis(*UNLIKE))
def test_blocks_that_differ_have_a_graph_each(scenario):
    pytest.importorskip("peft")
    assert checked_counts(scenario.case, scenario.result()) == (2, 0)


@pytest.mark.slow
@each(*under_each_axis(*CHECKPOINTED, declined=True))
def test_a_model_that_checkpoints_itself_stays_exact(scenario):
    checked_counts(scenario.case, scenario.result())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "counts"),
    [
        (of_lengths(lm("qwen2", **STRADDLING), 7, 10).using(**SP, precision="bf16"), (2, 0)),
        (replace(lm(), batches=packed).using(**CP), (1, 0)),
    ],
    ids=["sp", "cp"],
)
def test_through_inductor(case, counts):
    assert checked_counts(case, run_ranks(2, _compiled, case, "inductor", timeout=900)) == counts


PACKED = replace(lm(), batches=packed, device="cuda:0").using(precision="bf16")


@pytest.mark.gpu
@each(compiled(PACKED.using(**SP), PACKED.using(**CP), backend="inductor"))
@pytest.mark.slow
def test_packed_rows_on_a_gpu(scenario, host_kernels):
    assert checked_counts(scenario.case, scenario.result()) == (1, 0)


@pytest.mark.gpu
@pytest.mark.slow
@each(compiled(PACKED.using(**SP), PACKED.using(**CP), backend="inductor"))
def test_inductors_kernels_for_packed_rows_build(scenario, host_kernels, simulated, monkeypatch):
    monkeypatch.setattr(simulated.settings, "inductor", True)
    assert checked_counts(scenario.case, scenario.result()) == (1, 0)


def _backward(engine):
    """What the backward does, and the shapes that the forward kept for it."""
    events, shapes, batch = [], [], zoo.token_batches(0, lengths=(14,))[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append(t.shape), t)[1], lambda t: t):
        hidden = engine.model.model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state

    def collective(name):
        start = getattr(Group, name)

        def watched(*arguments):
            events.append(name)
            return Work([start(*arguments)], lambda: events.append("wait"))

        return watched

    def gemm(name):
        add = getattr(split_linear, name)
        return lambda *operands: (events.append("weight"), add(*operands))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_gather", "reduce_scatter"):
            patch.setattr(Group, name, collective(name))
        for name in ("add_outer_op", "add_outers_op"):
            patch.setattr(split_linear, name, gemm(name))
        engine.backward(hidden.square().sum(), 1)
    return " ".join(events), shapes


def _in_a_hand_written_loop():
    compile_with("aot_eager_decomp_partition")
    case = lm(num_hidden_layers=1).using(**SP)
    first, second = (_backward(case.engine()) for _ in range(2))
    assert first == second and graphs_and_breaks() == (1, 0)  # an engine with other groups shares the graph
    return first


def test_only_slices_are_kept_and_the_reduction_overlaps_one_weight_gemm():
    events, shapes = run_ranks(2, _in_a_hand_written_loop, timeout=300)[0]
    row, columns = "all_gather wait weight", "all_gather reduce_scatter wait weight wait"
    assert events == f"{row} {columns} {row} {columns} all_gather wait"
    assert (2, 7, 32) in shapes and not {(2, 14, 32), (28, 32)} & set(shapes)


class Noisy(nn.Module):
    """Its result is the mask of its output's dropout, and its row's input that of its features'."""

    def __init__(self, noise):
        super().__init__()
        self.up, self.down, self.noise = nn.Linear(64, 64), nn.Linear(64, 64), noise

    def forward(self, x):
        inner = F.dropout(self.up(x), 0.5)
        return self.noise(self.down(inner)), inner


class Noises(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.layers = nn.ModuleList(Noisy(noise) for _ in range(2))

    def forward(self, x):
        kept = []
        for layer in self.layers:
            x, inner = layer(x)
            kept += [inner, x]
        return *kept, F.dropout(x + 1, 0.5)


def drop_rows(x):
    return x * (torch.rand(len(x), 1, device=x.device) < 0.5)


def _noisy(noise, device, **options):
    torch.manual_seed(0)
    plan = {"*.up": "colwise", "*.down": "rowwise"}
    engine = (
        Case(model=partial(Noises, noise), device=device)
        .using(**TP | options, tp_plan=plan, blocks=["Noisy"])
        .engine()
    )
    outputs = engine.model(torch.ones(32, 64, device=device, requires_grad=True))
    # The blocks' own split weights are no direct use.
    engine.backward(outputs[3].sum(), 1)
    return [output.detach().cpu() for output in outputs], engine.full_gradients()


def _dropouts(backend, device):
    compile_with(backend)
    runs = [_noisy(nn.Dropout(0.25), device, recompute=again) for again in (False, True)]
    assert graphs_and_breaks() == (1, 0)
    with pytest.warns(UserWarning, match=r"without torch\.compile: .*the same in rand"):
        return *runs, _noisy(drop_rows, device)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("aot_eager", "cpu"),
        pytest.param("inductor", "cpu", marks=pytest.mark.slow),
        pytest.param("inductor", "cuda:0", marks=pytest.mark.gpu),
    ],
)
def test_ranks_share_dropout_masks_only_for_replicated_activations(backend, device):
    first, second = run_ranks(2, _dropouts, backend, device, timeout=600)
    for (ours, _), (theirs, _) in zip(first, second, strict=True):
        alike = [torch.equal(one == 0, two == 0) for one, two in zip(ours, theirs, strict=True)]
        assert alike == [False, True, False, True, True]
        assert not torch.equal(ours[1] == 0, ours[3] == 0)
    (outputs, gradients), (_, recomputed), _ = first
    assert_close(recomputed, gradients, 0)
    kept = outputs[3] != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.04)
    assert torch.allclose(gradients["layers.1.down.bias"], kept.sum(0) / 0.75)


# Its attention and its feed-forward network run side by side, so no data orders their collectives.
ONE_BLOCK = of_lengths(lm("gpt_neox", num_hidden_layers=1), 4).using(**SP)


def latest_first(module, inputs):
    """A compiler that takes every freedom to reorder."""
    *nodes, output = (node for node in module.graph.nodes if node.op != "placeholder")
    while nodes:
        node = next(node for node in reversed(nodes) if not set(node.all_input_nodes) & set(nodes))
        output.prepend(node)
        nodes.remove(node)
    module.recompile()
    return make_boxed_func(module.forward)


def _failing_on_one_rank():
    engine, batches = ONE_BLOCK.engine(), ONE_BLOCK.batches(0)

    def broken(module, inputs):
        raise RuntimeError("the disk is full")

    compile_with(broken if engine.rank else aot_autograd(fw_compiler=latest_first))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.accumulate(batches)
    assert sum("the disk is full" in str(warning.message) for warning in caught) == engine.rank
    gradients = engine.full_gradients()

    def untraceable(*args, **kwargs):
        raise torch._dynamo.exc.InternalTorchDynamoError("lost")

    wrapper = engine.model.gpt_neox.layers[0].forward
    while not isinstance(wrapper, Compiled):
        wrapper = wrapper.__wrapped__
    wrapper._compiled = untraceable
    with pytest.raises(MaingradError, match=r"lost.*compile=False"):
        engine.accumulate(batches)
    return gradients


def test_a_rank_that_reorders_keeps_step_with_one_whose_compiler_fails_and_no_block_runs_again():
    expected = plain_gradients(ONE_BLOCK.model(), ONE_BLOCK.batches(0))[0]
    assert_close(run_ranks(2, _failing_on_one_rank, timeout=300)[1], expected, 1e-5)
