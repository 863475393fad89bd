"""One run of `maingrad train` on one rank, from its arguments to the finished folder."""

from functools import partial

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maingrad.comm.world import join
from maingrad.data.batches import SampleOrder, StepBatches, pad_batch
from maingrad.data.readers import read_documents
from maingrad.data.tokens import Windows, encode
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.strategy import Strategy
from maingrad.train.arguments import TrainingArguments
from maingrad.train.loop import run_steps
from maingrad.train.metrics import Meter
from maingrad.train.model import load_model, load_tokenizer, sample_length
from maingrad.train.optimizer import build_optimizer, build_scheduler
from maingrad.train.output import METRICS, append_metrics, check_output_dir, claim_output_dir, writing
from maingrad.train.progress import Display


def train(arguments: TrainingArguments, strategy: Strategy) -> None:
    """Train and export. Every rank calls it, and a mistake on any raises on all before a file is written."""
    world = join(arguments.device, arguments.timeout)
    first, folder = world.rank == 0, arguments.output_dir
    if not first:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    with world.together():
        if first:
            check_output_dir(folder)
        micro_batch_size, global_batch_size = arguments.batch_sizes(_replicas(strategy, world.size))
        source = load_model(arguments.model_name_or_path, arguments.max_length)
        model, tokenizer = source.model, load_tokenizer(arguments, source)
        length = sample_length(model, arguments.max_length)
        samples = _load_samples(arguments, model, tokenizer, length)

    order = SampleOrder(len(samples), global_batch_size, arguments.seed)
    steps = arguments.total_steps(order.steps_per_epoch)
    optimizer = build_optimizer(model, arguments, pretrained=source.weights is not None)
    rate, warmup = optimizer.defaults["lr"], arguments.total_warmup_steps(steps)
    # Before the engine shards the model.
    rows = {
        "model": f"{arguments.model_name_or_path or 'small Llama'}, {model.num_parameters():,} parameters, "
        + ("pretrained" if source.weights else "from scratch"),
        "tokenizer": f"{tokenizer.name_or_path or 'bytes'}, {len(tokenizer):,} tokens",
        "data": f"{', '.join(arguments.data) or 'pydoc_data.topics'}, {len(samples.tokens):,} tokens "
        f"in {len(samples):,} samples of up to {length}",
        "steps": f"{steps:,} of {global_batch_size} samples, in micro-batches of {micro_batch_size}",
        "learning rate": f"{rate:g}, {arguments.lr_scheduler_type} after {warmup} warm-up step(s)",
    }
    engine = Engine(
        model,
        optimizer,
        strategy,
        max_grad_norm=arguments.max_grad_norm or None,
        scheduler=build_scheduler(optimizer, arguments, steps),
        seed=arguments.seed,
        device=arguments.device,
        weights=source.weights,
        timeout=arguments.timeout,
    )
    # A router's balancing loss is the one thing in a causal model that would see the padding.
    collate = partial(pad_batch, mask=getattr(model.config, "output_router_logits", False))
    batches = StepBatches(
        samples,
        order,
        collate,
        micro_batch_size=micro_batch_size,
        dp_rank=engine.dp_rank,
        dp_size=engine.dp_size,
    )
    with world.together():
        if first:
            claim_output_dir(folder)

    meter, display = Meter(), Display(steps, quiet=not first)
    display.table(rows | engine.describe())
    with display:
        for step in run_steps(engine, optimizer, batches, range(1, steps + 1)):
            meter.add(step)
            display.on_step(step)
            if step.number % arguments.logging_steps == 0 or step.number == steps:
                record = meter.record()
                display.on_log(record)
                if first:
                    append_metrics(folder, record)

    engine.export(folder)
    with world.together(), writing(folder):
        if first:
            tokenizer.save_pretrained(folder)
    display.say(f"\nThe model, its tokenizer and {METRICS} are in {folder}")


def _replicas(strategy: Strategy, ranks: int) -> int:
    # The engine knows this too, but needs the scheduler, whose length depends on it.
    per_replica = strategy.tp * strategy.cp * strategy.pp
    if ranks % per_replica:
        raise MaingradError(
            f"tp x cp x pp = {per_replica} does not divide the {ranks} rank(s). "
            f"Start a multiple of it, as with --nproc {per_replica}"
        )
    return ranks // per_replica


def _load_samples(
    arguments: TrainingArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, length: int
) -> Windows:
    samples = Windows(encode(read_documents(arguments.data), tokenizer), length)
    if not len(samples):
        raise MaingradError(f"the data set is empty: no text in {', '.join(arguments.data)} has two tokens")
    highest, vocabulary = int(samples.tokens.max()), model.config.get_text_config().vocab_size
    if highest >= vocabulary:
        raise MaingradError(
            f"the tokenizer ({tokenizer.name_or_path or 'bytes'}) gives token {highest}, but the model has "
            f"vocab_size={vocabulary}. Give a config with vocab_size of {len(tokenizer)} or more, "
            "or another --tokenizer_name_or_path"
        )
    return samples
