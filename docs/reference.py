"""A Sphinx extension that writes the API reference, and checks that it has every public name."""

import inspect
import pathlib
from collections.abc import Iterator
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.errors import ExtensionError

import mylib

# Each page's title and the start of the modules that its names are defined in.
TOPICS = {
    "Matrix optimizers": "optimizers.matrix",
    "Routing": "routing",
    "Solvers": "optimizers.solvers",
    "Optimizers": "optimizers",
    "Contributed optimizers": "contrib",
    "Transformations": "transforms",
    "Low precision": "low_precision",
    "Schedules": "schedules",
    "Losses": "losses",
    "Linear algebra": "linalg",
    "Trees": "tree",
    "Projections": "projections",
    "Assignment": "assignment",
    "Perturbations": "perturbations",
    "Microbatching": "microbatching",
    "Writing and testing rules": ("rules", "testing"),
    "Types and utilities": "",
}


def public_names() -> Iterator[tuple[str, Any]]:
    """Every spelling, those at the top level first."""
    members = [(n, value) for n, value in inspect.getmembers(mylib) if not n.startswith("_")]
    yield from ((f"mylib.{n}", value) for n, value in members if not inspect.ismodule(value))
    for name, module in members:
        if inspect.ismodule(module):
            yield from ((f"mylib.{name}.{n}", getattr(module, n)) for n in module.__all__)


def _is_defined_here(value: Any) -> bool:
    is_named = inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "__wrapped__")
    return is_named and value.__module__.startswith("mylib")


def _topic(name: str, value: Any) -> str:
    in_namespace = name.count(".") > 1 or not _is_defined_here(value)
    place = (name if in_namespace else value.__module__).removeprefix("mylib.")
    return next(title for title, start in TOPICS.items() if place.startswith(start))


def _entries() -> dict[str, list[str]]:
    spellings: dict[Any, list[tuple[str, Any]]] = {}
    for name, value in public_names():
        key = id(value) if _is_defined_here(value) else name.rpartition(".")[2]
        spellings.setdefault(key, []).append((name, value))
    pages: dict[str, list[str]] = {title: [] for title in TOPICS}
    for names in sorted(spellings.values(), key=lambda names: not inspect.isroutine(names[0][1])):
        own = [pair for pair in names if pair[0].endswith(f".{getattr(pair[1], '__name__', '')}")]
        name, value = (own or names)[0]
        if not _is_defined_here(value):
            entry = f".. py:data:: {name}\n\n   A type, for annotations.\n"
        elif not inspect.getdoc(value):
            raise ExtensionError(f"{name} has no docstring.")
        elif inspect.isclass(value):
            members = "" if issubclass(value, tuple) else "   :members:\n"
            entry = f".. autoclass:: {name}\n{members}"
        else:
            entry = f".. autofunction:: {name}\n"
        if others := [f"``{other}``" for other, _ in names if other != name]:
            entry += f"\n   Also spelled {', '.join(others)}.\n"
        pages[_topic(name, value)].append(entry)
    return pages


def write_pages(app: Sphinx) -> None:
    folder = pathlib.Path(app.srcdir, "api")
    folder.mkdir(exist_ok=True)
    for title, entries in _entries().items():
        page = "\n".join([title, "=" * len(title), "", *entries])
        (folder / f"{title.lower().replace(' ', '_')}.rst").write_text(page)


def check_pages(app: Sphinx, env: BuildEnvironment) -> None:
    """Looks in what Sphinx has made of the pages."""
    found = set(env.domains["py"].objects)
    for page in env.found_docs:
        literals = env.get_doctree(page).findall(lambda node: node.tagname == "literal")
        found |= {node.astext() for node in literals if page.startswith("api/")}
    if missing := [name for name, _ in public_names() if name not in found]:
        raise ExtensionError(f"The reference lacks {', '.join(missing)}.")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("env-check-consistency", check_pages)
