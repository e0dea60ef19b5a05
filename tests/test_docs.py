"""The code in the manual and in the docstrings runs."""

import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import mostly_slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("notes/*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (thunks, thunks.blas, thunks.linalg, thunks.testing)
    for name in module.__all__
    if callable(getattr(module, name))
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_shown(shown, printed):
    """`...` stands for any text, and columns may have any width."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(f"...{shown.strip()}...", printed, flags)


def test_output_that_differs_is_caught():
    printed = "rule  outcome\nx     skipped\nw     forced\n"
    assert is_shown("x skipped\n", printed) and is_shown("rule ...\nw  forced\n", printed)
    assert not is_shown("x forced\n", printed) and not is_shown("w ...\nx ...\n", printed)


@pytest.mark.parametrize("page", mostly_slow(PAGES, PAGES[0]), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    """Its examples run, print what the page shows, and its links lead somewhere."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec(compile(code, page.name, "exec"), {"__name__": __name__})
    printed = capsys.readouterr().out
    for shown in re.findall(r"^```output\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert is_shown(shown, printed), f"{shown}\nis not in\n{printed}"
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", mostly_slow(PUBLIC, "thunks.custom_vjp"))
def test_docstring_example(name):
    names = {"dataclasses": dataclasses, "jax": jax, "jnp": jnp, "np": np, "thunks": thunks}
    names |= {"blas": thunks.blas, "linalg": thunks.linalg}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_it_with_every_argument(name):
    reference, f = (ROOT / "notes/api.md").read_text(encoding="utf-8"), PUBLIC[name]
    assert f"### `{name.rpartition('.')[2]}`" in reference
    if not (isinstance(f, type) and issubclass(f, Exception)):
        keys = inspect.signature(f.__init__ if isinstance(f, type) else f).parameters
        assert not [key for key in keys if key != "self" and f"{key}:" not in f.__doc__]
