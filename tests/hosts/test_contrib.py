"""`contrib` beside Optax, around Optax's optimizers, and in Flax and Orbax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import mylib
from tests.contract.cases.parts import is_matrix, schedule
from tests.support import assert_close, random_tree

EXTRA = dict(value=1.0, obj_fn=lambda p: sum(jnp.sum(x**4) for x in jax.tree.leaves(p)))

# Each takes `contrib`, and the library of the optimizers that it wraps.
OPTIONS = {
    "adopt": lambda c, lib: c.adopt(0.1, use_clipping=False),
    "dog": lambda c, lib: c.dog(schedule, ("learning_rate", 0.1)),
    "galore": lambda c, lib: c.galore(0.1, 2, 2, base_optimizer=lib.trace(0.5)),
    "mechanize": lambda c, lib: c.mechanize(lib.sgd(0.5), 0.5, s_init=0.1, num_betas=2),
    "momo_adam": lambda c, lib: c.momo_adam(1.0, lower_bound=-1.0, adapt_lower_bound=True),
    "prodigy": lambda c, lib: c.prodigy(schedule, beta3=0.5, estim_lr0=0.1, estim_lr_coef=2.0),
    "dadapt": lambda c, lib: c.dadapt_adamw(
        estim_lr0=0.01, weight_decay=0.5, weight_decay_mask=is_matrix
    ),
    "sam": lambda c, lib: c.sam(lib.adam(0.1), lib.adam(0.1), 3, reset_state=False),
    "schedule_free": lambda c, lib: c.schedule_free(lib.rmsprop(0.1), 0.1, 0.5),
}


def run(tx, dtype=np.float32, **extra):
    @jax.jit
    def step(params, state, noise):
        updates, state = tx.update(mylib.tree.add(params, noise), state, params, **extra)
        return mylib.apply_updates(params, updates), state

    params = random_tree(0, dtype)
    state = tx.init(params)
    for seed in range(1, 8):
        params, state = step(params, state, random_tree(seed, dtype))
    return params, state


@pytest.mark.parametrize("name", OPTIONS)
def test_other_options_agree_around_optaxs_optimizers(name):
    extra = dict(value=1.0) if name == "momo_adam" else {}
    ours, theirs = (run(OPTIONS[name](lib.contrib, optax), **extra) for lib in (mylib, optax))
    assert_close(ours[0], theirs[0], 1e-4)


def test_split_parts_agree():
    ours, theirs = (
        run(lib.contrib.split_real_and_imaginary(lib.adam(0.1)), np.complex64)
        for lib in (mylib, optax)
    )
    assert_close(ours[0], theirs[0], 1e-4)
    assert str(jax.tree.structure(ours[1])) == str(jax.tree.structure(theirs[1]))


def test_opaque_sam_averages_over_the_mapped_axis():
    def update(lib, grad):
        tx = lib.contrib.sam(lib.sgd(1.0), lib.sgd(1.0), 3, opaque_mode=True, batch_axis_name="i")
        return tx.update(grad, tx.init(0 * grad), 0 * grad, grad_fn=lambda x, i: x * x + i)[0]

    ours, theirs = (
        jax.vmap(lambda g, lib=lib: update(lib, g), axis_name="i")(jnp.array([1.0, 2.0]))
        for lib in (mylib, optax)
    )
    assert_close(ours, theirs)


def test_the_hessian_estimate_draws_the_same_signs():
    def estimate(lib):
        tx, params = lib.contrib.hutchinson_estimator_diag_hessian(), random_tree()
        loss = lambda p: jnp.sum((p["w"] @ p["b"]) ** 2)  # noqa: E731
        return tuple(tx.update(params, tx.init(params), params, obj_fn=loss))

    (ours, our_state), (theirs, their_state) = estimate(mylib), estimate(optax)
    assert_close(ours, theirs)
    chex.assert_trees_all_equal(our_state.key, their_state.key)


def test_galore_goes_on_from_optax_and_orbax_saves_it(tmp_path):
    ours, theirs = (lib.contrib.galore(0.1, 2, 3) for lib in (mylib, optax))
    params, state = run(theirs)
    assert_close(*(tx.update(params, state, params)[0] for tx in (ours, theirs)), 1e-4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", ours.init(params))
        checkpointer.wait_until_finished()


WRAPPED = {
    "galore": lambda c: c.galore(0.1, 2),
    "prodigy": lambda c: c.prodigy(estim_lr0=0.1, weight_decay=0.1, weight_decay_mask=is_matrix),
    "sam": lambda c: c.sam(mylib.sgd(0.1), mylib.sgd(0.1, momentum=0.5)),
    "schedule_free": lambda c: c.schedule_free_adamw(0.1),
    "sophia": lambda c: c.sophia(0.1),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_nnx_takes_the_same_steps(name):
    model, tx = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), WRAPPED[name](mylib.contrib)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    params = nnx.to_pure_dict(nnx.state(model))
    state = tx.init(params)
    for _ in range(2):
        optimizer.update(model, nnx.state(model), **EXTRA)
        updates, state = tx.update(params, state, params, **EXTRA)
        params = mylib.apply_updates(params, updates)
    assert_close(nnx.to_pure_dict(nnx.state(model)), params)
