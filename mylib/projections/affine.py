"""Projections onto lines, hyperplanes and half-spaces. The whole tree is one vector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from mylib._core import dtypes, norms, paths
from mylib._core.arrays import reciprocal
from mylib._core.types import Scalar, Tree
from mylib.projections._vector import Leaves, project
from mylib.tree import vdot


def _unit(a: Leaves, b: Scalar = 0.0) -> tuple[Leaves, jax.Array]:
    """`a` and `b` over the norm of `a`, so that nothing has to be squared."""
    norm, shrink = norms.scaled_norm(a)
    factor = reciprocal(norm)
    return [(dtypes.widen(leaf) * shrink) * factor for leaf in a], (b * shrink) * factor


def _line(x: Leaves, a: Leaves) -> Leaves:
    unit, _ = _unit(a)
    along = vdot(unit, x)
    return [along * u for u in unit]


def _hyperplane(x: Leaves, a: Leaves, b: Scalar) -> Leaves:
    unit, level = _unit(a, b)
    gap = level - vdot(unit, x)
    return [leaf + gap * u for leaf, u in zip(x, unit, strict=True)]


def _halfspace(x: Leaves, a: Leaves, b: Scalar) -> Leaves:
    unit, level = _unit(a, b)
    gap = jnp.minimum(level - vdot(unit, x).real, 0)
    return [leaf + gap * u for leaf, u in zip(x, unit, strict=True)]


def _project(rule: Callable[..., Leaves], x: Tree, a: Tree, *b: Scalar) -> Tree:
    leaves, structure = jax.tree.flatten(x)
    pairs = zip(leaves, paths.align(structure, a, names=("x", "a")), strict=True)
    return project(rule, x, [normal for leaf, normal in pairs if dtypes.is_numeric(leaf)], *b)


def projection_vector(x: Tree, a: Tree) -> Tree:
    """The multiple of `a` that is nearest to `x`."""
    return _project(_line, x, a)


def projection_hyperplane(x: Tree, a: Tree, b: Scalar) -> Tree:
    """The nearest tree `y` to `x` with `vdot(a, y) == b`. If `a` is zero, it is `x`."""
    return _project(_hyperplane, x, a, b)


def projection_halfspace(x: Tree, a: Tree, b: Scalar) -> Tree:
    """The nearest tree `y` to `x` with `vdot(a, y).real <= b`. If `a` is zero, it is `x`."""
    return _project(_halfspace, x, a, b)
