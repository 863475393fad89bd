# From the repository's folder: maingrad train --config examples/dpo.yaml [--data YOUR_FILE]
objective: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Forty-eight model-written pairs that prefer the bare answer to a whole sentence.
data: examples/pairs.jsonl
output_dir: build/dpo
eval_fraction: 0.25
num_train_epochs: 2
loss_type: [sigmoid, sft]
learning_rate: 5e-5
global_batch_size: 8
per_device_train_batch_size: 4
