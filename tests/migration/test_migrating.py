"""`migrate_state` after changes of the model, of the optimizer and of its wrappers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import mylib
from tests.scaling.programs import AXIS_TYPES, mesh_of
from tests.support import assert_close, normal, precise, types


def model(*layers, seed=0, steps=()):
    """A layer's numbers go by its last letter, so that they survive a new name."""
    shapes = {"kernel": (8, 12), "bias": (12,)}
    return {
        name: {k: 1e-3 * normal((*steps, *s), seed=seed + ord(name[-1])) for k, s in shapes.items()}
        for name in layers
    }


@functools.cache
def runner(tx):
    def run(state, grads, params):
        return jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], state, grads)

    return jax.jit(run)


def go_on(tx, state, *layers, steps=30, seed=1000):
    """The last state and all the updates."""
    return runner(tx)(state, model(*layers, seed=seed, steps=(steps,)), model(*layers))


@functools.cache
def trained(tx, *layers):
    state = tx.init(model(*layers))
    for seed in range(0, 10_000, 500):
        state = go_on(tx, state, *layers, seed=seed)[0]
    return state


def sizes(updates):
    return np.sqrt(np.mean(precise(updates) ** 2, axis=tuple(range(1, updates.ndim))))


ADAM, SOAP, MUON = mylib.adam(1.0, b2=0.95), mylib.soap(1.0, weight_decay=0), mylib.muon(1.0)
FAMILIES = {
    "adamw": mylib.adamw(1.0),
    "amsgrad": mylib.amsgrad(1.0),
    "radam": mylib.radam(1.0),
    "adafactor": mylib.adafactor(1.0, 8),
    "novograd": mylib.novograd(1.0),
    "adan": mylib.adan(1.0),
    "sm3": mylib.sm3(1.0),
    "muon": MUON,
    "soap": SOAP,
    "kron": mylib.kron(1.0),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_old_layers_go_on_and_a_new_one_starts_gently(name, caplog):
    """`a` is dropped, `b` becomes `zb`, which sorts after `c`, and `d` is new."""
    tx, before, after = FAMILIES[name], ("a", "b", "c"), ("c", "d", "zb")
    saved = trained(tx, *before)
    state = mylib.migrate_state(saved, tx, model(*after), renamed={"b": "zb"})
    assert types(state) == types(tx.init(model(*after)))
    assert (
        re.search(r"afresh for .*d/kernel", caplog.text) and "a/kernel was dropped" in caplog.text
    )
    assert "zb/" not in caplog.text and "c/" not in caplog.text

    expected, updates = go_on(tx, saved, *before)[1], go_on(tx, state, *after)[1]
    assert_close([updates["zb"], updates["c"]], [expected["b"], expected["c"]], 1e-4)
    at_the_start = go_on(tx, tx.init(model(*after)), *after)[1]
    for leaf in ("kernel", "bias"):
        ours, usual = sizes(updates["d"][leaf]), sizes(at_the_start["d"][leaf])
        assert ours.max() < 1.01 * usual.max() and 0.1 < ours.mean() / usual.mean() < 1.01


def test_a_gradient_sets_the_level_of_a_layer_unlike_the_others():
    tx, params = FAMILIES["adamw"], model("a", "b", "c", "d")
    grads = params | {"d": mylib.tree.scale(1e4, params["d"])}
    state = mylib.migrate_state(trained(tx, "a", "b", "c"), tx, params, grads=grads)
    steady = jax.tree.map(lambda g: jnp.stack([g] * 30), grads)
    assert 0.3 < np.abs(runner(tx)(state, steady, params)[1]["d"]["kernel"]).max() < 1


def test_a_centred_second_moment_allows_for_a_steady_gradient():
    tx, params = mylib.adabelief(1.0), model("a", "b")
    steady = jax.tree.map(lambda g: jnp.stack([g] * 40), params)
    fresh, at_the_start = runner(tx)(tx.init(params), steady, params)
    settled = fresh[0]._replace(count=jnp.int32(5000), nu=mylib.tree.zeros_like(params))
    saved = settled._replace(mu={"a": settled.mu["a"]}, nu={"a": settled.nu["a"]})
    updates = runner(tx)(mylib.migrate_state(saved, tx, params), steady, params)[1]
    assert (sizes(updates["b"]["kernel"]) < sizes(at_the_start["b"]["kernel"])).all()


def next_step(tx, state):
    return jax.tree.map(lambda x: x[0], go_on(tx, state, "a", "b", "c")[1])


def test_adam_goes_on_as_soap_and_as_muon():
    params, saved = model("a", "b", "c"), trained(ADAM, "a", "b", "c")
    soap, muon = (mylib.migrate_state(saved, tx, params) for tx in (SOAP, MUON))
    assert_close(next_step(SOAP, soap), next_step(ADAM, saved), 1e-3)
    matrices, rest = (muon[0].inner_states[part] for part in ("matrix", "adam"))
    assert_close(mylib.tree.get(matrices, "mu")["b"]["kernel"], saved[0].mu["b"]["kernel"], 0)
    assert_close(mylib.tree.get(rest, "nu")["b"]["bias"], saved[0].nu["b"]["bias"], 0)
    assert mylib.tree.get(rest, "count") == 600


def test_soaps_moments_are_turned_back_for_adam():
    params, expected = model("a", "b", "c"), trained(ADAM, "a", "b", "c")[0]
    state = mylib.migrate_state(trained(SOAP, "a", "b", "c"), ADAM, params)[0]
    assert_close(state.mu, expected.mu, 1e-3)
    assert_close(*(x.nu["b"]["kernel"].sum() for x in (state, expected)), 1e-3)


def test_other_axes_keep_the_moments_and_restart_the_factors(caplog):
    params = model("a", "b", "c")
    routing = jax.tree.map(lambda x: x.ndim == 2 and mylib.MatrixAxes(1, 0), params)
    tx = mylib.shampoo(1.0, block_size=5, routing=routing)
    state = mylib.migrate_state(trained(SOAP, "a", "b", "c"), tx, params)
    assert "factors started afresh for a/kernel" in caplog.text
    back = mylib.migrate_state(state, ADAM, params)
    assert_close(back[0].mu, trained(ADAM, "a", "b", "c")[0].mu, 1e-3)


def test_momentum_without_a_second_moment_takes_no_long_steps():
    state = mylib.migrate_state(trained(MUON, "a", "b", "c"), ADAM, model("a", "b", "c"))
    assert 0.1 < sizes(go_on(ADAM, state, "a", "b", "c")[1]["b"]["kernel"]).max() < 0.35


def test_wrappers_and_masks_come_and_go_and_a_schedule_goes_on():
    params, adam = model("a", "b", "c"), mylib.adam(mylib.linear_schedule(1.0, 0.0, 1000))
    saved = adam.init(params)
    saved = trained(ADAM, "a", "b", "c")[0], saved[1]._replace(count=jnp.int32(600))
    small = mylib.quantized(mylib.masked(adam, {"a": False, "b": True, "c": True}), min_size=64)
    tx = mylib.apply_if_finite(mylib.chain(mylib.clip(1.0), small), 3)
    state = mylib.migrate_state(saved, tx, params)
    assert mylib.tree.get(state.inner_state[1].inner_state, "nu")["b"]["kernel"].dtype == np.uint8
    assert_close(mylib.migrate_state(state, tx, params), state, 0)
    back = mylib.migrate_state(state, adam, params)
    assert back[0].count == back[1].count == 600 and not back[0].mu["a"]["kernel"].any()
    assert_close((back[0].mu["b"], back[0].nu["c"]), (saved[0].mu["b"], saved[0].nu["c"]), 0.04)


def test_injected_values_go_on_with_the_same_optimizer_only():
    params = model("a")
    adam, adamw, muon = map(mylib.inject_hyperparams, (mylib.adam, mylib.adamw, mylib.muon))
    saved = adam(0.5).init(params)
    rates = [mylib.migrate_state(saved, tx(2.0), params).hyperparams for tx in (adamw, muon)]
    assert [own["learning_rate"] for own in rates] == [0.5, 2.0]


def test_a_part_that_is_all_new_counts_from_zero():
    saved = trained(ADAM, "a", "b", "c")
    tx = mylib.partition({"old": ADAM, "new": ADAM}, {"a": "old", "d": "new"})
    parts = mylib.migrate_state(saved, tx, model("a", "d")).inner_states
    assert [mylib.tree.get(parts[label], "count") for label in ("old", "new")] == [600, 0]


def test_a_resized_leaf_starts_afresh_and_layers_can_trade_names(caplog):
    saved, params = trained(ADAM, "a", "b", "c"), model("a", "b") | {"c": {"bias": jnp.ones(5)}}
    mu = mylib.migrate_state(saved, ADAM, params, renamed={"a": "b", "b": "a"})[0].mu
    assert_close([mu["a"], mu["b"]], [saved[0].mu["b"], saved[0].mu["a"]], 0)
    assert not mu["c"]["bias"].any() and "afresh for c/bias" in caplog.text


@pytest.mark.parametrize("tx", [mylib.scale_by_lbfgs(2), mylib.flatten(mylib.scale_by_adam())])
def test_state_that_ties_all_parameters_together_goes_on_whole_or_not_at_all(tx):
    params = model("a", "b")
    saved = jax.tree.map(lambda x: x + 1, tx.init(params))
    assert_close(mylib.migrate_state(saved, tx, params), saved, 0)
    assert_close(mylib.migrate_state(saved, tx, model("a")), tx.init(model("a")), 0)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_the_result_is_placed_as_init_places_it(kind):
    mesh = mesh_of(kind)
    params = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, P("x" if len(x) == 8 else None))),
        model("a"),
    )
    state = mylib.migrate_state(trained(ADAM, "a", "b", "c"), SOAP, params)
    for new, fresh in zip(*map(jax.tree.leaves, (state, SOAP.init(params))), strict=True):
        assert (new.sharding, new.committed) == (fresh.sharding, fresh.committed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(renamed={"x": "a"}), "renamed has 'x', but no path in the saved state"),
        (dict(renamed={"a": "x"}), "renamed has 'x', but no path in the params"),
        (dict(renamed={"a/ker": "b"}), "renamed has 'a/ker'"),
        (dict(renamed={"a": "c", "b": "c"}), "takes both"),
        (dict(renamed=["a"]), "must be a dict of strings"),
        (dict(params={"net": model("a")}), "such as 'a/bias', and has none of these"),
        (dict(saved=b"bytes"), "but it is a bytes"),
        (dict(saved=model("a", "b", "c")), "has the paths of the parameters"),
    ],
)
def test_mistakes_are_refused(change, message):
    params = model("a", "b", "c")
    with pytest.raises(ValueError, match=re.escape(message)):
        mylib.migrate_state(**dict(saved=ADAM.init(params), tx=ADAM, params=params) | change)


@pytest.mark.parametrize("tx", [ADAM, MUON, SOAP])
def test_a_state_from_before_a_layer_was_added_names_it(tx):
    params = {"embed": {"embedding": jnp.ones((5, 8))}} | model("l1")
    grown = params | model("l2")
    with pytest.raises(ValueError, match=r"l2.*migrate_state"):
        tx.update(grown, tx.init(params), grown)
