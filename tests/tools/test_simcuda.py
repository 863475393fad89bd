"""The simulated device can fail: each fault that is planted here is noticed, and its mended twin passes."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case, errors, plain_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated", "host_kernels")]


def second_stream(careful):
    values, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if careful:
        other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        values.add_(1)


def memory_freed_under_another_stream(careful):
    values, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        values.sum()
    if careful:
        torch.cuda.current_stream().wait_stream(other)
    values.untyped_storage().resize_(0)


def pinned_memory_written_during_its_upload(careful):
    staged = torch.ones(4).pin_memory()
    staged.to("cuda", non_blocking=True)
    if careful:
        torch.cuda.synchronize()
    staged.zero_()
    torch.cuda.synchronize()


def pinned_memory_read_during_its_download(careful):
    staged, other = torch.zeros(4).pin_memory(), torch.cuda.Stream()
    staged.copy_(torch.arange(4.0, device="cuda"), non_blocking=True)
    if careful:
        other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        assert staged[1:].to("cuda", non_blocking=True).tolist() == [1, 2, 3]


def graph_whose_input_was_freed(careful):
    graph, inputs = torch.cuda.CUDAGraph(), [torch.ones(4, device="cuda")]
    with torch.cuda.graph(graph):
        inputs[0] * 2
    if not careful:
        inputs.clear()
    graph.replay()


@pytest.mark.parametrize(
    "program",
    [
        second_stream,
        memory_freed_under_another_stream,
        pinned_memory_written_during_its_upload,
        pinned_memory_read_during_its_download,
        graph_whose_input_was_freed,
    ],
)
def test_a_race_is_raised(program, simulated):
    program(careful=True)
    with pytest.raises(simulated.Race):
        program(careful=False)


def test_a_download_lands_only_when_the_host_has_waited():
    landed = torch.zeros(4).pin_memory().copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert landed.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert landed.tolist() == [1] * 4


def test_new_memory_is_nan_and_devices_do_not_mix():
    values = torch.empty(4, device="cuda")
    assert values.isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(4)


def test_the_host_may_not_wait_within_a_capture():
    values = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.sum().item()


def test_launches_and_waits_are_counted(simulated):
    (torch.ones(2, 2, device="cuda").t() * 2).sum().item()
    assert simulated.launches == {"fill_": 1, "mul": 1, "sum": 1, "_local_scalar_dense": 1}
    assert simulated.syncs.total() == 1


def _read_during_a_collective():
    import simcuda

    values = torch.ones(8, device="cuda")
    dist.all_reduce(values)
    work = dist.all_reduce(values, async_op=True)
    with pytest.raises(simcuda.Race):
        values.sum()
    work.wait()
    return values.sum().item(), simcuda.wire.total()


def test_a_collective_must_be_waited_for_and_its_bytes_are_counted():
    assert run_ranks(2, _read_during_a_collective, backend="nccl") == [(32, 64)] * 2


def _trains_without(waits):
    """In a process of its own. A wrong loss counts as noticed, as does an error."""
    import simcuda

    def losses(device):
        case = replace(REGRESSION, device=device).using(offload=True, bucket_mb=1e-3)
        engine = case.engine()
        return [engine.train_step(case.batches(step)).loss for step in range(3)]

    expected = losses("cpu")
    for owner, method in waits:
        setattr(getattr(torch.cuda, owner), method, lambda *args: None)
    with contextlib.suppress(simcuda.Race):
        return losses("cuda") == pytest.approx(expected, rel=1e-5)
    return False


@pytest.mark.parametrize(
    "waits",
    [[], [("Event", "synchronize")], [("Stream", "wait_stream"), ("Event", "wait")]],
    ids=["no fault", "the host's waits", "the streams' waits"],
)
def test_offload_fails_once_its_waits_are_taken_out(waits):
    assert run_ranks(1, _trains_without, waits) == [not waits]


@pytest.mark.filterwarnings("error:maingrad runs without")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_inductor_builds_a_block_for_sm_90(packed, simulated, monkeypatch):
    def model():
        return zoo.causal_lm(num_hidden_layers=2, hidden_size=64, intermediate_size=128, head_dim=16)

    monkeypatch.setattr(simulated.settings, "inductor", True)
    torch._dynamo.reset()
    batches, sources = zoo.token_batches(0, lengths=(16,)), simulated.inductor.sources
    if packed:
        batches[0]["position_ids"] = (torch.arange(16) % 7).expand(2, -1)
    sources.clear()
    engines = [
        Case({"precision": "bf16", "compile": on}, model, device="cuda").engine() for on in (True, False)
    ]
    for engine in engines:
        engine.accumulate(batches)

    assert len(sources) == 2, "one graph serves both blocks: its forward and its backward"
    for source in sources:
        assert "async_compile.triton(" in source and "async_compile.cpp" not in source
        assert "cc=90" in source and ("varlen" in source or "flash_attention" in source) >= packed
    exact = plain_gradients(model(), batches)[0]
    compiled, eager = (max(errors(engine.full_gradients(), exact).values()) for engine in engines)
    assert compiled <= 1.5 * eager
