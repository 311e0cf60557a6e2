"""Functions that are not transformations, and wrappers around Optax's, beside Optax."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest

import mylib
from tests.support import assert_close, normal, random_tree, train, types

SCALES = {40: 0.1, 7: 3.0, 90: 0.5}
CYCLES = [dict(init_value=0.1, peak_value=1.0, warmup_steps=5, decay_steps=n) for n in (30, 50)]
STEPS = jnp.arange(110)
BATCH = {"b": normal((6,)), "w": normal((6, 2, 3))}
CALLS = {
    "piecewise_constant": lambda lib: lib.piecewise_constant_schedule(2.0, SCALES)(STEPS),
    "linear": lambda lib: jax.vmap(lib.piecewise_interpolate_schedule("linear", 2, SCALES))(STEPS),
    "cosine": lambda lib: jax.vmap(lib.piecewise_interpolate_schedule("cosine", 2, SCALES))(STEPS),
    "linear_onecycle": lambda lib: jax.vmap(lib.linear_onecycle_schedule(101, 0.3))(STEPS),
    "cosine_onecycle": lambda lib: jax.vmap(lib.cosine_onecycle_schedule(101, 0.3))(STEPS),
    "sgdr": lambda lib: lib.sgdr_schedule(CYCLES)(STEPS),
    "global_clip": lambda lib: lib.per_example_global_norm_clip(BATCH, 2.0),
    "layer_clip": lambda lib: lib.per_example_layer_norm_clip(BATCH, 2.0, uniform=False),
    "unitwise_norm": lambda lib: lib.transforms.unitwise_norm(BATCH["w"]),
    "unitwise_clip": lambda lib: lib.transforms.unitwise_clip(*abs(normal((3, 9))), div_eps=0.5),
    "incremental": lambda lib: lib.incremental_update(random_tree(1), random_tree(2), 0.3),
    "periodic": lambda lib: lib.periodic_update(random_tree(1), random_tree(2), 6, 3),
    "skip_large": lambda lib: lib.skip_large_updates(random_tree(), 0, None, 3.0),
    "skip_not_finite": lambda lib: lib.skip_not_finite([jnp.log(BATCH["w"])], 0, None),
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_agree(name):
    assert_close(*(jax.jit(lambda lib=lib: CALLS[name](lib))() for lib in (mylib, optax)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda lib: lib.MultiSteps(optax.adamw(0.1), 2),
        lambda lib: lib.apply_if_finite(optax.adamw(0.1), 2),
        lambda lib: lib.flatten(optax.adamw(0.1)),
        lambda lib: lib.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    ],
)
def test_we_can_wrap_theirs(wrap):
    gradients = [random_tree(seed) for seed in range(4)]
    ours, theirs = (
        train(tx, random_tree(), gradients, jax.jit(tx.update))[0]
        for tx in map(wrap, (mylib, optax))
    )
    assert_close(ours, theirs, 1e-4)


def test_their_half_precision_state_keeps_its_dtype_in_our_wrappers():
    tx = mylib.apply_if_finite(mylib.inject_hyperparams(optax.adam)(0.1), 2)
    params = random_tree(0, jnp.bfloat16)
    state = tx.init(params)
    assert types(jax.eval_shape(tx.update, random_tree(), state, params)[1]) == types(state)


def test_their_injected_state_loads_without_its_integer_options():
    ours, theirs = (lib.inject_hyperparams(lib.apply_every)(2) for lib in (mylib, optax))
    saved = flax.serialization.to_bytes(train(theirs, jnp.zeros(()), [jnp.ones(())])[1])
    loaded = flax.serialization.from_bytes(ours.init(jnp.zeros(())), saved)
    assert ours.update(jnp.ones(()), loaded)[0] == 2
