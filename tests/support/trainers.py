"""transformers' and TRL's trainers on tiny models, as a user's script builds them: stock, or attached."""

import os
import random
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from ranks import close_groups, run_ranks
from safetensors.torch import load_file

import maingrad
from maingrad.data import byte_tokenizer

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WORDS = ("a", "to", "be", "or", "not", "mind", "sea", "arms")
_SIZES = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
_FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 3.0, "sliding_window": 8},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
# Every run has these, so that Adam does not blow up the rounding in a gradient that is near zero.
_COMMON = {"learning_rate": 1e-3, "adam_epsilon": 1e-6, "weight_decay": 0.1, "warmup_steps": 1}
_COMMON |= {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
_COMMON |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
_COMMON |= {
    "per_device_eval_batch_size": 2,
    "log_level": "error",
    "bf16": False,
    "dataloader_pin_memory": False,
}


def write_models(folder):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    for family, changes in _FAMILIES.items():
        torch.manual_seed(0)
        ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        config = transformers.AutoConfig.for_model(family, **_SIZES | ids | changes, initializer_range=0.1)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # One token in ten ends a completion, so that replicas finish at different lengths.
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(24)]
        model.save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    return folder


def records(kind, count, seed, tokenizer):
    draw = random.Random(seed)

    def turn(role):
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 4)))}]

    def record():
        if kind == "Trainer":
            return {"input_ids": tokenizer(turn("")[0]["content"] + " end")["input_ids"]}
        answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
        return {"prompt": turn("user")} | {name: turn("assistant") for name in answers}

    return datasets.Dataset.from_list([record() for _ in range(count)])


def reward(completion_ids, **_):
    return [sum(ids) % 7 + len(ids) / 3 for ids in completion_ids]


def accuracy(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    logits = logits[0] if isinstance(logits, tuple) else logits
    real = labels[:, 1:] != -100
    return {"rows": len(labels), "top_logit": logits[:, :-1].max(-1)[real].mean()}


@dataclass(frozen=True)
class Run:
    kind: str
    strategy: dict | None = None
    """None for the stock trainer."""
    args: dict = field(default_factory=dict)
    family: str = "llama"
    lora: dict | None = None

    def stock(self):
        return replace(self, strategy=None)

    def __str__(self):
        return " ".join([self.kind, self.family, *["lora"] * (self.lora is not None), str(self.strategy)])


def as_torchrun():
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CI": "1"}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ |= {"RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
        os.environ |= {"LOCAL_RANK": "0" if torch.cuda.is_available() else rank, "MASTER_ADDR": "127.0.0.1"}
    transformers.logging.set_verbosity_error()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def build(run, models, output, **parts):
    """The trainer, and what `attach` returned."""
    import peft
    import trl

    as_torchrun()
    path = str(models / run.family)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    options = _COMMON | {"output_dir": str(output), "use_cpu": not torch.cuda.is_available()}
    data = {"train_dataset": (48, 0), "eval_dataset": (7, 1)}
    parts = {name: records(run.kind, *how, tokenizer) for name, how in data.items()} | parts
    lora = run.lora is not None and peft.LoraConfig(r=4, task_type="CAUSAL_LM", **run.lora)
    if run.kind == "Trainer":
        torch.manual_seed(0)
        model, kind = peft.get_peft_model(model, lora) if lora else model, transformers.Trainer
        config = transformers.TrainingArguments
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        parts = {"data_collator": collator, "compute_metrics": accuracy} | parts
    else:
        kind, config = getattr(trl, f"{run.kind}Trainer"), getattr(trl, f"{run.kind}Config")
        options["model_init_kwargs"] = {"use_kernels": False}  # for the reference model
        parts = {"peft_config": lora or None} | parts
    if run.kind == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 12, "beta": 0.1, "temperature": 0.9}
        parts = {"reward_funcs": reward} | parts
    trainer = kind(**{"model": model} | parts, args=config(**options | run.args), processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, run.strategy is not None and maingrad.attach(trainer, maingrad.Strategy(**run.strategy))


def outcome(trainer, output):
    """The logs without timings, and the weights as `save_model` writes them."""
    trainer.save_model(output / "final")
    trainer.accelerator.wait_for_everyone()
    weights = {k: v for path in (output / "final").glob("*.safetensors") for k, v in load_file(path).items()}
    timed = ("runtime", "per_second", "_time")
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(timed)}
        for entry in trainer.state.log_history
    ]
    return {"weights": weights, "logs": logs}


def train(run, models, output):
    trainer, _ = build(run, models, output)
    trainer.train()
    trainer.evaluate()
    return outcome(trainer, output)


def _each(function, runs, models, folder):
    results = []
    for number, run in enumerate(runs):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", "maingrad (cannot|keeps|has not)")
                results.append(function(run, models, Path(folder, str(number))))
        except Exception as error:
            raise AssertionError(f"in {run}") from error
        close_groups()
    return results


def on_ranks(world, runs, models, function=train):
    """For each run, each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        found = run_ranks(world, _each, function, runs, models, folder, timeout=900, backend=backend)
    return list(zip(*found, strict=True))


def assert_same(found, expected, *, weights=1e-4, logs=1e-4):
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=weights)
    assert [sorted(entry) for entry in found["logs"]] == [sorted(entry) for entry in expected["logs"]]
    torch.testing.assert_close(_numbers(found), _numbers(expected), rtol=logs, atol=logs, equal_nan=True)


def _numbers(result):
    entries = enumerate(result["logs"])
    return {f"{at} {k}": float("nan" if v is None else v) for at, entry in entries for k, v in entry.items()}


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def line_trainer(output, **args):
    """A stock Trainer of a plain module. Attached, it wrote tests/fixtures/attach-v1 at its second step."""
    as_torchrun()
    points = [{"x": torch.tensor([at / 8, 1 - at / 4]), "labels": torch.tensor([at / 2])} for at in range(16)]
    model = Line(2, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    options = _COMMON | {"output_dir": str(output), "use_cpu": True, "max_steps": 4, "learning_rate": 0.1}
    options |= {"train_sampling_strategy": "sequential"} | args
    return transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=points)
