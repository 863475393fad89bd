"""A model placed by hand on a pipeline x data x tensor mesh, and trained in bf16 with FP32 gradients.

torchrun --nproc-per-node 8 examples/semi_automatic.py            # 1, 2 and 4 ranks work too
torchrun --nproc-per-node 8 examples/semi_automatic.py --static   # compiled, as a 1F1B pipeline
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from maingrad import auto
from maingrad.auto import Replicate, Shard

WIDTH, BATCH = 32, 32
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Stage(nn.Module):
    """Its first matrix is split by rows and its second by columns, so the pair needs one sum."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.up.weight = auto.shard_tensor(self.up.weight, mesh, [Replicate(), Shard(0)])
        self.up.bias = auto.shard_tensor(self.up.bias, mesh, [Replicate(), Shard(0)])
        self.down.weight = auto.shard_tensor(self.down.weight, mesh, [Replicate(), Shard(1)])
        auto.shard_layer(self, mesh)  # replicates the rest

    def forward(self, x):
        x = auto.reshard(x, self.mesh, [Shard(0), Replicate()])  # from the stage before, if there is one
        return x + self.down(F.gelu(self.up(x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--static", action="store_true")
    parser.add_argument("--output", help="a folder for a checkpoint")
    arguments = parser.parse_args()

    stages, splits = (2 if WORLD % 2 == 0 else 1), (2 if WORLD % 8 == 0 else 1)
    mesh = auto.ProcessMesh(torch.arange(WORLD).view(stages, -1, splits), dim_names=["pp", "dp", "tp"])
    first, last = mesh[0], mesh[-1]

    torch.manual_seed(0)
    inputs = torch.randn(arguments.steps * BATCH, WIDTH)
    rows = TensorDataset(inputs, inputs.flip(1).tanh())
    loader = auto.shard_dataloader(DataLoader(rows, BATCH, shuffle=True), [first, last], shard_dims="dp")

    model = nn.Sequential(Stage(first), Stage(last))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer = auto.decorate(model, optimizer, precision="bf16", max_grad_norm=1.0)
    auto.shard_optimizer(optimizer, auto.ShardingStage1("dp"), 4 if arguments.static else 1)
    static = auto.to_static(model, loader, F.mse_loss, optimizer) if arguments.static else None

    for step, (x, y) in enumerate(loader, 1):
        if static is not None:
            loss = static(x, y)
        else:
            loss = F.mse_loss(model(x).float(), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            whole = auto.unshard_dtensor(loss.detach())  # only the last stage has the loss
            if RANK == 0:
                print(f"step {step}: loss {whole:.4f}")

    if arguments.output:
        auto.save_state_dict({"model": model.state_dict(), **optimizer.state_dict()}, arguments.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
