"""With this folder on PYTHONPATH, every Python process starts with the simulated device."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))
try:
    if "multiprocessing.resource_tracker" not in sys.orig_argv[-1]:  # it would import torch for nothing
        importlib.import_module("simcuda")
except Exception as error:  # Python would print it and go on, on the CPU
    raise SystemExit(f"no simulated device: {error}") from error
