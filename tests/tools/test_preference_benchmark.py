"""benchmarks/preference.py runs, and its contenders agree."""

import subprocess
import sys

import pytest
from paths import ROOT


@pytest.mark.slow
def test_dpo_needs_under_half_the_activations_of_whole_logits():
    pytest.importorskip("trl")
    sizes = "--vocabulary 32000 --pairs 2 --prompt 256 --answer 32 --steps 1 --recompute"
    command = [sys.executable, ROOT / "benchmarks" / "preference.py", *sizes.split()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = {cells[0]: cells for line in printed.splitlines() if (cells := line.strip("| ").split(" | "))}
    assert "wrong losses" not in printed and {"TRL", "whole logits"} <= rows.keys()
    assert float(rows["maingrad"][2]) <= 0.5, printed
