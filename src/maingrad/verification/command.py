"""`maingrad verify`: builds the model and the batches from the arguments of `maingrad train`."""

import copy
import math
import re
import warnings
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from maingrad.comm.world import join
from maingrad.data import DataOptions, StepBatches
from maingrad.errors import MaingradError
from maingrad.hf.experts import find_experts
from maingrad.hf.towers import freeze_towers
from maingrad.loading.meta import empty_weights
from maingrad.plan.mesh import Mesh
from maingrad.planner.command import if_out_of_memory
from maingrad.strategy import Strategy
from maingrad.train.arguments import TrainingArguments
from maingrad.train.datasets import DataPreparer
from maingrad.train.lora import with_lora
from maingrad.train.mixing import order_of
from maingrad.train.model import pin_names, quiet_transformers, sample_length, text_config
from maingrad.train.model_setup import ModelSetup
from maingrad.train.objectives import describe_objective
from maingrad.train.optimizer import build_optimizers
from maingrad.train.reference import Reference
from maingrad.train.watch import Watch
from maingrad.verification.inputs import random_steps, usual_micro_batches
from maingrad.verification.report import Report
from maingrad.verification.run import LEARNING_RATE, STEPS, compare_run

_TOO_LARGE = (
    "verify keeps whole copies of the model beside the layout: check fewer layers with --layers, or use a "
    "lower --max_length"
)


def verify_arguments(
    arguments: TrainingArguments, strategy: Strategy, steps: int | None, layers: int | None
) -> Report:
    world = join(arguments.device, arguments.timeout)
    watch = Watch(world.rank, world.size)
    with (
        if_out_of_memory(lambda: _TOO_LARGE),
        watch.guard(),
        quiet_transformers(world),
        warnings.catch_warnings(),
    ):
        watch.enter("preparing the model and the data")
        arguments = pin_names(arguments, world)
        with world.together():
            mesh = Mesh.of(strategy, world.size)
            setup = ModelSetup(arguments)
            if layers is not None:
                setup.model = _first_layers(setup.model, layers)
                warnings.filterwarnings("ignore", "The model does not use")
            batches = _batches(arguments, setup, mesh, steps or STEPS)
            model = setup.model = with_lora(setup.model, arguments)
            weights, reference = (
                setup.weights,
                None if arguments.objective == "sft" else Reference(arguments, setup),
            )
        watch.enter("the verification")
        report = compare_run(
            model,
            strategy,
            batches,
            lambda one: build_optimizers(one, arguments, LEARNING_RATE),
            reference,
            max_grad_norm=arguments.max_grad_norm or None,
            seed=arguments.seed,
            device=arguments.device,
            weights=weights,
            timeout=arguments.timeout,
            router_aux_loss_coef=arguments.router_aux_loss_coef,
        )
    about = [arguments.model_name_or_path or "small Llama", "pretrained" if weights else "from scratch"]
    about += [f"cut down to {layers} layer(s)"] * (layers is not None)
    rows = {
        "model": ", ".join([*about, f"{sum(p.numel() for p in model.parameters()):,} parameters"]),
        "data": ", ".join(arguments.data) or "random tokens",
    }
    return replace(report, summary=rows | describe_objective(arguments, reference) | report.summary)


def _first_layers(model: Any, layers: int) -> Any:
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    depth = getattr(text_config(model), "num_hidden_layers", 0)
    if layers > depth:
        raise MaingradError(f"--layers is {layers}, but the model's config has num_hidden_layers={depth}")
    for key, value in vars(text).items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            vars(text)[key] = value[:layers]
    text.num_hidden_layers = layers
    if getattr(text, "num_kv_shared_layers", 0):  # they are the last ones
        text.num_kv_shared_layers = max(0, text.num_kv_shared_layers - (depth - layers))
    with empty_weights():
        cut = freeze_towers(type(model)(config))
    if (experts := find_experts(model)) and not find_experts(cut):
        first = min(int(number) for name in experts for number in re.findall(r"\.(\d+)\.", name)[:1])
        raise MaingradError(f"the first {layers} layer(s) have no experts: give --layers {first + 1} or more")
    return cut


def _batches(arguments: TrainingArguments, setup: ModelSetup, mesh: Mesh, steps: int) -> list[list[Any]]:
    model = setup.model
    rows, samples = arguments.batch_sizes(mesh.dp, 2)
    if not arguments.given("global_batch_size", "gradient_accumulation_steps"):
        samples = rows * usual_micro_batches(mesh.dp, mesh.pp)
    if not arguments.data:
        arguments.require(DataOptions, False, "--data")
        arguments.require("tokenizer_name_or_path streaming shuffle_buffer", False, "--data")
        length = arguments.max_length and sample_length(model, arguments.max_length)
        draw = partial(random_steps, model, steps, math.ceil(samples / rows), length=length)
        drawn: list[list[Any]] = draw(arguments.seed, rows=rows * (2 if arguments.objective == "dpo" else 1))
        if arguments.objective == "kto":
            others = draw(arguments.seed + 1, rows=rows)
            for at, (batch, other) in enumerate(zip(chain(*drawn), chain(*others), strict=True)):
                batch["extras"] = {"mismatched": other, "desirable": (torch.arange(rows) + at) % 2 == 0}
        return drawn
    data = DataPreparer(arguments, model, setup.load_tokenizer).prepare(None, None, 0)
    order = order_of(data.train, samples, arguments)
    with StepBatches(data.train, order, data.collate, micro_batch_size=rows, dp_rank=0, dp_size=1) as source:
        return [source.take() for _ in range(steps)]
