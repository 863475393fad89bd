"""Turn a checkpoint of any layout into a folder that from_pretrained loads."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from maingrad.cli import launch
from maingrad.cli.flags import say
from maingrad.errors import MaingradError, cannot

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MODEL_FILE = re.compile(r"(adapter_)?config\.json|(adapter_|pytorch_)?model.*\.(safetensors|bin)")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CHECKPOINT DIR [FLAG ...]"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="such as OUTPUT_DIR/checkpoint-500")
    parser.add_argument("directory", metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--dtype",
        choices=[*_DTYPES, *_DTYPES.values()],
        metavar="|".join(_DTYPES),
        help="of the weights (default: as the run was given them)",
    )
    parser.add_argument("--max_shard_size", type=_size, metavar="SIZE", help="of one file (default: 2GB)")
    parser.add_argument(
        "--tokenizer_name_or_path",
        "--tokenizer",
        metavar="NAME",
        help="for a checkpoint that has none; those of `maingrad train` have theirs",
    )
    parser.add_argument(
        "--merge_lora", action="store_true", help="write the model with its adapters merged in"
    )
    parser.add_argument(
        "--model_name_or_path",
        "--model",
        metavar="NAME",
        help="the base model of a LoRA checkpoint, if it has moved",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model in DIR")


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    if not launch.is_first():
        return 0
    folder = Path(flags.directory).expanduser()
    present = []
    with cannot(f"write {folder}"), suppress(FileNotFoundError):
        present = sorted(filter(_MODEL_FILE.fullmatch, os.listdir(folder))) if flags.directory else []
    if present and not flags.overwrite:
        raise MaingradError(f"{folder} holds a model ({present[0]}). Name another folder, or add --overwrite")

    import torch

    from maingrad.checkpoint.convert import export_checkpoint

    name = flags.tokenizer_name_or_path
    files = export_checkpoint(
        flags.checkpoint,
        flags.directory,
        dtype=flags.dtype and getattr(torch, _DTYPES.get(flags.dtype, flags.dtype)),
        merge_adapters=flags.merge_lora,
        max_shard_bytes=flags.max_shard_size,
        files=None if name is None else _tokenizer_files(name, folder),
        base_model=flags.model_name_or_path or None,
    )
    lacks = not any("tokenizer" in file for file in files) and (folder / "config.json").exists()
    note = ". The checkpoint has no tokenizer: name one with --tokenizer" * lacks
    say(f"Wrote {folder}{note}")
    return 0


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not found or not (size := int(float(found[1]) * _UNITS[found[2]])):
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 2GiB, not {text!r}")
    return size


def _tokenizer_files(name: str, folder: Path) -> dict[str, bytes]:
    from maingrad.train.arguments import TrainingArguments
    from maingrad.train.model import companion_files, load_tokenizer

    tokenizer = load_tokenizer(TrainingArguments(tokenizer_name_or_path=name), None, pretrained=True)
    with cannot(f"write {folder}"):
        return companion_files(None, tokenizer, {}, folder)
