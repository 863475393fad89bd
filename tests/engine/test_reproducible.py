"""``reproducible=True``: every layout has the bits of the smallest one with the same tp, cp and ep.

Each seed is one draw. ``MAINGRAD_SEEDS=0:300 pytest tests/engine/test_reproducible.py -k draw`` runs a range.
That those bits are also right is for test_random_layouts.py, which draws the option too.
"""

import math
import os
import random
import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from unittest.mock import patch

import composition
import families
import pytest
import torch
import zoo
from draws import make_ragged
from ranks import close_groups, run_ranks
from runs import metrics, tiny_run, train
from splitting import FAMILIES, with_lora
from torch import nn

import maingrad
from maingrad import Engine, MaingradError, Strategy
from maingrad.comm.group import Group
from maingrad.kernels.exact import limbs_of_squares, limbs_of_sum, value_of
from maingrad.state.whole import weights_hash
from maingrad.verification.bits import state_digests

SEEDS = range(*map(int, os.environ.get("MAINGRAD_SEEDS", "0:2").split(":")))
KEPT = """precision amp_level keep_fp32 tp sequence_parallel tp_plan cp ep blocks reproducible
    compile initial_loss_scale loss_scale_growth_interval"""
"""What the reference shares with a run. All else is layout."""
LENGTHS = [(9, 5, 12, 7, 3, 11, 6, 10), (8, 13), (6, 9, 4, 7, 12)]

llama = partial(zoo.causal_lm, attention_dropout=0.1, num_hidden_layers=4)
tied = partial(llama, tie_word_embeddings=True)
gpt2 = partial(zoo.causal_lm, "gpt2", resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1, num_hidden_layers=4)
mixtral = partial(llama, "mixtral", router_jitter_noise=0.0)


def tokens(step):
    return zoo.token_batches(step, LENGTHS[step])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


@dataclass(frozen=True)
class Run:
    strategy: dict = field(default_factory=dict)
    model: object = tied
    optimizer: object = zoo.adamw
    options: dict = field(default_factory=dict)
    batches: object = tokens
    steps: range = range(3)
    own_loop: bool = False
    calls: int = 1
    """Of `accumulate`, in step 1."""

    def smallest(self):
        kept = {key: value for key, value in self.strategy.items() if key in KEPT.split()}
        world = kept.get("tp", 1) * math.lcm(kept.get("cp", 1), kept.get("ep", 1))
        return world, replace(self, strategy=kept)


def trace(run, load=None, save=None):
    """Every figure of a run, with its weights as bytes and its optimizer's state as digests."""
    model = run.model()
    strategy = Strategy(**{"reproducible": True} | run.strategy)
    engine = Engine(
        model, run.optimizer(model), strategy, **{"max_grad_norm": 0.5, "device": "cpu"} | run.options
    )
    if load:
        engine.load(load)
    found = {}
    for step in run.steps:
        batches = run.batches(step)[engine.dp_rank :: engine.dp_size]
        if run.own_loop:
            for inputs, labels in batches:
                engine.backward(*zoo.squared_error(model(inputs), labels))
            result = engine.step()
        elif step == 1:
            for call in range(run.calls):
                engine.accumulate(run.batches(step)[call :: run.calls][engine.dp_rank :: engine.dp_size])
            found |= {f"gradient of {k}": _bytes(v) for k, v in engine.full_gradients().items()}
            result = engine.step()
        else:
            result = engine.train_step(batches)
        found[f"step {step}"] = repr(result), engine.loss_scale
    if save:
        engine.save(save)
    found["evaluation"] = engine.evaluate(run.batches(0)[engine.dp_rank :: engine.dp_size])
    found |= {f"values of {name}": _bytes(value) for name, value in engine.full_parameters().items()}
    found |= {name: _bytes(value) for name, value in model.named_buffers() if "e_score" in name}
    return found | {"hash": weights_hash(engine._store), **state_digests(engine)}


def _bytes(tensor):
    return tensor.float().cpu().numpy().tobytes()


def trace_all(runs, **folders):
    found = []
    for run in runs:
        try:
            found.append(trace(run, **folders))
        except Exception as error:
            raise AssertionError(f"in {run}") from error
        close_groups()
    return found


def traces(world, runs, **folders):
    """One for each run, on which all ranks agree."""
    ranks = (
        run_ranks(world, trace_all, runs, timeout=900, **folders)
        if world > 1
        else [trace_all(runs, **folders)]
    )
    assert all(found == ranks[0] for found in ranks)
    return ranks[0]


def differences(found, expected):
    return [name for name in found | expected if found.get(name) != expected.get(name)]


def assert_same_bits(world, *runs):
    references = defaultdict(list)
    for size, run in (run.smallest() for run in runs):
        references[size] += [run] * (run not in references[size])
    expected = {size: traces(size, some) for size, some in references.items()}
    faults = []
    for run, found in zip(runs, traces(world, runs), strict=True):
        size, reference = run.smallest()
        assert any("skipped=False" in found[f"step {step}"][0] for step in run.steps), run
        if odd := differences(found, expected[size][references[size].index(reference)]):
            faults.append(f"{run} on {world}: {len(odd)} differ, as {odd[:4]}")
    assert not faults, "\n".join(faults)


BF16, FP16, FP32 = ({"precision": name} for name in ("bf16", "fp16", "fp32"))
ZERO_BUBBLE = {"pp_schedule": "zero_bubble"}
slow = pytest.mark.slow


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.convolution = nn.Dropout(0.1), nn.Conv1d(16, 16, 3, padding=1)

    def forward(self, x):
        return self.convolution(self.dropout(x).mT).tanh().mT


class Transposing(nn.Module):
    """Its blocks pass on tensors that are not contiguous, and one of its weights stays zero."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers = nn.Linear(6, 16), nn.ModuleList(Convolving() for _ in range(4))
        self.last, self.unused = nn.Linear(16, 3), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x).mean(1) + 0 * self.unused


def sequences(step):
    """Half of them do not divide among 2 or 3 replicas."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(step))
    return [(draw(3, 20, 6), draw(3, 3)) for _ in range(10)]


SEQUENCES = {"batches": sequences, "options": {"loss_fn": zoo.squared_error}, "steps": range(2)}


def test_three_replicas_at_every_stage():
    assert_same_bits(
        3,
        Run(BF16),
        Run(BF16 | {"zero": 1, "bucket_mb": 0.01, "recompute": True, "offload": True}),
        Run(BF16 | {"zero": 2, "overlap": False, "compact_masters": True}),
        Run(BF16 | {"zero": 3, "bucket_mb": 0.01, "offload_activations": True}),
        Run(FP32 | {"zero": 2}, Transposing, **SEQUENCES, calls=2),
    )


def test_without_it_the_same_comparison_fails():
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(2, Run(FP32 | {"reproducible": False}, steps=range(1)))


def test_pipelines_with_tied_weights():
    assert_same_bits(
        4,
        Run(BF16 | {"pp": 4} | ZERO_BUBBLE),
        Run(BF16 | {"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2, "zero": 1}),
        Run(FP32 | {"pp": 2}, Transposing, **SEQUENCES, calls=2),
    )


@slow
@pytest.mark.parametrize("world", [5, 7, 9])
def test_more_replicas_than_micro_batches(world):
    """Above 8 ranks, gloo takes the all-to-all that NCCL takes."""
    assert_same_bits(
        world, *(Run(BF16 | {"zero": zero}) for zero in range(4)), Run({"zero": 2}, optimizer=sgd)
    )


class OwnHead(nn.Module):
    """Its head is no module, so that use of the tied weight goes through autograd, and the other does not."""

    def __init__(self, lookups=1):
        super().__init__()
        torch.manual_seed(0)
        self.lookups, self.embedding = lookups, nn.Embedding(zoo.VOCABULARY, 12)
        self.layers = nn.ModuleList(zoo.mlp(depth=4)[1:-1])

    def forward(self, input_ids):
        x = sum(self.embedding((input_ids + shift) % 7) for shift in range(self.lookups))
        for layer in self.layers:
            x = layer(x)
        return x @ self.embedding.weight.T


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def preference(log_probs, extras):
    return -log_probs.sum(1).tanh().sum(), len(log_probs) / 3


@slow
def test_other_models_losses_and_optimizers():
    regression = {"model": zoo.mlp, "batches": zoo.vector_batches, "options": {"loss_fn": zoo.squared_error}}
    assert_same_bits(
        4,
        Run(FP16 | {"zero": 2, "initial_loss_scale": 2.0**15}, gpt2),
        Run(FP32 | {"zero": 1}, optimizer=zoo.muon_and_adamw),
        Run(BF16 | {"zero": 3, "zero_group": 2, "offload": True}, optimizer=adafactor),
        Run(BF16 | {"zero": 2, "zero_group": 2, "amp_level": "O1"}),
        Run(BF16 | {"pp": 2, "zero": 3, "pp_cuts": [1]}),
        Run(BF16 | {"pp": 2, "zero": 2} | ZERO_BUBBLE, llama),
        Run(FP32 | {"pp": 2, "pp_schedule": "gpipe", "pp_shared": ["*Embedding"]}, OwnHead),
        Run(BF16 | {"pp": 2} | ZERO_BUBBLE, options={"token_loss_fn": preference}),
        Run(BF16 | {"zero": 3}, partial(with_lora, dropout=0.1)),
        Run(FP32 | {"zero": 3}, own_loop=True, **regression),
        Run(FP32 | {"pp": 2} | ZERO_BUBBLE, **regression),
    )


@slow
def test_split_layers():
    assert_same_bits(
        8,
        Run(BF16 | {"tp": 4, "sequence_parallel": True, "zero": 2}),
        Run(BF16 | {"tp": 2, "pp": 2, "zero": 3}, partial(tied, "qwen3")),
        Run(FP32 | {"cp": 2, "zero": 1, "zero_group": 4}),
    )


@slow
def test_mixtures_keep_their_balancing_loss_and_their_routers_bias():
    deepseek = partial(families.build, "deepseek_v3", num_hidden_layers=3, n_group=1)
    balancing = {"router_aux_loss_coef": 0.05, "router_bias_update_rate": 0.01}
    assert_same_bits(
        6,
        Run(BF16 | {"ep": 2, "zero": 2}, mixtral),
        Run(FP32 | {"ep": 2, "pp": 3}, mixtral),
        Run(FP32 | {"pp": 2, "zero": 1, "recompute": True}, deepseek, options=balancing),
        Run(FP32 | {"tp": 2, "sequence_parallel": True, "pp": 3}, mixtral),
        Run(FP32 | {"cp": 2, "ep": 2, "pp": 3}, mixtral),
    )


def two_shapes(step):
    """Each replica meets one of them first."""
    return zoo.token_batches(step, (8, 12, 12, 8, 8))


COMPILED = Run(
    BF16 | {"compile": True}, partial(tied, num_hidden_layers=2), batches=two_shapes, steps=range(2)
)


def compiled(device="cpu"):
    layouts = {"zero": 3, "bucket_mb": 0.002, "recompute": 0.5}, {"pp": 2} | ZERO_BUBBLE
    return [
        replace(COMPILED, strategy=COMPILED.strategy | one, options={"device": device}) for one in layouts
    ]


@slow
def test_compiled_blocks():
    assert_same_bits(2, *compiled())


def test_a_rank_does_not_go_on_uncompiled():
    def broken(name):
        raise RuntimeError("no C++ compiler")

    with patch("maingrad.transforms.compile.lookup_backend", broken):
        _, step = step_of(zoo.mlp(width=5), compile=True)
        with pytest.raises(MaingradError, match=r"failed \(no C\+\+ compiler\)"):
            step()
    with (
        patch("maingrad.transforms.compile.lookup_backend", lambda name: lambda graph, inputs: graph.forward),
        patch.dict("maingrad.transforms.compile._EVERY_SHAPE", recompile_limit=2),
        pytest.raises(MaingradError, match="these have too many"),
    ):
        step_of(zoo.mlp(width=7), compile=True)[1]()
    torch.compiler.reset()


@slow
def test_through_checkpoints_of_other_layouts(tmp_path):
    settings = FP16 | {"initial_loss_scale": 2.0**12, "loss_scale_growth_interval": 2}
    (whole,), found = traces(1, [Run(settings)]), {}
    for step, (world, layout) in enumerate(
        [(3, {"zero": 3}), (4, {"pp": 2}), (2, {"zero": 1, "offload": True})]
    ):
        folders = {"load": step and tmp_path / str(step - 1), "save": tmp_path / str(step)}
        found |= traces(world, [Run(settings | layout, steps=range(step, step + 1))], **folders)[0]
    assert found == whole


def test_the_number_of_threads_changes_nothing_and_is_left_as_it_was():
    batches = partial(zoo.vector_batches, sizes=(20_000, 15_000))
    run = Run(FP32, zoo.mlp, options={"loss_fn": zoo.squared_error}, batches=batches, steps=range(1))
    found, before = defaultdict(list), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            for on in (True, False):
                found[on].append(trace(replace(run, strategy=FP32 | {"reproducible": on})))
            assert torch.get_num_threads() == threads and not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(before)
    assert not differences(*found[True]) and differences(*found[False])


class Orthogonal(nn.Linear):
    def reset_parameters(self):
        nn.init.orthogonal_(self.weight)


def test_initial_values_do_not_follow_the_number_of_threads():
    found, before = set(), torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            with maingrad.empty_weights():
                model = nn.Sequential(Orthogonal(512, 512, bias=False))
            found.add(weights_hash(step_of(model)[0]._store))
    finally:
        torch.set_num_threads(before)
    assert len(found) == 1


def test_more_forwards_than_backward_passes_get_a_warning():
    model = zoo.mlp()
    engine, _ = step_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for loss in [zoo.squared_error(model(x), y) for x, y in zoo.vector_batches(0)]:
            engine.backward(*loss)
        engine.step()
    x, y = zoo.vector_batches(1)[0]
    engine.backward(*zoo.squared_error(model(x) + model(-x), y))
    with pytest.warns(UserWarning, match="more forwards than backward passes"):
        engine.step()


@pytest.fixture
def said(tmp_path, capsys):
    """What a run prints that goes on from the last one."""
    arguments = replace(tiny_run(tmp_path), save_steps=1, resume_from_checkpoint="auto")

    def resume(steps, micro, device="cpu", **settings):
        strategy = Strategy(**FP32 | {"reproducible": True} | settings)
        now = replace(arguments, max_steps=steps, per_device_train_batch_size=micro, device=device)
        train(now, strategy)
        return " ".join("".join(capsys.readouterr()).split())

    return resume


def test_a_run_says_what_would_give_it_other_bits(said):
    assert "on another number of replicas, add --global_batch_size 2" in said(1, 2)
    assert "bits" not in said(2, 2, zero=3, recompute=True, compile=False)
    assert "precision was fp32, per_device_train_batch_size was 2, so the bits are not" in said(3, 1, **BF16)
    assert "reproducible was True, so the bits" in said(4, 1, reproducible=False)
    assert "reproducible was False, so the bits" in said(5, 1)


def test_a_whole_number_is_the_same_setting_as_its_float(said):
    said(1, 2, **FP16, initial_loss_scale=512)
    assert "so the bits" not in said(2, 2, **FP16, initial_loss_scale=512.0)
    assert "min_loss_scale was" in said(3, 2, **FP16, initial_loss_scale=512, min_loss_scale=1)


def hashes(arguments, **settings):
    train(arguments, Strategy(precision="bf16", **settings))
    return metrics(arguments.output_dir)


def test_the_metrics_have_a_hash_of_the_weights(tmp_path):
    arguments = tiny_run(tmp_path, attention_dropout=0.1)
    arguments = replace(
        arguments, max_steps=2, logging_steps=1, global_batch_size=5, per_device_train_batch_size=1
    )
    (tmp_path / "eval.jsonl").write_text("".join(f'{{"text": "n{n**9}"}}\n' for n in range(30)))
    arguments = replace(arguments, eval_data=tmp_path / "eval.jsonl", eval_steps=1)
    alone = hashes(arguments, reproducible=True)
    sharded = run_ranks(3, hashes, replace(arguments, output_dir=tmp_path / "3"), reproducible=True, zero=3)[
        0
    ]
    for name in ("weights_hash", "loss", "grad_norm", "eval_loss"):
        assert [line[name] for line in alone] == [line[name] for line in sharded]
    assert alone[0]["weights_hash"] != alone[1]["weights_hash"]
    assert "weights_hash" not in hashes(replace(arguments, output_dir=tmp_path / "off"))[0]


def test_the_hash_is_of_the_values_on_any_split_and_sees_one_bit():
    model = tied()
    engine = Engine(model, sgd(model), Strategy(precision="fp32"), device="cpu")
    (split,) = traces(2, [Run(BF16 | {"tp": 2}, steps=range(0))])
    assert weights_hash(engine._store) == split["hash"]
    model.model.norm.weight.data.view(torch.int32)[5] ^= 1
    assert weights_hash(engine._store) != split["hash"]


def failed_checks(settings, faulty):
    """The fault adds the replicas' terms in reverse, which is within every bound."""
    scatter = Group.scatter_terms

    def reverse(group, whole):
        arriving, terms = scatter(group, whole)
        return arriving, terms[::-1]

    with patch.object(Group, "scatter_terms", reverse if faulty else scatter):
        strategy = Strategy(reproducible=True, **{"precision": "fp32"} | settings)
        report = maingrad.verify(tied(num_hidden_layers=2), strategy, [tokens(2)], device="cpu")
    return {
        check.name: check.passed for check in report.checks if not check.passed or check.name == "same bits"
    }


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, {"zero": 2}),
        pytest.param(4, {"tp": 2}, marks=slow),
        pytest.param(2, {"zero": 3, "precision": "bf16", "compact_masters": True}, marks=slow),
    ],
)
@pytest.mark.parametrize("faulty", [pytest.param(False, marks=slow), True])
def test_verify_checks_equality(world, settings, faulty):
    assert run_ranks(world, failed_checks, settings, faulty)[0] == {"same bits": not faulty}


def draw(seed):
    """The world, and a run on it."""
    chance = random.Random(seed)

    def sometimes(share, *values):
        return chance.choice(values) if chance.random() < share else None

    tp, cp, pp = (sometimes(share, 2, 2, most) or 1 for share, most in ((0.2, 2), (0.2, 2), (0.5, 3)))
    pp = pp if tp * cp * pp <= 8 else 1
    dp = chance.randint(1 + (pp == 1), max(8 // (tp * cp * pp), 2)) if seed >= 2 else 2
    ep = sometimes(0.3 * (dp * cp % 2 == 0), 2) or 1
    family = chance.choice(["mixtral", "qwen2_moe"] if ep > 1 else [*FAMILIES, "granite", "mixtral"])
    schedule = sometimes(pp > 1, "gpipe", "1f1b", "interleaved", "zero_bubble")
    chunks = 2 if schedule == "interleaved" else 1
    layers = pp * chunks + chance.randint(pp == 1, 2)
    precision, zero, offload = (
        chance.choice(["fp32", "bf16", "fp16"]),
        chance.randint(0, 3),
        sometimes(0.25, True),
    )
    recompute = sometimes(0.4, True, 0.5)
    strategy = {
        "tp": tp,
        "cp": cp,
        "pp": pp,
        "ep": ep,
        "precision": precision,
        "zero": zero,
        "offload": offload,
        "amp_level": sometimes(0.2, "O1"),
        "keep_fp32": sometimes(0.2, ["*Norm"]),
        "sequence_parallel": sometimes(0.5 * (tp > 1), True),
        "zero_group": sometimes(0.4 * bool(zero), *(n for n in range(1, dp * cp + 1) if dp * cp % n == 0)),
        "keep_whole": sometimes(0.3 * (zero == 3), ["*.mlp"], ["*Embedding"]),
        "offload_weights": sometimes(0.5 * (zero == 3 and bool(offload)), True),
        "pp_schedule": schedule,
        "pp_chunks": chunks,
        "pp_cuts": sometimes(0.5 * (pp > 1), sorted(chance.sample(range(1, layers), pp * chunks - 1))),
        "pp_shared": sometimes(0.2 * (pp > 1), ["*Embedding"]),
        "recompute": recompute,
        "recompute_modules": sometimes(0.3 * (not recompute), ["*.mlp"], ["*Attention"]),
        "offload_activations": sometimes(0.25, True),
        "overlap": sometimes(0.25, False),
        "bucket_mb": sometimes(0.7, 0.001, 0.01, 0.05),
        "loss_scale_growth_interval": sometimes(0.5 * (precision == "fp16"), 1),
    }
    config = {"num_hidden_layers": layers, "tie_word_embeddings": chance.random() < 0.5}
    config |= dict.fromkeys(["resid_pdrop", "attn_pdrop"] if family == "gpt2" else ["attention_dropout"], 0.1)
    config |= {"num_experts": 4} if family == "qwen2_moe" else {}
    optimizer = chance.choice([zoo.adamw, zoo.adamw, sgd])
    chosen = {name: value for name, value in strategy.items() if value is not None}
    model = partial(zoo.causal_lm, family, **config)
    return tp * cp * pp * dp, Run(chosen, model, optimizer, batches=partial(drawn_batches, seed))


def drawn_batches(seed, step):
    """One to nine, of which some are padded or packed."""
    chance = random.Random(f"{seed} {step}")
    lengths = [chance.randint(4, 30) for _ in range(chance.randint(1, 9))]
    batches = zoo.token_batches(3 * seed + step, lengths, rows=chance.randint(1, 3))
    for batch in batches:
        kind = chance.choice(["plain", "plain", "padded", "packed"])
        make_ragged(batch, kind, chance.randint(3, batch["labels"].shape[1]))
    return batches


def check_draw(seed, **options):
    world, run = draw(seed)
    if reason := composition.refusal(run.model(), run.optimizer, run.strategy, world):
        pytest.skip(f"also without reproducible: {reason}")
    assert_same_bits(world, replace(run, options=options))


@pytest.mark.parametrize(
    "seed", [*SEEDS, *(pytest.param(seed, marks=slow) for seed in range(2, 5) if seed not in SEEDS)]
)
def test_a_draw(seed):
    check_draw(seed)


GPU = {"device": "cuda:0"}


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_three_replicas_on_a_gpu():
    assert_same_bits(3, *(Run(BF16 | {"zero": zero}, options=GPU, steps=range(2)) for zero in (0, 3)))


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_strides_across_a_cut_and_uneven_calls_on_a_gpu():
    run = partial(Run, model=Transposing, calls=2, **SEQUENCES | {"options": SEQUENCES["options"] | GPU})
    assert_same_bits(2, run(FP32 | {"pp": 2}), run(FP32 | {"zero": 2}))


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_a_run_that_leaves_its_gpu_says_so(said):
    said(1, 2, "cuda")
    assert f"device was {torch.cuda.get_device_name()}, so the bits" in said(2, 2)


@slow
@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_pipelines_and_experts_on_a_gpu():
    assert_same_bits(
        4,
        Run(BF16 | {"pp": 2, "zero": 2} | ZERO_BUBBLE, options=GPU),
        Run(FP16 | {"zero": 3, "zero_group": 2, "offload": True, "offload_weights": True}, options=GPU),
        Run(BF16 | {"ep": 2, "zero": 1}, mixtral, options=GPU),
    )


@slow
@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_compiled_blocks_on_a_gpu():
    assert_same_bits(2, *compiled(**GPU))


@slow
@pytest.mark.gpu
def test_offloaded_state_is_updated_by_the_gpus_kernel():
    small = {"model": partial(tied, num_hidden_layers=1), "options": GPU, "steps": range(1, 3)}
    assert_same_bits(2, Run(BF16 | {"zero": 1, "offload": True}, **small))


@pytest.mark.gpu
def test_on_a_gpu_it_refuses_an_optimizer_that_would_run_on_the_host():
    model = zoo.mlp()
    with pytest.raises(MaingradError, match="with offload needs torch's AdamW"):
        Engine(model, sgd(model), Strategy(reproducible=True, offload=True), **GPU)


def step_of(model, **settings):
    engine = Engine(
        model, sgd(model), Strategy(reproducible=True, **settings), loss_fn=zoo.squared_error, device="cpu"
    )
    return engine, partial(engine.train_step, zoo.vector_batches(0))


def test_running_statistics_are_refused_unless_they_stand_still():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    with pytest.raises(MaingradError, match="cannot keep 1, whose running statistics"):
        step_of(model)
    _, step = step_of(model.eval())
    assert not step().skipped
    model.train()
    with pytest.raises(MaingradError, match=r"cannot keep 1\.\w+, which the forward changes"):
        step()


class Scattering(nn.Module):
    def forward(self, x):
        return x.clone().put_(torch.tensor([0]), x[0, :1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), "which the forward changes"),
        (lambda: nn.Sequential(nn.Linear(6, 3), Scattering()), "put_ does not have a deterministic"),
        (lambda: zoo.Unruly("reentrant"), "of which a part came after its reduction"),
        (partial(llama, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic frequencies"),
    ],
)
def test_what_it_cannot_keep_is_refused(make, message):
    with pytest.raises(MaingradError, match=message):
        step_of(make(), precision="fp32", bucket_mb=0.0001)[1]()


def test_layouts_that_it_cannot_keep_are_refused():
    with pytest.raises(MaingradError, match="cannot keep compile=True"):
        Strategy(reproducible=True, compile=True, ep=2)
    model = llama()
    model.model.layers[3].mlp = model.model.layers[0].mlp
    assert "several pipeline chunks share" in composition.refusal(
        model, sgd, {"pp": 2, "reproducible": True}, 2
    )
    twice = Run(FP32 | {"pp": 2, "pp_shared": ["*Embedding"]}, partial(OwnHead, lookups=2))
    with pytest.raises(AssertionError, match="uses more than once"):
        traces(2, [twice])


def test_a_gradient_cannot_be_set_from_outside_and_zero_grad_drops_the_fold():
    model, other = zoo.mlp(), zoo.mlp()
    engine, step = step_of(model)
    engine.accumulate(zoo.vector_batches(1))
    model.zero_grad()
    assert step() == step_of(other)[1]()
    model[0].bias.grad = torch.ones(12)
    with pytest.raises(MaingradError, match="cannot be replaced"):
        step()


@pytest.mark.parametrize("seed", range(5))
def test_sums_are_exact_in_any_order_and_in_any_parts(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(640, generator=generator) * 2.0 ** torch.randint(
        -60, 60, (640,), generator=generator
    )
    values = torch.cat([values, -values[values.abs() > 2.0 ** (12 * seed)]])
    limbs, shuffled = limbs_of_sum(values), values[torch.randperm(len(values), generator=generator)]
    assert torch.equal(limbs, sum(map(limbs_of_sum, shuffled.split(37))))
    assert float(value_of(limbs)) == pytest.approx(float(sum(map(Fraction, values.tolist()))), rel=1e-14)
    squares = [limbs_of_squares(values[:640].split(size), values.device) for size in (640, 192, 64)]
    assert all(torch.equal(squares[0], other) for other in squares)
    assert float(value_of(squares[0])) == pytest.approx(float(values[:640].double().square().sum()), rel=1e-6)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_stays_so(value):
    assert repr(float(value_of(limbs_of_sum(torch.tensor([1.5, value]))))) == repr(value)
