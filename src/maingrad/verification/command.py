"""From the arguments of `maingrad train` to a verification."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any

import transformers

from maingrad.comm.world import join
from maingrad.data import DataOptions, SampleOrder, StepBatches
from maingrad.errors import MaingradError
from maingrad.loading.meta import empty_weights
from maingrad.plan.mesh import Mesh
from maingrad.planner.command import if_out_of_memory
from maingrad.strategy import Strategy
from maingrad.train.arguments import TrainingArguments
from maingrad.train.datasets import DataPreparer
from maingrad.train.lora import add_adapters
from maingrad.train.model import load_model, load_tokenizer, pin_names, sample_length, text_config
from maingrad.train.optimizer import build_optimizers
from maingrad.train.watch import Watch
from maingrad.verification.report import Report
from maingrad.verification.run import LEARNING_RATE, STEPS, verify
from maingrad.verification.subject import random_steps, usual_micro_batches

_TOO_LARGE = (
    "verify keeps whole copies of the model beside the layout: check fewer layers with --layers, or use a "
    "lower --max_length"
)


def verify_arguments(
    arguments: TrainingArguments, strategy: Strategy, steps: int | None, layers: int | None
) -> Report:
    world = join(arguments.device, arguments.timeout)
    watch = Watch(world.rank, world.size)
    if world.rank:
        transformers.logging.set_verbosity_error()
    rate = LEARNING_RATE if arguments.learning_rate is None else arguments.learning_rate
    with if_out_of_memory(lambda: _TOO_LARGE), watch.guard(), warnings.catch_warnings():
        watch.enter("preparing the model and the data")
        arguments = pin_names(arguments, world)
        with world.together():
            mesh = Mesh.of(strategy, world.size)
            model: Any
            model, weights = load_model(arguments, arguments.max_length)
            if layers is not None:
                model = _cut_down(model, layers)
                warnings.filterwarnings("ignore", "The model does not use")
            batches = _batches(arguments, model, mesh, steps or STEPS, pretrained=weights is not None)
            if arguments.lora_rank:
                model = add_adapters(model, arguments)
        watch.enter("the verification")
        report = verify(
            model,
            strategy,
            batches,
            optimizer=lambda one: build_optimizers(one, arguments, rate),
            max_grad_norm=arguments.max_grad_norm or None,
            seed=arguments.seed,
            device=arguments.device,
            weights=weights,
            timeout=arguments.timeout,
        )
    about = [arguments.model_name_or_path or "small Llama", "pretrained" if weights else "from scratch"]
    about += [f"cut down to {layers} layer(s)"] * (layers is not None)
    rows = {
        "model": ", ".join([*about, f"{sum(p.numel() for p in model.parameters()):,} parameters"]),
        "data": ", ".join(arguments.data) or "random tokens",
    }
    return replace(report, summary=rows | report.summary)


def _cut_down(model: Any, layers: int) -> Any:
    """The model with only its first layers."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    depth = getattr(text_config(model), "num_hidden_layers", 0)
    if layers > depth:
        raise MaingradError(f"--layers is {layers}, but the model's config has num_hidden_layers={depth}")
    for key, value in vars(text).items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            vars(text)[key] = value[:layers]
    text.num_hidden_layers = layers
    with empty_weights():
        return type(model)(config)


def _batches(
    arguments: TrainingArguments, model: Any, mesh: Mesh, steps: int, *, pretrained: bool
) -> list[list[Any]]:
    rows, samples = arguments.batch_sizes(mesh.dp, 2)
    if not arguments.given("global_batch_size", "gradient_accumulation_steps"):
        samples = rows * usual_micro_batches(mesh.dp, mesh.pp)
    if not arguments.data:
        arguments.require(DataOptions, False, "--data")
        arguments.require("tokenizer_name_or_path", False, "--data")
        length = arguments.max_length and sample_length(model, arguments.max_length)
        return random_steps(model, steps, math.ceil(samples / rows), arguments.seed, rows=rows, length=length)

    def tokenizer() -> Any:
        return load_tokenizer(arguments, model, pretrained=pretrained)

    data = DataPreparer(arguments, model, tokenizer, None, causal=True, progress=False).prepare(None, None, 0)
    order = SampleOrder(len(data.train), samples, arguments.seed, shuffle=arguments.shuffle)
    with StepBatches(data.train, order, data.collate, micro_batch_size=rows, dp_rank=0, dp_size=1) as source:
        return [source.take() for _ in range(steps)]
