import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.optimizers.solvers.problems import VALLEY_START, valley_residuals
from tests.support import assert_close, normal

TIMES = np.linspace(0, 4, 12, dtype=np.float32)


def first_step(tx, x, **extra):
    return jax.jit(lambda x: tx.update(x, tx.init(x), x, **extra))(x)


@pytest.mark.parametrize("shape", [(20, 3), (20, 9), (3, 20), (9, 20)], ids=str)
def test_a_step_solves_the_damped_and_scaled_normal_equations(shape, x64):
    a, b = normal(shape, np.float64) * np.geomspace(1e-6, 1e6, shape[1]), np.arange(shape[0])
    scale = np.linalg.norm(a, axis=0)
    right = np.linalg.solve((a / scale).T @ (a / scale) + 0.3 * np.eye(shape[1]), b @ a / scale)
    whole = dict(residual_fn=lambda x: a @ x - b)
    by_example = dict(residual_fn=lambda x, row: row[0] @ x - row[1], examples=(a, b.tolist()))
    extra = whole if min(shape) == 3 else by_example
    update, state = first_step(mylib.levenberg_marquardt(0.3), np.zeros(shape[1]), **extra)
    assert_close(update * scale, right, 1e-10)
    assert_close([state.damping, state.residual_norm], [0.03, np.linalg.norm(a @ update - b)])


def test_acceleration_follows_the_curve_of_a_valley(x64):
    x = np.array([0.9, 0.81])
    ends = [
        x + first_step(mylib.levenberg_marquardt(1e-14, accelerate=on), x, residual_fn=f)[0]
        for on, f in [
            (True, valley_residuals),
            (False, lambda x: valley_residuals(x) * np.r_[9, 1]),
        ]
    ]
    assert_close(ends, [np.ones(2), np.array([1, 0.99])], 1e-8)


@pytest.mark.parametrize("max_jacobian_size", [2**25, 0], ids=["dense", "matrix-free"])
def test_parameters_of_very_different_scales_in_float32(max_jacobian_size):
    def misfit(p):
        return {
            "decay": p[0] * jnp.exp(-p[1] * 1e9 * TIMES) + p[2] - 3e7 * np.exp(-TIMES / 2) - 1e6
        }

    tx = mylib.levenberg_marquardt(max_jacobian_size=max_jacobian_size)
    end = mylib.minimize(misfit, jnp.array([1e7, 2e-9, 0]), tx)
    assert end.converged
    np.testing.assert_allclose(end.params, [3e7, 5e-10, 1e6], rtol=1e-4)


def test_a_large_jacobian_is_never_built():
    tx, x = mylib.levenberg_marquardt(), jnp.linspace(1, 1.1, 200_000)
    assert_close(x + first_step(tx, x, residual_fn=lambda x: x**2 - 1)[0], np.ones(len(x)), 1e-2)


def test_complex_residuals_that_have_no_forward_mode():
    a, b = normal((8, 2), np.complex64), normal(8, np.complex64, seed=1)
    end = mylib.minimize(
        lambda z: mylib.linalg.sum_as(a * z, (8, 1))[:, 0] - b,
        jnp.zeros(2, jnp.complex64),
        mylib.levenberg_marquardt(),
    )
    assert_close(end.params, np.linalg.lstsq(a, b)[0])


def test_a_nan_residual_moves_nothing_and_shows_in_the_state():
    tx = mylib.levenberg_marquardt(accelerate=False)
    update = jax.jit(lambda x, state: tx.update(x, state, x, residual_fn=jnp.log))
    for x, damping in (-1.0, 1e-3), (9.0, 2e-3):  # NaN at the start, and at the trial.
        moved, state = update(jnp.array([x]), tx.init(jnp.ones(1)))
        assert (moved, state.rejections, state.is_finite) == (0, 1, False)
        assert_close(state.damping, damping)
        moved, state = update(jnp.array([1.1]), state)
        assert (moved < 0, state.rejections, state.is_finite) == (True, 0, True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "needs residual_fn"),
        (dict(residual_fn=lambda x: None), "must give an array of residuals"),
        (dict(residual_fn=jnp.add, examples=(TIMES, TIMES[1:])), "the same number of them"),
    ],
)
def test_bad_arguments_are_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        first_step(mylib.levenberg_marquardt(), VALLEY_START, **extra)
