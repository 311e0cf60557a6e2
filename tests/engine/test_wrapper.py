"""One path: the same numbers in any chain, and `rules.wrapper` as users write on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mylib
from mylib import rules
from mylib._engine.wrappers import member
from tests.support import assert_close, normal, train, types, updates_for

ADAM = mylib.adam(0.1)
FOREIGN = mylib.GradientTransformation(
    lambda params: (), lambda updates, state, _: (updates, state)
)
SAME_AS_ADAM = {
    "adam": ADAM,
    "snapshot": mylib.chain(mylib.snapshot("norm", mylib.global_norm), ADAM),
    "monitor": mylib.chain(mylib.monitor({"norm": mylib.global_norm}), ADAM),
    "stateless": mylib.chain(mylib.stateless(lambda updates, params: updates), ADAM),
    "foreign": mylib.chain(FOREIGN, ADAM),
    "schedule": mylib.adam(lambda step: 0.1),
    "MultiSteps": mylib.MultiSteps(ADAM, 1),
    "flatten": mylib.flatten(ADAM),
    "masked": mylib.masked(ADAM, lambda params: True),
    "conditional": mylib.conditionally_mask(ADAM, lambda step: step == 0),
    "apply_if_finite": mylib.apply_if_finite(mylib.chain(FOREIGN, ADAM), 1),
    "injected": mylib.inject_hyperparams(mylib.adam)(0.1),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", SAME_AS_ADAM)
def test_no_member_rounds_a_float16_chain(name, wrap):
    tx, grad = mylib.chain(mylib.scale(2**-16), SAME_AS_ADAM[name]), jnp.full(2, 1e-3, jnp.float16)
    updates, _ = wrap(tx.update)(grad, tx.init(grad), grad)
    assert updates.dtype == jnp.float16
    assert_allclose(updates, -0.0604, rtol=1e-3)


def test_lookahead_and_private_sgd_round_once():
    grad, shrink = jnp.full(2, 1e-3, jnp.float16), mylib.scale(2**-16)
    tx, pair = mylib.chain(shrink, mylib.lookahead(ADAM, 1, 1.0)), mylib.LookaheadParams(grad, grad)
    updates = tx.update(grad, tx.init(pair), pair)[0]
    assert types(updates) == types(pair)
    assert_allclose(np.stack(updates), -0.0604, rtol=1e-3)
    private = mylib.contrib.differentially_private_aggregate(2**-26, 0.0, key=0)
    tx = mylib.chain(private, mylib.scale(2.0**26))
    assert_allclose(tx.update(grad[None], tx.init(grad), grad)[0], 0.5**0.5, rtol=1e-3)


def test_a_mask_may_go_by_dtype_after_the_gradients_are_widened():
    def is_half(tree):
        return jax.tree.map(lambda x: x.dtype == jnp.bfloat16, tree)

    tx = mylib.chain(mylib.scale(1.0), mylib.masked(mylib.trace(0.5), is_half))
    params = [jnp.ones((), jnp.bfloat16), jnp.ones(())]
    assert train(tx, params, [params] * 2)[2][-1] == [1.5, 1]


def test_a_schedule_that_reads_a_variable_is_asked_at_every_step():
    rates = [1.0]
    tx = mylib.chain(mylib.clip(5.0), mylib.sgd(lambda step: rates[-1]))
    first = tx.update(1.0, tx.init(0.0))[0]
    rates.append(3.0)
    assert [first, tx.update(1.0, tx.init(0.0))[0]] == [-1, -3]


def test_a_chain_with_our_own_schedule_is_one_compiled_call(caplog):
    def step(peak):
        schedule = mylib.warmup_cosine_decay_schedule(0.1, peak, 3, 9)
        tx = mylib.chain(mylib.clip_by_global_norm(1.0), mylib.adamw(schedule, mask=[True]))
        params = [np.ones((1, 2, 19), np.float32)]
        state = tx.init(params)
        caplog.clear()
        with jax.log_compiles():
            tx.update(params, state, params)
        return caplog.text.count("Compiling")

    assert [step(1.0), step(2.0)] == [1, 0]


def test_an_array_learning_rate_is_a_leaf():
    rate = jnp.array(0.25)
    tx = jax.tree.map(lambda x: 2 * x if x is rate else x, member(mylib.sgd(rate)))
    assert tx.update(1.0, tx.init(0.0))[0] == -0.5


class DitherState(NamedTuple):
    count: jax.Array
    key: jax.Array
    last: Any
    inner_state: Any


def dither(grads, state, params, extra, *, inner, size):
    updates, inner_state = inner(grads, state.inner_state, params, **extra)
    noise = size * extra["gain"] * jax.random.normal(state.key)
    return updates + noise, state._replace(last=grads, inner_state=inner_state)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_wrapper_gets_counts_keys_schedules_and_extra_arguments(compiled):
    inner = mylib.polyak_sgd()
    declared = DitherState(rules.counter(), rules.random_key(0), rules.zeros(), inner)
    tx = rules.wrapper(
        dither,
        declared,
        compiled=compiled,
        extra_arrays=["gain"],
        schedules=dict(size=lambda step: step > 0),
        inner=inner,
    )
    grad = jnp.array(2, jnp.bfloat16)
    _, state, history = train(tx, grad, [grad] * 3, lambda *x: tx.update(*x, value=1.0, gain=1.0))
    assert history[0] == -0.5
    assert len({float(x) for x in history}) == 3
    assert (state.count, state.last) == (3, 2)
    assert types(state) == types(tx.init(grad))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rules.wrapper(3), "step must be a function"),
        (lambda: rules.wrapper(dither, kind="other"), "kind must be one of"),
        (lambda: rules.wrapper(dither, (0.5,)), "no slot must be a function"),
        (lambda: rules.wrapper(dither, schedules=dict(size=abs)), "needs a counter"),
        (lambda: rules.wrapper(dither, inner=mylib.compensated(ADAM)), "dither would change"),
        (lambda: rules.leafwise(dither, norms=("update",)), "norms may name"),
    ],
)
def test_a_bad_wrapper_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_cautious_takes_no_gradient_for_no_disagreement():
    grad = np.zeros((50_000, 2), np.float32)
    grad[:100] = normal((100, 2))
    steps = updates_for(mylib.cautious(mylib.adamw(1e-3)), [grad, grad])
    assert_allclose(abs(steps[:, :100]), 1e-3, rtol=1e-3)


def test_casting_a_state_leaves_its_counts_and_keys():
    tx = mylib.MultiSteps(mylib.chain(mylib.add_noise(0, 1), mylib.adam(lambda t: t * 1.0)), 1)
    state = mylib.tree.cast(mylib.tree.set(tx.init(0.0), count=jnp.int32(300)), jnp.bfloat16)
    state = tx.update(1.0, state)[1]
    assert [int(x) for _, x in mylib.tree.get_all_with_path(state, "count")] == [301] * 3
    assert mylib.tree.get(state, "mu").dtype == jnp.bfloat16
    assert mylib.tree.cast([np.uint8(3)], jnp.bfloat16)[0].dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="step count is bfloat16"):
        ADAM.update(1.0, jax.tree.map(jnp.bfloat16, ADAM.init(0.0)))


def test_the_derivative_through_a_skipped_step_is_finite():
    def outcome(rate):
        tx = mylib.apply_if_finite(mylib.sgd(rate), 3)
        return train(tx, jnp.ones(2), [jnp.array([1.0, np.nan]), jnp.ones(2)])[0].sum()

    assert jax.jit(jax.value_and_grad(outcome))(0.25) == (1.5, -2)


@pytest.mark.parametrize("wrap", [mylib.flatten, lambda tx: mylib.masked(tx, True)])
def test_a_line_search_inside_a_wrapper_gets_its_objective(wrap):
    def loss(p):
        return jnp.sum(2 * p["a"] ** 2) + jnp.sum(2 * p["b"] ** 2)

    search = mylib.scale_by_backtracking_linesearch(9, decrease_factor=0.5)
    tx, params = wrap(mylib.chain(mylib.sgd(1.0), search)), {"a": jnp.ones(2), "b": jnp.ones(1)}
    value, grad = jax.value_and_grad(loss)(params)
    updates, _ = tx.update(grad, tx.init(params), params, value=value, grad=grad, value_fn=loss)
    assert_close(updates, mylib.tree.scale(-1.0, params))
