"""Whole jobs: killed and restarted, and spread over two nodes."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from paths import ROOT
from runs import column, tiny_run, train

from maingrad.checkpoint import Checkpoint


@pytest.mark.slow
def test_a_few_rounds_of_the_soak(tmp_path):
    script = ROOT / "scripts" / "soak.py"
    command = [
        sys.executable,
        script,
        "--kills",
        "3",
        "--grace",
        "1",
        "--timeout",
        "120",
        "--layout=--zero 2",
    ]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 kills in" in done.stdout


def test_a_few_rounds_of_the_elastic_soak(tmp_path):
    command = [
        sys.executable,
        ROOT / "scripts" / "soak.py",
        *["--elastic", "--kills", "2", "--seed", "51", "--timeout", "120"],
    ]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 rank(s), ZeRO 3, killed after step" in done.stdout and "After 2 kills" in done.stdout


@pytest.mark.slow
def test_two_nodes_go_on_from_one_process_and_it_from_them(tmp_path):
    options = {"global_batch_size": 4, "save_steps": 2, "logging_steps": 1, "lr_scheduler_type": "constant"}
    arguments = replace(tiny_run(tmp_path), **options, resume_from_checkpoint="auto")
    train(replace(arguments, max_steps=6, output_dir=tmp_path / "whole"))
    train(replace(arguments, max_steps=2))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    names = (*options, "model_name_or_path", "output_dir", "data_cache_dir", "device", "peak_tflops")
    flags = [f"--{name}={getattr(arguments, name)}" for name in (*names, "resume_from_checkpoint")]
    flags += [f"--data={arguments.data[0]}", "--max_steps=4", "--zero=3", "--precision=fp32"]
    with (log := tmp_path / "log").open("w") as file:
        nodes = [
            subprocess.Popen(
                [*torchrun, f"--node-rank={node}", "-m", "maingrad", "train", *flags],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=file,
                stderr=file,
            )
            for node in (0, 1)
        ]
        try:
            assert [node.wait(600) for node in nodes] == [0, 0], log.read_text()
        finally:
            for node in nodes:
                node.terminate()
                node.wait()
    saved = Checkpoint(Path(arguments.output_dir, "checkpoint-4"))
    assert {chunk.file for entry in saved.tensors.values() for chunk in entry.chunks} == {0, 1}

    train(replace(arguments, max_steps=6))
    assert column(arguments.output_dir, "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-5)
