"""Imports follow the layout."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "thunks"
# The folders that each may import, beyond `_compat` and the single modules at the top.
BELOW = {
    "_compat": "",
    "_linear": "",
    "_kernels": "",
    "_rules": "_linear",
    "_caching": "_linear",
    "testing": "",
    "blas": "_kernels _rules",
    "linalg": "_kernels _rules",
    "_rewrite": "_linear _kernels _rules blas linalg",
}


def imported(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("name", [path.parent.name for path in PACKAGE.glob("*/__init__.py")])
def test_imports_point_one_way(name):
    used = {parts[1] for parts in imported(PACKAGE / name) if parts[0] == "thunks"}
    assert used & set(BELOW) <= {name, "_compat", *BELOW[name].split()}


def test_nothing_private_is_taken_from_jax():
    assert not [parts for parts in imported(PACKAGE) if parts[:2] == ["jax", "_src"]]
