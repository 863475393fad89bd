"""Follows each page of the guide from top to bottom. docs/reference/testing.md lists the conventions."""

import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from manual import GUIDE, blocks, commands
from paths import ROOT
from runs import tiny_config
from torch.distributed.run import get_args_parser
from transformers import AutoModelForCausalLM

from maingrad import Engine
from maingrad.cli import launch, main
from maingrad.data import byte_tokenizer

HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


@pytest.fixture(autouse=True)
def _offline_folder(tmp_path, monkeypatch):
    """The examples, and a tiny model under each name on the Hub: a local folder takes precedence."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # The pages show a CPU's output.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shutil.copytree(ROOT / "examples", "examples")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(max_position_embeddings=1024))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    for name in HUB_MODELS:
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def with_few_steps(markdown):
    return re.sub(r"(_steps:? |checkpoint-)(\d+)00\b", r"\1\2", markdown)


def missing_lines(shown, printed):
    """The lines of `shown` that were not printed, whatever their numbers and their spacing."""

    def pattern(line):
        pieces = (re.split(r"\d(?:[\d,.:]|e-)*", piece) for piece in " ".join(line.split()).split("..."))
        return ".*".join(r"[\d,.:e+-]+".join(map(re.escape, words)) for words in pieces)

    lines = [" ".join(line.split()) for line in printed.splitlines()]
    return [one for one in shown.splitlines() if not any(re.fullmatch(pattern(one), line) for line in lines)]


def check_without_ranks(argv):
    """Runs a command until it would start its ranks: it reads its flags and configs, and finds its files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "on_ranks", lambda *_: 0)
        assert main(argv) == 0, argv


def run_until_ctrl_c(argv):
    train_step = Engine.train_step

    def interrupted(engine, micro_batches):
        signal.raise_signal(signal.SIGINT)
        return train_step(engine, micro_batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "train_step", interrupted)
        assert main(argv) == 128 + signal.SIGINT, argv


def run(words, line, start_ranks):
    """Returns whether the command ran, and was not only checked."""
    program, *argv = words[1:] if words[0] == "srun" else words
    if program == "torchrun":
        launcher = get_args_parser().parse_args(argv)
        assert (launcher.module, launcher.training_script) == (True, "maingrad")
        check_without_ranks(launcher.training_script_args)
        return False
    assert program == "maingrad", f"the test cannot run: {line}"
    if "--nproc" in argv and not start_ranks:
        check_without_ranks(argv)
        return False
    if "press Ctrl-C" in line:
        run_until_ctrl_c(argv)
    else:
        assert main(argv) == 0, line
    return True


def follow(markdown, capfd, *, start_ranks=False):
    ran = False
    for block in blocks(with_few_steps(markdown)):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "text" and ran:
            printed = capfd.readouterr().out
            assert missing_lines(block.text, printed) == [], printed
        elif block.language == "python":
            capfd.readouterr()
            exec(block.text, {"__name__": "__main__"})
            ran = True
        elif block.language == "sh":
            capfd.readouterr()
            for words, line in commands(block.text):
                if "=" not in words[0]:  # an assignment to a shell variable
                    ran = run(words, line, start_ranks)


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_a_page_can_be_followed_in_one_process(page, capfd):
    follow(page.read_text(encoding="utf-8"), capfd)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resume", "scale-out"])
def test_a_page_can_be_followed_on_real_ranks(name, capfd):
    follow((ROOT / "docs" / "guide" / f"{name}.md").read_text(encoding="utf-8"), capfd, start_ranks=True)


@pytest.mark.parametrize(
    "page",
    [
        "```sh\nmaingrad train --nproc 2 --zeros 3\n```",
        "```sh\nmaingrad train --nproc 2 --data absent.jsonl\n```",
        "```sh\ntorchrun --nnodes 2 -m maingrad train --zero 4\n```",
        "```sh\nrm -r out\n```",
        "```python\nprint('loss 1.5')\n```\n\n```text\nerror 1.5\n```",
    ],
    ids=["unknown flag", "absent file", "bad value", "unknown program", "other output"],
)
def test_a_mistake_in_a_page_is_found(page, capfd):
    with pytest.raises(AssertionError):
        follow(page, capfd)
