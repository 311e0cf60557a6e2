import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib import StopReason
from tests.support import assert_close, normal


def bowl(x, floor=0.0):
    return floor + (x - 1) ** 2


@pytest.mark.parametrize(
    ("limits", "reason", "steps"),
    [
        (dict(max_steps=0), StopReason.MAX_STEPS, 0),
        (dict(max_steps=3), StopReason.MAX_STEPS, 3),
        (dict(grad_tol=0.3), StopReason.GRAD_TOL, 3),
        (dict(step_tol=0.05), StopReason.STEP_TOL, 5),
        (dict(value_tol=0.05, args=(1.0,)), StopReason.VALUE_TOL, 3),
    ],
)
def test_each_limit_stops_it_at_the_first_step_that_meets_it(limits, reason, steps):
    end = mylib.minimize(bowl, 2.0, mylib.sgd(0.25), **limits)
    assert (end.reason, end.steps, end.params) == (reason, steps, 1 + 0.5**steps)
    assert (end.grad, end.converged) == (2 * 0.5**steps, reason != StopReason.MAX_STEPS)


def test_a_nan_stops_it_at_the_last_finite_point():
    ends = jax.vmap(lambda x: mylib.minimize(jnp.sqrt, x, mylib.sgd(1.5)))(jnp.array([1.0, -1.0]))
    assert ends.params.tolist() == [0.25, -1]
    assert not ends.converged.any()
    assert all("not finite" in message for message in ends.message)


def test_a_wrong_gradient_is_not_called_convergence():
    end = mylib.minimize(lambda x: 2 * jax.lax.stop_gradient(x**2) - x**2, 1.0, mylib.lbfgs())
    assert end.reason == StopReason.STALLED
    assert_close(end.params, 1.0)


def test_a_large_constant_in_the_loss_does_not_stop_it_early():
    end = mylib.minimize(bowl, 2.0, mylib.sgd(0.01), args=(1e6,))
    assert end.converged
    assert_close(end.params, 1.0, 1e-3)


def test_it_goes_on_from_a_state_and_compiles_once(caplog):
    def run(rate, params, state=None):
        return mylib.minimize(bowl, params, mylib.sgd(rate, 0.5), max_steps=2, state=state)

    first = run(0.1, 2.0)
    with jax.log_compiles():
        later = run(0.1, first.params, first.state)
        faster = run(0.2, 2.0)
    assert faster.params < first.params
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    assert later.params == mylib.minimize(bowl, 2.0, mylib.sgd(0.1, 0.5), max_steps=4).params


def test_it_evaluates_anew_where_a_search_does_not_have_the_last_word():
    end = mylib.minimize(bowl, 5.0, mylib.chain(mylib.lbfgs(), mylib.scale(0.5)), max_steps=2)
    assert end.value == bowl(end.params) > 0


def test_other_leaves_stay_and_named_arguments_reach_the_function():
    def loss(p, target):
        return (p["act"](p["w"]) * p["times"] - target) ** 2

    start = {"w": np.float32(0), "act": jnp.exp, "times": 2}
    end = mylib.minimize(loss, start, mylib.adam(0.1), target=6.0, unused="text")
    assert_close(end.params.pop("w"), np.log(3), 1e-4)
    assert end.params == {"act": jnp.exp, "times": 2}


def test_fits_under_vmap_end_at_the_precision_of_float32():
    a, data = 10 * normal((30, 3)), 100 + normal((50, 30), seed=1)
    data[25:] = normal((25, 2), seed=2) @ a.T[:2]  # Exact fits, with a parameter of 0.
    tx = mylib.levenberg_marquardt()
    ends = jax.vmap(lambda b: mylib.minimize(lambda x: a @ x - b, jnp.zeros(3), tx))(data)
    assert ends.converged.all()
    assert ends.steps[:25].max() < 10
    assert_close(ends.params, np.linalg.lstsq(a, data.T)[0].T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(params=[1, 2]), "no floating-point leaf"),
        (dict(params=jnp.ones(2)), "fn must give the loss as one real number"),
        (dict(tx=mylib.levenberg_marquardt()), "fn must give the residuals"),
        (dict(tx=mylib.bfgs), "call it first"),
        (dict(args=np.ones(2)), "args must be a tuple"),
        (dict(grad_tol=-1), "grad_tol must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mylib.minimize(**dict(fn=bowl, params=2.0, tx=mylib.sgd(0.1)) | arguments)
