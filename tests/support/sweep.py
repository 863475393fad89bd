"""Compares the causal families of transformers with plain PyTorch, on each layout and in bf16.

python tests/support/sweep.py --families named gpt2 --columns tp cp
python tests/support/sweep.py --write        # all of it, into docs/reference/models.md
"""

import argparse
import faulthandler
import json
import math
import re
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import families
import native
import torch
import torch.distributed as dist
import transformers
import zoo
from paths import ROOT
from ranks import close_groups, run_ranks
from reference import errors
from splitting import compile_with

import maingrad
from maingrad.verification.plain import Plain
from maingrad.verification.watched import observe_step

COLUMNS = {
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2},
    "pp": {"pp": 2},
    "ep": {"ep": 2},
    "bf16": {"precision": "bf16"},
}
COMPILED = {f"compiled {column}": COLUMNS[column] | {"compile": True} for column in ("tp", "sp", "cp", "ep")}
FAILURES = ("wrong", "crashed")
PAGE = ROOT / "docs" / "reference" / "models.md"
HEADING = "## The table\n"
"""The page is generated from here on."""
_TITLES = {"tp": "tp", "sp": "sequence parallel", "cp": "cp", "pp": "pp", "ep": "ep", "bf16": "bf16"}
_EXPERTS = re.compile("Experts|CDMoE")
_SECONDS = 120
"""After which a cell counts as hung."""
# The bounds of docs/reference/verify.md.
_FP32, _FLOAT64_MARGIN, _BF16_MARGIN = 1e-5, 3, 1.5


class Cell(NamedTuple):
    family: str
    column: str
    outcome: str
    """exact, refused, wrong, crashed; dense under ep; or unbuilt, if plain PyTorch cannot train the model."""
    detail: str = ""
    kept_whole: str = ""

    def __str__(self):
        whole = f" [kept whole: {self.kept_whole}]" if self.kept_whole else ""
        return f"{self.family:26} {self.column:4} {self.outcome:7} {self.detail}{whole}"


def batches():
    """Two rows of an odd length; and one row padded on the left beside one padded on the right."""
    whole, padded = zoo.token_batches(0, lengths=(19, 16))
    mask = torch.ones_like(padded["input_ids"])
    mask[0, :3] = mask[1, -5:] = 0
    labels = padded["labels"].masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return [whole, padded | {"attention_mask": mask, "labels": labels}]


class Saved:
    """A family's small checkpoint, and what plain PyTorch makes of it."""

    def __init__(self, family, root, device):
        self.family, self.folder, self.device = family, Path(root, family), device

    def why_unbuilt(self):
        """Saves the model, unless ranks that have since crashed did."""
        try:
            if not self.folder.exists():
                families.build(self.family).save_pretrained(self.folder)
            finite = all(gradient.isfinite().all() for gradient in self.exact.values())
        except Exception as error:
            return _last_words(error)
        return None if finite else "its gradient is not finite"

    def load(self, dtype=torch.float32):
        # Not AutoModelForCausalLM, which does not know the text configs that a few classes save.
        name = json.loads((self.folder / "config.json").read_text())["architectures"][0]
        # On a GPU, a change of mode would otherwise fetch kernels from the Hub.
        offline = {} if self.device == "cpu" else {"use_kernels": False}
        return getattr(transformers, name).from_pretrained(self.folder, dtype=dtype, **offline).train()

    def plain(self, model):
        """The mean gradients, with the mean loss under the key "loss"."""
        total = count = 0
        for batch in batches():
            inputs = {key: value.to(self.device) for key, value in batch.items()}
            labels = inputs.pop("labels")
            loss, targets = zoo.next_token_loss(model.to(self.device)(**inputs, use_cache=False), labels)
            loss.backward()
            total, count = total + loss.item(), count + targets
        gradients = {
            name: torch.zeros(parameter.shape) if parameter.grad is None else parameter.grad.cpu().float()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        return {"loss": torch.tensor(total / count)} | {name: g / count for name, g in gradients.items()}

    def trains_in_bf16(self):
        try:
            return bool(self.plain(self.load(torch.bfloat16)))
        except RuntimeError:
            return False

    @cached_property
    def exact(self):
        return self.plain(self.load())

    @cached_property
    def in_float64(self):
        outcome = Plain(self.load(), None).in_float64().run(batches())
        return {name: torch.zeros_like(value) for name, value in self.exact.items()} | outcome.gradients


def _errors(found, expected):
    """The loss's too, which must not count in the norm that a gradient of zero is judged against."""
    gradients = [name for name in expected if name != "loss"]
    by_name = errors(*({name: values[name] for name in gradients} for values in (found, expected)))
    by_name["loss"] = abs(float(found["loss"]) / (float(expected["loss"]) or 1) - 1)
    return {name: math.inf if math.isnan(error) else error for name, error in by_name.items()}


def _worst_gradient(by_name):
    return max(error for name, error in by_name.items() if name != "loss")


def fp32_misses(saved, found):
    missed = {name: error for name, error in _errors(found, saved.exact).items() if error > _FP32}
    if missed.keys() <= {"loss"}:
        return missed
    own, ours = _errors(saved.exact, saved.in_float64), _errors(found, saved.in_float64)
    noise = _worst_gradient(own)

    def excused(name):
        out_of_reach = noise > _FP32 / 2 and own[name] > _FP32 / (1 + _FLOAT64_MARGIN)
        return name != "loss" and out_of_reach and ours[name] <= _FLOAT64_MARGIN * noise

    return {name: error for name, error in missed.items() if not excused(name)}


def bf16_misses(saved, found, model):
    plain = saved.load(torch.bfloat16)
    try:
        rounded = saved.plain(plain)
    except RuntimeError:  # from_pretrained leaves XLNet a mixture of dtypes that cannot run
        plain = saved.load().bfloat16()
        rounded = saved.plain(plain)
    ours = dict(model.named_parameters()) | dict(model.named_buffers())
    differ = [name for name, p in plain.named_parameters() if p.dtype != ours[name].dtype]
    differ += [name for name, b in plain.named_buffers() if b.dtype == torch.float32 != ours[name].dtype]
    if differ:
        return {f"the dtype of {name}": math.inf for name in differ}
    theirs = _errors(rounded, saved.exact)
    # The loss is one number, whose own error may be near zero by chance: it is allowed one bf16 rounding.
    bounds = {"loss": max(_BF16_MARGIN * theirs["loss"], 2**-8)}
    bound = _BF16_MARGIN * _worst_gradient(theirs)
    return {name: e for name, e in _errors(found, saved.exact).items() if e > bounds.get(name, bound)}


def _cell(saved, column):
    """Only the first rank compares."""
    model = saved.load()
    strategy = maingrad.Strategy(**{"precision": "fp32", "compile": False} | (COLUMNS | COMPILED)[column])
    if strategy.ep > 1 and not any(_EXPERTS.search(type(one).__name__) for one in model.modules()):
        return Cell(saved.family, column, "dense")
    if column in COMPILED:
        torch._dynamo.reset()
        compile_with("aot_eager_decomp_partition")
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.0)
    try:
        engine = maingrad.Engine(model, optimizer, strategy, device=saved.device)
        model.eval().train()  # transformers' change of mode may replace a module's forward
        outcome = observe_step(engine, batches()[engine.dp_rank :: engine.dp_size], overlapped=True).outcome()
    except maingrad.MaingradError as error:
        if column == "bf16" and saved.trains_in_bf16():
            raise
        return Cell(saved.family, column, "refused", str(error))
    whole = str(engine.describe().get("kept whole") or "")
    if dist.get_rank():
        return Cell(saved.family, column, "exact")
    found = outcome.gradients | {"loss": torch.tensor(outcome.loss)}
    missed = bf16_misses(saved, found, model) if column == "bf16" else fp32_misses(saved, found)
    worst = sorted(missed, key=missed.get, reverse=True)[:3]
    detail = ", ".join(f"{name} {missed[name]:.1e}" for name in worst) + f" ({len(missed)} in all)"
    return Cell(saved.family, column, *(("wrong", detail) if missed else ("exact", "")), whole)


def _seconds(column):
    return _SECONDS * (5 if column in COMPILED else 1)


def _work(todo, root, device, echo):
    """On the ranks. Each cell is written down at once, since the next may end them."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Emulated products round at other places than plain bf16's, and one cell in twenty then misses by chance.
    native.force()
    saved, unbuilt = None, [None]
    for family, column in todo:
        faulthandler.dump_traceback_later(_seconds(column), exit=True)
        if saved is None or saved.family != family:
            saved = Saved(family, root, device)
            unbuilt = [None if dist.get_rank() else saved.why_unbuilt()]
            dist.broadcast_object_list(unbuilt)
        cell = Cell(family, column, "unbuilt", unbuilt[0]) if unbuilt[0] else _cell(saved, column)
        close_groups()
        if not dist.get_rank():
            _note(cell, root, echo)


def _note(cell, root, echo):
    with Path(root, "cells").open("a") as file:
        print(json.dumps(cell), file=file)
    if echo:
        print(cell, flush=True)


def _last_words(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _cause(failure, tracebacks):
    """From what `run_ranks` raises. A rank that only lost its peer is not the cause."""
    codes, *ranks = str(failure).split("\nrank ")
    own = [text for text in ranks if "by peer" not in text]
    if not own:
        return f"hung or died: {codes}"
    return own[0] if tracebacks else own[0].strip().splitlines()[-1][:300]


def run(names, columns=tuple(COLUMNS), device="cpu", *, echo=False, tracebacks=True):
    """The cells by family and column. The same ranks serve them all, and start again only after a crash."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "cells").touch()

        def done():
            cells = (Cell(*json.loads(line)) for line in Path(root, "cells").read_text().splitlines())
            return {cell[:2]: cell for cell in cells}

        def left(world):
            own = [column for column in columns if (1 if column == "bf16" else 2) == world]
            finished = done()
            return [
                (family, column) for family in names for column in own if (family, column) not in finished
            ]

        for world in (2, 1):
            while todo := left(world):
                try:
                    run_ranks(
                        world,
                        _work,
                        todo,
                        root,
                        device,
                        echo,
                        timeout=sum(_seconds(column) for _, column in todo) + _SECONDS,
                    )
                except AssertionError as failure:
                    if not left(world):
                        raise
                    _note(Cell(*left(world)[0], "crashed", _cause(failure, tracebacks)), root, echo)
        return done()


def table(cells):
    """The generated part of the manual's page."""
    groups = defaultdict(list)
    for family in families.names():
        row = (cells[family, column] for column in COLUMNS)
        groups[tuple(c.outcome + "†" * bool(c.kept_whole) for c in row)].append(family)
    unbuilt = groups.pop(("unbuilt",) * len(COLUMNS), [])

    def rows(first, body):
        header, *rest = (
            "| " + " | ".join(map(str, row)) + " |" for row in [[first, *_TITLES.values()], *body]
        )
        return "\n".join([header, "|---" * (1 + len(COLUMNS)) + "|", *rest])

    def counts(*starts):
        return [
            sum(len(members) for row, members in groups.items() if row[at].startswith(starts))
            for at in range(len(COLUMNS))
        ]

    totals = [
        ["exact", *counts("exact")],
        ["of these, with a part kept whole (†)", *counts("exact†")],
        ["refused", *counts("refused")],
        ["wrong or crashed", *counts(*FAILURES)],
    ]
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    built = f"{sum(map(len, groups.values()))} of the {len(families.names())}"
    parts = [
        f"{HEADING}\nThe sweep builds {built} causal families of transformers {transformers.__version__}.",
        rows("Outcome", totals),
        rows("Families", [[", ".join(members), *row] for row, members in ordered]),
        textwrap.fill(f"It has no small model that plain PyTorch trains for {', '.join(unbuilt)}.", 120),
    ]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", default=families.names(), help="'named' stands for ten")
    parser.add_argument("--columns", nargs="+", default=list(COLUMNS), choices=COLUMNS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tracebacks", action="store_true", help="of the cells that crash")
    parser.add_argument("--write", action="store_true", help=f"the table of {PAGE.name}")
    options = parser.parse_args()
    if options.write and (options.families, options.columns) != (families.names(), list(COLUMNS)):
        parser.error("--write needs every family and every column")
    names = [one for name in options.families for one in (families.NAMED if name == "named" else [name])]
    if unknown := sorted(set(names) - set(families.names())):
        parser.error(f"transformers has no causal family {', '.join(unknown)}")
    start = time.monotonic()
    cells = run(names, options.columns, options.device, echo=True, tracebacks=options.tracebacks)
    if options.write:
        prose = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
        PAGE.write_text(prose + table(cells), encoding="utf-8")
    for column in options.columns:
        counts = Counter(cell.outcome for cell in cells.values() if cell.column == column)
        print(f"{column}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    print(f"in {time.monotonic() - start:.0f} s")
    return any(cell.outcome in FAILURES for cell in cells.values())


if __name__ == "__main__":
    sys.exit(main())
