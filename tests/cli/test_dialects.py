"""Each trainer's ordinary file runs as it is, with that trainer's meaning."""

import dataclasses
import json
from pathlib import Path

import pytest
import runs
import transformers
from configs import resolve, shared

import maingrad
from maingrad import MaingradError, Strategy, TrainingArguments
from maingrad.data import byte_tokenizer, load_samples
from maingrad.train import foreign_keys

CHAT = {"messages": [{"role": "user", "content": "why?"}, {"role": "assistant", "content": "so"}]}
PAIR = {"prompt": "a long question", "completion": "ok"}
ALPACA = {"instruction": "add", "input": "1 2", "output": "3"}

FILES = {
    "trl": """
model_name_or_path: model
dtype: bfloat16
attn_implementation: flash_attention_2
dataset_name: chats
dataset_num_proc: 1
use_peft: true
lora_r: 4
max_length: 128
eval_strategy: steps
eval_steps: 0.5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
learning_rate: 1.0e-3
gradient_checkpointing_kwargs: {use_reentrant: false}
push_to_hub: true
hub_strategy: every_save
report_to: [none]
""",
    "llamafactory": """
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: lora
lora_target: q_proj,v_proj
dataset: sums, talk
template: default
cutoff_len: 128
max_samples: 3
preprocessing_num_workers: 1
plot_loss: true
overwrite_output_dir: true
per_device_train_batch_size: 2
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null
val_size: 2
""",
    "axolotl": """
base_model: model
model_type: LlamaForCausalLM
tokenizer_type: AutoTokenizer
load_in_8bit: false
chat_template: chatml
datasets:
  - path: data/sums.jsonl
    type: alpaca
  - path: json
    data_files: [chats/train.jsonl]
    type: chat_template
    field_messages: messages
    message_property_mappings: {role: role, content: content}
    roles_to_train: [assistant]
dataset_prepared_path: last_run_prepared
val_set_size: 0.25
adapter:
lora_r: 8
sequence_len: 128
sample_packing: false
pad_to_sequence_len: true
wandb_project:
micro_batch_size: 2
num_epochs: 2
optimizer: adamw_bnb_8bit
learning_rate: 0.0002
bf16: auto
fp16:
flash_attention: true
evals_per_epoch: 2
saves_per_epoch: 1
special_tokens: {pad_token: "<|pad|>"}
fsdp: [full_shard, auto_wrap]
fsdp_config: {fsdp_state_dict_type: FULL_STATE_DICT, fsdp_offload_params: false}
""",
    "paddleformers": """
model_name_or_path: model
train_dataset_type: messages
eval_dataset_type: messages
train_dataset_path: chats/train.jsonl
train_dataset_prob: "1.0"
eval_dataset_path: chats/test.jsonl
max_seq_len: 128
mix_strategy: concat
template: chatml
_attn_implementation: flashmask
stage: SFT
fine_tuning: full
do_eval: true
tensor_model_parallel_size: 1
sharding: stage2
recompute_granularity: full
recompute_method: uniform
recompute_num_layers: 1
min_lr: 1.0e-6
bf16: true
fp16_opt_level: O2
save_checkpoint_format: flex_checkpoint
""",
    "transformers": """
config_name: model
tokenizer_name: model
train_file: data.jsonl
block_size: 16
do_train: true
do_eval: true
validation_split_percentage: 30
max_train_samples: 2
use_fast_tokenizer: true
""",
}
EXPECTED = {
    "trl": (
        {"data": ("chats/train.jsonl",), "eval_data": ("chats/test.jsonl",), "min_learning_rate": 1e-4}
        | {"lora_rank": 4, "lora_alpha": 32, "lora_dropout": 0.05, "num_train_epochs": 3, "seed": 42},
        Strategy(precision="bf16", recompute=True),
    ),
    "llamafactory": (
        {"data": ("data/sums.jsonl", "data/../chats/train.jsonl"), "max_records": 3, "lora_rank": 8}
        | {"lora_target_modules": ("q_proj", "v_proj"), "learning_rate": 5e-5, "max_eval_samples": 2},
        Strategy(precision="bf16", recompute=True),
    ),
    "axolotl": (
        {"data": ("data/sums.jsonl", "chats/train.jsonl"), "lora_rank": None, "eval_steps": 0.25}
        | {"truncation_mode": "drop", "lr_scheduler_type": "cosine", "warmup_ratio": 0.03}
        | {"pad_token": "<|pad|>", "chat_template": "chatml", "save_steps": "epoch"},
        Strategy(zero=3),
    ),
    "paddleformers": (
        {"eval_data": ("chats/test.jsonl",), "max_length": 128, "min_learning_rate": 1e-6, "lora_rank": None},
        Strategy(precision="bf16", zero=2, recompute=True),
    ),
    "transformers": (
        {"model_name_or_path": "model", "from_scratch": True, "packing": True, "eval_fraction": 0.3},
        Strategy(precision="fp32"),
    ),
}
LOCAL = "--data_cache_dir cache --device cpu --peak_tflops 1"


def write(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def folder(tmp_path, load):
    runs.tiny_run(tmp_path, max_position_embeddings=128)
    write("chats/train.jsonl", [CHAT] * 4)
    write("chats/test.jsonl", [CHAT])
    write("data/sums.jsonl", [ALPACA] * 4)
    talk = {
        "file_name": "../chats/train.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
    }
    talk["tags"] = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
    write("data/dataset_info.json", [{"sums": {"file_name": "sums.jsonl"}, "talk": talk}])
    return load


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_keeps_its_meaning_and_trains(folder, name):
    arguments, strategy, _ = folder(FILES[name], LOCAL)
    expected, layout = EXPECTED[name]
    assert {key: getattr(arguments, key) for key in expected} == expected and strategy == layout
    runs.train(arguments, strategy)
    assert 5 < runs.column("out", "eval_loss")[-1] < 6


def test_trls_adapters_go_where_peft_puts_them(folder):
    runs.train(*folder(FILES["trl"], LOCAL + " --max_steps 4")[:2])
    assert sorted(json.loads(Path("out/adapter_config.json").read_text())["target_modules"]) == [
        "q_proj",
        "v_proj",
    ]
    assert [row["step"] for row in runs.metrics("out") if "eval_loss" in row] == [2, 4]


@pytest.mark.parametrize(
    ("keys", "chat", "pair"),
    [
        ("", "all", "answer"),
        ("assistant_only_loss: false", "all", "answer"),
        ("completion_only_loss: true", "all", "answer"),
        ("completion_only_loss: false", "all", "all"),
        ("assistant_only_loss: true", "answer", "answer"),
    ],
)
def test_trls_two_switches_choose_the_targets(folder, keys, chat, pair):
    arguments = folder(f"use_peft: false\n{keys}\n", LOCAL)[0]
    spoken = {"prompt": CHAT["messages"][:1], "completion": CHAT["messages"][1:]}
    for record, trained in ((CHAT, chat), (PAIR, pair), (spoken, pair)):
        write("one.jsonl", [record])
        counts = load_samples("one.jsonl", byte_tokenizer(), 128, arguments).counts
        assert counts.targets == (counts.tokens - 1 if trained == "all" else 3)


def test_every_argument_of_trl_and_transformers_is_known_and_their_defaults_are_ours(load):
    trl = pytest.importorskip("trl")
    groups = (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, transformers.TrainingArguments)
    theirs = {
        one.name: one.default for group in groups[::-1] for one in dataclasses.fields(group) if one.init
    }
    plain = {key: value for key, value in theirs.items() if isinstance(value, bool | int | float | str)}
    plain |= {"do_train": True, "use_peft": True}
    written, strategy, _ = load({key: getattr(value, "value", value) for key, value in plain.items()})
    implied, same, _ = load({"use_peft": True})
    results = [
        "learning_rate",
        "num_train_epochs",
        "per_device_train_batch_size",
        "seed",
        "lora_rank",
        "lora_alpha",
        "lora_dropout",
        "assistant_only_loss",
        "warmup_steps",
        "lr_scheduler_type",
        "weight_decay",
        "max_grad_norm",
        "packing",
    ]
    assert [getattr(written, name) for name in results] == [getattr(implied, name) for name in results]
    assert strategy == same
    own = {name for one in dataclasses.fields(written) for name in (one.name, *one.metadata["aliases"])}
    assert not theirs.keys() - own - foreign_keys.KEYS - {"deepspeed"}


def test_every_name_of_paddleformers_is_known():
    names = json.loads(shared("reference/paddleformers_unknown_names.json").read_text())["names"]
    assert not set(names) - foreign_keys.KEYS - {"recompute_modules"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("stage: rm", "stage=rm: flags train a causal language model, with --objective"),
        ("base_model: m\nadapter: qlora", "adapter=qlora: flags train the whole model or plain LoRA"),
        ("finetuning_type: freeze", "finetuning_type=freeze"),
        ("datasets: [{path: a.jsonl, type: oasst}]", "datasets.0.type=oasst: of the prompt styles"),
        ("datasets: [{path: a.jsonl, split: 'train[:5%]'}]", "a local data set is read whole"),
        ("datasets: [{path: a.jsonl, roles_to_train: [user]}]", "the assistant's turns are trained on"),
        ("datasets: [{path: a.jsonl, weight: 2}]", "unknown key datasets.0.weight"),
        ("datasets: [{type: alpaca}]", "each data set needs a path"),
        ("dataset: nowhere", "nowhere is no file, and data/dataset_info.json does not list it"),
        ("mix_strategy: by_length", "it takes concat"),
        ("loss_type: dft", "the loss is plain cross-entropy"),
        ("plugins: [mine.Plugin]", "plugins do not run here"),
        ("lr_scheduler_kwargs: {timescale: 3}", "unknown key lr_scheduler_kwargs.timescale"),
        ('"\\e[2Jkey": 1', r"unknown key \\x1b\[2Jkey"),
    ],
)
def test_what_would_change_the_result_is_refused(load, content, cause):
    with pytest.raises(MaingradError, match=cause):
        load(content)


def trained(arguments):
    tokenizer = byte_tokenizer()
    samples = load_samples(arguments.data, tokenizer, 128, arguments)
    return [tokenizer.decode(one["labels"][one["labels"] >= 0], skip_special_tokens=True) for one in samples]


def test_each_data_set_keeps_its_own_fields(folder):
    write("data/own.jsonl", [{"ask": "add", "input": "4 5", "output": "old", "say": "new"}])
    own = {"file_name": "own.jsonl", "columns": {"prompt": "ask", "query": "input", "response": "say"}}
    write("data/dataset_info.json", [{"sums": {"file_name": "sums.jsonl"}, "own": own}])
    arguments = folder("finetuning_type: full\ndataset: own,sums\nmax_samples: 1", LOCAL)[0]
    assert trained(arguments) == ["new", "3"]
    assert "add\n\n4 5" in byte_tokenizer().decode(
        load_samples(arguments.data, byte_tokenizer(), 99, arguments)[0]["input_ids"]
    )
    with pytest.raises(MaingradError, match="source_options names b, but neither"):
        TrainingArguments(data="a", source_options="b:record_format=text")


@pytest.mark.parametrize(
    "content",
    [
        "base_model: m\ndatasets: [{path: both.jsonl, type: completion}]",
        "dataset_name: both.jsonl\nbf16: true",
    ],
)
def test_where_their_trainer_takes_the_text_so_do_we(folder, content):
    write("both.jsonl", [ALPACA | {"text": "a whole text"}])
    assert trained(folder(content, LOCAL)[0])[0].endswith("whole text")


def test_each_hub_data_set_keeps_its_own_configuration_and_split(load):
    content = "datasets: [{path: a/b, name: x, split: 'train[:5%]'}, {path: a/b, name: y, revision: v2}]"
    assert load(content)[0].data == ("a/b#x:train[:5%]", "a/b@v2#y")
    flags = "--dialect trl --dataset_name a/b --eval_strategy steps --dataset_test_split dev"
    assert resolve(*flags.split())[0].eval_data == ("a/b:dev",)


def test_a_named_template_is_never_replaced_by_the_plain_one(folder):
    with pytest.raises(MaingradError, match="the tokenizer has no chat template"):
        trained(folder("base_model: m\nchat_template: llama3", LOCAL + " --data chats/train.jsonl")[0])


@pytest.mark.parametrize(
    ("content", "rank"),
    [
        ("dataset_name: a/b\nlora_r: 8\ngradient_checkpointing: true", 8),
        ("lora_rank: 8\nsample_packing: true", 8),
        ("train_file: a\nbf16: true\nglobal_batch_size: 4", None),
        ("model: m\ntemplate: chatml", None),
        ("data: a\ntensor_model_parallel_size: 2", None),
    ],
)
def test_a_borrowed_key_does_not_bring_its_trainers_defaults(load, content, rank):
    arguments = load(content)[0]
    assert (arguments.lora_rank, arguments.seed, arguments.num_train_epochs) == (rank, 0, None)


def test_differences_are_printed_and_flags_override_data(folder):
    arguments, _, notes = folder(FILES["axolotl"], "--data data.jsonl")
    assert arguments.data == ("data.jsonl",) and notes.startswith("c.yaml (Axolotl), translated:")
    assert "optimizer: AdamW keeps its moments in FP32" in notes.partition("not the same here")[2]


def test_a_file_with_our_names_keeps_our_defaults_unless_a_dialect_is_named(load):
    content = "data: a.jsonl\npacking: true\nbf16: true\nlora_r: 4\n"
    arguments, _, notes = load(content)
    assert arguments == TrainingArguments(data="a.jsonl", packing=True, lora_rank=4, warmup_steps=0)
    assert "--dialect" in notes and "--dialect" in load("dataset_name: a/b")[2]
    assert load(content, "--dialect trl")[0].learning_rate == 2e-5
    assert resolve("--dialect", "transformers")[0].num_train_epochs == 3


@pytest.mark.parametrize(
    ("limits", "tokens", "evaluated"),
    [({"max_records": 3}, 18, 18), ({"max_train_samples": 2, "max_eval_samples": 1}, 6, 1)],
)
def test_limits_take_the_first_samples(tmp_path, limits, tokens, evaluated):
    arguments = runs.tiny_run(tmp_path)
    trainer = maingrad.Trainer(args=dataclasses.replace(arguments, eval_data=arguments.data, **limits))
    trainer.train()
    assert runs.column(arguments.output_dir, "num_tokens")[-1] == tokens
    assert runs.column(arguments.output_dir, "eval_count") == [evaluated]


def test_in_python_their_name_works_or_the_error_names_ours():
    assert TrainingArguments(max_seq_length=9, lora_r=2) == TrainingArguments(max_length=9, lora_rank=2)
    with pytest.raises(MaingradError) as error:
        TrainingArguments(bf16=True, eval_strategy="epoch", remove_unused_columns=False, zero=1, sed=1)
    for remedy in ("Strategy(precision=", "(eval_steps=", "leave it out", "Strategy(zero=", "mean seed?"):
        assert remedy in str(error.value)
    with pytest.raises(TypeError, match="optimizers: give `optimizer` and `scheduler`"):
        maingrad.Trainer(optimizers=(None, None))
    with pytest.raises(MaingradError, match="processing_class is another name for tokenizer"):
        maingrad.Trainer(processing_class=1, tokenizer=1)
