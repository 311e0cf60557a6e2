"""Lets `describe` hear, through any wrappers, which rules `init` gives each parameter to."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax

from mylib._core.paths import name_of
from mylib._core.types import Params, Tree
from mylib._engine.views import View


class Entry(NamedTuple):
    """A rule and its parameters. If they are seen as matrices, `stacked` is their common state."""

    rule: str
    names: list[str]
    views: tuple[View, ...]
    stacked: Tree


_ENTRIES: contextvars.ContextVar[list[Entry] | None] = contextvars.ContextVar(
    "census", default=None
)


@contextlib.contextmanager
def taken() -> Iterator[list[Entry]]:
    """Collects what is reported meanwhile."""
    entries: list[Entry] = []
    token = _ENTRIES.set(entries)
    try:
        yield entries
    finally:
        _ENTRIES.reset(token)


def report(rule: str, params: Params, views: tuple[View, ...] = (), stacked: Tree = None) -> None:
    """Says that a rule has taken the parameters, or those that have views."""
    if (entries := _ENTRIES.get()) is not None:
        names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
        entries.append(Entry(rule, [view.name for view in views] or names, views, stacked))
