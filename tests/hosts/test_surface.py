"""Every public name of the installed Optax is in mylib, and is called the same way."""

import enum
import functools
import inspect
import types

import optax
import pytest

import mylib

NAMESPACES = (
    *("", "contrib", "losses", "schedules", "projections", "tree", "tree_utils", "transforms"),
    *("assignment", "perturbations", "microbatching"),
)
# Keyword arguments that Optax lacks, with their defaults.
ADDED = {
    "centralize": {"axis": None},
    "clip_by_global_norm": {"axis_name": None},
    "global_norm": {"axis_name": None},
    "scale_by_zoom_linesearch": {"interpolation": "values"},
    "softmax_cross_entropy_with_integer_labels": {"label_smoothing": None},
}


def namespace(library, name):
    return getattr(library, name) if name else library


def public_names():
    for place in NAMESPACES:
        module = namespace(optax, place)
        # Those in `_deprecations` warn when they are used.
        left_out = set(vars(module).get("_deprecations", ()))
        for name, value in vars(module).items():
            if not (name[0] == "_" or name in left_out or isinstance(value, types.ModuleType)):
                yield pytest.param(place, name, id=f"{place}.{name}".lstrip("."))


def comparable(default):
    """A default, with each library's own objects reduced to what kind of thing they are."""
    if isinstance(default, enum.Enum):
        return type(default).__name__, default.name
    if isinstance(default, tuple):
        return type(default).__name__, *map(comparable, default)
    module = getattr(default, "__module__", None) or ""
    if module.startswith(("optax", "mylib")) or isinstance(default, functools.partial):
        return "a function" if callable(default) else type(default).__name__
    return default


def parameters(function):
    return [
        # No caller can spell the name of `*args` or `**kwargs`.
        (
            None if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) else name,
            p.kind,
            comparable(p.default),
        )
        for name, p in inspect.signature(function).parameters.items()
        if name != "seed"
    ]


@pytest.mark.parametrize(("place", "name"), list(public_names()))
def test_the_name_is_there_with_its_signature(place, name):
    theirs, ours = (getattr(namespace(library, place), name) for library in (optax, mylib))
    if hasattr(theirs, "_fields"):
        assert ours._fields == theirs._fields
        assert ours._field_defaults.keys() == theirs._field_defaults.keys()
    elif isinstance(theirs, enum.EnumType):
        assert [(x.name, x.value) for x in ours] == [(x.name, x.value) for x in theirs]
    elif inspect.isclass(theirs):
        if not getattr(theirs, "_is_protocol", False):
            assert parameters(ours) == parameters(theirs)
        for method, function in inspect.getmembers(theirs, inspect.isfunction):
            if method[0] != "_":
                assert parameters(getattr(ours, method)) == parameters(function)
    elif inspect.isfunction(inspect.unwrap(theirs)) or isinstance(theirs, functools.partial):
        added = [(n, inspect.Parameter.KEYWORD_ONLY, x) for n, x in ADDED.get(name, {}).items()]
        assert parameters(ours) == parameters(theirs) + added


def test_no_namespace_is_overlooked():
    modules = {n for n, x in vars(optax).items() if isinstance(x, types.ModuleType) and n[0] != "_"}
    assert modules - set(NAMESPACES) == {"experimental", "second_order"}
