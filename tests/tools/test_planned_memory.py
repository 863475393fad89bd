"""benchmarks/planned_memory.py, which stands in for the engine's peers, runs every stage."""

import subprocess
import sys

import pytest
from paths import ROOT


@pytest.mark.slow
def test_single_ranks_of_a_pipeline_take_their_steps():
    flags = "--job tiny:8 --device cpu --max_length 32 --pp 2"
    command = [sys.executable, ROOT / "benchmarks" / "planned_memory.py", *flags.split()]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "--pp 2" in printed and printed.count("planned") == 2, printed
