"""benchmarks/experts.py, at a tiny size."""

import subprocess
import sys

import pytest
import transformers
from paths import ROOT


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(transformers.distributed.DistributedConfig, "ep_implementation"),
    reason="this transformers has no expert parallel by all-to-all",
)
def test_each_rank_has_half_of_the_experts_state_and_every_peer_has_maingrads_losses():
    flags = "--hidden 64 --layers 1 --experts 32 --length 16 --steps 1"
    command = [sys.executable, ROOT / "benchmarks" / "experts.py", *flags.split()]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.count("| 2.2 | 1.1 | 0.500 |") == 2
    assert all(f"\n| {name} | " in printed for name in ("maingrad", "fsdp2", "transformers-ep"))
