"""`rules.matrixwise`, as a user calls it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib import rules
from tests.support import assert_close, normal, precise, train


class State(NamedTuple):
    count: Any
    mean: Any
    factors: Any


def rule(grad, state, *, matmul, b1):
    mean = rules.ema(state.mean, grad, b1)
    gram = state.factors + matmul(grad.mT, grad)
    return matmul(mean * b1.debias, gram), dict(mean=mean, factors=gram)


def start(shape, dtype):
    return jnp.zeros((shape[0], shape[2], shape[2]), dtype)


def build(rule=rule, **changes):
    arguments = dict(state_type=State, slots=dict(mean=rules.zeros()), factors=start)
    return rules.matrixwise(rule, **arguments | changes, b1=rules.average(0.5))


def conv(seed):
    return {"conv": {"kernel": normal((3, 2, 4), seed=seed), "bias": normal(4, seed=seed)}}


def test_a_rule_sees_a_convolution_as_a_matrix_and_its_state_can_move():
    tx, grads = build(otherwise=mylib.scale_by_lion()), [conv(1), conv(2)]
    _, state, updates = train(tx, conv(0), grads)
    first, second = (precise(g["conv"]["kernel"]).reshape(6, 4) for g in grads)
    right = (first + 2 * second) / 3 @ (first.T @ first + second.T @ second)
    assert_close(updates[-1]["conv"]["kernel"], right.reshape(3, 2, 4))
    assert (np.abs(updates[-1]["conv"]["bias"]) == 1).all()
    assert_close(mylib.migrate_state(state, tx, conv(0)), state, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(factors=None), "must be a NamedTuple with the fields"),
        (dict(slots=dict(mean=rules.derived(jnp.sum))), "'mean' must be in the parameters' shapes"),
        (dict(block_size=0), "block_size must be"),
        (dict(otherwise=mylib.identity()), "a field mu"),
        (dict(factors=lambda shape, dtype: jnp.zeros((4, 4))), "first axis"),
        (dict(rule=lambda grad, state, b1: (grad.mT, {})), "must return arrays in the shapes"),
    ],
)
def test_mistakes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        train(build(**changes), conv(0), [conv(1)])
