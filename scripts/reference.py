"""Write docs/reference.md, or the file that is named, from the public names' docstrings."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from moe_jax import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.options import Options

SUBMODULES = ("jobs", "train", "surgery", "balance", "tune", "plots", "models.families")
MODULES = ["moe_jax", *(f"moe_jax.{name}" for name in SUBMODULES)]
# These have no underscore only because other modules of the package call them.
INTERNAL = {
    "check_base_by_fingerprint",
    "check_resident",
    "digest",
    "expand_trained_tables",
    "from_setup",
    "require",
    "saved_at",
    *vars(Options),
}
HEADER = "# Reference\n\nEvery public name, with its docstring. `scripts/reference.py` writes this page."


def as_markdown(docstring: str) -> str:
    """The indented entries under `Args:` and the like become lists."""
    text = re.sub(r"\n {8,}(?![ -])", " ", docstring).replace("\n        - ", "\n      - ")
    text = re.sub(r"^ {4}([*\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def arguments(value: Any) -> str:
    if isinstance(value, property) or value in (Model, MoEJaxError):  # Users do not call these.
        return ""
    signature = inspect.signature(value.__init__ if "__init__" in vars(value) else value)
    own = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return re.sub(r"<function .*? at 0x\w+>|<factory>", "...", str(inspect.Signature(own)))


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that this package gave a class, in the order of its source."""
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("moe_jax") else ():
            is_public = name == "__call__" or not (name.startswith("_") or name in INTERNAL)
            if is_public and isinstance(member, FunctionType | property | classmethod | staticmethod):
                yield name, getattr(cls, name)


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}\n\n`{name}{arguments(value)}`"
    yield as_markdown(inspect.getdoc(value) or "")
    for own, member in dict(members(value)).items() if inspect.isclass(value) else ():
        yield f"**`{name}.{own}{arguments(member)}`** {as_markdown(inspect.getdoc(member) or '')}".strip()


def paragraphs() -> Iterator[str]:
    yield HEADER
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        names = {name: getattr(module, name) for name in module.__all__}
        if "load" in names:  # What it returns has no exported name.
            names["Model"] = Model
        for name, value in names.items():
            if not inspect.ismodule(value):
                yield from entry(name, value)


if __name__ == "__main__":
    page = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs/reference.md"
    page.write_text("\n\n".join(filter(None, paragraphs())) + "\n", encoding="utf-8")
