import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib.optimizers.solvers._box_model import model_step
from tests.optimizers.solvers.problems import step
from tests.support import assert_close, normal


def dense_model_step(g, below, above, hessian):
    """Walks the projected path piece by piece, and then solves for the free entries."""
    ends = np.where(g < 0, above, below) / -g
    for start, end in itertools.pairwise([0, *np.sort(ends[ends > 0]), np.inf]):
        z, velocity = np.clip(-start * g, below, above), np.where(ends > start, -g, 0)
        if not velocity.any():
            break
        t = -(g + hessian @ z) @ velocity / (velocity @ hessian @ velocity)
        if t < end - start:
            z = z + max(t, 0) * velocity
            break
    free = (z > below + 1e-13) & (z < above - 1e-13)
    z[free] -= np.linalg.solve(hessian[np.ix_(free, free)], (g + hessian @ z)[free])
    return np.clip(z, below, above)


def test_the_model_step_is_that_of_a_dense_model(x64):
    for seed in range(30):
        g, below, above, *s = normal((6, 8), np.float64, seed)
        below, above, s = -np.maximum(below + 1, 0) * seed / 9, abs(above) * seed / 9, np.array(s)
        above[0], below[1], s[0] = np.inf, -np.inf, 0
        y, hessian = s @ (np.cov(normal((8, 12), np.float64, seed)) + np.eye(8) / 9), np.eye(8)
        for u, v in zip(s[1:], y[1:], strict=True):
            bent = hessian @ u
            hessian = hessian - np.outer(bent, bent) / (u @ bent) + np.outer(v, v) / (u @ v)
        ours = jax.jit(model_step)(g, below, above, s, y)
        assert_close(ours, dense_model_step(g, below, above, hessian), 1e-9)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_trial_or_iterate_leaves_the_box_even_from_outside(dtype):
    target, seen = 3 * normal(40), []
    lower, upper = np.float32(-0.1) * abs(normal(40, seed=1)), abs(normal(40, seed=2))
    lower[:3], upper[:3] = [1e-20, 0.5, -np.inf], [9, 0.5, np.inf]

    def loss(x):
        jax.debug.callback(seen.append, x)
        return jnp.sum(np.arange(1, 41) * (x.astype(jnp.float32) - target) ** 2)

    tx, x = mylib.lbfgsb(lower.tolist(), upper), jnp.full(40, 7.3, dtype)
    advance, state = jax.jit(lambda x, state: step(tx, loss, x, state)), tx.init(x)
    for _ in range(30):
        x, state = advance(x, state)
    jax.effects_barrier()
    points = np.array(seen, np.float32)
    assert np.sum(~np.all((lower <= points) & (points <= upper), 1)) == 1  # The start.
    assert_close(x, np.clip(target, lower, upper), 1e-5 if dtype == jnp.float32 else 2e-2)


def test_bounds_are_matched_by_path_and_may_be_traced():
    def solve(cap):
        tx = mylib.lbfgsb({"net": None, "rate": 0}, {"net": cap, "rate": np.inf})
        start = {"net": {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2)}, "rate": -4.0}
        return mylib.minimize(
            lambda p: sum(jnp.sum((x - 2) ** 2) for x in p["net"].values()) + p["rate"] ** 1.5,
            start,
            tx,
        )

    ends = jax.vmap(solve)(jnp.array([[1.0, 3.0], [3.0, -1.0]]))
    assert_close(ends.params["net"]["w"][:, 0], np.array([[1, 2], [2, -1]]))
    assert ends.params["rate"].tolist() == [0, 0]
    assert ends.converged.all()


@pytest.mark.parametrize(
    ("lower", "upper", "message"),
    [
        (1, 0, "lower <= upper"),
        (np.nan, None, "lower <= upper"),
        ({"w": [0, 2]}, 1, "but at 'w' they are"),
        (np.zeros(3), None, r"at 'w' has shape \(3,\)"),
        (None, {"v": 1}, "upper has an entry at 'v'"),
    ],
)
def test_bad_bounds_are_refused(lower, upper, message):
    with pytest.raises(ValueError, match=message):
        mylib.lbfgsb(lower, upper).init({"w": jnp.zeros(2)})
