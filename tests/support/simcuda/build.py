"""Compiles `device.cpp`, once for each version of it and of torch, and loads it as `native`."""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

TORCH = "2.13"
"""The device overwrites torch's CUDA hooks in place, so it serves only the version that it was made for."""

_SOURCE = Path(__file__).with_name("device.cpp")
_CACHE = Path(__file__).parents[3] / "build" / "simcuda"
_HEADERS = Path(sysconfig.get_paths()["include"])


def _obstacle():
    if torch.backends.cuda.is_built():
        return "a CPU build of torch"
    if not torch.__version__.startswith(f"{TORCH}."):
        return f"torch {TORCH}, not {torch.__version__}"
    if sys.platform != "linux" or not shutil.which("g++"):
        return "Linux and g++"
    if not (_HEADERS / "Python.h").exists():
        return "Python's header files"
    return None


def _compile(target):
    root, draft = Path(torch.__file__).parent, target.with_suffix(".draft")
    command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", _SOURCE, "-o", draft]
    command += [
        f"-I{root}/include",
        f"-I{_HEADERS}",
        f"-L{root}/lib",
        "-lc10",
        "-ltorch_cpu",
        "-ltorch_python",
    ]
    subprocess.run(command, check=True)
    draft.rename(target)


def _load():
    if obstacle := _obstacle():
        raise ImportError(f"the simulated CUDA device needs {obstacle}", name="simcuda")
    versions = f"{torch.__version__} {sys.implementation.cache_tag}".encode()
    library = _CACHE / f"{hashlib.sha256(_SOURCE.read_bytes() + versions).hexdigest()[:16]}.so"
    if not library.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(_CACHE / "lock"):
            if not library.exists():
                _compile(library)
    spec = importlib.util.spec_from_file_location("_simcuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


native = _load()
