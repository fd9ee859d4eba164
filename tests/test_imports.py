"""The import rules that import-linter cannot express."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support.paths import TESTS

import ferrule

SOURCE = Path(ferrule.__file__).parent
FILES = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
MODULES = {name.removesuffix(".__init__") for name in FILES}


def imported(tree, package):
    """Each import's full dotted name, with the name that it binds and what that name then means."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.name, alias.asname or top, alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{module}.{alias.name}", alias.asname or alias.name, f"{module}.{alias.name}"


def private_names_used(text, package="ferrule"):
    imports = list(imported(tree := ast.parse(text), package))
    names, meanings = {name for name, _, _ in imports}, {bound: meaning for _, bound, meaning in imports}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            names.add(meanings.get(first, "") + dot + rest)
    parts = (name.rpartition(".") for name in names)
    return sorted(f"{at}.{last}" for at, _, last in parts if at in MODULES and last[0] == "_" and last[-2:] != "__")


def test_no_module_uses_the_underscore_names_of_another():
    used = {name: private_names_used(path.read_text("utf-8"), name.rpartition(".")[0]) for name, path in FILES.items()}
    assert {name: names for name, names in used.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "from ferrule.ir.node import _x",
        "def f():\n    from .ir.node import _x as x",
        "from ferrule.ir import node\nnode._x()",
        "import ferrule.ir.node\nferrule.ir.node._x.y",
        "import ferrule.ir.node as n\nn._x, n.__name__, n.x._y, self._z",
    ],
)
def test_every_spelling_is_found(text):
    assert private_names_used(text) == ["ferrule.ir.node._x"]


def test_no_test_file_is_imported():
    names = [name for path in TESTS.rglob("*.py") for name, _, _ in imported(ast.parse(path.read_bytes()), "tests")]
    assert "support.paths.TESTS" in names
    assert [name for name in names if any(part.startswith("test_") for part in name.split("."))] == []
