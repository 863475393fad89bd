"""Programs keep working: every public name, argument, default and flag of an earlier release is still there.

When the surface grows, ``python -m tests.test_public_surface`` adds the new entries to the fixture. It never
removes or changes one.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

import maingrad
from maingrad.cli.flags import Parser

PINNED = Path(__file__).parent / "fixtures" / "public-surface.json"
COMMANDS = ("train", "verify", "plan", "export", "report")


def arguments(function):
    """As in a signature: ``name``, ``name=default``, ``*``, ``*args``."""
    plain = (bool, int, float, str, tuple, type(None))
    found = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = f"={one.default!r}" if type(one.default) in plain else "=..."
        found.append(stars + one.name + ("" if one.default is one.empty else default))
    return found


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def entries(name, value):
    ours = getattr(value, "__module__", "").startswith("maingrad")
    yield name, arguments(value) if ours and callable(value) and not is_error(value) else []
    if ours and inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("maingrad")]
        members = {key for base in own for key in vars(base)}
        members |= (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        )
        for key in sorted(members):
            if not key.startswith("_"):
                member = getattr(value, key, None)
                yield f"{name}.{key}", arguments(member) if inspect.isfunction(member) else []


def surface():
    found, source = {}, Path(maingrad.__file__).parent
    for path in sorted(source.rglob("*.py")):
        if "\n__all__ = " in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(source.parent).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            for key in module.__all__:
                found.update(entries(f"{name}.{key}", getattr(module, key)))
    for command in COMMANDS:
        parser = Parser()
        importlib.import_module(f"maingrad.cli.{command}").add_flags(parser)
        found[f"maingrad {command}"] = ["*", *sorted(f"{flag}=..." for flag in parser._option_string_actions)]
    return found


def breaks(old, new):
    """What keeps a call that fitted the old arguments from fitting the new ones, with the same meaning."""
    positional = old[: next((at for at, word in enumerate(old) if word.startswith("*")), len(old))]
    names = [word.partition("=")[0] for word in new]
    moved = [word for at, word in enumerate(positional) if names[at : at + 1] != [word.partition("=")[0]]]
    lost = [word for word in old if word != "*" and word not in new and word not in names]
    required = [word for word in new if word not in old and "=" not in word and not word.startswith("*")]
    return sorted({*moved, *lost, *required})


def test_all_that_was_public_still_is():
    now = surface()
    pinned = json.loads(PINNED.read_text())
    assert [name for name in pinned if name not in now] == []
    assert {name: found for name, old in pinned.items() if (found := breaks(old, now[name]))} == {}


def test_all_that_is_public_is_pinned():
    assert surface() == json.loads(PINNED.read_text()), "run python -m tests.test_public_surface"


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=1", "c=2", "*", "k=3", "more=4"], []),
        (["a=0", "b=1", "k=3"], []),
        (["a", "c=2", "b=1", "*", "k=3"], ["b=1"]),
        (["a", "b=2", "*", "k=3"], ["b=1"]),
        (["a", "*", "b=1", "k=3"], ["b=1"]),
        (["a", "b=1"], ["k=3"]),
        (["a", "b=1", "*", "k=3", "needed"], ["needed"]),
    ],
)
def test_which_changes_break_a_call(new, broken):
    assert breaks(["a", "b=1", "*", "k=3"], new) == broken


if __name__ == "__main__":
    if PINNED.exists():
        test_all_that_was_public_still_is()
    lines = [f" {json.dumps(name)}: {json.dumps(words)}" for name, words in surface().items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
