import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import mylib
from tests.support import assert_close, train

GRADS = {"body": {"b": 1.0, "w": 2.0}, "head": 3.0}


def first_update(tx, grads=GRADS, **extra):
    return tx.update(grads, tx.init(grads), grads, **extra)[0]


@pytest.mark.parametrize(
    "mask",
    [
        {"body": True, "head": False},
        {"body": {"b": np.True_, "w": jnp.array(True)}, "head": 0},
        FrozenDict({"body": True, "head": False}),
        lambda tree: {name: name == "body" for name in tree},
    ],
)
def test_every_form_of_a_mask(mask):
    expected = {"body": {"b": 10.0, "w": 20.0}, "head": 3.0}
    assert_close(first_update(mylib.masked(mylib.scale(10), mask)), expected)


def test_no_state_is_kept_for_what_a_mask_hides():
    state = mylib.masked(mylib.trace(0.9), {"body": False, "head": True}).init(GRADS)
    assert state.inner_state.trace == {"body": mylib.MaskedNode(), "head": 0}


def test_a_full_mask_works_inside_a_partition():
    decay = mylib.add_decayed_weights(1.0, {"body": {"b": False, "w": True}, "head": True})
    tx = mylib.partition({0: decay, 1: mylib.set_to_zero()}, {"body": 0, "head": 1})
    assert_close(first_update(tx), {"body": {"b": 1.0, "w": 4.0}, "head": 0.0})


def test_a_mask_may_reach_below_a_missing_gradient():
    tx = mylib.masked(mylib.trace(0.5), {"body": {"b": False, "w": True}, "head": True})
    moved = train(tx, GRADS, [{"body": None, "head": 1.0}] * 2)[0]
    assert_close(moved, GRADS | {"head": 5.5})


def test_a_global_norm_counts_only_what_its_mask_shows():
    tx = mylib.masked(mylib.clip_by_global_norm(1), {"body": False, "head": True})
    assert_close(first_update(tx), GRADS | {"head": 1.0})


@pytest.mark.parametrize("mask_extra", [False, True])
def test_extra_arguments_are_masked_on_request(mask_extra):
    seen = {}

    def update(updates, state, params, *, other, value):
        seen.update(other=other, value=value)
        return updates, state

    inner = mylib.GradientTransformationExtraArgs(lambda params: (), update)
    mask = {"body": False, "head": True}
    first_update(
        mylib.masked(inner, mask, mask_compatible_extra_args=mask_extra), other=GRADS, value=5, x=1
    )
    other = GRADS | {"body": mylib.MaskedNode()} if mask_extra else GRADS
    assert seen == {"other": other, "value": 5}


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"body": True, "haed": True}, "entry at 'haed'.*no entry for the parameter 'head'"),
        ({"body": {"w": True}, "head": True}, "no entry for the parameter 'body/b'"),
        ({"body": True, "head": "yes"}, "'yes' at 'head'"),
        ({"body": True, "head": np.array([True, False])}, "one Python value"),
    ],
)
def test_a_wrong_mask_is_refused_by_path(mask, message):
    with pytest.raises(ValueError, match=message):
        mylib.adamw(0.1, mask=mask).init(GRADS)


def test_a_traced_mask_is_refused():
    with pytest.raises(ValueError, match="known before tracing"):
        jax.jit(lambda mask: mylib.freeze(mask).init(1.0))(True)


def test_an_unknown_label_is_refused():
    with pytest.raises(ValueError, match=r"'fats' at 'head'. Use one of \['fast'\]"):
        mylib.partition({"fast": mylib.sgd(1)}, {"body": "fast", "head": "fats"}).init(GRADS)
