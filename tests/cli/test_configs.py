import json
import re
import tracemalloc
from dataclasses import fields
from pathlib import Path

import pytest
import runs
from configs import resolve, shared
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paths import SHARED
from ranks import run_ranks

from maingrad import MaingradError, Strategy
from maingrad.train import foreign_keys
from maingrad.train.arguments import TrainingArguments

YAML = """# Ünïcode
model: 007
output-dir: no
learning_rate: 2e-5
max_steps: 1e3
data: [a.txt, b.txt]
keep_fp32: "*.norm"
eval_data: null
packing: yes
zero: 2
"""


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("utf-16-le"),
        YAML.replace(": ", ":\xa0"),
        '{\n\t"model": "007", "output_dir": "no", "learning_rate": 0.00002, "max_steps": 1000.0, "zero": 2,\n'
        '\t"data": ["a.txt", "b.txt"], "keep_fp32": ["*.norm"], "packing": 1.0, "eval_data": null}',
    ],
)
def test_a_config_is_read_as_its_author_meant(load, content):
    assert load(content)[:2] == (
        TrainingArguments(
            model_name_or_path="007",
            output_dir="no",
            learning_rate=2e-5,
            max_steps=1000,
            data=["a.txt", "b.txt"],
            packing=True,
        ),
        Strategy(zero=2, keep_fp32=["*.norm"]),
    )


def test_a_config_in_a_legacy_encoding_is_read_and_reported(load):
    arguments, _, notes = load("# Résumé de l'été\noutput_dir: modèle".encode("cp1252"))
    assert arguments.output_dir == "modèle" and re.fullmatch(r"c.yaml: read as \S+, as in 'Résumé'\n", notes)


def test_a_config_with_only_our_keys_has_no_notes(load):
    assert load(YAML)[2] == ""


def test_yaml_aliases_are_expanded(load):
    arguments = load("data: &files [a.txt, b.txt]\neval_data: *files")[0]
    assert arguments.data == arguments.eval_data == ("a.txt", "b.txt")


@pytest.mark.parametrize("entry", ["? [{}]\n: 1", "sharding: [{}]"], ids=["key", "value"])
def test_9000_aliases_of_a_long_text_are_refused_before_they_are_expanded(load, entry):
    content = f"run_name: &a {'x' * 20_000}\n" + entry.format("*a," * 9000)
    tracemalloc.start()
    try:
        with pytest.raises(MaingradError, match="1 MiB of text, so it is no config"):
            load(content)
        # Expanded, it would take 180 MB.
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_flags_override_the_file_and_replace_its_rivals(load):
    content = YAML + "warmup_ratio: 0.1\ngradient_accumulation_steps: 4\nprecision: fp16\n"
    flags = "--data c.txt --no_packing --num_train_epochs 2 --warmup_steps 3 --global_batch_size 6 --bf16"
    arguments, strategy, _ = load(content, flags)
    assert (arguments.data, arguments.packing, arguments.learning_rate) == (("c.txt",), False, 2e-5)
    assert (arguments.max_steps, arguments.num_train_epochs) == (None, 2)
    assert (arguments.warmup_ratio, arguments.warmup_steps, arguments.batch_sizes(2)) == (None, 3, (1, 6))
    assert strategy.precision == "bf16"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("learning_rat: 1", r"c.yaml: unknown key learning_rat \(did you mean learning_rate\?\)"),
        ({"tensor_paralel_degree": 2}, "did you mean tensor_parallel_degree"),
        ("max_steps: many", "c.yaml: max_steps must be a whole number, not 'many'"),
        ("max_steps: [1, 2]", "max_steps must be one value"),
        ("seed: 1\nseed: 2", "gives seed twice"),
        ("max-steps: 1\nmax_steps: 2", "gives max_steps twice"),
        ("model: a\nmodel_name_or_path: b", "sets model_name_or_path to a, but .* to b"),
        ("tp: 2\ntensor_parallel_degree: 4", "sets tp to 2, but .* to 4"),
        ("max_steps: 1\nnum_train_epochs: 1", "give only one"),
        ("a: 1\n b: 2", "c.yaml, line 2: not valid YAML"),
        ({"output_dir": "a\0"}, "output_dir holds a NUL character"),
        ("- a", "must hold keys with values"),
        ("# nothing", "is empty"),
        ("# naïve été\n".encode() + b"model: caf\xe9", "c.yaml: 'utf-8' codec can't decode byte 0xe9"),
        ("? [a, b]\n: 1", "has a key that is not a name"),
        ("a: &a [*a]", "line 1: not valid YAML .*recursive"),
        pytest.param("[" * 5000, "nested more than 64 levels", id="deep"),
        pytest.param("#" * 2**20 + "\n", "larger than 1 MiB", id="large"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 30}]\n" for n in range(6)),
            "more than 10,000 values",
            id="aliases",
        ),
        ({"zero_optimization": {"stage": 2}}, "give it as --deepspeed c.json"),
        ({"bf16": True, "fp16": True}, "sets precision to bf16, but .* to fp16"),
        ({"sharding": "stage4"}, "sharding=stage4: it takes one of"),
        ({"pipeline_parallel_config": "enable_delay_scale_los"}, "did you mean enable_delay_scale_loss"),
        ({"amp_custom_black_list": ["softmax"]}, "Use --keep_fp32"),
        (
            {"label_smoothing_factor": 0.1, "do_train": False},
            "(?s)2 settings.*do_train.*label_smoothing_factor",
        ),
        ({"optim": "adafactor"}, "optim must be adamw or muon"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(load, content, cause):
    with pytest.raises(MaingradError, match=cause):
        load(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"seed": 1\n"zero": 2}', r", line 3: not valid JSON"),
        ('{\n// fixed\n"seed": 1}', r", line 2: not valid JSON \(JSON has no comments"),
        ('{"seed": 1,}', r", line 1: not valid JSON \(a comma after the last item"),
        ("\n", " is empty"),
    ],
)
def test_broken_json_gives_its_line_and_cause(load, content, cause):
    with pytest.raises(MaingradError, match=r"c\.json" + cause):
        load(content, name="c.json")


def test_a_paddlenlp_file_is_translated_and_says_how(load):
    Path("set").mkdir()
    for name in ("train.json", "dev.json"):
        Path("set", name).touch()
    content = {
        "dataset_name_or_path": "set",
        "sharding": "stage2 offload",
        "sharding_parallel_degree": 4,
        "tensor_parallel_degree": 2,
        "pipeline_parallel_degree": 2,
        "sep_parallel_degree": -1,
        "virtual_pp_degree": 3,
        "sequence_parallel": 1,
        "pipeline_parallel_config": "enable_delay_scale_loss,enable_dp_comm_overlap",
        "amp_master_grad": True,
        "fp16": True,
        "scale_loss": 32768,
        "max_seq_length": 512,
        "per_device_train_batch_size": 3,
        "max_steps": -1,
        "num_train_epochs": 2,
        "warmup_steps": 0,
        "warmup_ratio": 0.1,
        "evaluation_strategy": "steps",
        "eval_steps": 7,
        "save_strategy": "epoch",
        "save_steps": 500,
        "zero_padding": True,
        "lora": True,
        "device": "gpu",
    }
    arguments, strategy, notes = load(content)
    # PaddleNLP's default level is O1, and 32,768 over 3 x 512 targets is 21.
    assert strategy == Strategy(
        precision="fp16",
        amp_level="O1",
        initial_loss_scale=16,
        zero=2,
        zero_group=4,
        offload=True,
        tp=2,
        sequence_parallel=True,
        pp=2,
        pp_schedule="interleaved",
        pp_chunks=3,
    )
    assert arguments == TrainingArguments(
        data=["set/train.json"],
        eval_data=["set/dev.json"],
        max_length=512,
        per_device_train_batch_size=3,
        num_train_epochs=2,
        warmup_ratio=0.1,
        eval_steps=7,
        save_steps="epoch",
        packing=True,
        lora_rank=8,
        device="cuda",
        learning_rate=5e-5,
        seed=42,
    )
    translated, needless = notes.split("nothing needed")
    assert "zero=2 offload=true" in translated and "initial_loss_scale=16" in translated
    assert "enable_delay_scale_loss, amp_master_grad: master gradients and the delayed loss" in needless

    # What depended on an overridden option goes with it.
    _, strategy, _ = load(content, "--tp 1 --pipeline_parallel_degree 1 --zero 0 --precision bf16")
    assert strategy == Strategy(precision="bf16", amp_level="O1", offload=True)


def test_hugging_faces_arguments_work_as_flags():
    line = "--bf16 --gradient_checkpointing True --optim adamw_torch --report_to none --save-strategy epoch"
    arguments, strategy, _ = resolve(*line.split(), "--sharding", "stage3", "offload")
    assert arguments == TrainingArguments(save_steps="epoch")
    assert strategy == Strategy(precision="bf16", recompute=True, zero=3, offload=True)


def test_every_argument_and_token_of_paddlenlp_is_known(load):
    releases = json.loads(shared("reference/paddlenlp_argument_names.json").read_text())
    for release in releases.values():
        defaults = {}
        for name, field in release["fields"].items():
            text = (field["default"] or "None").replace("2 ** 15", "32768").replace("pow(2, 32)", str(2**32))
            defaults[name] = None if text == "None" else text.strip("'")
        tokens = " ".join(token for tokens in release["config_token_lists"] for token in tokens)
        arguments, strategy, _ = load(defaults | {"do_train": True, "tensor_parallel_config": tokens})
        assert strategy == Strategy(precision="fp32")
        assert arguments == TrainingArguments(
            per_device_train_batch_size=8,
            gradient_accumulation_steps=1,
            learning_rate=5e-5,
            num_train_epochs=1,
            warmup_ratio=0,
            logging_steps=500,
            save_steps=500,
            seed=42,
            device="cuda",
        )


DEEPSPEED = {
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0.5,
    "fp16": {
        "enabled": True,
        "loss_scale": 0,
        "initial_scale_power": 16,
        "min_loss_scale": 1,
        "hysteresis": 2,
    },
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 1e-3, "betas": [0.8, 0.95], "eps": "auto", "weight_decay": 0.1},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 0, "warmup_max_lr": 3e-4, "warmup_num_steps": 10, "total_num_steps": 90},
    },
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": 5e8},
    "tensorboard": {"enabled": True, "output_path": "x"},
    "amp": {"enabled": False, "opt_level": "O1"},
}


def test_a_deepspeed_file_is_translated_and_auto_follows_the_flags(load):
    arguments, strategy, notes = load(DEEPSPEED, "--adam_epsilon 1e-6 --max_length 128", kind="--deepspeed")
    assert arguments == TrainingArguments(
        global_batch_size=12,
        per_device_train_batch_size=2,
        max_length=128,
        max_grad_norm=0.5,
        learning_rate=3e-4,
        adam_beta1=0.8,
        adam_beta2=0.95,
        adam_epsilon=1e-6,
        weight_decay=0.1,
        warmup_steps=10,
        warmup_type="log",
        decay_steps=90,
        report_to=["tensorboard"],
    )
    scales = {"initial_loss_scale": 256, "min_loss_scale": 2**-8, "loss_scale_hysteresis": 2}
    assert strategy == Strategy(precision="fp16", zero=3, offload=True, offload_weights=True, **scales)
    assert 'optimizer.params.eps: "auto"' in notes


AUTO_EP = {"enabled": True, "autoep_size": 4, "preset_model": "mixtral", "expert_tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("content", "flags", "ep"),
    [
        (
            {"use_expert_parallel": True, "expert_parallel_degree": 4, "expert_tensor_parallel_degree": 1},
            "",
            4,
        ),
        ({"use_expert_parallel": True, "expert_parallel_degree": 4}, "--use_expert_parallel false", 1),
        ({"use_expert_parallel": True, "expert_parallel_degree": 4}, "--ep 2", 2),
        ({"use_expert_parallel": True}, "--ep 2", 2),
        ({"expert_parallel_degree": 4}, "", 4),
        ({"expert_parallel": AUTO_EP}, "", 4),
        ({"expert_parallel": AUTO_EP | {"enabled": False}}, "", 1),
    ],
    ids=str,
)
def test_other_trainers_expert_parallel_becomes_ep(load, content, flags, ep):
    assert (
        load(content, flags, kind="--deepspeed" if "expert_parallel" in content else "--config")[1].ep == ep
    )


def test_expert_parallel_without_a_size_is_refused(load):
    with pytest.raises(MaingradError, match="use_expert_parallel=true: it needs a size"):
        load({"use_expert_parallel": True, "expert_parallel_degree": -1})


def test_other_trainers_offload_of_activations_is_translated(load):
    deepspeed = {"activation_checkpointing": {"cpu_checkpointing": True, "profile": False}}
    assert load(deepspeed, kind="--deepspeed")[1].offload_activations
    assert load({"activation_offloading": True})[1].offload_activations


def test_a_deepspeed_config_may_be_inline(load):
    assert load({"deepspeed": DEEPSPEED})[:2] == load(DEEPSPEED, kind="--deepspeed")[:2]


def test_flags_override_a_deepspeed_file(load):
    assert load(DEEPSPEED, "--bf16 --zero 1", kind="--deepspeed")[1] == Strategy(precision="bf16", zero=1)


def test_two_files_that_disagree_are_refused(load):
    with pytest.raises(MaingradError, match=r"max_grad_norm to 1, but .*gradient_clipping sets it to 0.5"):
        load({"deepspeed": DEEPSPEED, "max_grad_norm": 1})


def test_a_static_loss_scale_stays_put(load):
    strategy = load({"fp16": {"enabled": True, "loss_scale": 4096}}, kind="--deepspeed")[1]
    assert strategy.initial_loss_scale == strategy.min_loss_scale == 4
    assert strategy.loss_scale_growth_interval > 10**15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "^c.json: optimizer.type=Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "decoupled"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type=OneCycle"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-6}}}, "starts from 0"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "host memory only"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "nothing is quantised"),
        ({"zero_optimization": {"stagee": "auto"}}, "did you mean zero_optimization.stage"),
    ],
)
def test_what_deepspeed_has_and_we_lack_is_an_error(load, content, cause):
    with pytest.raises(MaingradError, match=cause):
        load(content, kind="--deepspeed")


# Small files in the style of the published ones, for a clone that has none of those.
OUR_FILES = {
    "deepspeed/zero2": (
        {
            "bf16": {"enabled": "auto"},
            "train_batch_size": "auto",
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
        },
        Strategy(zero=2, offload=True),
    ),
    "paddlenlp/pretrain": (
        {"input_dir": "./data", "bf16": True, "fp16_opt_level": "O2", "sharding": "stage1", "do_train": True},
        Strategy(precision="bf16", zero=1),
    ),
    "trl/sft": (
        {"bf16": True, "gradient_checkpointing": True, "use_liger_kernel": True, "save_strategy": "no"},
        Strategy(precision="bf16", recompute=True),
    ),
}


@pytest.mark.parametrize("name", OUR_FILES)
def test_each_trainers_file_gives_its_strategy(load, name):
    content, expected = OUR_FILES[name]
    assert load(content, kind="--deepspeed" if name.startswith("deepspeed") else "--config")[1] == expected


FIX_DEEPSEEK = "--using_fake_gate false --autotuner_benchmark false --src_length 4097"


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ("deepspeed/dolly_z3_offload_scheduler", "", {"precision": "bf16", "zero": 3, "offload": True}),
        ("deepspeed/fastchat_z2_offload", "--fp16", {"precision": "fp16", "zero": 2, "offload": True}),
        ("deepspeed/llamafactory_z2", "", {"zero": 2, "overlap": False}),
        (
            "deepspeed/llamafactory_z3_offload",
            "--bf16",
            {"precision": "bf16", "zero": 3, "offload": True, "offload_weights": True, "overlap": False},
        ),
        ("paddlenlp/gpt3_pretrain_argument", "", {"precision": "fp16", "zero": 2}),
        ("paddlenlp/llama_pretrain_argument", "", {"precision": "bf16", "zero": 2, "tp": 2}),
        ("paddlenlp/llama2_70b_pretrain_auto_tuner", "", {"precision": "bf16", "zero": 1}),
        (
            "paddlenlp/deepseek_v3_sft_argument",
            FIX_DEEPSEEK,
            {"precision": "bf16", "zero": 1, "zero_group": 8, "pp": 8, "ep": 8}
            | {"recompute": True, "offload": True},
        ),
    ],
)
def test_published_configs(file, flags, expected):
    words = ["--deepspeed" if file.startswith("deepspeed") else "--config", shared(f"configs/{file}.json")]
    arguments, strategy, _ = resolve(*words, *flags.split())
    assert strategy == Strategy(**expected)
    assert arguments.from_scratch == ("70b" in file)
    if flags == FIX_DEEPSEEK:
        with pytest.raises(MaingradError, match=r"(?s)3 settings.*using_fake_gate"):
            resolve(*words)


def train_on_each(files, tiny):
    small = f"--model {tiny.model_name_or_path} --data {tiny.data[0]} --data_cache_dir {tiny.data_cache_dir} "
    small += "--max_steps 2 --max_length 16 --device cpu --output_dir"
    for file in files:
        words = ["--deepspeed" if file.parent.name == "deepspeed" else "--config", file]
        words += ["--tokenizer", tiny.model_name_or_path, *small.split(), f"{tiny.output_dir}/{file.stem}"]
        words += [*FIX_DEEPSEEK.split(), "--pp", 2, "--zero_group", 1, "--ep", 1] * ("deepseek" in file.name)
        runs.train(*resolve(*words)[:2])


def assert_each_trains(files, folder):
    run_ranks(2, train_on_each, files, runs.tiny_run(folder))
    for file in files:
        assert 5 < runs.column(folder / "out" / file.stem, "loss")[-1] < 6, file


def test_imported_configs_train_a_small_model(tmp_path):
    files = [tmp_path / f"{name}.json" for name in OUR_FILES]
    for file, (content, _) in zip(files, OUR_FILES.values(), strict=True):
        file.parent.mkdir()
        file.write_text(json.dumps(content))
    assert_each_trains(files, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample files")
def test_published_configs_train_a_small_model(tmp_path):
    assert_each_trains(sorted(SHARED.glob("configs/*/*.json")), tmp_path)


OWN = [option.name for group in (TrainingArguments, Strategy) for option in fields(group)]
VALUES = st.sampled_from(
    [0, 1, -1, 2, 0.5, 1e400, True, False, None, "", "auto", "epoch", "stage1", [], [1], {}]
)


# The values of these keys are checked after translation, under the option's own name.
CHECKED_AS = {key: ours for ours, keys in foreign_keys.TRANSLATED.items() for key in keys.split()}


def names_an_option(message, options):
    """As a whole word: `tp` is in "output", and `data` in "metadata"."""
    return not set(re.findall(r"\w+", message)).isdisjoint(options)


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("tp must be at least 1", True),
        ("give --tp=2", True),
        ("the output is wrong", False),
        ("pp is 0", False),
    ],
)
def test_the_check_that_a_message_names_an_option(message, named):
    assert names_an_option(message, ["tp"]) == named


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from([*CHECKED_AS, *OWN]), VALUES, max_size=3), st.booleans())
def test_any_value_of_any_key_is_taken_or_refused_in_words(load, content, paddle):
    content = content | {"sharding": "", "fp16": True} if paddle else content
    try:
        arguments = load(content)[0]
    except MaingradError as error:
        options = [*content, *(CHECKED_AS[key] for key in content.keys() & CHECKED_AS)]
        assert names_an_option(str(error), options), content
    else:
        assert arguments.max_steps is None or arguments.max_steps >= 1


@pytest.mark.parametrize("foreign", [{}, {"bf16": True}])
def test_max_steps_of_minus_one_leaves_the_length_to_the_epochs(load, foreign):
    arguments = load({"max_steps": 100, "num_train_epochs": 3} | foreign, "--max_steps -1")[0]
    assert arguments.total_steps(10) == 30


def test_warmup_steps_below_one_are_a_share(load):
    assert resolve("--warmup_steps", "0.1")[0].total_warmup_steps(95) == 10
    assert load({"warmup_steps": 0.25, "bf16": True})[0].total_warmup_steps(8) == 2
    with pytest.raises(MaingradError, match="a share below 1 or a whole number"):
        resolve("--warmup_steps", "1.5")
