"""`migrate_state` on checkpoints that have no target: format 1's, Optax's, and today's.

`format_1.msgpack` was written by this file, run as a script on the release that had that format.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import mylib
from tests.support import assert_close, normal, train

ARCHIVE = pathlib.Path(__file__).with_name("format_1.msgpack")
# Each optimizer, and the size of its gradients.
CASES = {
    "soap": (mylib.soap(1.0), 1.0),
    "shampoo": (mylib.shampoo(1.0, block_size=8), 1.0),
    "kron": (mylib.kron(1.0), 1.0),
    "8-bit normuon": (mylib.quantized(mylib.normuon(1.0), min_size=64), 1.0),
    "huge adam": (mylib.adam(1.0), 1e25),
    "huge 8-bit adam": (mylib.quantized(mylib.adam(1.0), min_size=64), 1e25),
    "huge adafactor": (mylib.adafactor(1.0, 4), 1e25),
    "huge adagrad": (mylib.adagrad(1.0), 1e25),
}


def layers(seed, scale=1.0):
    shapes = {"attn": (6, 12), "mlp": (6, 12), "down": (12, 6)}
    return {
        name: {
            "kernel": scale * normal(shape, seed=seed + 10 * i),
            "bias": scale * normal(shape[1]),
        }
        for i, (name, shape) in enumerate(shapes.items())
    }


def after_three_steps(tx, scale=1.0):
    return train(tx, layers(0), [layers(seed, scale) for seed in (1, 2, 3)])[1]


def next_update(tx, state, scale=1.0):
    return tx.update(layers(4, scale), state, layers(0))[0]


def format_1(name):
    return serialization.msgpack_restore(ARCHIVE.read_bytes())[name]


def through_msgpack(state, folder):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state")


@pytest.mark.parametrize("name", CASES)
def test_format_1_takes_the_same_next_step(name):
    (tx, scale), saved = CASES[name], format_1(name)
    state = mylib.migrate_state(saved["state"], tx, layers(0))
    if scale == 1:
        assert_close(next_update(tx, state), saved["update"], 1e-4)
        return
    # A gradient now saturates, so only the step's size and general direction remain.
    ours, theirs = (x["mlp"]["kernel"] for x in (next_update(tx, state, scale), saved["update"]))
    assert 0.5 < np.linalg.norm(ours) / np.linalg.norm(theirs) < 2 and np.vdot(ours, theirs) > 0
    assert all((x >= 0).all() for x in jax.tree.leaves(mylib.tree.get(state, "nu")))


@pytest.mark.parametrize("name", ["soap", "kron"])
def test_format_1_follows_a_renaming_and_a_removal(name):
    def changed(tree):
        return {"self_attn": tree["attn"], "mlp": tree["mlp"]}

    tx, saved = CASES[name][0], format_1(name)
    params = changed(layers(0))
    state = mylib.migrate_state(saved["state"], tx, params, renamed={"attn": "self_attn"})
    assert_close(tx.update(changed(layers(4)), state, params)[0], changed(saved["update"]), 1e-4)


@pytest.mark.parametrize("restored", [through_msgpack, through_orbax])
def test_a_checkpoint_opens_whole(restored, tmp_path, caplog):
    soap = mylib.quantized(mylib.soap(mylib.cosine_decay_schedule(1.0, 9)), min_size=64)
    tx = mylib.stochastically_rounded(soap, 0)
    state = jax.tree.map(lambda x: x + (x.dtype.itemsize > 2), tx.init(layers(0)))
    state = mylib.migrate_state(after_three_steps(optax.adam(1.0)), tx, layers(0))[0], state[1]
    saved = restored(state, tmp_path)
    caplog.clear()
    assert_close(mylib.migrate_state(saved, tx, layers(0)), state, 0)
    assert "migrate_state" not in caplog.text


@pytest.mark.parametrize("restored", [lambda state, _: state, through_msgpack, through_orbax])
def test_optaxs_state_goes_on_inside_another_chain(restored, tmp_path):
    schedule = optax.linear_schedule(1.0, 0.0, 9)
    theirs = optax.adamw(schedule)
    ours = mylib.chain(mylib.clip(9.0), mylib.adamw(schedule))
    saved = after_three_steps(theirs)
    state = mylib.migrate_state(restored(saved, tmp_path), ours, layers(0))
    assert_close(next_update(ours, state), next_update(theirs, saved), 1e-4)


def test_the_state_of_an_nnx_optimizer_goes_on():
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    params, tx = nnx.state(model), mylib.soap(0.1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, params)
    expected = jax.tree.leaves(optimizer.opt_state)
    saved = nnx.state(optimizer)
    for form in (optimizer.opt_state, saved, nnx.to_pure_dict(saved)):
        assert_close(jax.tree.leaves(mylib.migrate_state(form, tx, params)), expected, 0)


@pytest.mark.parametrize("name", ["soap", "tuned_muon"])
def test_optax_maps_over_the_moments_of_a_matrix_optimizer(name):
    def is_masked(node):
        return isinstance(node, optax.MaskedNode)

    def copied(moment, param):
        return moment if is_masked(moment) else param

    tx, params = getattr(mylib, name)(0.1), layers(0)
    state = optax.tree_map_params(tx, copied, tx.init(params), params, is_leaf=is_masked)
    mu = mylib.tree.get(state[0].inner_states["matrix"], "mu")
    assert_close(mu["mlp"]["kernel"], params["mlp"]["kernel"], 0)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))


@pytest.mark.parametrize("name", ["muon", "normuon", "tuned_muon", "kl_soap", "shampoo", "kron"])
def test_optax_can_trace_every_default(name):
    tx, params = optax.inject_hyperparams(getattr(mylib, name))(0.1), jnp.ones((3, 3))
    assert jax.eval_shape(tx.update, params, tx.init(params), params)[0].shape == (3, 3)


def test_optax_injects_soaps_hyperparameters():
    params = jnp.asarray(normal((3, 3)))
    tx = optax.inject_hyperparams(mylib.soap)(0.1, eps=0.5)
    update = jax.jit(tx.update)(params, tx.init(params), params)[0]
    assert_close(update, -0.1 * (params / (abs(params) + 0.5) + 1e-4 * params), 1e-4)


def test_a_traced_number_of_steps_is_refused():
    tx, params = optax.inject_hyperparams(mylib.muon)(0.1, steps=5), jnp.ones((3, 3))
    with pytest.raises(ValueError, match="static_args='steps'"):
        jax.eval_shape(tx.update, params, tx.init(params), params)


if __name__ == "__main__":
    states = {name: after_three_steps(*case) for name, case in CASES.items()}
    entries = {
        name: {"state": states[name], "update": next_update(tx, states[name], scale)}
        for name, (tx, scale) in CASES.items()
    }
    ARCHIVE.write_bytes(serialization.to_bytes(entries))
