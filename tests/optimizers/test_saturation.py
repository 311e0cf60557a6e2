"""Gradients whose squares do not fit in float32, against the same optimizer in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.support import normal, updates_for

OPTIMIZERS = {
    **{
        name: getattr(mylib, name)(1.0)
        for name in [
            "adabelief",
            "adadelta",
            "adagrad",
            "adam",
            "adan",
            "amsgrad",
            "novograd",
            "rmsprop",
            "sm3",
            "yogi",
        ]
    },
    "adafactor": mylib.adafactor(1.0, 3),
    "ademamix": mylib.contrib.ademamix(1.0),
    "dog": mylib.contrib.dog(init_step=("distance", 1.0)),
}
SIGNS = np.sign(normal((4, 3)))
RUNS = {"spike": [1, 1, 1, 1e25, 1, 1, 1], "sustained": [1e25] * 200}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_step_has_the_right_sign_and_about_the_right_size(name, run):
    grads = np.multiply.outer(RUNS[run], SIGNS * (1 + abs(normal((4, 3), seed=1))))
    with jax.enable_x64():
        right = updates_for(OPTIMIZERS[name], grads)
    ours = updates_for(OPTIMIZERS[name], grads.astype(np.float32))
    # Ordinary gradients after a spike are next to nothing beside it, in either precision.
    matters = abs(right) > 1e-6 * abs(right).max()
    assert np.isfinite(ours).all()
    assert abs(ours[~matters]).max(initial=0) < 1e-5
    ratio = ours[matters] / right[matters]
    assert 0.5 < ratio.min() <= ratio.max() < 2


def test_the_mean_of_two_states_is_a_state():
    tx = mylib.adam(1.0)
    states = [tx.update(jnp.float32(g), tx.init(0.0))[1] for g in (1e21, 1e3)]
    mean = jax.tree.map(lambda a, b: ((a + b) / 2).astype(a.dtype), *states)
    assert -10 < tx.update(1.0, mean)[0] < 0


@pytest.mark.parametrize("name", ["adam", "adafactor", "sm3", "novograd"])
def test_an_infinite_gradient_is_not_hidden(name):
    assert np.isnan(updates_for(OPTIMIZERS[name], [[np.inf, 1.0]])[0, 0])


def test_a_state_that_overflowed_elsewhere_goes_on():
    tx = mylib.scale_by_adam()
    updates, state = tx.update(1.0, tx.init(0.0)._replace(nu=jnp.float32(np.inf)))
    assert np.isfinite([updates, state.nu]).all()
