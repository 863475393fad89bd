"""Teaches a chat model to answer briefly, with TRL's GRPO trainer on maingrad's engine.

python examples/grpo.py
torchrun --nproc-per-node 2 examples/grpo.py --zero 2
torchrun --nproc-per-node 2 examples/grpo.py --tp 2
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

THINGS = ["snow", "grass", "the sky", "a lemon", "coal", "a tomato", "milk", "a carrot", "the sun", "a frog"]
prompts = [{"prompt": [{"role": "user", "content": f"What colour is {thing}?"}]} for thing in THINGS]


def brevity(completion_ids, **_):
    return [-len(ids) / 24 for ids in completion_ids]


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
trainer = GRPOTrainer(flags.model, brevity, config, train_dataset=Dataset.from_list(prompts))
maingrad.attach(trainer, maingrad.Strategy(zero=flags.zero, tp=flags.tp))
trainer.train()
trainer.save_model()
