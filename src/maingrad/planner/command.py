"""Plans from the arguments of `maingrad train`: for `plan`, `--layout auto` and out-of-memory errors."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from maingrad.comm.world import join
from maingrad.errors import MaingradError
from maingrad.optim.groups import memberships
from maingrad.plan.mesh import Mesh
from maingrad.planner.estimate import Estimate, Estimator, Workload, as_flags
from maingrad.planner.hardware import CPU, GIB, Hardware
from maingrad.planner.search import ROWS, SEARCHED, Search
from maingrad.strategy import Strategy
from maingrad.train.arguments import ADAPTER_OPTIONS, TrainingArguments
from maingrad.train.lora import with_lora
from maingrad.train.model import load_model, pin_names, sample_length, usual_micro_batch
from maingrad.train.optimizer import build_optimizers
from maingrad.train.state import on_main
from maingrad.transforms.precision import Precision

_SAMPLES_PER_RANK, _MOST_TOKENS = 8, 2**22
# A layout that has run out of memory needs more than its estimate, so the next must be clearly smaller.
_SMALLER = 0.85


@dataclass(frozen=True)
class Plan:
    estimator: Estimator
    layouts: list[Estimate]
    assumed: dict[str, Any]
    """The options beside the layout that were given, and without which the figures would not hold."""
    absent: dict[str, str]
    """For each axis that none of the layouts has, why not."""


def plan(arguments: TrainingArguments, given: Mapping[str, Any], world_size: int, count: int) -> Plan:
    """`given` has the options that the user has set, of which those of Strategy and Hardware count here."""
    device = torch.device(arguments.device or "cuda")
    hardware = replace(CPU if device.type == "cpu" else Hardware(), **_given_fields(Hardware, given))
    batch = arguments.given("global_batch_size", "gradient_accumulation_steps")
    samples = _samples(arguments, world_size) if batch else None
    estimator = make_estimator(arguments, given, world_size, samples, device, hardware)
    search = Search(estimator, _fixed(arguments, given, device))
    layouts = search.best(count)
    assumed = {name: getattr(arguments, name) for name in arguments.given(*ADAPTER_OPTIONS, "optim")}
    return Plan(estimator, layouts, assumed, search.absent(layouts) if world_size > 1 else {})


def choose_layout(
    arguments: TrainingArguments, given: Mapping[str, Any], say: Callable[[str], None]
) -> tuple[TrainingArguments, Strategy]:
    """The plan's first choice for this job, which rank 0 prints. It is collective."""
    world = join(arguments.device, arguments.timeout)
    arguments = pin_names(arguments, world)
    # The smallest device decides, and one rank searches.
    hardware = world.host.fold(_hardware_of(world.device), partial(min, key=lambda one: one.memory_gb))
    samples = _samples(arguments, world.size)

    def search() -> Estimate:
        settings = {**given, "precision": Precision.of(_numerics(given), world.device).name}
        estimator = make_estimator(arguments, settings, world.size, samples, world.device, hardware)
        return Search(estimator, _fixed(arguments, given, world.device)).best(1)[0]

    best = on_main(world, search)
    batch: dict[str, Any] = {ROWS: best.run.rows, "global_batch_size": samples}
    if world.rank == 0:
        say(f"--layout auto chose {as_flags(best.settings | batch)}")
    return replace(arguments, gradient_accumulation_steps=None, **batch), best.strategy


@contextmanager
def if_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Turns an out-of-memory error into a MaingradError that ends with the `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_host or isinstance(error, torch.OutOfMemoryError)):
            raise
        cause = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")
        where = f"rank {os.environ.get('RANK', 0)} ran out of memory" + f" ({cause})" * bool(cause)
        try:
            hint = advice()
        except MaingradError as refusal:
            hint = f"The planner has no advice: {refusal}"
        raise MaingradError(f"{where}. {hint}") from error


def memory_advice(
    arguments: TrainingArguments, strategy: Strategy, chosen_from: Collection[str] | None
) -> str:
    """Names the nearest layout that fits. It needs no other rank.

    `chosen_from` has the options that the user gave, if the layout is `choose_layout`'s.
    """
    cuda = arguments.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    replicas = Mesh.of(strategy, world_size).dp
    rows, samples = arguments.batch_sizes(replicas, usual_micro_batch(arguments))
    settings = asdict(strategy) | {ROWS: rows, "precision": Precision.of(strategy, device).name}
    hardware = _hardware_of(device)
    estimator = make_estimator(arguments, settings, world_size, samples, device, hardware)
    now = estimator.estimate(strategy, rows).memory.total
    near = {name: settings[name] for name in SEARCHED}
    fixed = {name: value for name, value in settings.items() if name not in near} | _ruled_out_on(device)
    best = Search(estimator, fixed, limit=min(hardware.usable, _SMALLER * now), near=near).best(1)[0]
    theirs = asdict(best.strategy) | {ROWS: best.run.rows}
    changes = {name: theirs[name] for name in SEARCHED if theirs[name] != near[name]}
    dropped = [name for name, value in changes.items() if value in (None, ())]
    if chosen_from is not None:
        # A second search would spend what these changes save, on a larger micro-batch.
        changes = {name: value for name, value in best.settings.items() if name in SEARCHED} | changes
        changes["global_batch_size"] = samples
        given = [name for name in (*dropped, "gradient_accumulation_steps") if name in chosen_from]
        dropped = ["layout", *given]
    elif best.run.rows * best.run.mesh.dp != rows * replicas:
        changes["global_batch_size"] = samples
        dropped += arguments.given("gradient_accumulation_steps")
    without = f", without --{' and --'.join(dropped)}," * bool(dropped)
    return (
        f"The estimate for this layout is {now / GIB:.3g} GiB of {hardware.memory_gb:.3g}. The nearest that "
        f"fits takes {best.memory.total / GIB:.3g} GiB: run again{without} with "
        + as_flags({name: value for name, value in changes.items() if value not in (None, ())})
    )


def make_estimator(
    arguments: TrainingArguments,
    given: Mapping[str, Any],
    world_size: int,
    samples: int | None,
    device: torch.device,
    hardware: Hardware,
) -> Estimator:
    """Only the model's config is read, and the device need not be on this machine."""
    if arguments.objective != "sft":
        raise MaingradError(
            f"the estimates leave out the second model that objective={arguments.objective} runs. Plan with "
            "--objective sft, and give the layout's flags yourself"
        )
    model, _ = load_model(replace(arguments, from_scratch=True))
    length = sample_length(model, arguments.max_length)
    model = with_lora(model, arguments)
    groups = memberships(build_optimizers(model, arguments, 0.0), dict(model.named_parameters()))
    numerics = _numerics(given)
    if device.type == "cuda":
        name = "bf16" if numerics.precision == "auto" else numerics.precision
        precision = Precision(name, device, numerics.amp_level == "O1" and name != "fp32", emulate=False)
    else:
        precision = Precision.of(numerics, device)
    usual = world_size * max(1, min(_SAMPLES_PER_RANK, _MOST_TOKENS // (length * world_size)))
    workload = Workload(world_size, length, samples or usual)
    return Estimator(model, groups, precision, workload, hardware)


def _given_fields(options: type[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {one.name: given[one.name] for one in fields(options) if one.name in given}


def _numerics(given: Mapping[str, Any]) -> Strategy:
    return Strategy(**{name: given[name] for name in ("precision", "amp_level") if name in given})


def _fixed(arguments: TrainingArguments, given: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    rows = arguments.per_device_train_batch_size
    return _ruled_out_on(device) | _given_fields(Strategy, given) | ({} if rows is None else {ROWS: rows})


def _ruled_out_on(device: torch.device) -> dict[str, Any]:
    """On a CPU, offload moves nothing out of the rank's memory."""
    return {"offload": False, "offload_activations": False} if device.type == "cpu" else {}


def _samples(arguments: TrainingArguments, world_size: int) -> int:
    """The step that the batch flags mean under plain data parallel: the layout must not change it."""
    return arguments.batch_sizes(world_size, usual_micro_batch(arguments))[1]


def _hardware_of(device: torch.device) -> Hardware:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (limit := container.read_text().strip()).isdecimal():
        host = min(host, int(limit))
    share = host / ranks / GIB
    if device.type == "cpu":
        return replace(CPU, memory_gb=share, host_memory_gb=share, ranks_per_node=ranks)
    memory = torch.cuda.get_device_properties(device).total_memory / GIB
    return Hardware(memory_gb=memory, host_memory_gb=share, ranks_per_node=ranks)
