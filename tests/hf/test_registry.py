"""What is registered with transformers lasts as long as the models that need it, and no longer."""

import copy
import gc

import torch
import zoo
from ranks import run_ranks
from splitting import lm
from transformers import AttentionInterface, AttentionMaskInterface


def registered():
    gc.collect()
    names = [*AttentionInterface(), *AttentionMaskInterface()]
    return sorted(name for name in names if name.startswith("maingrad"))


def _life_cycle():
    """On new ranks, because other tests' models may still be alive here."""
    engine, (batch,) = lm().using(cp=2).engine(), zoo.token_batches(0, lengths=(4,))
    engine.accumulate([batch])
    seen, twin = [registered()], copy.deepcopy(engine.model)
    del engine
    seen.append(registered())
    with torch.no_grad():
        twin(batch["input_ids"])
    del twin
    return [*seen, registered()]


def test_attention_functions_are_unregistered_with_the_last_model_that_names_them():
    with_engine, with_copy, at_the_end = run_ranks(2, _life_cycle)[0]
    assert with_engine == ["maingrad", "maingrad", "maingrad_compact", "maingrad_context"]
    assert with_copy == ["maingrad", "maingrad"]
    assert at_the_end == []
