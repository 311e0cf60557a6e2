"""The forms that `routing` takes, and what masks and saved state do to it."""

import copy
import pickle
import re

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.routing.brief import shaped
from tests.support import assert_close, normal, train

MODEL = {
    "embed": {"embedding": shaped((20, 4))},
    "layers": [{"qkv": shaped((4, 12)), "up": shaped((4, 8))} for _ in range(2)],
    "head": {"kernel": shaped((4, 20))},
}
# Scanned over axis 1, which only the norm shows, and which format 1 read as 4 matrices of 2 x 6.
SCANNED = {"layers": {"mlp": {"kernel": shaped((4, 2, 6))}, "norm": {"scale": shaped((4, 2))}}}


def filled(shapes, seed=0):
    return jax.tree.map(lambda x: normal(x.shape, seed=[seed, x.size]), shapes)


def summary(tx, params=MODEL):
    rows = mylib.describe(tx, params).rows
    return {row.path: (row.role, row.matrix_view, "embedding_scale" in row.rules) for row in rows}


def test_patterns_give_roles_and_axes_and_leave_the_rest_to_the_default():
    routing = {"layers/0": "other", "*/qkv": mylib.MatrixAxes(0, 1, (8, 2, 2)), "embed": "tied"}
    assert summary(mylib.tuned_muon(0.1, routing=routing)) == {
        "embed/embedding": ("tied", "", False),
        "head/kernel": ("head", "", False),
        "layers/0/qkv": ("other", "", False),
        "layers/0/up": ("other", "", False),
        "layers/1/qkv": ("matrix", "4 x 8, 2 matrices of 4 x 2", False),
        "layers/1/up": ("matrix", "4 x 8", False),
    }


def test_a_tree_of_role_names_and_a_function_that_gives_patterns():
    tree = {"embed": "table", "layers": ["matrix", "head"], "head": "matrix"}
    expected = ["table", "matrix", "matrix", "matrix", "head", "head"]
    for routing in (tree, lambda _: {"embed*": "table", "layers/1/*": "head", "*": "matrix"}):
        assert [x[0] for x in summary(mylib.muon(0.1, routing=routing)).values()] == expected


def test_naming_the_head_unties_the_table():
    params = {"embedding": shaped((20, 4)), "last": {"deep": {"w": shaped((20, 4))}}}
    assert summary(mylib.tuned_muon(0.1), params)["embedding"] == ("tied", "", False)
    tx = mylib.tuned_muon(0.1, routing={"last": "head"})
    assert summary(tx, params)["embedding"] == ("table", "", True)


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        ({"qkv": "other"}, "pattern 'qkv', which decides no parameter"),
        ({"*": "other", "*/qkv": "matrix"}, "pattern '*/qkv', which decides no parameter"),
        ({"embed": {"embedding": mylib.Role("table")}}, "no role for the parameter 'head/kernel'"),
        ({"*/qkv": "weight"}, "routing has 'weight' at '*/qkv'"),
        ({"embed": "table", "layers": ["auto"] * 2}, "no entry for the parameter 'head/kernel'"),
    ],
)
def test_a_routing_that_does_not_fit_is_refused(routing, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        summary(mylib.muon(0.1, routing=routing))


def test_a_traced_table_steps_by_the_root_of_its_own_features():
    params = [jnp.ones((9, 25)), jnp.ones((9, 2))]
    roles = mylib.find_roles(lambda p, i: (p[0].T[i] @ p[1]).sum(), params, np.arange(3))
    tx = mylib.tuned_muon(1.0, routing=roles)
    updates, _ = tx.update(params, tx.init(params), params)
    assert_close(updates, [np.full((9, 25), -3), np.full((9, 2), -1)], 1e-4)


def test_what_tracing_cannot_follow_goes_by_default_and_is_shown():
    params = {"mix": {"kernel": shaped((4, 4))}}
    roles = mylib.find_roles(lambda p: jnp.linalg.slogdet(p["mix"]["kernel"])[1], params)
    (row,) = mylib.describe(mylib.muon(0.1, routing=roles), params).rows
    assert (row.role, row.matrix_view) == ("matrix", "4 x 4")
    assert "tracing could not follow it" in row.reason


@pytest.mark.parametrize("frozen", ["head", "norm"])
def test_freezing_or_splitting_changes_no_other_leaf(frozen):
    model = MODEL | SCANNED
    mask = jax.tree.map_with_path(lambda path, _: frozen in jax.tree_util.keystr(path), model)
    tx = mylib.tuned_muon(0.1)
    whole = summary(tx, model)
    assert whole["layers/mlp/kernel"][1] == "2 matrices of 4 x 6" and whole["embed/embedding"][2]
    for part in (
        mylib.selective_transform(tx, freeze_mask=mask),
        mylib.masked(mylib.masked(tx, jax.tree.map(lambda x: not x, mask)), True),
        mylib.partition({False: tx, True: mylib.sgd(0.1)}, mask),
    ):
        found = summary(part, model)
        assert all(found[name] == row for name, row in whole.items() if frozen not in name)


def test_a_step_has_the_axes_that_init_found_without_the_neighbour_that_showed_them():
    params, grads = filled(SCANNED), filled(SCANNED, 1)
    expected = train(mylib.muon(0.1, routing={"*/kernel": mylib.MatrixAxes(0, 2)}), params, [grads])
    tx = mylib.selective_transform(
        mylib.muon(0.1), freeze_mask={"layers": {"mlp": False, "norm": True}}
    )
    state = pickle.loads(pickle.dumps(tx.init(params)))
    grads["layers"]["norm"] = None
    updates, new_state = tx.update(grads, state, params)
    assert_close(updates["layers"]["mlp"], expected[2][0]["layers"]["mlp"])
    assert jax.tree.structure(new_state) == jax.tree.structure(tx.init(params))


def test_update_keeps_the_parts_and_the_axes_of_a_state_from_another_default():
    """Explicit axes leave no record, so this state is one that format 1 would have had."""
    shapes = SCANNED | {"W_E": shaped((6, 4)), "open": shaped((2, 4, 6)), "mix": shaped((6, 4))}
    params, grads = filled(shapes), filled(shapes, 1)
    axes = mylib.MatrixAxes(-2, -1)
    old = mylib.muon(0.1, routing={"*kernel": axes, "W_E": axes, "open": axes, "mix": "other"})
    state = old.init(params)
    assert_close(mylib.muon(0.1).update(grads, state, params), old.update(grads, state, params), 0)


@pytest.mark.parametrize("name", ["tuned_muon", "normuon", "soap", "kl_soap", "shampoo", "kron"])
def test_a_copy_of_an_optimizer_is_the_same_optimizer(name):
    tx = getattr(mylib, name)(0.1, routing={"*/up": "other"})
    expected = summary(tx)
    for other in (copy.deepcopy(tx), pickle.loads(cloudpickle.dumps(tx))):
        assert summary(other) == expected
        assert jax.tree.structure(other.update) == jax.tree.structure(tx.update)
