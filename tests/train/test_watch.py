"""A rank that hangs or fails is named, with its phase."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
from ranks import run_ranks
from runs import FP32, tiny_run

from maingrad import Trainer
from maingrad.train.watch import Heartbeat, RankLostError, blame


def hang_in_forward(arguments):
    trainer = Trainer(args=arguments, strategy=FP32)
    rank, heard = trainer.engine.rank, Path(arguments.output_dir).with_name("heard")

    def hang(*_):
        while rank == 1 and trainer.state.global_step == 1 and not heard.exists():
            time.sleep(0.05)

    trainer.model.register_forward_pre_hook(hang)
    with pytest.raises(RankLostError) as error:
        trainer.train()
    heard.touch()
    return str(error.value)


def test_a_rank_that_hangs_is_named_with_its_phase(tmp_path):
    messages = run_ranks(2, hang_in_forward, replace(tiny_run(tmp_path), timeout=5))
    assert messages[0].startswith("rank 1 stopped answering in step 2 (forward)")


def test_of_many_silent_ranks_those_furthest_behind_are_blamed():
    waited, behind, ahead = (
        Heartbeat("step 9", 9, "waited"),
        Heartbeat("step 8 (saving)", 8),
        Heartbeat("step 9", 9),
    )
    assert blame([waited, ahead, behind, behind]).startswith(
        "ranks 2, 3 stopped answering in step 8 (saving)"
    )
    assert blame([waited, Heartbeat("step 9", 9, "failed"), behind]) == "rank 1 failed in step 9"
