"""What the GPU check needs beside torch, Triton, transformers and their own dependencies."""

import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# With their dependencies. pyarrow is left out: it is large, and no check on a GPU reads Parquet or Arrow.
PACKAGES = """
    xxhash chardet rich markdown-it-py mdurl pygments
    pytest iniconfig pluggy hypothesis sortedcontainers peft accelerate psutil
""".split()  # noqa: SIM905
_PYTHON = "python-version"


def _wheels(folder, name):
    return [
        path for path in folder.glob("*.whl") if path.name.split("-")[0].lower() == name.replace("-", "_")
    ]


def gather(folder, python):
    if not re.fullmatch(r"3\.\d+", python):
        raise SystemExit(f"--gather-wheels takes a Python version such as 3.12, not {python}")
    for name in PACKAGES:
        for old in _wheels(folder, name):
            old.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    command += [f"--python-version={python}", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    if subprocess.run([*command, *PACKAGES]).returncode:
        raise SystemExit("pip could not download the wheels")
    (folder / _PYTHON).write_text(python)
    sizes = [path.stat().st_size for path in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels for Python {python}, {sum(sizes) / 1e6:.1f} MB, are in {folder}")


def install_missing(folder, target):
    """Unpacks wheels into `target`, since the machine may have no pip, and gives the checkout a version."""
    python = "{}.{}".format(*sys.version_info)
    for name in PACKAGES:
        if any(metadata.distributions(name=name)):
            continue
        remedy = f"on a machine with a network, run scripts/gpu_check.py --gather-wheels {python}"
        if not (found := _wheels(folder, name)):
            raise SystemExit(f"{name} is not installed, and {folder} has no wheel of it: {remedy}")
        if (folder / _PYTHON).exists() and (gathered := (folder / _PYTHON).read_text()) != python:
            raise SystemExit(f"the wheels in {folder} are for Python {gathered}: {remedy}")
        with zipfile.ZipFile(found[0]) as wheel:
            wheel.extractall(target)
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    (about := target / f"maingrad-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: maingrad\nVersion: {version}\n")
