"""Expert parallel on CPU ranks: the experts' state on each rank, and the step's time beside the peers'.

    python benchmarks/experts.py

State is the experts' weights, gradients and AdamW's moments, counted from the tensors that a rank holds after
a step without ZeRO. For the times, maingrad shards the other weights with ZeRO 3, as the peers do with FSDP2.
All train the same model on the same tokens, each in its own processes, and the run fails if the losses part.
"""

import argparse
import statistics

import torch
import torch.distributed as dist
import transformers
from contenders import Ours
from launch import on_ranks
from results import faults
from throughput import WARM_UP, measure
from workloads import Workload, llama, with_experts

AIMS = {"fsdp2": 0.6, "transformers-ep": 0.9, "transformers-ep-all-reduce": 0.9, "fsdp2-whole": None}
"""For maingrad's time, as a share of each peer's. The last one holds all experts through a step."""
SIZES = {"hidden": 512, "layers": 2, "experts": 64, "per_token": 8, "length": 128, "ranks": 2}


def expert_state(workload, ep):
    model = workload.model()
    step = Ours(workload, model, ep=ep, zero=0)
    step(workload.batches(0, dist.get_rank())[:1])
    (group,) = step.optimizer.param_groups
    held = {}
    for (name, weight), master in zip(model.named_parameters(), group["params"], strict=True):
        if ".experts." in name:
            moments = [value for key, value in step.optimizer.state[master].items() if key != "step"]
            held |= {one.data_ptr(): one.nbytes for one in (weight, weight.main_grad, master, *moments)}
    return sum(held.values())


def expert_states(workload):
    return expert_state(workload, 1), expert_state(workload, workload.ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--steps", type=int, default=5, help=f"timed steps, after {WARM_UP} that are not")
    parser.add_argument("--rounds", type=int, default=1, help="how often each contender is started")
    options = parser.parse_args()
    hidden, ranks = options.hidden, options.ranks
    if ranks < 2 or options.experts % ranks:
        parser.error("--ranks must be 2 or more, and divide --experts")
    config = llama(hidden, 3 * hidden, options.layers, 8, 2, 8 * hidden)
    workload = Workload(
        f"Qwen3-MoE, {options.layers} blocks of {hidden}, {options.per_token} of {options.experts} experts",
        with_experts(config, options.experts, options.per_token, hidden * 3 // 8),
        rows=2,
        length=options.length,
        peers=tuple(AIMS),
        micro_batches=2,
        ranks=ranks,
        device="cpu",
        strategy={"precision": "fp32", "zero": 3, "ep": ranks},
    )
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n{workload}\n")

    print(f"| Rank | Expert state, MiB | With ep={ranks} | Share |\n|---|---|---|---|")
    states = on_ranks(ranks, "cpu", expert_states, workload)
    for rank, (whole, split) in enumerate(states):
        print(f"| {rank} | {whole / 2**20:.1f} | {split / 2**20:.1f} | {split / whole:.3f} |", flush=True)

    results = {}
    for _ in range(options.rounds):  # in turn, so that a machine that slows down slows all
        for name in (*workload.peers, "maingrad"):
            result = on_ranks(ranks, "cpu", measure, workload, name, options.steps)[0]
            result["seconds"] += results.get(name, {}).get("seconds", [])
            results[name] = result
            if wrong := faults(results):
                raise SystemExit(f"{wrong}, where FSDP2 has {results['fsdp2']['losses']}")

    medians = {name: statistics.median(result["seconds"]) for name, result in results.items()}
    print("\n| | Step, ms | Last loss | maingrad's time, of this one's | Aim |\n|---|---|---|---|---|")
    for name, median in medians.items():
        share, aim = medians["maingrad"] / median, AIMS.get(name)
        verdict = f"{aim}: {'met' if share <= aim else '**missed**'}" if aim else ""
        print(
            f"| {name} | {median * 1e3:.0f} | {results[name]['losses'][-1]:.4f} | {share:.2f} | {verdict} |"
        )
    if any(split * ranks != whole for whole, split in states):
        raise SystemExit(f"a rank's expert state is not 1/{ranks}")


if __name__ == "__main__":
    main()
