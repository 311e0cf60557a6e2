"""What the solvers' tests share."""

import jax
import jax.numpy as jnp
import numpy as np

import mylib

VALLEY_START = np.array([-1.2, 1.0])


def valley_residuals(x):
    return jnp.stack([1 - x[0], 10 * (x[1] - x[0] ** 2)])


def valley(x):
    """Rosenbrock's function."""
    return jnp.sum(valley_residuals(x) ** 2)


def step(tx, loss, params, state=None, **extra):
    """The parameters and the state after one update."""
    value, grad = jax.value_and_grad(loss)(params)
    state = tx.init(params) if state is None else state
    updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss, **extra)
    return mylib.apply_updates(params, updates), state
