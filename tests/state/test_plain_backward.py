"""The one collector takes a plain ``loss.backward()`` on plain parameters too."""

from functools import partial

import torch
import zoo
from ranks import on_ranks
from reference import assert_close, plain_gradients
from torch.utils.checkpoint import checkpoint

from maingrad import Engine, Strategy
from maingrad.runtime.assembly import with_weights
from maingrad.state.plain_backward import PlainBackward


def engine_of(model, **options):
    strategy = Strategy(precision="fp32", bucket_mb=0.001, **options)
    return Engine(model, zoo.adamw(model), strategy, loss_fn=zoo.squared_error, device="cpu")


@on_ranks(2)
def test_a_plain_backward_gives_the_gradients_of_one_process_at_every_zero_stage():
    batches = zoo.vector_batches(0, sizes=(3, 4, 5, 6))
    wanted = plain_gradients(zoo.mlp(), batches, zoo.squared_error)[0]
    for stage in range(4):
        engine = engine_of(zoo.mlp(), zero=stage)
        store = engine._store
        plain = PlainBackward(store, store.gradients.reclaim, store.gradients.expose, last=2)
        for block, module in enumerate(map(engine.model.get_submodule, engine._engine_plan.plan.blocks)):
            module.forward = (
                module.forward.__wrapped__.__wrapped__
            )  # without the Engine's seeding and gathers
            with_weights(module, partial(plain.block, block))
        engine._runner._guard_backward = lambda output: plain.watch(output) or output  # noqa: B023
        for x, y in batches[engine.rank :: 2]:
            loss, count = zoo.squared_error(engine.model(x), y)
            loss.backward()
            engine._stepper.sums.add(loss, count)
        assert all(bucket.sealed for bucket in store.buckets)  # the reduction overlapped the second
        assert_close(engine.full_gradients(), wanted, 1e-5)


def test_a_checkpoint_around_the_engines_whole_model_repeats_its_dropout():
    for reentrant in (False, True):
        engine = engine_of(torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.Dropout(0.5)))
        y = checkpoint(engine.model, torch.ones(4, 6, requires_grad=True), use_reentrant=reentrant)
        engine.backward(y.sum(), 1)
        assert_close({"bias": engine.full_gradients()["0.bias"]}, {"bias": 2.0 * (y != 0).sum(0)}, 0)
