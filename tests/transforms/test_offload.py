"""offload_activations changes where the activations wait, and no bit of the result."""

import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import REGRESSION, Case, assert_close, plain_gradients, record, record_all
from spawns import each, on
from splitting import checkpointed, if_peft, padded_and_packed, with_lora
from torch import nn

from maingrad import MaingradError, Strategy, auto
from maingrad.transforms import offload

DROPOUT = partial(zoo.causal_lm, "gpt2", resid_pdrop=0.1, attn_pdrop=0.1, num_hidden_layers=4)
LLAMA = Case(model=partial(zoo.causal_lm, num_hidden_layers=4), batches=padded_and_packed)
WIDE = replace(
    REGRESSION, model=partial(zoo.mlp, 64, 5), batches=partial(zoo.vector_batches, sizes=(8, 8))
).using(offload_activations=True, blocks=["[1-5]"])
STREAM = 8 * 64 * 4
"""The bytes of one of WIDE's activations."""


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that storages span pages, and pages are reused within a step."""
    monkeypatch.setattr(offload, "PAGE", 3000)


@pytest.fixture
def offloaded(monkeypatch):
    return watch(monkeypatch.setattr)


def watch(set_attribute):
    """For each storage that offload takes from now on, its size and a weak reference to it."""
    taken, init = [], offload._Storage.__init__

    def noting(self, storage):
        taken.append((storage.nbytes(), weakref.ref(storage)))
        init(self, storage)

    set_attribute(offload._Storage, "__init__", noting)
    return taken


def with_and_without(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offload, "PAGE", 3000)
        taken = watch(patch.setattr)
        return record(case.using(offload_activations=True)), record(case), len(taken)


def assert_same_bits(ranks):
    for ours, plain, taken in ranks:
        assert taken
        for one, other in zip(ours, plain, strict=True):
            assert one.result == other.result
            assert_close(one.gradients, other.gradients, 0)
            assert_close(one.after, other.after, 0)


def layouts(case, marks_of_pairs=()):
    spawn = partial(on, run_all=partial(record_all, run=with_and_without), timeout=600)
    alone = [
        case.using(precision="bf16"),
        case.using(precision="bf16", amp_level="O1", recompute=0.5),
        replace(case, model=DROPOUT).using(recompute_modules=["*.attn"]),
        *if_peft([replace(case, model=partial(with_lora, dropout=0.1))]),
    ]
    pairs = [
        case.using(zero=1, recompute=True),
        case.using(zero=3, offload=True, offload_weights=True),
        case.using(tp=2, sequence_parallel=True),
        case.using(cp=2, zero=2),
        case.using(pp=2, pp_schedule="zero_bubble"),
    ]
    more = [
        case.using(tp=2, recompute=True),
        case.using(pp=2),
        case.using(pp=2, pp_schedule="gpipe", recompute=True),
        case.using(pp=2, pp_schedule="interleaved", pp_chunks=2, zero=3),
        case.using(zero=3, compile=True, precision="bf16"),
    ]
    return spawn(1, *alone), spawn(2, *pairs, marks=marks_of_pairs), spawn(2, *more, marks=[pytest.mark.slow])


@each(*layouts(LLAMA))
def test_the_result_has_the_same_bits(scenario):
    assert_same_bits(scenario.result())


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels", "simulated")  # a real GPU's attention does not repeat its own bits
@each(*layouts(replace(LLAMA, device="cuda:0", steps=1), [pytest.mark.slow]))
def test_the_result_has_the_same_bits_on_the_simulated_device(scenario):
    assert_same_bits(scenario.result())


def loss_of(engine, step=0):
    inputs, labels = (tensor.to(engine.device) for tensor in WIDE.batches(step)[0])
    return zoo.squared_error(engine.model(inputs), labels)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_loop_may_run_its_backward_passes_in_any_order_or_leave_one_out(device):
    engine = replace(WIDE, device=device).engine()
    first, second, _ = (loss_of(engine, step) for step in range(3))
    engine.backward(*first)
    engine.backward(*second)
    batches = [WIDE.batches(step)[0] for step in range(2)]
    assert_close(engine.full_gradients(), plain_gradients(WIDE.model(), batches, zoo.squared_error)[0], 1e-5)


def test_after_a_forward_only_the_last_blocks_activations_are_left(offloaded):
    loss = loss_of(WIDE.engine())
    # The first block's input, and each block's norm's input and its output, which the next saves too.
    assert [size for size, _ in offloaded] == [STREAM] * 11
    assert [storage() is not None for _, storage in offloaded] == [False] * 9 + [True] * 2
    del loss


def test_with_recomputation_only_the_blocks_inputs_are_copied(offloaded):
    engine = LLAMA.using(offload_activations=True, recompute=True).engine()
    engine.accumulate(padded_and_packed(0)[:1])
    assert [size for size, _ in offloaded] == [2 * 10 * 32 * 4] * 4


class Views(nn.Module):
    """Saves views of one storage, of a weight, of a buffer and of a table that every block is given."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))
        self.register_buffer("scale", torch.randn(16, 16))

    def forward(self, x, table):
        both = torch.cat([x, x + 1], 1)
        return (both[:, 1::2].t() * both[:, 16:]) * self.weight.t() * self.scale.t() * table[:16]


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers = nn.Linear(6, 16), nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        x, table = self.first(x).tanh() / 4, torch.linspace(0, 1, 20 * 16).view(20, 16)
        for layer in self.layers:
            x = layer(x, table=table)
        return x[:, :3]


def stack(block):
    batches = partial(zoo.vector_batches, sizes=(16,))
    return replace(REGRESSION, model=partial(Stack, block), batches=batches).using(offload_activations=True)


@pytest.mark.parametrize("zero", [0, 3])
def test_a_storage_is_copied_once_and_what_the_blocks_share_never(offloaded, zero):
    case = stack(Views).using(zero=zero)
    engine = case.engine()
    engine.accumulate(case.batches(0))
    assert [size for size, _ in offloaded] == [16 * 32 * 4, 16 * 16 * 4] * 3  # `both`, and the first product
    expected = plain_gradients(case.model(), case.batches(0), zoo.squared_error)[0]
    assert_close(engine.full_gradients(), expected, 1e-6)


def test_a_saved_view_comes_back_with_its_strides_and_offset():
    engine, nodes = stack(Views).engine(), []
    engine.model.layers[0].register_forward_hook(lambda *call: nodes.append(call[-1].grad_fn))
    engine.model(torch.ones(16, 6))
    (node,) = nodes
    for _ in range(3):
        node = node.next_functions[0][0]
    views = node._saved_self, node._saved_other
    assert [(view.stride(), view.storage_offset()) for view in views] == [((2, 32), 1), ((32, 1), 16)]
    assert views[0].untyped_storage() is views[1].untyped_storage()


class Overwrites(Views):
    def forward(self, x, table):
        return (x * self.weight).exp().add_(1)


def test_an_in_place_change_of_a_saved_tensor_is_still_an_error():
    case = stack(Overwrites)
    with pytest.raises(MaingradError, match="saved for backward was then modified in place"):
        case.engine().accumulate(case.batches(0))


def test_a_graph_that_is_retained_does_not_pile_up_on_the_device(monkeypatch):
    class Storage(offload._Storage):
        """Tells this test's from those that others have left behind."""

    monkeypatch.setattr(offload, "_Storage", Storage)
    engine = WIDE.engine()
    loss, _ = loss_of(engine)
    weight = engine.model[0].weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    storages = [one for one in gc.get_objects() if type(one) is Storage]
    assert sum(one.on_device is not None for one in storages) == 3 + 2  # the first block's and the last's


def test_host_memory_is_reused_whatever_the_shapes(monkeypatch):
    pages, make = [], offload.host_zeros
    monkeypatch.setattr(offload, "host_zeros", lambda *args, **kw: (pages.append(1), make(*args, **kw))[1])
    engine = WIDE.engine()
    engine.train_step(zoo.vector_batches(0, sizes=(20,)))
    first = len(pages)
    engine.train_step(zoo.vector_batches(0, sizes=(19, 7, 20, 13, 18, 20)))
    assert 0 < first <= len(pages) <= first + 1


def test_a_model_that_checkpoints_its_own_blocks_is_refused():
    with pytest.raises(MaingradError, match="use recompute in place of gradient_checkpointing_enable"):
        Case({"offload_activations": True}, partial(checkpointed, False)).engine()


@pytest.mark.parametrize("way", ["reentrant", "checkpointed"])
def test_a_checkpoint_around_the_blocks_keeps_working_and_is_named(way):
    case = replace(REGRESSION, model=partial(zoo.Unruly, way))
    with pytest.warns(UserWarning, match="without offload_activations: a checkpoint around the blocks"):
        ours = record(case.using(offload_activations=True))
    assert_close(ours[-1].after, record(case)[-1].after, 0)


@pytest.mark.parametrize("option", [{"offload_activations": True}, {"recompute_modules": ["*Norm"]}], ids=str)
def test_auto_refuses(option):
    with pytest.raises(MaingradError, match=f"{next(iter(option))} needs the Engine"):
        auto.to_static(zoo.mlp(), None, zoo.squared_error, strategy=Strategy(**option))


@pytest.mark.gpu
def test_compiled_blocks_are_offloaded_and_the_lack_of_graphs_is_explained(host_kernels, offloaded):
    torch._dynamo.reset()
    case = Case({"compile": True}, batches=partial(zoo.token_batches, lengths=(8, 8)), device="cuda")
    with pytest.warns(UserWarning, match="without CUDA graphs: .*offload_activations"):
        engine = case.using(offload_activations=True).engine()
    engine.accumulate(case.batches(0))
    assert offloaded and "compiled blocks" in engine.describe()["fast paths"]
    assert_close(engine.full_gradients(), plain_gradients(case.model(), case.batches(0))[0], 1e-5)


@pytest.mark.gpu
def test_an_upload_follows_the_fill_that_deterministic_algorithms_give_its_target(simulated, monkeypatch):
    empty = torch.empty

    def filled(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(255) if tensor.is_cuda and tensor.dtype == torch.uint8 else tensor

    engine = replace(WIDE, device="cuda").engine()
    monkeypatch.setattr(torch, "empty", filled)
    engine.accumulate(WIDE.batches(0))
    assert_close(
        engine.full_gradients(), plain_gradients(WIDE.model(), WIDE.batches(0), zoo.squared_error)[0], 1e-5
    )


@pytest.fixture
def copies(simulated, monkeypatch):
    """Of each copy of activations: its stream, the compute that it follows, and what first waits for it."""
    native, seen = simulated.kernels.native, []

    def noting(copy, direction, target, source):
        if stream := native.current_stream():
            one = {"direction": direction, "after": native.clock(stream)[0], "safe": None}
            time, storage = native.clock(stream)[stream], (source if source.is_cuda else target)
            one["awaited"] = lambda: native.clock(0).get(stream, 0) >= time
            weakref.finalize(storage.untyped_storage(), lambda: one.update(safe=one["awaited"]()))
            seen.append(one)
        copy(target, source)

    for name in ("_download", "_upload"):
        monkeypatch.setattr(simulated.kernels, name, partial(noting, getattr(simulated.kernels, name), name))
    return seen


@pytest.mark.gpu
def test_the_copies_overlap_each_blocks_compute_and_the_host_never_waits(simulated, copies):
    engine, running = replace(WIDE, device="cuda").engine(), []

    def note(*_):
        running.append({one["direction"] for one in copies if not one["awaited"]()})

    def in_both_passes(module, inputs, output):
        note()
        output.register_hook(note)

    for block in engine.model[1:6]:
        block[0].register_forward_hook(in_both_passes)
    inputs, labels = (tensor.cuda() for tensor in WIDE.batches(0)[0])
    simulated.clear_counts()
    engine.backward(*zoo.squared_error(engine.model(inputs), labels))
    assert running == [set(), *[{"_download"}] * 4, *[{"_upload"}] * 4, set()]
    assert not simulated.syncs


@pytest.mark.gpu
def test_no_device_memory_is_freed_while_a_copy_uses_it(copies):
    engine = replace(WIDE, device="cuda").engine()
    loss, _ = loss_of(engine)
    torch.autograd.grad(loss, engine.model[4][0].weight)  # the block before is fetched, and never used
    del loss
    engine.train_step(WIDE.batches(0))
    assert {one["direction"] for one in copies} == {"_download", "_upload"}
    assert all(one["safe"] for one in copies)


@pytest.mark.gpu
def test_the_simulated_device_notices_a_missing_wait(simulated, monkeypatch):
    monkeypatch.setattr(offload.ActivationOffload, "_wait", lambda self: None)
    with pytest.raises(simulated.Race):
        replace(WIDE, device="cuda").engine().accumulate(WIDE.batches(0))
