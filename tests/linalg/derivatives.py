"""Checks of derivatives against finite differences of a float64 reference."""

import functools

import jax
import numpy as np

from tests.support import assert_close, normal, precise


def random_like(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(normal(x.shape, x.dtype, [seed, i]) for i, x in enumerate(leaves))


def difference(function, x, direction, step=1e-6):
    up, down = (
        jax.tree.leaves(function(precise(x) + h * precise(direction))) for h in (step, -step)
    )
    return [(precise(a) - precise(b)) / (2 * step) for a, b in zip(up, down, strict=True)]


def assert_pullback_is_right(function, reference, x, tolerance=1e-6):
    """Checks reverse mode with random cotangents on every output, and then forward mode."""
    cotangents, direction = random_like(jax.eval_shape(function, x), 1), random_like(x, 2)

    @jax.jit
    def both_modes(x, cotangents, direction):
        twin = functools.partial(function, forward_mode=True)
        return jax.vjp(function, x)[1](cotangents)[0], jax.jvp(twin, (x,), (direction,))[1]

    slope, tangents = both_modes(x, cotangents, direction)
    right = difference(reference, x, direction)
    terms = [(c * d).real.ravel() for c, d in zip(jax.tree.leaves(cotangents), right, strict=True)]
    terms = np.concatenate(terms)
    error = np.sum(precise(slope) * direction).real - terms.sum()
    assert abs(error) <= tolerance * np.linalg.norm(terms) + 1e-9
    for ours, theirs in zip(jax.tree.leaves(tangents), right, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max() + 1e-9)


def assert_second_order_is_right(function, x):
    """Checks `hessian`, and reverse over reverse, against differences of the gradient."""
    weights, direction = random_like(jax.eval_shape(function, x), 1), random_like(x, 2)

    def scalar(x):
        pairs = zip(jax.tree.leaves(weights), jax.tree.leaves(function(x)), strict=True)
        return sum((w * y * (1 + y)).sum() for w, y in pairs)

    (right,) = difference(jax.jit(jax.grad(scalar)), x, direction)
    assert_close(np.tensordot(jax.jit(jax.hessian(scalar))(x), direction, x.ndim), right, 1e-6)
    twice = jax.grad(lambda x: (jax.grad(scalar)(x) * direction).sum())
    assert_close(jax.jit(twice)(x), right, 1e-6)
