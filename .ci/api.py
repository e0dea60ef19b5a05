"""Prints notes/api.md, which griffe2md makes from the docstrings."""

import re

import griffe
from griffe2md import render_object_docs

HEADER = """# API reference

Made from the docstrings by `python .ci/api.py > notes/api.md`. The examples assume
`import dataclasses, jax, jax.numpy as jnp, numpy as np, thunks`.
"""
STYLE = {
    "summary": False,
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_root_full_path": False,
    "members_order": "source",
    "heading_level": 3,
    "line_length": 1000,
}


class FenceExamples(griffe.Extension):
    """Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj, **_):
        if doc := obj.docstring:
            doc.value = re.sub(r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", doc.value)


package = griffe.load(
    "thunks",
    search_paths=["."],
    docstring_parser="google",
    docstring_options={"warnings": False},
    extensions=griffe.load_extensions(FenceExamples),
)
parts = [HEADER]
for module in package, package["blas"], package["linalg"], package["testing"]:
    parts += [f"## `{module.path}`", module.docstring.value]
    for member in map(module.get_member, module.exports):
        if member.is_class or member.is_function:
            parts.append(render_object_docs(member, STYLE, format_md=True))
text = "\n\n".join(part.strip() for part in parts)
# Nothing here can follow the links to types, and the examples' fence keeps them from being run.
print(re.sub(r" \(<code>.*?</code>\)|<code>.*?</code> – ", "", text).replace("```python", "```py"))
