"""What the proof of a split costs at a published model's size, beside the FP32 bytes of its largest block.

python benchmarks/proof.py deepseek_v3 --tp 8 --cp 2
"""

import argparse
import resource
import time
from collections import Counter

import torch
import transformers

import maingrad
from maingrad.parallel.proof.search import prove
from maingrad.parallel.splitting import what_stays_whole
from maingrad.runtime.engine_plan import plan_engine

GIB = 2**30


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", help="a model_type, whose config's defaults are used")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--cp", type=int, default=2)
    options = parser.parse_args()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    with maingrad.empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(options.family)
        )
    strategy = maingrad.Strategy(tp=options.tp, sequence_parallel=options.tp > 1, cp=options.cp)
    estimate = plan_engine(model, {}, strategy, options.tp * options.cp, torch.bfloat16)
    blocks = Counter()
    for spec in estimate.specs:
        blocks[spec.block] += 4 * torch.Size(spec.shape).numel() * (spec.block is not None)

    before, start = peak_bytes(device), time.perf_counter()
    choices = prove(model, estimate.plan, strategy, estimate.choices, device, torch.bfloat16)
    seconds, grown = time.perf_counter() - start, peak_bytes(device) - before
    print(
        f"{options.family} on {device}: {len({*choices.twins.values()})} kind(s) in {seconds:.1f} s and "
        f"{grown / GIB:.2f} GiB; the largest block has {max(blocks.values()) / GIB:.2f} GiB"
    )
    print("kept whole:", what_stays_whole(choices) or "nothing")


if __name__ == "__main__":
    main()
