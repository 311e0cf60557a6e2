"""Lets `describe` hear, through any wrappers, which rules `init` gives each parameter to."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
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


class Reports(NamedTuple):
    """The rules in order, and by each parameter's name its role and what decided that."""

    entries: list[Entry]
    roles: dict[str, tuple[str, str]]


_REPORTS: contextvars.ContextVar[Reports | None] = contextvars.ContextVar("census", default=None)


@contextlib.contextmanager
def listening() -> Iterator[Reports]:
    """Collects what is reported meanwhile."""
    reports = Reports([], {})
    token = _REPORTS.set(reports)
    try:
        yield reports
    finally:
        _REPORTS.reset(token)


def report(rule: str, params: Params, views: tuple[View, ...] = (), stacked: Tree = None) -> None:
    """Says that a rule has taken the parameters, or those that have views."""
    if (reports := _REPORTS.get()) is not None:
        names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
        reports.entries.append(Entry(rule, [view.name for view in views] or names, views, stacked))


def report_roles(roles: Mapping[str, tuple[str, str]]) -> None:
    """Says what routing made of some parameters."""
    if (reports := _REPORTS.get()) is not None:
        reports.roles.update(roles)
