"""A DPO step at a vocabulary of 128k: maingrad, TRL's DPOTrainer, and a plain loop over whole logits.

    python benchmarks/preference.py                             # fp32 on a CPU, bf16 on a GPU
    python benchmarks/preference.py --shape 1B --recompute      # Llama-3.2-1B's shape

All start from one model and take the same pairs, a step each in turn. A step is the reference's forward,
the model's forward and backward, clipping and fused AdamW. Activations are the most that the allocator holds
in a step beyond what it holds between steps, when all three keep their gradients' memory.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from itertools import accumulate

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

import maingrad
from maingrad.data import byte_tokenizer

SHAPES = {
    "small": {
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
    },
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8},
}
RATE, BETA = 1e-5, 0.1
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def ours(folder, records, recompute):
    arguments = maingrad.TrainingArguments(
        objective="dpo",
        model_name_or_path=folder,
        max_length=2048,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        warmup_steps=0,
        data_cache_dir=f"{folder}/cache",
    )
    strategy = maingrad.Strategy(precision="bf16" if CUDA else "fp32", recompute=recompute)
    trainer = maingrad.Trainer(None, arguments, strategy, train_dataset=records)
    engine, batch = trainer.engine, trainer._data.collate(list(trainer._data.train))
    trainer.model.train()
    return batch, lambda: engine.train_step(next(trainer._loss.prepare([[batch]]))).loss


def peer(folder, recompute, make_loss):
    model, reference = (AutoModelForCausalLM.from_pretrained(folder).to(DEVICE) for _ in range(2))
    if recompute:
        model.gradient_checkpointing_enable()
    loss_of = make_loss(model.train(), reference.requires_grad_(False))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=CUDA):
            loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return loss.item()

    return step


def whole_logits(batch):
    ids, labels = batch["input_ids"].to(DEVICE), batch["labels"].to(DEVICE)
    targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()

    def log_probs(model):
        logits = model(ids, use_cache=False).logits.flatten(0, 1)
        return -F.cross_entropy(logits.float(), targets, reduction="none").view(len(ids), -1).sum(1)

    def loss(model, reference):
        base = log_probs(reference)
        chosen, rejected = (log_probs(model) - base).chunk(2)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()

    return lambda model, reference: lambda: loss(model, reference)


def trl_loss(folder, records):
    import datasets
    import trl

    def make(model, reference):
        settings = {"use_cpu": not CUDA, "bf16": CUDA, "gradient_checkpointing": False, "max_length": None}
        trainer = trl.DPOTrainer(
            model,
            reference,
            args=trl.DPOConfig(f"{folder}/trl", report_to="none", **settings),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=byte_tokenizer(),
        )
        batch = {
            key: one.to(DEVICE) for key, one in trainer.data_collator(list(trainer.train_dataset)).items()
        }
        return lambda: trainer.compute_loss(model, batch)

    return make


def activations(step):
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - resting
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = (one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]")
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


def measure(config, pairs, prompt, answer, steps, recompute):
    """For each contender, its losses, its steps' seconds (CPU time on a CPU), and its activations' bytes."""
    draw = random.Random(0)
    sizes = {"prompt": prompt, "chosen": answer - 1, "rejected": answer - 1}
    records = [
        {k: "".join(draw.choices("abcdefgh ", k=size)) for k, size in sizes.items()} for _ in range(pairs)
    ]
    clock = time.perf_counter if CUDA else time.process_time
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        batch, step = ours(folder, records, recompute)
        contenders = {
            "maingrad": step,
            "TRL": peer(folder, recompute, trl_loss(folder, records)),
            "whole logits": peer(folder, recompute, whole_logits(batch)),
        }
        results = {name: {"losses": [step()], "seconds": []} for name, step in contenders.items()}
        for _ in range(steps):
            for name, step in contenders.items():
                start = clock()
                results[name]["losses"].append(step())
                results[name]["seconds"].append(clock() - start)
        return {name: results[name] | {"bytes": activations(step)} for name, step in contenders.items()}


def table(results):
    loop, peer_seconds = results["whole logits"], statistics.median(results["TRL"]["seconds"])
    lines = ["| | Activations, MiB | To the loop's | Step, s | To TRL's | Last loss |", "|---" * 6 + "|"]
    for name, result in results.items():
        seconds, pairs = (
            statistics.median(result["seconds"]),
            zip(result["losses"], loop["losses"], strict=True),
        )
        if all(math.isclose(*pair, abs_tol=0.05 if CUDA else 1e-3) for pair in pairs):
            memory = f"{result['bytes'] / 2**20:,.0f} | {result['bytes'] / loop['bytes']:.2f}"
            speed = f"{seconds:.3g} | {seconds / peer_seconds:.2f}"
            lines.append(f"| {name} | {memory} | {speed} | {result['losses'][-1]:.4f} |")
        else:
            lines.append(f"| {name} | wrong losses: {result['losses']}, not {loop['losses']} | | | | |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--recompute", action="store_true", help="for all three; it is TRL's default")
    for name, default in {"vocabulary": 128256, "pairs": 2, "prompt": 128, "answer": 256, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    config = LlamaConfig(vocab_size=given.vocabulary, tie_word_embeddings=True, **SHAPES[given.shape])
    results = measure(config, given.pairs, given.prompt, given.answer, given.steps, given.recompute)
    where = torch.cuda.get_device_name() if CUDA else f"a CPU, {torch.get_num_threads()} thread(s)"
    print(f"{vars(given)} on {where}\n\n{table(results)}")


if __name__ == "__main__":
    main()
