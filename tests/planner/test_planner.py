"""The plan's state and traffic are what real ranks measure, and its search finds what fits."""

import gc
import json
import re
import shlex
from collections import Counter
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import families
import pytest
import torch
import torch.distributed as dist
import zoo
from ranks import run_ranks
from runs import metrics, tiny_run
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, Qwen3MoeConfig

from maingrad import Engine, Strategy, empty_weights
from maingrad.cli import main
from maingrad.comm.group import Group
from maingrad.comm.p2p import PointToPoint
from maingrad.optim.groups import as_list, memberships
from maingrad.plan.schedule import Pipe, idle_fraction, timeline
from maingrad.planner.estimate import Estimator, Workload, payloads
from maingrad.planner.hardware import GIB, Hardware
from maingrad.planner.memory import block_activations, state_memory
from maingrad.planner.search import Search
from maingrad.planner.traffic import all_flows
from maingrad.state.offload import host_zeros
from maingrad.transforms import offload
from maingrad.transforms.precision import Precision

CPU = torch.device("cpu")
ROWS, LENGTH = 2, 10
NOTE_BYTES = 4096


def estimator_for(model, optimizer, strategy, workload, **hardware):
    groups = memberships(as_list(optimizer), dict(model.named_parameters()))
    return Estimator(model, groups, Precision.of(strategy, CPU), workload, Hardware(**hardware))


def planned(model, optimizer, strategy, world, rank, micro_batches):
    replicas = world // (strategy.tp * strategy.cp * strategy.pp)
    workload = Workload(world, LENGTH, ROWS * micro_batches * replicas)
    estimator = estimator_for(model, optimizer, strategy, workload)
    run = estimator.run(strategy, ROWS)
    place = run.mesh.place(rank)
    stage = estimator.stages(strategy, run, place.tp, place.dp * run.mesh.cp + place.cp)[place.pp]
    memory, traffic = state_memory(stage), payloads(all_flows(stage, run))
    return (memory.weights, memory.gradients, memory.optimizer, memory.host), traffic


def held(engine, optimizer):
    """The bytes of the storages that exist between steps, each counted once."""
    buckets, seen = engine._store.buckets, set()

    def size(tensors):
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        fresh = sum(count for address, count in storages.items() if address not in seen)
        seen.update(storages)
        return fresh

    weights = size(tensor for bucket in buckets for tensor in (bucket.weight, bucket.weight_shard))
    gradients = size(
        t for bucket in buckets for t in (bucket.grad_shard, getattr(bucket, "_folded", bucket.grad_shard))
    )
    moments = [value for state in optimizer.state.values() for key, value in state.items() if key != "step"]
    masters = [bucket.masters.held for bucket in buckets if bucket.trainable]
    masters = [part for one in masters for part in ([one] if torch.is_tensor(one) else vars(one).values())]
    state = size([*masters, *moments])
    if engine.strategy.offload_weights:
        away = sum(bucket.weight_shard.nbytes for bucket in buckets if bucket.layout.transient)
        return weights - away, gradients, 0, state + away
    return (weights, gradients, 0, state) if engine.strategy.offload else (weights, gradients, state, 0)


def llama(tied, heads=4):
    model = zoo.causal_lm(tie_word_embeddings=tied, num_hidden_layers=4, num_attention_heads=heads)
    model.model.layers[1].mlp.up_proj.requires_grad_(False)
    return model


def mixture(family, chosen=3, experts=4):
    """With 3 of 4 experts, every token goes to both ranks of an ep of 2, whatever the router says."""
    sizes = {"num_experts_per_tok": chosen, "num_hidden_layers": 2}
    if family == "deepseek_v3":  # a dense block, and one with a shared expert
        return families.build(family, **sizes, n_group=1)
    return families.build(family, **sizes, num_experts=experts)


def plan_and_measure(cases):
    found = []
    for kind, settings, *sizes in cases:
        model = (mixture if isinstance(kind, str) else llama)(kind, *sizes)
        optimizer, strategy = (
            zoo.adamw(model),
            Strategy(**{"precision": "bf16", "bucket_mb": 0.02} | settings),
        )
        plan = planned(model, optimizer, strategy, dist.get_world_size(), dist.get_rank(), 3)
        engine = Engine(model, optimizer, strategy, device="cpu")
        before = Counter(engine._world.traffic.payload)
        with patch.object(PointToPoint, "send", autospec=True, side_effect=PointToPoint.send) as messages:
            engine.train_step(zoo.token_batches(0, lengths=(LENGTH,) * 3, rows=ROWS))
        traffic = engine._world.traffic.payload - before
        # The plan leaves out what the hosts tell each other. A message is a note, and tensors.
        traffic["send"] -= messages.call_count * NOTE_BYTES
        del traffic["agreement"]
        engine._store.weights.await_all()
        found.append((plan, (held(engine, optimizer), dict(+traffic))))
    return found


LAYOUTS = [(zero % 2 == 0, {"zero": zero}) for zero in range(4)]
LAYOUTS += [
    (True, {"zero": 3, "zero_group": 2, "recompute": 0.5, "precision": "fp32"}),
    (False, {"zero": 3, "offload": True, "offload_weights": True}),
    (False, {"zero": 1, "compact_masters": True, "keep_fp32": ["*Norm"]}),
    (True, {"zero": 1, "tp": 2, "offload": True, "recompute": True}),
    (False, {"tp": 4, "sequence_parallel": True, "recompute": 0.5}),
    (False, {"zero": 2, "cp": 4, "recompute": True}),
    (False, {"cp": 4, "recompute": 0.5}, 2),  # two heads, so the keys are gathered
    (True, {"zero": 1, "tp": 2, "cp": 2, "sequence_parallel": True, "amp_level": "O1"}),
    (True, {"zero": 2, "pp": 2, "pp_schedule": "zero_bubble"}),
    (True, {"zero": 3, "pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2}),
    (False, {"tp": 2, "pp": 2, "sequence_parallel": True}),
    (False, {"tp": 2, "cp": 2, "sequence_parallel": True, "recompute_modules": ["*.mlp", "*.1.self_attn"]}),
]
LAYOUTS += [("qwen3_moe", {"ep": 2, "zero": zero}) for zero in range(4)]
LAYOUTS += [
    ("qwen3_moe", {"ep": 4, "zero": 3, "recompute": True}, 4),
    ("qwen3_moe", {"ep": 2, "zero": 3, "zero_group": 2, "offload": True, "offload_weights": True}),
    ("qwen3_moe", {"tp": 2, "recompute": 0.5}),
    ("qwen3_moe", {"ep": 2, "tp": 2, "recompute_modules": ["*.mlp"]}),
    ("qwen3_moe", {"ep": 2, "tp": 2, "sequence_parallel": True, "zero": 1, "recompute": 0.5}),
    ("qwen3_moe", {"ep": 2, "cp": 2, "zero": 2, "amp_level": "O1"}),
    ("qwen3_moe", {"ep": 2, "pp": 2, "zero": 1, "precision": "fp32"}),
    ("deepseek_v3", {"ep": 2, "zero": 3}),
]
LAYOUTS += [
    (kind, settings | {"reproducible": True})
    for kind, settings in [
        *((True, {"zero": zero}) for zero in range(4)),
        (False, {"zero": 3, "zero_group": 2}),
        (False, {"zero": 1, "tp": 2, "sequence_parallel": True}),
        (True, {"zero": 2, "pp": 2, "pp_schedule": "zero_bubble"}),
        (True, {"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2}),
        ("qwen3_moe", {"ep": 2, "zero": 2}),
    ]
]
ROUTED = [("qwen3_moe", {"ep": 4}, 4, 32), ("qwen3_moe", {"ep": 2}, 1, 4)]


@pytest.fixture(scope="module")
def four_ranks():
    return run_ranks(4, plan_and_measure, LAYOUTS + ROUTED, timeout=600)


@pytest.mark.xdist_group("planned state")
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
@pytest.mark.slow
def test_state_and_traffic_equal_what_each_of_four_ranks_measures(four_ranks, case):
    plans, measured = zip(*(found[LAYOUTS.index(case)] for found in four_ranks), strict=True)
    assert plans == measured


@pytest.mark.xdist_group("planned state")
@pytest.mark.parametrize("case", ROUTED, ids=str)
def test_where_the_router_decides_the_all_to_all_is_within_5_percent_of_the_ranks_mean(four_ranks, case):
    plans, measured = zip(*(found[len(LAYOUTS) + ROUTED.index(case)] for found in four_ranks), strict=True)
    sizes = [traffic["all_to_all"] for _, traffic in measured]
    assert len(set(sizes)) > 1 and plans[0][1]["all_to_all"] == pytest.approx(sum(sizes) / 4, rel=0.05)


def one_rank_of_1024():
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=517, world_size=1024)
    with empty_weights():
        model = zoo.causal_lm(hidden_size=256, intermediate_size=1024, vocab_size=5003, num_hidden_layers=4)
    optimizer, strategy = zoo.adamw(model), Strategy(precision="bf16", zero=3, zero_group=16, tp=4, pp=2)
    state, _ = planned(model, optimizer, strategy, 1024, 517, 1)
    with patch.object(Group, "exchange", lambda group, value: [value] * group.size):
        return state, held(Engine(model, optimizer, strategy, device="cpu"), optimizer)


def test_state_of_one_rank_of_a_large_job_on_the_fake_group():
    ((state, measured),) = run_ranks(1, one_rank_of_1024, timeout=600)
    assert state == measured and min(state[:3]) > 0


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt_neox", "mixtral", "qwen3_moe"])
def test_a_blocks_activations_are_within_a_tenth_of_what_autograd_keeps(family):
    sizes = {"num_experts": 32, "moe_intermediate_size": 48} if family == "qwen3_moe" else {}
    model = zoo.causal_lm(family, hidden_size=128, intermediate_size=448, num_hidden_layers=2, **sizes)
    optimizer, strategy = zoo.adamw(model), Strategy(precision="fp32")
    estimate = block_activations(
        estimator_for(model, optimizer, strategy, Workload(1, 64, 2)).run(strategy, 2)
    )
    engine, kept = Engine(model, optimizer, strategy, device="cpu"), {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    block = model.base_model.layers[1]
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__())
    engine.accumulate(zoo.token_batches(0, lengths=(64,)))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    assert estimate == pytest.approx(sum(kept.values()), rel=0.1)


def peak_of(profile):
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def planned_and_measured_peaks(cases):
    found, ids = [], torch.zeros(1, 128, dtype=torch.long)
    for settings in cases:
        strategy = Strategy(precision="fp32", pp=2, **settings)
        with torch.profiler.profile(profile_memory=True) as profile:
            with empty_weights():
                model = zoo.causal_lm(hidden_size=64, intermediate_size=224, num_hidden_layers=6)
            optimizer = zoo.adamw(model)
            estimator = estimator_for(model, optimizer, strategy, Workload(2, 128, 3))
            planned = estimator.estimate(strategy, 1).memory.total
            engine = Engine(model, optimizer, strategy, device="cpu")
            engine.train_step([{"input_ids": ids, "labels": ids}] * 3)
        found.append((planned, peak_of(profile)))
        del model, optimizer, estimator, engine
        gc.collect()  # or the next profile would count this engine's memory as freed
    return found


SCHEDULES = [{"pp_schedule": "1f1b"}, {"pp_schedule": "zero_bubble", "recompute": True}]


@pytest.fixture(scope="module")
def peaks():
    return run_ranks(2, planned_and_measured_peaks, SCHEDULES, timeout=600)


@pytest.mark.xdist_group("planned peaks")
@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_a_pipelines_peak_is_within_a_tenth_of_what_the_fuller_of_two_cpu_ranks_allocates(peaks, case):
    first, second = (found[SCHEDULES.index(case)] for found in peaks)
    assert first[0] == pytest.approx(max(first[1], second[1]), rel=0.1)


def measured_activations(settings, family="llama", **sizes):
    """The plan, and the most bytes that a second step allocates, and those of the first's host pages."""
    model = zoo.causal_lm(family, hidden_size=64, intermediate_size=224, num_hidden_layers=8, **sizes)
    optimizer, strategy = zoo.adamw(model), Strategy(precision="fp32", **settings)
    memory = estimator_for(model, optimizer, strategy, Workload(1, 256, 1)).estimate(strategy, 1).memory
    batches = zoo.token_batches(0, lengths=(256,), rows=1)
    with patch.object(offload, "PAGE", 4096), patch.object(offload, "host_zeros", wraps=host_zeros) as pin:
        engine = Engine(model, optimizer, strategy, device="cpu")
        engine.train_step(batches)
        gc.collect()
        with torch.profiler.profile(profile_memory=True) as profile:
            engine.train_step(batches)
    return memory, peak_of(profile), pin.call_count * 4096


SAVINGS = [{"recompute_modules": ["*.mlp"]}, {"recompute_modules": ["*Attention"]}]
SAVINGS += [{"offload_activations": True, "recompute": share} for share in (False, 0.5, True)]


@pytest.mark.parametrize("settings", SAVINGS, ids=str)
def test_the_activations_peak_and_host_bytes_are_within_a_tenth_of_what_a_step_allocates(settings):
    memory, peak, host = measured_activations(settings)
    assert (memory.activations + memory.buffers, memory.host) == pytest.approx((peak, host), rel=0.1)


@pytest.mark.parametrize("settings", [{}, {"recompute_modules": ["*.mlp"]}, {"recompute": True}], ids=str)
def test_a_mixtures_peak_is_within_a_tenth_of_what_a_step_allocates(settings):
    memory, peak, _ = measured_activations(settings, "qwen3_moe", num_experts=16, moe_intermediate_size=24)
    assert memory.activations + memory.buffers == pytest.approx(peak, rel=0.1)


@pytest.fixture
def plan(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**sizes, num_hidden_layers=8, max_position_embeddings=2048).save_pretrained(
        tmp_path / "config"
    )

    def run(flags, status=0):
        assert main(["plan", "--model", str(tmp_path / "config"), *flags.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out

    return run


def test_layouts_fit_are_sorted_and_keep_what_was_given(plan):
    found = plan("--world_size 16 --memory_gb 16 --json --precision fp16 --cp 1")
    layouts = found["layouts"]
    assert len(layouts) == 10 and (found["max_length"], found["global_batch_size"]) == (1024, 128)
    for at, one in enumerate(layouts):
        fastest = min(layouts[at:], key=lambda other: other["step_seconds"])
        nearly = one["step_seconds"] <= 1.05 * fastest["step_seconds"]
        assert one is fastest or (nearly and one["sent_bytes"] < fastest["sent_bytes"] / 2)
    for one in layouts:
        strategy, memory = Strategy(**one["strategy"]), one["memory_bytes"]
        assert memory.pop("total") == sum(memory.values()) - memory["host"] < 16 * GIB
        # 18 bytes for each parameter must lie somewhere.
        assert 16 * sum(memory.values()) > 18 * found["parameters"]
        assert one["idle_fraction"] == idle_fraction(timeline(Pipe.of(strategy), one["micro_batches"]))
        assert (strategy.precision, strategy.cp, one["dp"] * strategy.tp * strategy.pp) == ("fp16", 1, 16)

    # Pasted back, a layout's flags give that layout.
    pasted = plan(f"--world_size 16 --memory_gb 16 --json {layouts[0]['flags']}")["layouts"][0]
    assert (pasted["flags"], pasted["step_seconds"]) == (layouts[0]["flags"], layouts[0]["step_seconds"])


def best(plan, flags):
    return plan(f"--json --top 1 {flags}")["layouts"][0]


def test_a_reproducible_plan_communicates_in_every_pass(plan):
    flags = f"--world_size 8 --zero 1 --global_batch_size 64 --per_device_train_batch_size 1 {PLAIN}"
    plain, kept = (plan(flags + more)["layouts"][0] for more in ("", " --reproducible"))
    # For each weight, 2 bytes are gathered, and 4 reduced: once, or for each of 8 micro-batches.
    assert kept["sent_bytes"] / plain["sent_bytes"] == pytest.approx((2 + 4 * 8) / (2 + 4), rel=0.01)


def test_less_memory_gives_a_slower_layout_with_offload(plan):
    roomy, tight = best(plan, "--memory_gb 80"), best(plan, "--memory_gb 24")
    assert not roomy["strategy"]["offload"] and not roomy["strategy"]["recompute"]
    assert tight["strategy"]["offload"] and tight["step_seconds"] > roomy["step_seconds"]


def test_a_long_context_is_offloaded_only_where_no_recomputation_fits(plan, tmp_path):
    LlamaConfig(num_hidden_layers=32, max_position_embeddings=2**17).save_pretrained(tmp_path / "config")
    flags = "--world_size 8 --zero 3 --tp 1 --cp 1 --pp 1 --no_offload --max_length 65536 --host_memory_gb 32"
    found = [best(plan, f"{flags} --memory_gb {size}") for size in (200, 70, 44)]
    assert [re.findall(r"--(recompute\w*|offload\w*)", one["flags"]) for one in found] == [
        ["recompute_modules"],
        ["recompute"],
        ["recompute", "offload_activations"],
    ]
    assert "--recompute_modules '*.mlp'" in found[0]["flags"]
    assert found[2]["memory_bytes"]["host"] == 31 * 65536 * 4096 * 2  # the inputs of all blocks but the last


def test_at_a_short_context_some_whole_blocks_are_recomputed_rather_than_every_mlp(plan):
    flags = "--no_offload --per_device_train_batch_size 16 --global_batch_size 16 --memory_gb 65"
    assert "--recompute 0.5" in best(plan, flags)["flags"]


def test_offloaded_activations_cost_time_where_the_host_link_is_slower_than_compute(plan):
    flags = "--offload_activations --no_recompute --recompute_modules *.act_fn --zero 0 --no_offload"
    slow, slower = (best(plan, f"{flags} --host_link_gb_per_s {speed}") for speed in (2, 1))
    sent = slow["memory_bytes"]["host"] * 8 / 7 * slow["micro_batches"]  # of 8 blocks, the last stays
    assert slower["step_seconds"] - slow["step_seconds"] == pytest.approx(2 * sent / 2e9, rel=0.1)


def test_a_slower_network_gives_a_pipeline(plan):
    nodes = "--world_size 4 --ranks_per_node 1 --global_batch_size 64 --network_gb_per_s"
    assert best(plan, f"{nodes} 400")["strategy"]["pp"] == 1 < best(plan, f"{nodes} 0.5")["strategy"]["pp"]


@pytest.fixture
def plan_qwen(plan, tmp_path):
    """Plans for Qwen3-30B-A3B with this many blocks, and samples of 4,096 tokens."""

    def run(blocks, flags, status=0):
        Qwen3MoeConfig(num_hidden_layers=blocks, head_dim=128).save_pretrained(tmp_path / "config")
        return plan(f"--max_length 4096 {flags}", status)

    return run


PLAIN = "--tp 1 --cp 1 --pp 1 --no_offload --no_offload_activations --memory_gb 999 --json --top 1"


def test_the_published_run_of_qwen3_30b_on_8_h100s_is_priced_within_2_percent(plan_qwen):
    flags = (
        "--world_size 8 --ep 8 --zero 3 --recompute --global_batch_size 512 --per_device_train_batch_size 4"
    )
    found = plan_qwen(48, f"{PLAIN} {flags}")
    assert found["parameters"] == 30_532_122_624
    assert 512 * 4096 / 8 / found["layouts"][0]["step_seconds"] == pytest.approx(12_040, rel=0.02)


def test_small_micro_batches_cost_more_time_for_each_token_of_an_expert_than_of_a_dense_model(
    plan, plan_qwen
):
    def loss_of_speed(run):
        flags = f"{PLAIN} --max_length 512 --global_batch_size 32 --per_device_train_batch_size"
        small, large = (run(f"{flags} {rows}")["layouts"][0]["step_seconds"] for rows in (1, 32))
        return small / large

    assert 1 < 2 * loss_of_speed(plan) < loss_of_speed(partial(plan_qwen, 8))


def test_an_all_to_all_takes_the_network_only_for_the_ranks_in_other_nodes(plan_qwen):
    def cost_of_a_slower_network(ep):
        flags = f"{PLAIN} --world_size 16 --ep {ep} --zero 0 --global_batch_size 1024"
        fast, slow = (plan_qwen(2, f"{flags} --network_gb_per_s {speed}")["layouts"][0] for speed in (40, 20))
        return slow["step_seconds"] - fast["step_seconds"], slow["payload_bytes"]["all_to_all"]

    across, payload = cost_of_a_slower_network(16)
    assert across == pytest.approx(payload / 2 * (1 / 20e9 - 1 / 40e9), rel=0.1)
    assert cost_of_a_slower_network(2)[0] < across / 4


def test_the_search_splits_the_experts_within_a_node(plan_qwen):
    flags = "--world_size 8 --ranks_per_node 4 --tp 1 --cp 1 --pp 1 --zero 1 --memory_gb 24 --json --top 1"
    assert plan_qwen(4, flags)["layouts"][0]["strategy"]["ep"] == 4


@pytest.mark.parametrize(("samples", "stages"), [(1024, 2), (64, 1)], ids=["a tie", "a clear gain"])
def test_much_less_traffic_goes_before_a_gain_of_a_few_percent_but_no_more(plan, samples, stages):
    flags = f"--world_size 2 --tp 1 --zero 2 --global_batch_size {samples} --per_device_train_batch_size 16"
    sharded, pipelined = (best(plan, f"{flags} --pp {size}") for size in (1, 2))
    assert sharded["step_seconds"] < pipelined["step_seconds"]
    assert sharded["sent_bytes"] > 10 * pipelined["sent_bytes"]
    assert best(plan, flags)["strategy"]["pp"] == stages


@pytest.mark.parametrize(
    ("flags", "axis", "reason"),
    [
        ("--world_size 2", "ep", "the model has no stacked experts"),
        ("--world_size 2", "cp", "leaves each 1,024 tokens"),
        ("--world_size 3", "tp", "which has 32 heads"),
        ("--world_size 2 --ranks_per_node 1", "tp", "--ranks_per_node"),
        ("--world_size 2", "tp", "x the first one's time, and sends"),
        ("--world_size 2 --max_length 2048 --zero 0 --no_offload --memory_gb 30", "cp", "fits in memory"),
    ],
)
def test_the_plan_says_why_an_axis_is_absent(plan, flags, axis, reason):
    assert reason in re.search(rf"^No {axis}: (.*)", plan(f"--top 1 {flags}"), re.M)[1]


def test_an_axis_that_is_listed_or_given_is_not_called_absent(plan):
    found = plan("--world_size 2 --cp 1 --json")
    assert found["absent"].keys() == {"ep"}


def test_an_ep_that_does_not_divide_the_experts_is_refused(plan_qwen):
    assert "ep=3 does not divide the 128 experts" in plan_qwen(2, "--world_size 3 --ep 3", 2)


def test_the_table_ends_with_the_flags_to_paste(plan):
    assert re.search(r"^1  .*--global_batch_size 8 --max_length 1024$", plan("--top 1"), re.M)


def test_the_flags_to_paste_have_the_adapters_that_the_figures_assume(plan):
    adapters = "--lora_rank 4 --lora_target_modules q_proj v_proj"
    assert adapters in plan(f"--json --top 1 {adapters}")["layouts"][0]["flags"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory_gb 1", "no layout fits on 1 rank(s) with 0.92 GiB to use on each. The smallest, --"),
        ("--world_size 6 --tp 3", "which has 32 heads"),
        ("--world_size 6 --pp 4", "needs a multiple of 4"),
        ("--world_size 2 --ep 2", "ep=2 finds no experts"),
        ("--world_size 2 --ep 4", "ep=4 does not divide"),
        ("--world_size 4 --pp 0", "pp must be a whole number"),
        ("--world_size 2 --zero 0 --zero_group 2", "would have no effect"),
        ("--world_size 4 --zero_group 3", "zero_group=3 does not divide"),
        ("--world_size 3 --keep_whole nothing", "no module matches"),
        ("--world_size 0", "at least 1"),
        ("--memory_gb nan", "memory_gb must be a positive number"),
        ("--max_length 4096", "context of 2048"),
    ],
)
def test_an_impossible_plan_is_refused_with_its_cause(plan, flags, message):
    assert message in plan(flags, 2)


def test_the_search_finds_the_best_of_all_its_candidates():
    with empty_weights():
        model = zoo.causal_lm(hidden_size=1024, intermediate_size=4096, vocab_size=32000, num_hidden_layers=4)
    strategy, workload = Strategy(precision="bf16"), Workload(2, 256, 4)
    estimator = estimator_for(model, zoo.adamw(model), strategy, workload, memory_gb=1.6, host_memory_gb=1e-6)
    options = [{"zero": zero} for zero in range(4)] + [
        {"tp": 2, "sequence_parallel": on} for on in (False, True)
    ]
    options += [{"pp": 2, "pp_schedule": name} for name in ("1f1b", "zero_bubble")]
    every = [
        estimator.estimate(Strategy(**option, recompute=again), rows)
        for option in options
        for again in (False, True)
        for rows in (1, 2, 4)
    ]
    fitting = [one.seconds for one in every if one.memory.total <= estimator.hardware.usable]
    assert 0 < len(fitting) < len(every)
    assert Search(estimator, {}).best(1)[0].seconds <= min(fitting)


def train_flags(given):
    flags = ["--model", given.model_name_or_path, "--data", given.data[0], "--output_dir", given.output_dir]
    return [
        "train",
        *flags,
        "--data_cache_dir",
        given.data_cache_dir,
        "--device",
        "cpu",
        "--peak_tflops",
        "1",
    ]


def train_on_auto(given):
    with patch("maingrad.comm.world.leave"), patch("maingrad.cli.train.OutputFolder"):
        return main([*train_flags(given), "--layout", "auto", "--precision", "fp32", "--max_steps", "2"])


def test_train_with_layout_auto_takes_the_plans_first_choice_and_keeps_the_step(tmp_path, capfd):
    given = tiny_run(tmp_path)
    assert run_ranks(2, train_on_auto, given, timeout=600) == [0, 0]
    options = json.loads((tmp_path / "out" / "run.json").read_text())["options"]
    flags = "--device cpu --precision fp32 --world_size 2 --ranks_per_node 1 --global_batch_size 2 --json"
    capfd.readouterr()
    assert main(["plan", "--model", given.model_name_or_path, *flags.split()]) == 0
    first = json.loads(capfd.readouterr().out)["layouts"][0]
    assert first["strategy"].items() <= options.items() and options["global_batch_size"] == 2
    assert [record["step"] for record in metrics(given.output_dir)] == [1, 2]


def test_an_out_of_memory_error_ends_with_flags_that_train(tmp_path, capsys):
    flags = [*train_flags(tiny_run(tmp_path)), "--max_steps", "1", "--per_device_train_batch_size", "4"]
    flags += ["--gradient_accumulation_steps", "1", "--precision", "fp32"]
    too_much = partial(torch.empty, 2**60, dtype=torch.uint8)
    with patch.object(Engine, "train_step", lambda *_: too_much()):
        assert main(flags) == 2
    message = capsys.readouterr().err
    assert "rank 0 ran out of memory" in message and "The nearest that fits" in message
    advice = shlex.split(message.rpartition(" with ")[2])
    assert advice[0] in ("--recompute", "--per_device_train_batch_size")
    flags = flags[:-4] if "without --gradient_accumulation_steps" in message else flags
    assert main([*flags, *advice, "--output_dir", str(tmp_path / "again")]) == 0

    with patch.object(Engine, "train_step", side_effect=RuntimeError("other")), pytest.raises(RuntimeError):
        main([*flags, "--output_dir", str(tmp_path / "third")])


def test_after_layout_auto_the_advice_is_a_whole_layout_that_is_not_searched_again(tmp_path, capsys):
    flags = [*train_flags(tiny_run(tmp_path)), "--max_steps", "1", "--precision", "fp32"]
    auto = ["--layout", "auto", "--gradient_accumulation_steps", "4"]
    with patch.object(Engine, "train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8)):
        assert main([*flags, *auto]) == 2
    start, _, advice = capsys.readouterr().err.rpartition(" with ")
    assert start.endswith("run again, without --layout and --gradient_accumulation_steps,")
    assert re.search(r"--per_device_train_batch_size \d .*--global_batch_size 4$", advice.strip())
    assert main([*flags, *shlex.split(advice), "--output_dir", str(tmp_path / "again")]) == 0
