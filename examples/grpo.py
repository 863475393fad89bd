"""Teaches a chat model to answer rightly and briefly, with TRL's GRPO trainer on maingrad's engine.

python examples/grpo.py
torchrun --nproc-per-node 2 examples/grpo.py --zero 2
torchrun --nproc-per-node 3 examples/grpo.py --tp 3
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import maingrad

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output_dir", default="build/grpo")
parser.add_argument("--max_steps", type=int, default=10)
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--tp", type=int, default=1)
flags = parser.parse_args()

COLOURS = {"snow": "white", "grass": "green", "coal": "black", "a lemon": "yellow", "a tomato": "red"}
prompts = [
    {"prompt": [{"role": "user", "content": f"What colour is {thing}?"}], "colour": colour}
    for thing, colour in COLOURS.items()
]


def right_and_brief(completions, colour, **_):
    answers = [turns[0]["content"].lower() for turns in completions]
    return [(wanted in answer) - len(answer) / 100 for answer, wanted in zip(answers, colour, strict=True)]


config = GRPOConfig(
    output_dir=flags.output_dir,
    max_steps=flags.max_steps,
    learning_rate=2e-5,
    per_device_train_batch_size=8,
    num_generations=8,
    max_completion_length=24,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = GRPOTrainer(flags.model, right_and_brief, config, train_dataset=Dataset.from_list(prompts))
maingrad.attach(trainer, maingrad.Strategy(zero=flags.zero, tp=flags.tp))
trainer.train()
trainer.save_model()
