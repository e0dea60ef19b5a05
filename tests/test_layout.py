"""Imports follow the layout."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "thunks"
# The folders that each may import, beyond `_compat`, `_base` and `_thunk.py`.
BELOW = {
    "_compat": "",
    "_base": "",
    "_jaxprs": "",
    "_kernels": "",
    "_rules": "_jaxprs",
    "_ops": "_rules",
    "_caching": "_jaxprs _rules",
    "testing": "_jaxprs",
    "blas": "_kernels _rules _ops",
    "linalg": "_jaxprs _kernels _rules _ops",
    "_lazy": "_jaxprs _kernels _rules linalg",
    "_rewrite": "_jaxprs _kernels _rules _ops blas linalg _lazy",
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
    assert used & set(BELOW) <= {name, "_compat", "_base", *BELOW[name].split()}


def test_nothing_private_is_taken_from_jax():
    assert not [parts for parts in imported(PACKAGE) if parts[:2] == ["jax", "_src"]]
