"""A PEFT checkpoint leaves to its base the frozen weights that the base really holds, and no others."""

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import pairwise

import families
import pytest
import torch
import zoo
from fake_hub import Hub, machine
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from pretrained import contents, stored
from ranks import run_ranks
from reference import Case
from resuming import assert_resumed, assert_same, build, relay, resume, rewrite_index, state, train
from runs import FP32, column, tiny_run
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import maingrad
from maingrad.checkpoint import Checkpoint, frozen
from maingrad.checkpoint.index import under
from maingrad.cli import main
from maingrad.errors import CheckpointError, DamagedCheckpointError
from maingrad.runtime.ownership import take_back
from maingrad.state.digest import digest_term
from maingrad.train.lora import with_lora

IDS = torch.tensor([[5, 6, 7, 8, 9]])
UP = "model.layers.1.mlp.up_proj.weight"
load = AutoModelForCausalLM.from_pretrained


def lora(model, **settings):
    torch.manual_seed(1)
    targets = {"target_modules": ["q_proj", "o_proj"], "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(r=2, **targets | settings))


def pretrained(base, dtype=torch.float32, change=None, wrap=lora, **options):
    model = load(base, dtype=dtype, use_kernels=False, **options)
    if change is not None:
        with torch.no_grad():
            change(model)
    return wrap(model)


def on(base, **options):
    return Case(
        model=partial(pretrained, base, **options), batches=partial(zoo.token_batches, lengths=(9, 5))
    )


def export(*words):
    return main(["export", *map(str, words)])


def frozen_in(folder):
    """The parameters that a checkpoint stores although they are not trained, by their plain names."""
    checkpoint = Checkpoint(folder)
    trained = {name for group in checkpoint.values["groups"] for name in group["parameters"]}
    names = under("parameter/", checkpoint.tensors).keys() - trained
    return {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names}


def overwrite(base, name=UP):
    """Changes the last bit of one element."""
    tensors = stored(base)
    tensors = {key: value.clone() for key, value in tensors.items()}
    tensors[name].view(torch.int32)[-1, -1] ^= 1
    save_file(tensors, base / "new", {"format": "pt"})
    (base / "new").replace(base / "model.safetensors")


@pytest.fixture
def base(tmp_path):
    zoo.causal_lm(tie_word_embeddings=True, num_hidden_layers=2).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def saved(base, tmp_path):
    """A checkpoint, and the engine that saved it."""
    train(engine := build(on(base)), on(base), [0])
    engine.save(tmp_path / "saved")
    return tmp_path / "saved", engine


def test_it_holds_what_was_trained_and_the_digests_of_the_rest(base, saved):
    assert frozen_in(saved[0]) == set()
    named = Checkpoint(saved[0]).values["base"]
    assert (named["name"], named["revision"]) == (str(base), None)
    found = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): int(one["digest"], 16)
        for name, one in named["parameters"].items()
    }
    assert found == {name: digest_term(tensor) for name, tensor in stored(base).items()}


def empty(base):
    config = AutoConfig.from_pretrained(base)
    config.name_or_path = ""
    with maingrad.empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    return Case(model=partial(with_lora, model, maingrad.TrainingArguments(lora_rank=2)))


def test_a_meta_model_names_the_weights_that_filled_it(base, tmp_path):
    (engine := build(empty(base), weights=base / "model.safetensors")).save(tmp_path / "saved")
    assert frozen_in(tmp_path / "saved") == set()
    (unfilled := build(empty(base))).load(tmp_path / "saved")
    assert_same(state(unfilled), state(engine))


def layouts(base, device="cpu"):
    case = replace(on(base), device=device)
    return [
        case.using(zero=3, precision="bf16", offload=True, offload_weights=True),
        case.using(tp=2),
        replace(on(base, dtype=torch.bfloat16), device=device).using(pp=2, precision="bf16"),
        case.using(cp=2, zero=1, precision="fp16", initial_loss_scale=4.0),
        case.using(bucket_mb=0.01),
    ]


def relay_and_resume(legs, folder):
    seen = relay(legs, folder, 0)
    return seen, resume(legs[0], folder / "resumed", wait=False)


@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        (2, "cpu"),
        pytest.param(4, "cpu", marks=pytest.mark.slow),
        pytest.param(2, "cuda:0", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
@pytest.mark.usefixtures("host_kernels")
def test_each_layout_and_precision_loads_anothers_and_has_the_same_digests(base, tmp_path, ranks, device):
    legs = layouts(base, device)
    for seen, pairs in run_ranks(ranks, relay_and_resume, legs, tmp_path, timeout=400):
        for (*_, saved), (_, loaded, *_) in pairwise(seen):
            assert_same(loaded, saved)
        assert_resumed(pairs)
    build(on(base)).save(tmp_path / "alone")
    for number in range(len(legs)):
        assert frozen_in(tmp_path / str(number)) == set()
        assert (
            Checkpoint(tmp_path / str(number)).values["base"] == Checkpoint(tmp_path / "alone").values["base"]
        )


def edit(model):
    model.get_parameter(UP)[-1, -1] += 1


def grow(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(zoo.VOCABULARY + 3, mean_resizing=False)


def two_adapters(model):
    (model := lora(model)).add_adapter("idle", LoraConfig(r=1, target_modules=["k_proj"]))
    return model


def each_layer(*names):
    return {f"model.layers.{layer}.self_attn.{name}.weight" for layer in range(2) for name in names}


KINDS = {
    "edited": ({"change": edit}, {UP}),
    "grown": ({"change": grow}, {"model.embed_tokens.weight"}),
    "pissa": ({"wrap": partial(lora, init_lora_weights="pissa")}, each_layer("q_proj", "o_proj")),
    "an idle adapter": ({"wrap": two_adapters}, each_layer("k_proj.lora_A.idle", "k_proj.lora_B.idle")),
    "rounded on loading": ({"dtype": torch.bfloat16}, set()),
    "dora and a trained norm": ({"wrap": partial(lora, modules_to_save=["norm"], use_dora=True)}, set()),
    "adapted embeddings": ({"wrap": partial(lora, target_modules=["embed_tokens"])}, set()),
    "ia3": ({"wrap": partial(get_peft_model, peft_config=IA3Config(task_type="CAUSAL_LM"))}, set()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_base_lacks_is_saved_and_exported(base, tmp_path, kind):
    case, kept = on(base, **KINDS[kind][0]), KINDS[kind][1]
    train(engine := build(case), case, [0])
    engine.save(tmp_path / "saved")
    assert frozen_in(tmp_path / "saved") == kept
    (other := build(case, scramble=True)).load(tmp_path / "saved")
    assert_same(state(other), state(engine))
    for merge in (False, True)[: 1 + (kind != "adapted embeddings")]:
        direct, later = tmp_path / f"direct-{merge}", tmp_path / f"later-{merge}"
        engine.export(direct, merge_adapters=merge)
        assert export(tmp_path / "saved", later, *["--merge_lora"] * merge) == 0
        torch.testing.assert_close(stored(later), stored(direct), rtol=0, atol=0)


def test_a_learnt_prompt_is_saved_without_its_base_and_exported(base, tmp_path):
    config = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    (engine := build(on(base, wrap=partial(get_peft_model, peft_config=config)))).save(tmp_path / "saved")
    assert frozen_in(tmp_path / "saved") == set() and export(tmp_path / "saved", tmp_path / "later") == 0
    engine.export(tmp_path / "direct")
    torch.testing.assert_close(stored(tmp_path / "later"), stored(tmp_path / "direct"), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_edit_between_saves_is_saved_and_a_load_undoes_it(base, tmp_path, precision, device):
    engine = build(replace(on(base), device=device).using(precision=precision))
    engine.save(tmp_path / "before")
    before = state(engine)
    engine.model.get_parameter(f"base_model.model.{UP}").data[0, 0] = 3
    engine.save(tmp_path / "after", wait=False)
    after = state(engine)
    engine.load(tmp_path / "before")
    assert_same(state(engine), before)
    engine.save(tmp_path / "undone")
    engine.load(tmp_path / "after")
    assert_same(state(engine), after)
    engine.save(tmp_path / "redone")
    assert [frozen_in(tmp_path / name) for name in ("after", "undone", "redone")] == [{UP}, set(), {UP}]


@pytest.mark.filterwarnings("error")
def test_a_whole_checkpoint_in_another_dtype_is_not_taken_for_a_changed_base(base, saved, tmp_path):
    model = pretrained(base, torch.bfloat16, change=lambda model: setattr(model, "name_or_path", ""))
    build(Case(model=lambda: model)).save(tmp_path / "whole")
    saved[1].load(tmp_path / "whole")
    saved[1].save(tmp_path / "later")
    assert (frozen_in(tmp_path / "whole"), frozen_in(tmp_path / "later")) == (stored(base).keys(), set())


def test_its_weights_load_into_a_model_that_trains_all_of_them_or_none(base, saved):
    case = on(base, wrap=lambda model: lora(model).requires_grad_())
    train(tuned := build(case.using(precision="bf16", compact_masters=True)), case, [0])
    reference = maingrad.Engine(pretrained(base), None, maingrad.Strategy(precision="bf16"), device="cpu")
    for engine, dtype in ((tuned, torch.float32), (reference, torch.bfloat16)):
        engine.load(saved[0], weights_only=True)
        expected = {name: one.to(dtype).float() for name, one in saved[1].full_parameters().items()}
        assert_same(engine.full_parameters(), expected)


def test_frozen_adapters_are_exported_with_their_whole_modules(base, tmp_path):
    lora(load(base), modules_to_save=["norm"], trainable_token_indices=[1]).save_pretrained(
        tmp_path / "given"
    )
    model = PeftModel.from_pretrained(load(base), tmp_path / "given")
    (engine := maingrad.Engine(model, None, FP32, device="cpu")).save(tmp_path / "saved")
    engine.export(tmp_path / "direct")
    assert export(tmp_path / "saved", tmp_path / "later") == 0
    for name in ("direct", "later"):
        torch.testing.assert_close(stored(tmp_path / name), stored(tmp_path / "given"), rtol=0, atol=0)


def test_a_later_save_reads_no_base_and_digests_nothing(saved, tmp_path, monkeypatch):
    for name in ("BaseWeights", "digest_term", "piece_term"):
        monkeypatch.setattr(frozen, name, None)
    saved[1].save(tmp_path / "later")
    saved[1].load(saved[0])
    assert frozen_in(tmp_path / "later") == set()


def test_a_model_from_a_config_or_a_full_first_stage_is_saved_whole(base, tmp_path):
    torch.manual_seed(5)
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    first = on(base, wrap=lambda model: model)
    train(tuned := build(first), first, [0])
    tuned.save(tmp_path / "full")
    take_back(second := tuned.model)
    for number, model in enumerate([fresh, second]):
        build(Case(model=partial(lora, model))).save(tmp_path / str(number))
        assert frozen_in(tmp_path / str(number)) == stored(base).keys()
    shutil.rmtree(base)
    assert all(export(tmp_path / name, tmp_path / f"{name}-out", "--merge_lora") == 0 for name in "01")


def move_biases(case, folder):
    train(engine := build(case), case, [0])
    engine.save(folder / "saved")
    (other := build(case.using(ep=1, zero=3), scramble=True)).load(folder / "saved")
    assert_same(state(other), state(engine))
    engine.export(folder / "direct", merge_adapters=True)


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"], ids=["a buffer", "a parameter"])
def test_experts_are_left_to_the_base_and_moved_biases_are_not(tmp_path, family):
    dense = {"first_k_dense_replace": 0} if family == "deepseek_v3" else {"moe_layer_start_index": 0}
    families.build(family, num_hidden_layers=2, **dense).save_pretrained(base := tmp_path / "base")
    case = on(base, wrap=partial(lora, target_modules=["o_proj"])).using(ep=2)
    run_ranks(2, move_biases, replace(case, balancing={"router_bias_update_rate": 0.25}), tmp_path)
    assert all(name.endswith("correction_bias") for name in frozen_in(tmp_path / "saved"))
    assert export(tmp_path / "saved", tmp_path / "later", "--merge_lora") == 0
    later, original = stored(tmp_path / "later"), stored(base)
    torch.testing.assert_close(later, stored(tmp_path / "direct"), rtol=0, atol=0)
    assert [name for name in later if "correction_bias" in name and not later[name].equal(original[name])]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (overwrite, f"has changed: it differs in base_model.model.{UP}"),
        (shutil.rmtree, "There is no file or"),
    ],
)
def test_a_changed_or_missing_base_is_an_error_until_a_copy_is_named(
    base, saved, tmp_path, capsys, harm, cause
):
    folder, engine = saved
    copy = shutil.copytree(base, tmp_path / "copy")
    other = build(on(base, change=edit))
    before = state(other)
    harm(base)
    with pytest.raises(CheckpointError, match=f"base model {base}.*{cause}.*--model") as raised:
        other.load(folder)
    assert not isinstance(raised.value, DamagedCheckpointError)
    assert_same(state(other), before)
    assert export(folder, tmp_path / "merged", "--merge_lora") == 2 and cause in capsys.readouterr().err
    assert not list((tmp_path / "merged").glob("*"))
    with pytest.warns(UserWarning, match=f"{cause}.*exported all the same"):
        assert export(folder, tmp_path / "rescued") == 0

    for scramble in (False, True):
        (moved := build(on(copy), scramble=scramble)).load(folder)
        assert_same(state(moved), state(engine))
        moved.save(tmp_path / "again")
        assert Checkpoint(tmp_path / "again").values["base"]["name"] == str(copy)
    assert export(folder, tmp_path / "merged", "--merge_lora", "--model", copy) == 0
    assert export(folder, tmp_path / "adapters", "--model", copy) == 0
    config = json.loads((tmp_path / "adapters/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(copy)
    for exported in (load(tmp_path / "merged"), PeftModel.from_pretrained(load(copy), tmp_path / "rescued")):
        torch.testing.assert_close(exported(IDS).logits, engine.model(IDS).logits)


def test_another_base_is_replaced_with_a_warning_or_refused(base, saved, tmp_path, capsys):
    overwrite(other := shutil.copytree(base, tmp_path / "other"))
    with pytest.warns(UserWarning, match=f"{base}, whose weights replace those of {other}"):
        (engine := build(on(other))).load(saved[0])
    assert_same(state(engine), state(saved[1]))
    engine.export(tmp_path / "direct")
    engine.save(tmp_path / "again")
    assert export(tmp_path / "again", tmp_path / "later") == 0
    for name in ("direct", "later"):
        config = json.loads((tmp_path / name / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(base)
    assert export(saved[0], tmp_path / "out", "--model", other) == 2
    assert f"{other} is another model" in capsys.readouterr().err
    build(Case()).save(tmp_path / "whole")
    assert export(tmp_path / "whole", tmp_path / "out", "--model", base) == 2
    assert "leave --model out" in capsys.readouterr().err


def test_no_export_replaces_the_base_of_a_checkpoint(base, saved, tmp_path, capsys):
    (folder, engine), before = saved, contents(base)
    (link := tmp_path / "link").symlink_to(base)
    assert export(folder, link, "--merge_lora", "--overwrite") == 2
    assert "holds the base model of" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=f"holds the base model of {folder}"):
        engine.export(base, merge_adapters=True)
    take_back(model := engine.model)
    second = build(Case(model=lambda: model.merge_and_unload().requires_grad_()))
    with pytest.raises(CheckpointError, match="holds the base model of"):
        second.export(base)
    assert contents(base) == before
    shutil.rmtree(folder)
    second.export(base)
    assert contents(base) != before


@pytest.mark.parametrize("harm", [overwrite, shutil.rmtree])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_whose_base_is_lost_warns_and_goes_on_with_whole_checkpoints(
    base, saved, tmp_path, harm, resumed
):
    (folder, engine), names = saved, set(stored(base))
    if resumed:
        (engine := build(on(base))).load(folder)
    harm(base)
    with pytest.warns(UserWarning, match=f"base model of {folder}, which now needs a copy"):
        engine.save(tmp_path / "later")
    assert frozen_in(tmp_path / "later") == names
    assert export(tmp_path / "later", tmp_path / "out", "--merge_lora") == 0
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, engine.model(IDS).logits)


@pytest.mark.parametrize(
    "harm",
    [
        lambda base: base.pop("name"),
        lambda base: base.update(revision=5),
        lambda base: base.update(parameters=[]),
        lambda base: next(iter(base["parameters"].values())).update(digest="xyz"),
    ],
)
def test_a_malformed_base_is_damage(saved, harm):
    rewrite_index(saved[0], lambda index: harm(index["values"]["base"]))
    with pytest.raises(DamagedCheckpointError, match="malformed"):
        saved[1].load(saved[0])


@pytest.mark.parametrize("filled", [False, True], ids=["from_pretrained", "weights="])
def test_a_base_on_the_hub_is_found_at_its_commit_when_main_has_moved(base, tmp_path, filled):
    def start():
        return build(empty(base), weights="acme/base") if filled else build(on("acme/base"))

    first = contents(base)
    overwrite(base)
    with Hub({"acme/base": [first]}) as hub:
        commit = hub.commit("acme/base", "main")[0]
        with machine(hub.url, tmp_path / "here"):
            train(engine := start(), on(base), [0])
            asked = len(hub.requests)
            engine.save(tmp_path / "saved")
            assert len(hub.requests) == asked
        named = Checkpoint(tmp_path / "saved").values["base"]
        assert (named["name"], named["revision"]) == ("acme/base", commit)
        assert frozen_in(tmp_path / "saved") == set()
        hub.repositories["acme/base"].append(contents(base))
        for disk in ("there", "here"):
            with machine(hub.url, tmp_path / disk):
                other = start()
                with pytest.warns(UserWarning, match=f"acme/base at revision {commit}, whose weights"):
                    other.load(tmp_path / "saved")
                assert_same(state(other), state(engine))
                other.export(tmp_path / "direct")
            assert json.loads((tmp_path / "direct/adapter_config.json").read_text())["revision"] == commit
        with machine(hub.url, tmp_path / "elsewhere", offline=True):
            assert export(tmp_path / "saved", tmp_path / "adapters") == 0
            assert export(tmp_path / "saved", tmp_path / "merged", "--merge_lora") == 2
        with machine(hub.url, tmp_path / "elsewhere"):
            assert export(tmp_path / "saved", tmp_path / "merged", "--merge_lora") == 0
    assert torch.allclose(load(tmp_path / "merged")(IDS).logits, engine.model(IDS).logits, atol=1e-5)


def test_a_save_downloads_no_weights_for_a_model_that_was_built_from_a_config(base, tmp_path):
    with Hub({"acme/base": [contents(base)]}) as hub, machine(hub.url, tmp_path / "disk"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("acme/base"))
        asked = len(hub.requests)
        build(Case(model=partial(lora, model))).save(tmp_path / "saved")
        assert len(hub.requests) == asked and frozen_in(tmp_path / "saved") == stored(base).keys()


def save_on_two_machines(url, folder):
    rank = torch.distributed.get_rank()
    with machine(url, folder / f"disk-{rank}"):
        engine = build(on("acme/base").using(zero=3))
        engine.save(folder / "named")
        if rank == 1:
            shutil.rmtree(folder / "disk-1" / "hub")
        with pytest.warns(UserWarning, match="not in this machine's cache"):
            engine.save(folder / "whole")


def test_a_base_that_one_machine_has_lost_is_saved_by_all(base, tmp_path):
    with Hub({"acme/base": [contents(base)]}) as hub:
        run_ranks(2, save_on_two_machines, hub.url, tmp_path)
    assert (frozen_in(tmp_path / "named"), frozen_in(tmp_path / "whole")) == (set(), stored(base).keys())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        *(
            pytest.param(one, marks=pytest.mark.slow)
            for one in ("gpt2", "gpt_oss", "qwen3_moe", "llama4_text", "gemma3_text", "phi3", "gpt_neox")
        ),
    ],
)
def test_tensors_that_are_renamed_or_stacked_on_loading_are_found(tmp_path, family):
    families.build(family).save_pretrained(base := tmp_path / "base")
    case = on(base, wrap=partial(with_lora, arguments=maingrad.TrainingArguments(lora_rank=2)))
    train(engine := build(case), case, [0])
    engine.save(tmp_path / "saved")
    engine.export(tmp_path / "direct", merge_adapters=True)
    assert frozen_in(tmp_path / "saved") == set()
    assert export(tmp_path / "saved", tmp_path / "later", "--merge_lora") == 0
    torch.testing.assert_close(stored(tmp_path / "later"), stored(tmp_path / "direct"), rtol=0, atol=0)


def test_the_trainer_resumes_on_a_moved_base_loads_its_best_step_and_runs_a_second_stage(tmp_path):
    options = {"lora_rank": 2, "max_steps": 4, "global_batch_size": 2, "save_steps": 2, "eval_steps": 2}
    options |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "eval_fraction": 0.3}
    options |= {"learning_rate": 0.01, "load_best_model_at_end": True, "greater_is_better": True}
    whole = replace(tiny_run(tmp_path), **options)
    best = maingrad.Trainer(args=whole, strategy=FP32).train().best_step
    halves = replace(whole, output_dir=tmp_path / "halves")
    maingrad.Trainer(args=replace(halves, max_steps=2), strategy=FP32).train()
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    halves = replace(halves, model_name_or_path=moved, resume_from_checkpoint="auto")
    trainer = maingrad.Trainer(args=halves, strategy=FP32)
    assert trainer.train().best_step == best == 2
    assert column(halves.output_dir, "loss") == column(whole.output_dir, "loss")
    torch.testing.assert_close(stored(tmp_path / "halves"), stored(tmp_path / "out"), rtol=0, atol=0)

    second = replace(halves, output_dir=tmp_path / "second", resume_from_checkpoint=None, max_steps=2)
    maingrad.Trainer(trainer.model, second, FP32).train()
    for folder in ("out/checkpoint-4", "halves/checkpoint-4", "second/checkpoint-2"):
        assert frozen_in(tmp_path / folder) == set()
