"""The rules that the source keeps, beyond the layers of packages that import-linter checks."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest
import torch
from paths import ROOT
from torch.distributed.tensor import DTensor


def modules(folder, root):
    """Each file's syntax tree, by its dotted name."""
    return {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text(encoding="utf-8")
        )
        for path in sorted(folder.rglob("*.py"))
    }


SOURCE = modules(ROOT / "src" / "maingrad", ROOT / "src")


def imported(tree):
    """Every dotted name that a file imports: within functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def import_cycle(trees):
    def home(name):
        return name if name in trees else name.rpartition(".")[0]

    graph = {name: set(map(home, imported(tree))) & trees.keys() for name, tree in trees.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_torch_names(tree):
    """Imports of, and attributes under, a private part of torch; and private attributes of its objects."""
    parameter = torch.nn.Linear(1, 1).weight
    objects = (torch.nn.Module(), parameter, DTensor, (parameter * 2).grad_fn, torch.ops.aten.add.Tensor)
    attributes = {name for one in objects for name in dir(one) if is_private(name)}
    from_torch = [name for name in imported(tree) if name.partition(".")[0] == "torch"]
    yield from (name for name in from_torch if any(map(is_private, name.split("."))))
    roots = {"torch", "dist", "F", *(name.rpartition(".")[2] for name in from_torch)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in roots or (owner != "self" and node.attr in attributes):
                yield ast.unparse(node)


def test_no_files_import_each_other_in_a_circle():
    assert import_cycle(SOURCE) is None


def test_a_circle_through_a_function_and_a_type_is_found():
    files = {
        "p.a": "def f():\n    from p import b",
        "p.b": "if TYPE_CHECKING:\n    from p.a import A",
        "p": "",
    }
    assert set(import_cycle({name: ast.parse(text) for name, text in files.items()})) == {"p.a", "p.b"}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, tree in SOURCE.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def op_names(tree):
    """Those given to `custom_op` and `sink_op`, and those that `ordered` takes from its function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("custom_op", "sink_op")):
            if isinstance(node.args[0], ast.Constant):
                yield node.args[0].value.removeprefix("maingrad::")
        elif any(ast.unparse(one).startswith("ordered(") for one in getattr(node, "decorator_list", ())):
            yield node.name.lstrip("_")


def test_no_two_custom_ops_share_a_name():
    """The second would silently destroy the first, whose next call then crashes the process."""
    names = sorted(name for tree in SOURCE.values() for name in op_names(tree))
    assert {"add_whole", "move", "merged_product"} <= set(names) and names == sorted(set(names))


def test_private_torch_names_are_used_in_compat_alone():
    found = {name: uses for name, tree in SOURCE.items() if (uses := sorted(set(private_torch_names(tree))))}
    assert found.pop("maingrad.compat")
    assert found == {}


@pytest.mark.parametrize(
    "code",
    ["from torch.utils._pytree import tree_map", "torch._C.f()", "layer._parameters", "x.grad._version"],
)
def test_a_private_torch_name_is_found(code):
    assert list(private_torch_names(ast.parse(code)))


def test_tests_do_not_import_each_other():
    trees = modules(ROOT / "tests", ROOT)
    imports = [(name, other) for name, tree in trees.items() for other in imported(tree)]
    assert [pair for pair in imports if pair[1].startswith((".", "tests.", "test_"))] == []


def test_each_package_has_a_folder_of_tests():
    packages = {path.parent.name for path in (ROOT / "src" / "maingrad").glob("*/__init__.py")}
    assert packages - {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")} == set()
