"""Least squares, quasi-Newton methods and constraints, which Optax lacks."""

import jax
import jax.numpy as jnp

from tests.contract.cases.parts import feeding, in_a_bowl, pair


def _with_residuals(lib, tx):
    """`tx`, on residuals that are the given gradients at the given parameters."""

    def extra(grads, params):
        def residual(g, p, x):
            if g is None or not jnp.issubdtype(g.dtype, jnp.inexact):
                return None
            g, p, x = (jnp.asarray(a, jnp.promote_types(a.dtype, "float32")) for a in (g, p, x))
            return g + (x - p) * 8

        def residual_fn(point):
            return jax.tree.map(residual, grads, params, point, is_leaf=lambda x: x is None)

        return dict(residual_fn=residual_fn)

    return feeding(lib, tx, extra)


def _is_tall(tree):
    return jax.tree.map(lambda x: x.ndim == 2 and x.shape[0] >= x.shape[1], tree)


CASES = {
    "bfgs": lambda lib: pair(
        lib, lib.bfgs(0.5, linesearch=None), lib.ssbroyden(0.5, linesearch=None)
    ),
    "lbfgsb": lambda lib: in_a_bowl(lib, lib.lbfgsb(-2.5, 2.5, memory_size=2)),
    "levenberg_marquardt": lambda lib: _with_residuals(lib, lib.levenberg_marquardt(0.5)),
    "on_simplex": lambda lib: lib.on_simplex(lib.sgd(0.1, momentum=0.9)),
    "on_stiefel": lambda lib: lib.on_stiefel(lib.sgd(0.1, momentum=0.9), _is_tall),
}

_TRIES = {"half_precision_values": "It evaluates the parameters as they will be rounded."}
_REAL = dict.fromkeys(["complex_leaves", "complex_phase"], "Complex numbers have no order.")

_STAYS_POSITIVE = {"half_precision_values": "A share must not be lost when its update is rounded."}

EXEMPT = {
    "bfgs": {"large_leaves": "It refuses so many parameters."},
    "lbfgsb": _TRIES | _REAL,
    "levenberg_marquardt": _TRIES,
    "on_simplex": _STAYS_POSITIVE | _REAL,
}
