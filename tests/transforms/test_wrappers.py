"""Wrappers: when the inner transformation runs, and what comes out in between."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib._engine.wrappers import member
from tests.support import assert_close, normal, precise, train, types, updates_for

NAN, INF = np.nan, np.inf
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
WRAPPERS = {
    "MultiSteps": lambda tx: mylib.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: mylib.apply_if_finite(tx, 1),
    "conditionally_mask": lambda tx: mylib.conditionally_mask(tx, lambda step: step == 1),
    "conditionally_transform": lambda tx: mylib.conditionally_transform(tx, lambda step: step == 1),
    "inject_hyperparams": lambda tx: mylib.inject_hyperparams(lambda unused=1.0: tx)(),
}


def foreign(update, init=mylib.init_empty_state):
    return mylib.GradientTransformation(init, update)


def test_multi_steps_gives_the_mean_or_the_sum_of_each_window():
    grads = normal((6, 2), np.complex64)
    for mean, reduce in ((True, np.mean), (False, np.sum)):
        expected = np.zeros((6, 2), complex)
        expected[2::3] = -reduce(precise(grads).reshape(2, 3, 2), axis=1)
        assert_close(updates_for(mylib.MultiSteps(mylib.sgd(1.0), 3, mean), grads), expected)


@pytest.mark.parametrize(
    ("grads", "last"),
    [([NAN, 1, 1, 1], -1), ([INF, 1, 1, 1], -1), ([1 + 2j] * 2, -1 - 2j), ([3e38, -3e38], 0)],
)
def test_multi_steps_on_hard_input(grads, last):
    assert updates_for(mylib.MultiSteps(mylib.sgd(1.0), 2), grads)[-1] == last


def test_multi_steps_sums_half_precision_in_float32():
    tx = mylib.MultiSteps(mylib.identity(), 512, use_grad_mean=False)
    assert updates_for(tx, jnp.ones(512, jnp.bfloat16))[-1] == 512


@both_ways
def test_multi_steps_runs_the_optimizer_once_a_window(wrap):
    runs = []

    def update(updates, state, params=None):
        jax.debug.callback(runs.append, updates)
        return updates, state

    tx = mylib.MultiSteps(foreign(update), lambda done: 2 + done)
    train(tx, jnp.zeros(()), list(jnp.arange(6.0)), wrap(tx.update))
    jax.effects_barrier()
    np.testing.assert_allclose(runs, [0.5, 3], 1e-6)


@pytest.mark.parametrize(
    "skip",
    [mylib.skip_not_finite, functools.partial(mylib.skip_large_updates, max_squared_norm=99)],
)
def test_a_skipped_gradient_does_not_count_and_is_no_update(skip):
    tx = mylib.MultiSteps(mylib.identity(), 2, should_skip_update_fn=skip)
    state, seen = tx.init(0.0), []
    for grad in (1.0, NAN, 3.0, INF):
        update, state = tx.update(jnp.float32(grad), state)
        seen.append((update, tx.has_updated(state)))
    assert seen == [(0, False), (0, False), (2, True), (0, False)]


def test_a_window_that_shrinks_on_resuming_still_ends():
    state = train(mylib.MultiSteps(mylib.identity(), 8), jnp.zeros(()), [jnp.ones(())] * 3)[1]
    assert mylib.MultiSteps(mylib.identity(), 2).update(jnp.ones(()), state)[0] == 1


def test_apply_if_finite_gives_up_after_too_many_in_a_row():
    tx = mylib.apply_if_finite(mylib.identity(), 1)
    grads = [1, NAN, 2, NAN, INF, 3]
    np.testing.assert_array_equal(updates_for(tx, grads), [1, 0, 2, 0, INF, 3])
    assert train(tx, jnp.zeros(()), list(jnp.array(grads[:5])))[1][:3] == (2, False, 3)


def test_a_condition_may_branch_in_python_on_extra_arguments():
    def wanted(step, mode):
        return bool(step >= 0 and mode == "on")

    tx = mylib.chain(mylib.conditionally_mask(mylib.scale(2.0), wanted, forward_extra_args=True))
    assert [tx.update(1.0, tx.init(0.0), mode=mode)[0] for mode in ("on", "off")] == [2, 0]


@pytest.mark.parametrize("name", ["MultiSteps", "apply_if_finite"])
def test_a_wrapper_that_calls_no_function_of_the_users_is_compiled_as_a_whole(name):
    assert member(WRAPPERS[name](mylib.adam(0.1))).update.plan.compiles


@both_ways
@pytest.mark.parametrize("around", [*WRAPPERS.values(), mylib.flatten], ids=[*WRAPPERS, "flatten"])
def test_wider_updates_from_the_inner_transformation_are_rounded_only_at_the_end(around, wrap):
    def update(updates, state, params=None):
        return jax.tree.map(lambda x: jnp.full(x.shape, 1.001, np.float32), updates), state

    less_one = mylib.stateless(lambda updates, params: updates - 1)
    tx, params = mylib.chain(around(foreign(update)), less_one), jnp.ones(2, jnp.bfloat16)
    last = train(tx, params, [params] * 2, wrap(tx.update))[2][-1]
    assert last.dtype == jnp.bfloat16
    assert last[0] == jnp.bfloat16(0.001)


@both_ways
@pytest.mark.parametrize("name", WRAPPERS)
def test_odd_leaves_and_extra_arguments_reach_a_foreign_transformation(name, wrap):
    def update(updates, state, params=None, *, factor):
        return updates | {"w": factor * updates["w"]}, state

    tx = WRAPPERS[name](foreign(update))
    params = {"w": jnp.zeros(2), "int": jnp.array(3), "idle": jnp.ones(1)}
    grads = {"w": jnp.ones(2), "int": np.zeros((), jax.dtypes.float0), "idle": None}
    step = wrap(lambda *args: tx.update(*args, factor=5.0, unused=0))
    moved, state, history = train(tx, params, [grads] * 2, step)
    assert (history[-1]["w"][0], moved["int"], moved["idle"]) == (5, 3, 1)
    assert types(state) == types(tx.init(params))


def test_flatten_treats_the_tree_as_one_vector_and_restores_each_dtype():
    tx = mylib.flatten(mylib.clip_by_block_rms(1.0))
    grads = {"a": jnp.array(6, jnp.bfloat16), "b": jnp.array([[0, 0, 8j]], np.complex64)}
    updates = tx.update(grads, tx.init(grads))[0]
    assert types(updates) == types(grads)
    assert_close(updates, {"a": 1.2, "b": np.array([[0, 0, 1.6j]])}, 5e-3)


@both_ways
@pytest.mark.parametrize("reset", [False, True])
def test_lookahead_follows_the_paper(reset, wrap):
    grads, start = normal((7, 3)), normal(3, seed=1)
    fast, slow, momentum = precise(start), precise(start), 0
    for step, grad in enumerate(precise(grads), start=1):
        momentum = grad + 0.5 * momentum
        fast = fast - 0.1 * momentum
        if step % 3 == 0:
            fast = slow = slow + 0.4 * (fast - slow)
            momentum *= not reset
    tx = mylib.lookahead(mylib.sgd(0.1, 0.5), 3, 0.4, reset)
    moved = train(tx, mylib.LookaheadParams.init_synced(start), grads, wrap(tx.update))[0]
    assert_close(moved, mylib.LookaheadParams(fast, slow))


def test_both_sets_of_lookahead_weights_can_be_donated():
    params = mylib.LookaheadParams.init_synced(jnp.ones(2))
    assert jax.jit(lambda p: p, donate_argnums=0)(params).slow[0] == 1


def test_target_networks(strict):
    new = {"w": jnp.full(2, 2, jnp.bfloat16), "no": None}
    old = {"w": jnp.ones(2), "no": None}
    assert_close(mylib.incremental_update(new, old, 1e-3)["w"], np.full(2, 1.001), 1e-7)
    assert mylib.incremental_update(1e-9, 1.0, 1.0) == np.float32(1e-9)
    for choose in (mylib.periodic_update, jax.jit(mylib.periodic_update)):
        assert [choose(new, old, step, 3)["w"][0].item() for step in (0, 2, 3)] == [2, 1, 2]


def test_monitoring_sees_the_updates_at_its_place_in_a_chain_and_works_in_scan():
    measures = {
        "sum": jnp.sum,
        "positive": mylib.measure_with_ema(lambda x: jnp.sum(x > 0), 0.5),
    }
    tx = mylib.chain(mylib.scale(2.0), mylib.monitor(measures), mylib.snapshot("all", lambda x: x))
    grads = jnp.array([[1, -1], [3e4, 3e4]], jnp.float16)
    state = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[0]
    assert_close(state[1].measurements, {"sum": 12e4, "positive": 5 / 3})
    assert_close(state[2].measurement, {"all": np.full(2, 6e4)})


def _first_step(tx, params=1.0):
    return tx.update(1.0, tx.init(params), params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mylib.MultiSteps(mylib.sgd(1.0), 0), "every_k_schedule"),
        (lambda: mylib.MultiSteps(mylib.sgd, 2), "call it first"),
        (lambda: mylib.apply_if_finite(mylib.sgd(1.0), -1), "max_consecutive_errors"),
        (lambda: mylib.conditionally_mask(mylib.sgd(1.0), True), "must be a function"),
        (lambda: _first_step(mylib.conditionally_mask(mylib.sgd(1.0), lambda t: None)), "scalar"),
        (lambda: _first_step(mylib.lookahead(mylib.sgd(1.0), 2, 0.5)), "init_synced"),
        (lambda: mylib.incremental_update(jnp.ones((3, 1)), jnp.ones(3), 0.5), r"\(3, 1\)"),
        (lambda: mylib.periodic_update({"a": 1.0}, {"b": 1.0}, 0, 2), "only new_tensors has 'a'"),
        (lambda: mylib.periodic_update(1.0, 1.0, 0, 0), "update_period"),
        (lambda: mylib.monitor({"x": 1.0}), r"measures\['x'\]"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
