"""What the engine does for every transformation, beyond the contract."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mylib
from mylib import _engine
from tests.support import assert_close, random_tree, train, types, updates_for


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mylib.adam(0.1, b1=1), "b1 must be .* below 1, but it is 1"),
        (lambda: mylib.adam(0.1, b2=np.float32(-0.1)), "b2 must be"),
        (lambda: mylib.adam(0.1, eps=-1e-8), "eps must be"),
        (lambda: mylib.adam(float("nan")), "learning_rate must be"),
        (lambda: mylib.adam("1e-3"), "learning_rate must be .* '1e-3'"),
        (lambda: mylib.adam(0.1, mu_dtype=jnp.int8), "mu_dtype must be"),
        (lambda: mylib.adam(0.1, b1=lambda step: 0.9), "b1 must be"),
        (lambda: mylib.adamw(0.1, weight_decay=None), "weight_decay must be"),
        (lambda: mylib.sgd(0.1, momentum=float("inf")), "momentum must be"),
        (lambda: mylib.rmsprop(0.1, decay=1.5), "decay must be"),
        (lambda: mylib.adagrad(0.1, -1), "initial_accumulator_value must be"),
        (lambda: mylib.clip(-1), "max_delta must be"),
        (lambda: mylib.clip_by_global_norm(jnp.array(-1)), "max_norm must be"),
        (lambda: mylib.apply_every(0), "k must be"),
        (lambda: mylib.apply_every(1.5), "k must be"),
        (lambda: mylib.add_noise(-1, 0.5), "eta must be"),
        (lambda: mylib.noisy_sgd(0.1, key=0.5), "key must be"),
        (lambda: mylib.scale_by_schedule(0.1), "constant_schedule"),
        (lambda: mylib.chain(mylib.clip(1), mylib.adam), r"Argument 2 .* adam\(...\)"),
        (lambda: mylib.chain([mylib.clip(1)]), "unpack"),
        (lambda: mylib.named_chain(mylib.clip(1)), "pairs"),
        (lambda: mylib.named_chain(*[("a", mylib.clip(1))] * 2), "'a' twice"),
    ],
)
def test_bad_arguments_are_refused_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_negative_learning_rate_climbs():
    assert_allclose(updates_for(mylib.sgd(-2), [1.0]), 2)


def test_missing_parameters_are_named():
    tx = mylib.adamw(0.1)
    with pytest.raises(ValueError, match=r"needs the parameters.*update\(grads, state, params\)"):
        tx.update(1.0, tx.init(1.0))


def test_a_state_for_other_parameters_is_refused():
    tx = mylib.adam(0.1)
    with pytest.raises(ValueError, match=r"'w' has shape \(3,\), but state.mu has shape \(1,\)"):
        tx.update({"w": jnp.ones(3)}, tx.init({"w": jnp.ones(1)}))
    with pytest.raises(ValueError, match=r"only updates has 'v', and only state.mu has 'w'"):
        tx.update({"v": 1.0}, tx.init({"w": 1.0}))
    with pytest.raises(ValueError, match="state must be a ScaleByAdamState"):
        tx.update(1.0, mylib.sgd(0.1, 0.9).init(1.0))


def test_a_hyperparameter_may_not_change_a_shape():
    with pytest.raises(ValueError, match=r"would have shape \(2, 3\)"):
        updates_for(mylib.scale(jnp.ones((2, 1))), np.ones((1, 3)))


@pytest.mark.parametrize("params", [None, jnp.ones(())])
def test_a_complex_gradient_for_a_real_parameter_is_refused(params):
    tx = mylib.adam(0.1)
    with pytest.raises(ValueError, match="complex"):
        tx.update(jnp.array(1j), tx.init(1.0), params)


def test_schedules_may_branch_in_python():
    tx = mylib.chain(mylib.clip(5), mylib.sgd(lambda step: 1 if step < 2 else 0.5))
    assert_allclose(train(tx, 0.0, [1.0] * 3)[2], [-1, -1, -0.5])


def test_a_schedule_must_return_a_number():
    with pytest.raises(ValueError, match="returned None"):
        train(mylib.sgd(lambda step: None), 0.0, [1.0])


def test_a_new_learning_rate_compiles_nothing(caplog):
    params = random_tree()
    train(mylib.adamw(0.1), params, [params])
    with jax.log_compiles():
        train(mylib.adamw(0.2, b1=0.5), params, [params])
        assert "Compiling" not in caplog.text
        train(mylib.adamw(0.2), jnp.ones((1, 2, 17)), [jnp.ones((1, 2, 17))])
        assert "Compiling" in caplog.text


def test_a_requested_dtype_is_stored():
    tx = mylib.chain(mylib.trace(0.5, False, jnp.float16), mylib.scale_by_adam(mu_dtype="bfloat16"))
    trace, adam = train(tx, jnp.ones(2), [jnp.ones(2)] * 2)[1]
    assert (trace.trace.dtype, adam.mu.dtype, adam.nu.dtype) == ("float16", "bfloat16", "float32")


def test_a_loaded_state_keeps_its_dtypes():
    tx, params = mylib.scale_by_adam(), random_tree()
    state = tx.init(params)
    state = state._replace(nu=mylib.tree.cast(state.nu, jnp.bfloat16))
    assert types(tx.update(params, jax.device_get(state))[1]) == types(state)


def test_integer_gradients_of_real_parameters_are_numbers():
    tx = mylib.sgd(0.5)
    for params in (None, [1.0, 1.0]):
        assert_allclose(tx.update([3, 4], tx.init([1.0, 1.0]), params)[0], [-1.5, -2])


def test_float0_is_left_alone_without_parameters():
    tx, params = mylib.adam(1), {"n": jnp.array([7]), "w": jnp.ones(1)}
    grads = jax.grad(lambda p: (p["w"] * p["n"]).sum(), allow_int=True)(params)
    updates, _ = tx.update(grads, tx.init(params))
    assert_close(jax.tree.map(jnp.add, params, updates)["n"], params["n"], 0)


@pytest.mark.parametrize("key", [None, 0, np.int64(0), jax.random.key(0), jax.random.PRNGKey(0)])
def test_every_form_of_a_key_gives_the_same_noise(key):
    expected = updates_for(mylib.noisy_sgd(0.1, key=0), np.zeros((2, 3)))
    assert_allclose(updates_for(mylib.noisy_sgd(0.1, key=key), np.zeros((2, 3))), expected)


@pytest.mark.parametrize("key", [1, jax.random.key(0, impl="rbg")])
def test_another_key_gives_other_noise(key):
    default, other = (updates_for(mylib.add_noise(1, 0, k), np.zeros((2, 3))) for k in (None, key))
    assert (default != other).all()


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ({"w": jnp.ones((3, 1))}, r"'w' is float32 of shape \(3, 1\)"),
        ({"w": jnp.ones(1)}, r"shape \(1,\)"),
        ({"w": jnp.ones(3, jnp.complex64)}, "complex64"),
        ({"v": jnp.ones(3)}, "only updates has 'v'"),
        (({"w": jnp.ones(3)}, ()), "same structure"),
        (jnp.ones(3), "params has a dict"),
    ],
)
def test_apply_updates_refuses_what_does_not_fit(updates, message):
    with pytest.raises(ValueError, match=message):
        mylib.apply_updates({"w": jnp.ones(3)}, updates)


def test_apply_updates_rounds_once():
    # Rounded to bfloat16 first, this update would land on a tie, and go back down to 1.
    moved = mylib.apply_updates(jnp.ones(2, jnp.bfloat16), jnp.float32(2**-8 + 2**-18))
    assert moved.dtype == jnp.bfloat16
    assert (moved == 1 + 2**-7).all()


class Ledger(NamedTuple):
    steps: jax.Array
    total: jax.Array
    extremes: mylib.Updates
    start: mylib.Params
    level: mylib.Updates


def _ledger(grads, state, params, others, *, value):
    extremes = [[jnp.maximum(e[0], g.max())] for e, g in zip(state.extremes, grads, strict=True)]
    updates = [
        other + level + (param - start)
        for other, level, param, start in zip(others, state.level, params, state.start, strict=True)
    ]
    return updates, dict(total=state.total + value * state.steps, extremes=extremes)


LEDGER = _engine.treewise(
    _ledger,
    Ledger,
    dict(
        steps=_engine.counter(),
        total=_engine.shared(0.5, shape=(2,)),
        extremes=_engine.derived(lambda p: [p.min()]),
        start=_engine.copy_of_params(),
        level=_engine.filled(10.0, jnp.bfloat16),
    ),
    needs_params=True,
    extra_numbers=("value",),
    extra_trees=("other",),
)


def test_a_rule_gets_every_kind_of_state_and_of_extra_argument():
    params = {"w": jnp.array([1, 2], jnp.float16), "n": jnp.array(3), "idle": jnp.ones(1)}
    grads = {"w": jnp.array([7.0, 5.0]), "n": jnp.array(0), "idle": None}
    first = state = LEDGER.init(params)
    for _ in range(2):
        moved = params | {"w": params["w"] + 1}
        updates, state = LEDGER.update(grads, state, moved, value=3, other=grads, unused="")
    assert types(state) == types(first)
    assert updates["w"].tolist() == [18, 16]
    assert (state.steps, state.total.tolist()) == (2, [9.5, 9.5])
    assert state.extremes == {"w": [7], "n": None, "idle": [1]}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (dict(value=1.0), "needs the extra argument other"),
        (dict(value=1.0, other={"v": jnp.ones(2)}), "only other has 'v'"),
        (dict(value=1.0, other={"w": None}), r"'w' has shape \(2,\), but other has no array"),
        (
            dict(value=1.0, other={"w": jnp.ones((2, 1))}),
            r"'w' has shape .* other has shape \(2, 1\)",
        ),
    ],
)
def test_bad_extra_arguments_are_refused(extra, message):
    params = {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match=message):
        LEDGER.update(params, LEDGER.init(params), params, **extra)
