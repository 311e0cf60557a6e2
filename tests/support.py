"""Helpers that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np

import mylib


def normal(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def random_tree(seed=0, dtype=np.float32):
    shapes = {"b": (3,), "w": (4, 3)}
    return {k: jnp.asarray(normal(s, dtype, [seed, len(s)])) for k, s in shapes.items()}


def train(tx, params, gradients, update=None):
    """Takes a step for each gradient. Returns the parameters, the state and all the updates."""
    state, history = tx.init(params), []
    for grads in gradients:
        updates, state = (update or tx.update)(grads, state, params)
        params = mylib.apply_updates(params, updates)
        history.append(updates)
    return params, state, history


def updates_for(tx, gradients, params=None):
    """The updates for an array of gradients, one a step, with the parameters held still."""
    gradients = jnp.asarray(gradients)
    params = jnp.ones_like(gradients[0]) if params is None else params

    def step(state, grads):
        return tx.update(grads, state, params)[::-1]

    return precise(jax.lax.scan(step, tx.init(params), gradients)[1])


def precise(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf is finite, and within `tolerance` of the expected leaf's largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, right = precise(ours), precise(right)
        assert ours.shape == right.shape
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, right, 0, tolerance * np.abs(right).max(initial=0))


def types(tree):
    """The structure, and each leaf's shape, dtype and weak type."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in leaves]
