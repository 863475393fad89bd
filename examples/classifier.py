"""Trains a text classifier on a CSV file with the columns `text` and `category`, such as BANKING77's.

python examples/classifier.py banking77_test.csv
torchrun --nproc-per-node 2 examples/classifier.py banking77_test.csv --zero 2
"""

import argparse

from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

import maingrad
from maingrad.data import read_records

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output_dir", default="build/classifier")
parser.add_argument("--epochs", type=float, default=3)
parser.add_argument("--zero", type=int, default=0)
flags = parser.parse_args()

rows = [record.fields for record in read_records([flags.file])]
names = sorted({row["category"] for row in rows})
tokenizer = AutoTokenizer.from_pretrained(flags.model)
samples = [{**tokenizer(row["text"], truncation=True), "label": names.index(row["category"])} for row in rows]

set_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(flags.model, id2label=dict(enumerate(names)))
arguments = maingrad.TrainingArguments(
    output_dir=flags.output_dir,
    num_train_epochs=flags.epochs,
    global_batch_size=32,
    per_device_train_batch_size=16,
    learning_rate=3e-4,
    eval_fraction=0.1,
    metric_for_best_model="accuracy",
    logging_steps=20,
)
strategy = maingrad.Strategy(zero=flags.zero)
maingrad.Trainer(model, arguments, strategy, train_dataset=samples, tokenizer=tokenizer).train()
