"""The code in the manual and in the docstrings runs."""

import dataclasses
import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("notes/*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (thunks, thunks.blas, thunks.linalg, thunks.testing)
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    """Its examples run, print what the page shows, and its links lead somewhere."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec(compile(code, page.name, "exec"), {"__name__": __name__})
    printed = capsys.readouterr().out
    for shown in re.findall(r"^```output\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert shown in printed
    for target in re.findall(r"\]\(([^):#]+)[)#]", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name):
    names = {"dataclasses": dataclasses, "jax": jax, "jnp": jnp, "np": np, "thunks": thunks}
    names |= {"blas": thunks.blas, "linalg": thunks.linalg}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
