"""The default model's loss over many steps: plain fp32, maingrad in bf16 on two layouts, and plain bf16.

    python benchmarks/curves.py --steps 1000 --chart docs/reference/curves.svg

All four start from the same weights, and see the same samples in the same order. It needs matplotlib.
"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from launch import on_ranks

import maingrad
from maingrad.kernels.matmul import EmulatedMatmuls
from maingrad.train.model import _small_llama

ROWS, LENGTH, RATE = 8, 128, 1e-3
RUNS = {
    "PyTorch, fp32": (1, torch.float32, "#444444"),
    "maingrad, bf16, zero 2": (2, {"zero": 2}, "#0072b2"),
    "maingrad, bf16, tp 2": (2, {"tp": 2}, "#009e73"),
    "PyTorch, plain bf16": (1, torch.bfloat16, "#d55e00"),
}


def train(how, steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as each of two ranks has
    model = transformers.LlamaForCausalLM(_small_llama(LENGTH))
    text = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH, 1)
    starts = torch.randint(len(text), (steps, ROWS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.0)
    scheduler = transformers.get_scheduler("linear", optimizer, steps // 20, steps)
    if isinstance(how, dict):
        strategy = maingrad.Strategy(precision="bf16", **how)
        engine = maingrad.Engine(
            model, optimizer, strategy, max_grad_norm=1, scheduler=scheduler, device="cpu"
        )
        shares = (text[rows[engine.dp_rank :: engine.dp_size]] for rows in starts)
        return [engine.train_step([{"input_ids": ids, "labels": ids}]).loss for ids in shares]
    for parameter in model.parameters():
        parameter.data = parameter.data.to(how)
    losses = []
    for rows in starts:
        with EmulatedMatmuls(
            how
        ):  # the same arithmetic as torch's bf16 products, which a CPU may only emulate
            loss = model(input_ids=text[rows], labels=text[rows], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--chart", type=Path, default=Path("curves.svg"))
    arguments = parser.parse_args()
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    window, exact = max(1, arguments.steps // 50), None
    for name, (ranks, how, colour) in RUNS.items():
        losses = on_ranks(ranks, "cpu", train, how, arguments.steps)[0]
        print(f"| {name} | {statistics.mean(losses[-5 * window :]):.4f} |", flush=True)
        means = torch.tensor(losses).unfold(0, window, window).mean(1)
        exact = means if exact is None else exact
        steps = range(window, arguments.steps + 1, window)
        left.plot(steps, means, color=colour, label=name)
        right.plot(steps, means - exact, color=colour)
    left.set(xlabel="step", ylabel=f"training loss, mean of {window} steps")
    right.set(xlabel="step", ylabel="difference from fp32")
    left.legend(frameon=False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
