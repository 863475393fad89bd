"""torchrun's own restarts. Run as a script, this file is the job."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from maingrad import Callback, Strategy, Trainer, TrainingArguments


class DiesOnce(Callback):
    def on_step_end(self, trainer):
        if trainer.state.global_step == 3:
            trainer.engine.finish_save()
            if trainer.engine.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), signal.SIGKILL)


def squared_error(output, labels):
    return (output - labels).square().sum(), len(labels)


def job(folder):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(3, 1), list(zip(torch.randn(8, 3), torch.randn(8, 1), strict=True))
    options = {"max_steps": 6, "global_batch_size": 2, "save_steps": 2, "learning_rate": 0.1, "timeout": 120}
    arguments = TrainingArguments(
        output_dir=folder, resume_from_checkpoint="auto", device="cpu", peak_tflops=1, **options
    )
    parts = {"train_dataset": data, "loss_fn": squared_error, "callbacks": [DiesOnce()]}
    Trainer(model, arguments, Strategy(precision="fp32", zero=2), **parts).train()


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    from runs import column

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen([*torchrun, __file__, tmp_path / "out"], stdout=file, stderr=file)
        try:
            assert process.wait(300) == 0, log.read_text()
        finally:
            process.terminate()
            process.wait()
    assert "checkpoint-2, after step 2" in log.read_text()
    job(tmp_path / "whole")
    assert column(tmp_path / "out", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-5)


if __name__ == "__main__":
    job(sys.argv[1])
