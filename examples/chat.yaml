# From the repository's folder: maingrad train --config examples/chat.yaml [--data YOUR_FILE]
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Sixteen made-up chats that give the model a name.
data: examples/chats.jsonl
output_dir: build/chat
num_train_epochs: 5
learning_rate: 2e-4
global_batch_size: 8
per_device_train_batch_size: 4
