"""The jobs of the GPU check. Each runs in a process of its own, with a new temporary folder.

They import torch only once `preload` has set the environment.
"""

import json
import math
import os
import platform
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from unittest.mock import patch

_TOY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 320}


def preload():
    if "simcuda" in sys.modules:
        sys.modules["simcuda"].settings.strict = True
        os.environ["SIM_STRICT"] = "1"
    # The compilers' caches start empty, so that a first step pays what a user's does.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=tempfile.mkdtemp(), TRITON_CACHE_DIR=tempfile.mkdtemp())
    for module in ("throughput", "maingrad.engine", "transformers.models.llama.modeling_llama"):
        import_module(module)


def machine():
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU. Without one, --rehearse runs on a simulated device")
    gpu = torch.cuda.get_device_properties(0)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "simulated": "simcuda" in sys.modules,
        "gpu": f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)",
        "host": f"{len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GiB",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        **{name: metadata.version(name) for name in ("triton", "transformers")},
    }


def tests(path, report):
    """The GPU tests of one file, each with its outcome."""
    import pytest

    outcomes = {}

    class Listener:
        def pytest_collection_finish(self, session):
            outcomes.update({item.nodeid.partition("::")[2]: "not run" for item in session.items})
            report(outcomes)

        def pytest_runtest_logreport(self, report):
            note(report)

    def note(result):
        name = result.nodeid.partition("::")[2]
        if result.failed:
            print(result.longreprtext, file=sys.__stdout__)
            crash = getattr(result.longrepr, "reprcrash", None)
            outcomes[name] = "failed: " + (crash.message if crash else result.longreprtext).strip()[:2000]
        elif result.skipped:
            outcomes[name] = "skipped: " + str(result.longrepr[-1]).removeprefix("Skipped: ")
        elif result.when == "call":
            outcomes[name] = "passed"
        else:
            return
        report(outcomes)

    # Without xdist even where it is installed, so that a rehearsal has the plugins of the real check.
    status = pytest.main(
        ["--gpu", "--tb=short", "-p", "no:cacheprovider", "-p", "no:xdist", path], [Listener()]
    )
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(status).name}")
    return outcomes


def train(toy):
    """`maingrad train` on packed text, with its defaults: every fast path runs, to the CPU's losses."""
    import torch
    from triton.runtime.jit import JITFunction

    from maingrad.cli import main

    folder, calls = Path(tempfile.mkdtemp()), Counter()
    sizes = ["--max_length=64", "--max_steps=3"] if toy else ["--max_length=512", "--max_steps=20"]

    def run(device, *flags):
        flags += ("--packing", "--per_device_train_batch_size=2", "--gradient_accumulation_steps=4", *sizes)
        places = (f"--output_dir={folder / device}", f"--data_cache_dir={folder / 'cache'}")
        if status := main(["train", f"--device={device}", "--learning_rate=3e-4", *places, *flags]):
            raise RuntimeError(f"maingrad train exited with status {status} on the {device}")
        lines = (folder / device / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def counted(owner, method, name):
        stock = getattr(owner, method)

        def call(first, *args, **kwargs):
            calls[name(first)] += 1
            return stock(first, *args, **kwargs)

        return patch.object(owner, method, call)

    with (
        warnings.catch_warnings(record=True) as caught,
        counted(torch.cuda.CUDAGraph, "replay", lambda _: "CUDA graphs"),
        counted(JITFunction, "run", lambda kernel: kernel.fn.__module__.rpartition(".")[2]),
    ):
        warnings.simplefilter("always")
        losses = run("cuda")
    calls["compiled blocks"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    expected = run("cpu", "--precision=fp32", "--peak_tflops=1")
    summary = json.loads((folder / "cuda" / "run.json").read_text())["summary"]
    problems = [str(line.message) for line in caught if str(line.message).startswith("maingrad runs without")]
    if "not in use" in summary:
        problems.append(f"not in use: {summary['not in use']}")
    paths = ("CUDA graphs", "compiled blocks", "triton_cross_entropy", "triton_adamw")
    problems += [f"{path} did not run" for path in paths if not calls[path]]
    if not all(math.isclose(*pair, rel_tol=0.01) for pair in zip(losses, expected, strict=True)):
        problems.append("the losses are not within 1% of the CPU's in fp32")
    return {
        "losses": losses,
        "cpu_losses": expected,
        "summary": summary,
        "calls": calls,
        "problems": problems,
    }


def _workload(key, toy):
    from workloads import WORKLOADS

    workload = WORKLOADS[key]
    if not toy:
        return workload
    sys.modules["simcuda"].settings.host_kernels = True  # `train` and the tests run Triton's slow interpreter
    smaller = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    smaller |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = workload.config | _TOY | {name: smaller[name] for name in smaller if name in workload.config}
    return replace(workload, title=f"a toy of {workload.title}", config=config, length=32, micro_batches=2)


def measure(key, name, steps, trace, toy):
    import launch
    import throughput

    launch.join(0, 1, "cuda", tempfile.mkdtemp())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        result = throughput.measure(_workload(key, toy), name, 1 if toy else steps, trace)
    lines = {str(line.message) for line in caught if str(line.message).startswith("maingrad")}
    return result | {"warnings": sorted(lines)}


def activations(case, toy):
    return import_module("activations").measure(_workload("L", toy), case)


def gemm(toy):
    import throughput

    return throughput.sustained_gemm(_workload("A", toy), 16 if toy else None)


def trainer(toy):
    """On C's shape, whose short steps show the Trainer's cost most, with Python's manual as the text."""
    import transformers

    workload, folder = _workload("C", toy), tempfile.mkdtemp()
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
    transformers.AutoConfig.for_model(**workload.config).save_pretrained(folder)
    whole, bare = import_module("trainer").measure(folder, [], workload.length, 2 if toy else 20)
    return {"trainer": whole, "engine": bare}


def real_shapes():
    """What toy sizes hide: each real model takes a real micro-batch, on the meta device."""
    import contenders
    import torch
    from workloads import WORKLOADS

    parameters = {}
    for key, workload in WORKLOADS.items():
        if workload.device == "cuda":
            with torch.device("meta"):
                model = contenders._without_masks(workload, workload.model().bfloat16())
            ids = workload.batches(0, 0)[0]["input_ids"]
            assert ids.min() >= 0 and ids.max() < model.config.vocab_size
            assert workload.length <= model.config.max_position_embeddings
            assert len(contenders._blocks(model)) == model.config.num_hidden_layers
            contenders._loss(model(input_ids=ids.to("meta")).logits, ids.to("meta"))
            parameters[key] = sum(parameter.numel() for parameter in model.parameters())
            experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
            idle = experts and experts * (1 - model.config.num_experts_per_tok / model.config.num_experts)
            short = replace(workload, length=min(workload.length, 4096))  # where the weights dominate
            assert 5 < short.flops_per_token(model) / (parameters[key] - idle) < 10
    return parameters
