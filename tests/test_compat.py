"""Each private torch name in compat.py still behaves as maingrad relies on, and is used nowhere else."""

import ast
import multiprocessing
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from paths import ROOT
from ranks import run_ranks
from torch import nn, optim
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.attention import varlen
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers.modeling_outputs import CausalLMOutput

from maingrad import compat

COMPAT = Path(compat.__file__)


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def offered():
    """Each name that compat.py offers, and the statement that defines it."""
    for statement in parsed(COMPAT).body:
        if isinstance(statement, ast.FunctionDef) and statement.name[0] != "_":
            yield statement.name, statement
        for node in () if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
            if isinstance(node, ast.alias) and node.asname == node.name:
                yield node.name, statement
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id[0] != "_":
                yield node.id, statement


def private_names(path):
    """The private attributes (not of ``self``), keywords and strings that a file spells."""
    for node in ast.walk(parsed(path)):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                yield from [name] if re.fullmatch(r"_[A-Za-z]\w*", name) else []


def test_every_name_is_tested_here():
    tested = set(re.findall(r"\bcompat\.(\w+)", Path(__file__).read_text(encoding="utf-8")))
    assert {name for name, _ in offered()} - tested == set()


def test_every_name_has_a_docstring_or_a_comment_in_its_paragraph():
    lines = COMPAT.read_text(encoding="utf-8").splitlines()

    def explained(statement):
        if isinstance(statement, ast.FunctionDef):
            return ast.get_docstring(statement)
        return "# " in "\n".join(lines[: statement.end_lineno]).rpartition("\n\n")[2]

    assert [name for name, statement in offered() if not explained(statement)] == []


def test_no_other_file_spells_these_names_or_a_private_name_of_an_optimizer_or_a_group():
    optimizer = optim.AdamW([torch.ones(1)])
    owners = (optimizer, optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu"), nn.Module())
    theirs = {name for owner in (*owners, dist.ProcessGroup, DataLoader([])) for name in dir(owner)}
    theirs |= set(private_names(COMPAT))
    files = set((ROOT / "src" / "maingrad").rglob("*.py")) - {ROOT / "src" / "maingrad" / "compat.py"}
    assert [(path.name, name) for path in files for name in private_names(path) if name in theirs] == []


def test_pytree_looks_into_transformers_outputs():
    output = CausalLMOutput(logits=torch.ones(2))
    leaves, structure = compat.tree_flatten([output, 3])
    assert leaves == compat.tree_leaves([output, 3]) == [output.logits, 3]
    assert compat.tree_unflatten(leaves, structure)[0].logits is output.logits
    assert compat.tree_map(len, output).logits == 2
    assert compat.tree_map_only(int, str, [output, 3])[1] == "3"


def test_legacy_loss_arguments_name_a_reduction():
    pairs = [(None, None), (False, True), (True, False)]
    assert [compat.legacy_get_string(*pair, emit_warning=False) for pair in pairs] == ["mean", "sum", "none"]


def test_a_modules_own_tables_are_live_and_keep_aliases_and_none():
    layer, weight = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(1))
    compat.own_parameters(layer)["weight"] = weight
    assert layer.weight is weight and compat.own_parameters(layer)["bias"] is None
    assert list(compat.own_children(nn.Sequential(layer, layer))) == ["0", "1"]
    layer.register_buffer("late", None, persistent=False)
    assert compat.own_buffers(layer) == {"late": None} and compat.non_persistent_buffers(layer) == {"late"}


def test_state_dict_and_its_load_call_a_method_of_each_module():
    model, save, load = nn.Sequential(nn.Linear(1, 1)), mock.Mock(), mock.Mock()
    vars(model[0]).update({compat.SAVE_METHOD: save, compat.LOAD_METHOD: load})
    assert not model.state_dict() and save.call_args.args[1:] == ("0.", False)
    model.load_state_dict({"0.bias": 3}, assign=True)
    state, prefix, metadata, *_ = load.call_args.args
    assert (state, prefix, metadata["assign_to_params_buffers"]) == ({"0.bias": 3}, "0.", True)


def test_multi_head_attention_resets_its_parameters_privately():
    attention = nn.MultiheadAttention(2, 1)
    attention.in_proj_bias.data.fill_(1)
    getattr(attention, compat.PRIVATE_RESET)()
    assert not attention.in_proj_bias.any()


def test_a_compiled_module_holds_the_original():
    layer = nn.Linear(1, 1)
    assert getattr(torch.compile(layer, backend="eager"), compat.COMPILED_MODULE) is layer


def test_calling_a_module_runs_the_instances_own_call():
    layer = nn.Linear(1, 1)
    vars(layer)[compat.MODULE_CALL] = lambda value: value + 1
    assert layer(1) == 2


def test_the_base_classes_cover_the_variants():
    assert issubclass(nn.SyncBatchNorm, compat.BatchNormBase) and issubclass(nn.LazyConv1d, compat.ConvBase)
    assert issubclass(nn.InstanceNorm1d, compat.NormBase) and issubclass(nn.AlphaDropout, compat.DropoutBase)
    assert not issubclass(nn.InstanceNorm1d, compat.BatchNormBase)


def test_a_tensors_hooks_are_listed():
    weight = nn.Parameter(torch.ones(1))
    assert not compat.gradient_hooks(weight) and not compat.post_accumulate_hooks(weight)
    weight.register_hook(abs), weight.register_post_accumulate_grad_hook(print)
    assert list(compat.gradient_hooks(weight).values()) == [abs]
    assert list(compat.post_accumulate_hooks(weight).values()) == [print]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks_and_the_global_ones_are_listed(kind, monkeypatch):
    # A global backward hook fixes, for good, which of the two kinds the process may use.
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    tables = compat.hook_tables([layer := nn.Linear(1, 1)])
    getattr(layer, f"register_{kind}_hook")(print)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert sum(map(len, tables)) == 2


def test_a_write_through_a_view_raises_the_version():
    whole = torch.zeros(2)
    before = compat.version_of(whole)
    whole[:1].add_(1)
    assert compat.version_of(whole) == before + 1 and compat.is_view(whole[:1]) and not compat.is_view(whole)


def test_a_subclass_is_made_without_its_constructor():
    class Fussy(nn.Parameter):
        def __new__(cls):
            raise AssertionError

    made = compat.make_subclass(Fussy, torch.ones(1), True)
    assert type(made) is Fussy and made.requires_grad and made.is_leaf


def test_a_dispatch_mode_sees_operators_with_their_schemas():
    class Recorder(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            schemas.append(compat.schema_of(operator))
            return operator(*args, **kwargs or {})

    schemas, values = [], torch.ones(1)
    with Recorder():
        values.add_(values)
    (schema,) = schemas
    assert schema.is_mutable and (schema.arguments[2].name, schema.arguments[2].default_value) == ("alpha", 1)


@pytest.fixture
def watched():
    """A tensor subclass's instance, and the functions that it has seen."""
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            with compat.no_subclass_dispatch():
                return function(*args, **kwargs or {})

    return torch.ones(1).as_subclass(Watched), seen


def test_torch_function_can_be_switched_off(watched):
    tensor, seen = watched
    with compat.no_torch_function():
        tensor.neg()
    tensor.abs()
    assert seen == [torch.Tensor.abs]


@pytest.mark.parametrize("name", compat.METADATA_ATTRIBUTES)
def test_a_subclass_sees_a_read_of_metadata_as_the_attributes_getter(watched, name):
    getattr(watched[0], name)
    assert watched[1] == [getattr(torch.Tensor, name).__get__]


def test_moving_a_module_asks_whether_a_shallow_copy_would_do(watched):
    layer = nn.Linear(1, 1)
    layer.bias.__class__ = type("WatchedParameter", (type(watched[0]), nn.Parameter), {})
    layer.to("cpu")
    assert compat.shallow_copy_check in watched[1]


def test_the_stack_of_function_modes_can_be_read_and_set():
    with BaseTorchFunctionMode() as outer, BaseTorchFunctionMode() as inner:
        modes = compat.function_modes()
        compat.set_function_modes([inner])
        without_outer = compat.function_modes()
        compat.set_function_modes(modes)
    assert modes[-2:] == [outer, inner] and without_outer == [inner]


def test_autograd_nodes_are_numbered_in_order():
    weight, first = torch.ones(1, requires_grad=True), compat.next_sequence_number()
    assert [compat.sequence_number((weight * 2).grad_fn) for _ in range(2)] == [first, first + 1]


def test_a_node_leads_back_to_its_function():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.clone())

    node = Copy.apply(torch.ones(1, requires_grad=True)).grad_fn
    assert getattr(node, compat.FUNCTION_OF_NODE) is Copy


def test_a_hook_can_tell_what_backward_will_reach_and_act_after_it():
    weight, events = torch.ones(1, requires_grad=True), []
    reached, unreached = weight * 2, weight * 3

    def hook(_):
        events.append([compat.will_execute(one.grad_fn) for one in (reached, unreached)])
        compat.after_backward(lambda: events.append(weight.grad.item()))

    (loss := reached.sum()).register_hook(hook)
    loss.backward()
    assert events == [[True, False], 2]


def test_backward_is_told_from_autograd_grad_and_from_neither():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.clone())

        @staticmethod
        def backward(context, upstream):
            seen.append((compat.in_backward(), compat.accumulates_gradients()))
            return upstream

    weight, seen = torch.ones((), requires_grad=True), []
    Copy.apply(weight).backward()
    torch.autograd.grad(Copy.apply(weight), weight)
    assert seen == [(True, True), (True, False)] and not compat.in_backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_code_within_a_checkpoint_is_told_from_code_outside(reentrant):
    def double(value):
        seen.append(compat.in_checkpoint())
        return value * 2

    weight, seen = torch.ones(1, requires_grad=True), []
    checkpoint(double, weight, use_reentrant=reentrant)
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu):
        with context():
            double(weight)
    assert seen == [True, False, False, False, False]


def test_foreach_kernels_take_each_tensor():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(4)]
    assert [float(norm) for norm in compat.foreach_norm(tensors)] == [5, 2]
    compat.foreach_zero(tensors)
    assert not torch.cat(tensors).any()


def test_the_fused_adamw_takes_the_step_count_after_this_step():
    settings = {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.5}
    expected, (found, grad, *moments) = torch.ones(1), torch.tensor([[1.0], [3.0], [0.0], [0.0]])
    expected.grad = grad.clone()
    optim.AdamW([expected], betas=(0.8, 0.9), **settings).step()
    tensors = [[one] for one in (found, grad, *moments)]
    settings |= {"beta1": 0.8, "beta2": 0.9, "amsgrad": False, "maximize": False}
    compat.fused_adamw(*tensors, [], [torch.tensor(1.0)], **settings)
    torch.testing.assert_close(found, expected)


@pytest.fixture
def sgd():
    return optim.SGD([nn.Parameter(torch.ones(1))])


@pytest.mark.parametrize("missing", [None, compat.STEP_IS_WRAPPED, compat.HAS_STEPPED])
def test_a_scheduler_warns_unless_it_finds_both_marks(sgd, missing):
    scheduler = optim.lr_scheduler.StepLR(sgd, 1)
    sgd.step = lambda: None
    for owner, mark in ((sgd.step, compat.STEP_IS_WRAPPED), (sgd, compat.HAS_STEPPED)):
        if mark != missing:
            setattr(owner, mark, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert bool(caught) == bool(missing)


def test_composite_schedulers_list_their_parts(sgd):
    parts = [optim.lr_scheduler.StepLR(sgd, 1), optim.lr_scheduler.LinearLR(sgd)]
    for whole in (
        optim.lr_scheduler.SequentialLR(sgd, parts, [1]),
        optim.lr_scheduler.ChainedScheduler(parts),
    ):
        assert list(getattr(whole, compat.INNER_SCHEDULERS)) == parts


def test_a_grad_scaler_leaves_an_overflow_to_a_step_that_handles_it(sgd):
    scaler, seen = torch.amp.GradScaler("cpu"), []
    vars(sgd).update({compat.STEP_HANDLES_SCALING: True, "step": lambda: seen.append(sgd.found_inf.item())})
    scaler.scale(sgd.param_groups[0]["params"][0].sum() * torch.inf).backward()
    scaler.step(sgd)
    assert seen == [1] and scaler.state_dict()[compat.GROWTH_TRACKER] == 0


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_an_optimizers_step_hooks_are_seen(sgd, kind):
    with getattr(sgd, f"register_step_{kind}_hook")(print):
        assert compat.has_step_hooks(sgd)
    assert not compat.has_step_hooks(sgd)


def test_a_cpu_that_lacks_bf16_instructions_is_not_taken_to_have_them(monkeypatch):
    assert compat.cpu_has_bf16() in (True, False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert not compat.cpu_has_bf16()


def test_a_hash_store_needs_no_port_or_file():
    (store := compat.HashStore()).set("key", "value")
    assert store.get("key") == b"value"


def test_the_profiler_is_noticed_and_can_be_kept_from_some_operations():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert compat.profiling()
        with compat.unprofiled():
            torch.ones(1).neg()
        torch.ones(1).abs()
    names = {event.name for event in profile.events()}
    assert "aten::abs" in names and "aten::neg" not in names and not compat.profiling()


def test_backends_are_found_by_name():
    assert callable(compat.lookup_backend("inductor"))
    with pytest.raises(compat.InvalidBackend):
        compat.lookup_backend("no such backend")


def test_a_failure_to_trace_is_a_tracing_error():
    with pytest.raises(compat.TracingError):
        torch.compile(lambda value: torch._dynamo.graph_break(), backend="eager", fullgraph=True)(
            torch.ones(1)
        )


def test_a_backend_can_ask_for_the_frame_to_be_skipped():
    def backend(graph, inputs):
        raise skip("not this one")

    (skip,) = (kind for kind in compat.RETRACE if kind.__name__ == "SkipFrame")
    assert torch.compile(lambda value: value + 1, backend=backend)(torch.ones(1)) == 2


def test_the_compilers_settings_are_patched_and_restored():
    def current():
        return torch._dynamo.config.recompile_limit, torch._functorch.config.activation_memory_budget

    before, budget = current(), {"activation_memory_budget": 0.25}
    with compat.dynamo_settings({"recompile_limit": 77}), compat.autograd_compiler_settings(budget):
        assert current() == (77, 0.25)
    assert current() == before


def test_inductor_has_a_deterministic_mode_and_dynamo_can_refuse_another_graph():
    with compat.inductor_settings({"deterministic": True}):
        assert torch._inductor.config.deterministic
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    with compat.dynamo_settings({"recompile_limit": 1, "fail_on_recompile_limit_hit": True}):
        double(torch.ones(2))
        with pytest.raises(compat.TooManyGraphs):
            double(torch.ones(3))


def test_a_stride_order_is_forced_outside_the_compiler_too():
    values = torch.arange(6.0).view(2, 3)
    forced = compat.force_stride_order(values, (1, 2))
    assert forced.stride() == (1, 2) and torch.equal(forced, values)


def test_varlen_attention_is_one_operator_of_that_name():
    heads, bounds = torch.ones(4, 1, 8, device="meta"), torch.ones(2, dtype=torch.int32, device="meta")
    with torch.no_grad():
        graph = torch.fx.experimental.proxy_tensor.make_fx(
            lambda heads, bounds: varlen.varlen_attn(heads, heads, heads, bounds, bounds, 4, 4)
        )(heads, bounds).graph
    assert any(compat.VARLEN_OPERATOR in str(node.target) for node in graph.nodes)


def numbering_backend(ran):
    """Each graph appends its number to `ran` when it runs."""
    graphs = []

    def backend(graph, inputs):
        number = len(graphs)
        graphs.append(graph)
        return lambda *values: ran.append(number) or graph(*values)

    return backend


def test_code_that_is_never_compiled_alone_is_still_inlined():
    def inner(value):
        return value + 1

    compat.never_compile_alone(inner)
    backend = numbering_backend(ran := [])
    torch.compile(inner, backend=backend)(torch.ones(1))
    assert ran == []
    torch.compile(lambda value: inner(value), backend=backend, fullgraph=True)(torch.ones(1))
    assert ran == [0]


def test_no_torch_function_is_compiled_alone():
    definitions = [
        (path.name, "never_compile_alone" in map(ast.unparse, node.decorator_list))
        for path in COMPAT.parent.rglob("*.py")
        for node in ast.walk(parsed(path))
        if isinstance(node, ast.FunctionDef) and node.name == "__torch_function__"
    ]
    assert definitions and [name for name, marked in definitions if not marked] == []


def test_a_shape_keeps_its_first_graph():
    compiled = torch.compile(lambda value: value * 3, backend=numbering_backend(ran := []))
    with compat.oldest_graph_first():
        for length in (2, 3, 2):  # The second graph is for any length.
            compiled(torch.ones(length))
    assert ran == [0, 1, 0]


def test_a_hidden_worker_has_no_worker_info():
    def info(_):
        before = torch.utils.data.get_worker_info()
        compat.hide_worker()
        return before.id, torch.utils.data.get_worker_info()

    assert list(DataLoader([0], collate_fn=info, num_workers=1, multiprocessing_context="fork")) == [
        (0, None)
    ]


def stop_a_loader():
    batches = iter(DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    workers = multiprocessing.active_children()
    compat.stop_workers(batches)
    return [worker.exitcode for worker in workers]


def dtypes_of_sums(mesh):
    """Of the all-reduce and the reduce-scatter that complete a pending bf16 sum, each before its result's."""

    class Recorder(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "_c10d_functional" and "reduce" in operator.name():
                dtypes.append(args[0].dtype)
            return operator(*args, **kwargs or {})

    pending, dtypes = DTensor.from_local(torch.ones(2, dtype=torch.bfloat16), mesh, [Partial()]), []
    for placement in (Replicate(), Shard(0)):
        with Recorder():
            result = pending.redistribute(mesh, [placement])
        dtypes.append(compat.local_tensor(result).dtype)
    return dtypes


def with_a_process_group():
    """Rank 0 is outside the mesh `other`."""
    both, other, rank = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [1]), dist.get_rank()
    local = torch.full((2,), float(rank))
    sharded = compat.new_dtensor(local, both, (Shard(0),), (4,), (1,))
    seen = {"whole": sharded.full_tensor().tolist(), "same local": compat.local_tensor(sharded) is local}
    gathered = compat.local_tensor(sharded.redistribute(both, [Replicate()], async_op=True))
    seen["awaited"] = type(gathered), gathered.tolist()

    parameter = nn.Parameter(sharded.clone())
    compat.set_dtensor_data(parameter, sharded.double() + 1)
    seen["new data"] = parameter.dtype, parameter.full_tensor().tolist()

    handles = [compat.sum_partials_in_fp32() for _ in range(2)]
    del handles[0]
    seen["patched sums"] = dtypes_of_sums(both)
    handles.clear()
    seen["stock sums"] = dtypes_of_sums(both)

    absent = DTensor.from_local(torch.ones(2), other, [Replicate()]).requires_grad_()
    with compat.faking_absent_tensors():
        seen["faked"] = type(compat.local_tensor(FakeTensorMode().from_tensor(absent * 2)))
    if rank == 0:
        with mock.patch.object(DeviceMesh, "device_type", "meta", create=True):
            handle = compat.keep_absent_results_on_device()
            seen["absent results"] = [compat.local_tensor(absent.detach() * 2).device.type]
            del handle
            seen["absent results"].append(compat.local_tensor(absent.detach() * 2).device.type)
        seen["workers"] = stop_a_loader()

    compat.default_store().set(f"from {rank}", "hello")
    return seen | {"store": compat.default_store().get(f"from {1 - rank}")}


@pytest.fixture(scope="module")
def rank_0():
    return run_ranks(2, with_a_process_group)[0]


one_spawn = pytest.mark.xdist_group("compat")


@one_spawn
def test_a_dtensor_is_made_of_its_local_tensor_without_a_copy(rank_0):
    assert rank_0["whole"] == [0, 0, 1, 1] and rank_0["same local"]


@one_spawn
def test_the_local_tensor_of_a_collective_is_awaited(rank_0):
    assert rank_0["awaited"] == (torch.Tensor, [0, 0, 1, 1])


@one_spawn
def test_a_dtensor_parameter_takes_new_data(rank_0):
    assert rank_0["new data"] == (torch.float64, [1, 1, 2, 2])


@one_spawn
def test_pending_sums_are_made_in_fp32_until_the_patch_is_undone(rank_0):
    assert rank_0["patched sums"] == [torch.float32, torch.bfloat16] * 2
    assert rank_0["stock sums"] == [torch.bfloat16] * 4


@one_spawn
def test_a_tensor_outside_its_mesh_can_be_faked(rank_0):
    assert rank_0["faked"] is FakeTensor


@one_spawn
def test_results_outside_a_mesh_are_on_its_device_until_the_patch_is_undone(rank_0):
    assert rank_0["absent results"] == ["meta", "cpu"]


@one_spawn
def test_the_ranks_share_the_default_store(rank_0):
    assert rank_0["store"] == b"hello"


@one_spawn
def test_a_loaders_workers_are_shut_down_before_it_is_exhausted(rank_0):
    assert rank_0["workers"] == [0]


def test_a_tensor_of_any_length_is_compiled_once():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 5):
        compat.expect_any_length(rows := torch.ones(length))
        doubled(rows)
    assert len(graphs) == 1
