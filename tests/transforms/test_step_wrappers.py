"""`cautious`, `cautious_weight_decay` and `hyperball`, against their formulas."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

import mylib
from tests.support import assert_close, normal, precise, train, updates_for


@pytest.mark.parametrize("size", [1.0, 1e-25])
@pytest.mark.parametrize("sign", [-1, 1])
def test_cautious_keeps_what_descends(sign, size):
    grads = normal((6, 40)) * np.float32(size)
    inner = mylib.chain(mylib.trace(0.9), mylib.scale(sign))
    plain = updates_for(inner, grads)
    keep = sign * plain * precise(grads) > 0
    assert 0.5 < keep.mean() < 1
    ours = updates_for(mylib.cautious(inner, downhill=sign < 0), grads)
    assert_close(ours, plain * keep / keep.mean(axis=1, keepdims=True))


def test_cautious_decay_acts_only_where_the_step_does_not_oppose_it():
    params, grads = jnp.array([2.0, 2, -2, -2, 2]), jnp.array([1.0, -1, 1, -1, 0])
    tx = mylib.cautious_weight_decay(mylib.sgd(0.5), 0.5, 0.1)
    assert_close(updates_for(tx, [grads], params)[0], np.array([-0.6, 0.5, -0.5, 0.6, -0.1]))


@pytest.mark.parametrize("size", [1.0, 1e-25, 1e30])
def test_hyperball_moves_each_matrix_on_its_own_sphere(size):
    params = {"kernel": normal((2, 3, 4)) * np.float32([[[1]], [[5]]]), "scale": normal(4)}
    grads = [{"kernel": normal((2, 3, 4), seed=i) * size, "scale": normal(4)} for i in range(1, 9)]
    moved = train(mylib.hyperball(mylib.sgd(0.5), 0.1, routing=True), params, grads)[0]
    for i, w in enumerate(precise(params["kernel"])):
        radius = norm(w)
        for g in (precise(step["kernel"][i]) for step in grads):
            w = w - 0.1 * radius * g / norm(g)
            w *= radius / norm(w)
        assert_close(moved["kernel"][i], w)
    assert_close(moved["scale"], -3 * params["scale"])


def test_hyperball_lets_a_matrix_leave_zero():
    ones = jnp.ones((2, 2))
    assert_close(train(mylib.hyperball(mylib.sgd(0.5), 0.1), 0 * ones, [ones] * 2)[0], -ones)
