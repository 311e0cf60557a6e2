import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.support import assert_close, normal, precise, train


def orthonormal(a):
    """By a Cholesky factor, which has a positive diagonal."""
    return a @ np.linalg.inv(np.linalg.cholesky(a.conj().mT @ a)).conj().mT


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_stiefel_step_retracts_the_tangent_step_and_flips_no_column(dtype):
    start, g = normal((2, 2, 5, 3), dtype)
    params = {"frames": start, "free": np.ones((2, 3), "f")}
    tx = mylib.on_stiefel(mylib.sgd(0.1), {"frames": True, "free": False})
    moved, state, _ = train(tx, params, [params | {"frames": g}] * 2)
    x = orthonormal(precise(start))
    for _ in range(2):
        x = orthonormal(x - 0.1 * (g - x @ (x.conj().mT @ g + g.conj().mT @ x) / 2))
    assert_close(moved, {"frames": x, "free": np.full((2, 3), 0.8)})
    assert not tx.update(mylib.tree.zeros_like(moved), state, moved)[0]["frames"].any()


@pytest.mark.parametrize("tx", [mylib.lbfgs(), mylib.levenberg_marquardt()])
def test_solvers_find_the_nearest_frame(tx, x64):
    a = normal((4, 2), np.float64)
    end = mylib.minimize(
        lambda x: jnp.sum((x - a) ** 2) / 2, a, mylib.on_stiefel(tx), residual_fn=lambda x: x - a
    )
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    assert end.converged
    assert_close(end.params, u @ vh, 1e-6)


@pytest.mark.parametrize(("shape", "axis"), [(None, 1), ((3,), 0), (lambda own: (), None)])
def test_a_simplex_step_is_one_in_the_logits(shape, axis):
    start, g = abs(normal((2, 3))), normal((2, 3), seed=1)
    p = precise(start) / start.sum(axis, keepdims=True)
    p = p * np.exp(-2 * p * (g - np.sum(p * g, axis, keepdims=True)))
    moved = train(mylib.on_simplex(mylib.sgd(2.0), shape=shape), start, [g])[0]
    assert_close(moved, p / p.sum(axis, keepdims=True))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_shares_stay_positive_under_huge_steps_and_can_come_back(dtype):
    tx, p = mylib.on_simplex(mylib.sign_sgd(200.0)), jnp.array([0, 0.5, 0.5], dtype)
    state = tx.init(p)
    for grad in [[1, 0, 1]] * 9 + [[-1, 0, 0]]:
        updates, state = tx.update(jnp.array(grad, dtype), state, p)
        p = mylib.apply_updates(p, updates)
        assert (p > 0).all()
        assert_close(precise(p).sum(), 1.0, 6 * float(jnp.finfo(dtype).eps))
    assert p[0] > 0.99


def test_a_stored_gradient_in_other_coordinates_is_not_reused():
    def loss(p):
        return -jnp.sum(jnp.array([1.0, 2.0, 5.0]) * jnp.log(p))

    tx, p = mylib.on_simplex(mylib.bfgs()), jnp.full(3, 1 / 3)

    def step(carry, _):
        value, grad = mylib.value_and_grad_from_state(loss)(carry[0], state=carry[1])
        updates, state = tx.update(grad, carry[1], carry[0], value=value, grad=grad, value_fn=loss)
        return (carry[0] + updates, state), None

    assert_close(jax.lax.scan(step, (p, tx.init(p)), length=12)[0][0], np.array([1, 2, 5]) / 8)


def test_parameters_that_do_not_fit_are_refused():
    sgd, params = mylib.sgd(1.0), {"w": jnp.ones((2, 3))}
    with pytest.raises(ValueError, match=r"'w' has shape \(2, 3\).*transpose"):
        mylib.on_stiefel(sgd).init(params)
    with pytest.raises(ValueError, match=r"shape \(2,\) does not broadcast to \(2, 3\)"):
        mylib.on_simplex(sgd, shape=(2,)).init(params)
    with pytest.raises(ValueError, match="needs the parameters"):
        mylib.on_simplex(sgd).update(params, mylib.on_simplex(sgd).init(params))
