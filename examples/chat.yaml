# maingrad train --config examples/chat.yaml [--data YOUR_FILE]
model: HuggingFaceTB/SmolLM2-135M-Instruct
# data/identity.json of LLaMA-Factory: 91 Alpaca records that tell a model who it is.
data: identity.json
output_dir: build/chat
num_train_epochs: 2
learning_rate: 2e-4
global_batch_size: 8
per_device_train_batch_size: 4
