"""The dense methods against their formulas, and what all searching optimizers share."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.optimizers.solvers.problems import VALLEY_START, step, valley
from tests.support import assert_close, normal

backtracking, zoom = mylib.scale_by_backtracking_linesearch, mylib.scale_by_zoom_linesearch


def next_hessian(hessian, s, y, is_self_scaled):
    """The direct form of the update, which the code never uses, in the paper's theta and tau."""
    bs, theta, tau = hessian @ s, 0, 1
    if is_self_scaled:
        b, h = s @ bs / (s @ y), y @ np.linalg.solve(hessian, y) / (s @ y)
        a = b * h - 1
        rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        root, shrink = sigma ** (1 / (1 - len(s))), min(1, 1 / b)
        tau = min(shrink * root, sigma) if theta <= 0 else shrink * min(root, 1 / theta)
    w = y / (s @ y) - bs / (s @ bs)
    rest = hessian - np.outer(bs, bs) / (s @ bs) + theta * (s @ bs) * np.outer(w, w)
    return tau * rest + np.outer(y, y) / (s @ y)


@pytest.mark.parametrize("build", [mylib.bfgs, mylib.ssbroyden])
def test_the_estimate_inverts_the_direct_form_of_the_update(build, x64):
    mix, x, tx = normal((9, 5), np.float64), normal(5, np.float64, 1), build(0.6, linesearch=None)
    state, hessian, last = tx.init(x), None, None
    for _ in range(12):
        grad = mix.T @ np.sinh(mix @ x / 2)
        update, state = tx.update(grad, state, x)
        if last:
            s, y = x - last[0], grad - last[1]
            hessian = np.eye(5) * (y @ y) / (s @ y) if hessian is None else hessian
            hessian = next_hessian(hessian, s, y, build is mylib.ssbroyden)
            assert_close(update, -0.6 * np.linalg.solve(hessian, grad), 1e-9)
        last, x = (x, grad), x + np.asarray(update)


@pytest.mark.parametrize("build", [mylib.bfgs, mylib.ssbroyden])
def test_too_many_parameters_are_refused_before_anything_is_built(build):
    with pytest.raises(ValueError, match=r"10,000 of them, but there are 10,001\. Use lbfgs"):
        build().init({"w": jnp.zeros((100, 100)), "b": 0.0})


@pytest.mark.parametrize("build", [mylib.lbfgs, mylib.ssbroyden, mylib.lbfgsb])
def test_backtracking_gets_past_negative_curvature(build):
    end = mylib.minimize(valley, VALLEY_START, build(linesearch=backtracking(30)))
    assert_close(end.params, np.ones(2), 1e-4)


def test_an_objective_of_any_scale_is_solved():
    def solve(size):
        return mylib.minimize(lambda x: size * valley(x), VALLEY_START, mylib.bfgs())

    ends = jax.vmap(solve)(jnp.array([1e-20, 1, 1e20]))
    assert_close(ends.params, np.ones((3, 2)), 1e-4)
    assert ends.converged.all()


@pytest.mark.parametrize("tx", [zoom(3), backtracking(3)])
def test_a_failed_search_takes_no_step_and_the_next_goes_on_from_it(tx):
    tx = mylib.chain(mylib.sgd(20.0), tx)
    x, state = step(tx, jnp.abs, jnp.float32(1e-3))
    assert x == np.float32(1e-3)
    assert state[1].info.decrease_error > 0
    assert 0 < step(tx, jnp.abs, x, state)[1][1].learning_rate < state[1].learning_rate


@pytest.mark.parametrize("build", [mylib.lbfgs, mylib.ssbroyden, mylib.lbfgsb])
def test_a_nan_gradient_moves_nothing_and_is_forgotten(build):
    tx = build()
    advance = jax.jit(lambda x, state, size: step(tx, lambda x: size * valley(x), x, state))
    x = jnp.array([0.8, 0.7])
    before, state = advance(*advance(x, tx.init(x), 1.0), 1.0)
    x, state = advance(before, state, np.nan)
    assert x.tolist() == before.tolist()
    assert state[-1].info.decrease_error == np.inf
    for _ in range(25):
        x, state = advance(x, state, 1.0)
    assert_close(x, np.ones(2), 1e-3)


SOLVERS = {
    "backtracking": mylib.chain(mylib.sgd(1.0), backtracking(9, decrease_factor=0.5)),
    "zoom": mylib.chain(mylib.sgd(1.0), zoom(9)),
    "lbfgs": mylib.lbfgs(),
    "bfgs": mylib.bfgs(),
    "ssbroyden": mylib.ssbroyden(),
    "lbfgsb": mylib.lbfgsb({"a": 5.0, "b": -3.0}),
    "levenberg_marquardt": mylib.levenberg_marquardt(1e-9),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_pickled_solver_works_on_its_own_part_of_a_partition(name):
    def residuals(p, weight):
        return jnp.stack([p["a"], weight * p["b"]])

    def loss(p, weight=2**0.5):
        return jnp.sum(residuals(p, weight) ** 2)

    tx = mylib.partition({"a": mylib.sgd(0.125), "b": SOLVERS[name]}, {"a": "a", "b": "b"})
    tx, start = cloudpickle.loads(cloudpickle.dumps(tx)), dict.fromkeys("ab", jnp.float32(1))
    moved = jax.jit(lambda p: step(tx, loss, p, residual_fn=residuals, weight=2**0.5)[0])(start)
    np.testing.assert_allclose([moved["a"], moved["b"]], [0.75, 0], atol=1e-6)
