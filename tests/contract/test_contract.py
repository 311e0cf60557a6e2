"""Every public transformation passes each check of `mylib.testing`."""

import inspect
import sys

import chex
import jax.numpy as jnp
import pytest
from absl.testing import parameterized

import mylib
from mylib.testing.contract import CHECKS
from tests.contract.cases import CASES, EXEMPT, holds
from tests.support import random_tree


@pytest.mark.parametrize(
    ("name", "check"),
    [(n, c) for n in CASES for c in CHECKS if holds(n, c) and c != "mixed_precision"],
)
def test_contract(name, check):
    CHECKS[check](CASES[name](mylib))


class MixedPrecisionTest(chex.TestCase):
    @chex.all_variants
    @parameterized.named_parameters(*CASES.items())
    def test_float32_and_float64_keep_their_dtypes(self, build):
        CHECKS["mixed_precision"](build(mylib), self.variant)


class UsersTest(mylib.testing.TransformationTestCase):
    def transformation(self):
        return mylib.chain(mylib.clip_by_global_norm(1.0), mylib.adamw(0.1, weight_decay=0.1))


def test_a_users_case_fails_where_its_transformation_does():
    class Careless(mylib.testing.TransformationTestCase):
        skip = "empty_trees"

        def transformation(self):
            return mylib.stateless(lambda updates, params: mylib.tree.ones_like(updates))

    assert not Careless("test_check_coming_to_rest").run().wasSuccessful()
    assert Careless("test_check_empty_trees").run().skipped


def test_every_public_transformation_has_a_case():
    public = {
        function.__code__
        for module in (mylib, mylib.contrib)
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if "GradientTransformation" in str(inspect.signature(function).return_annotation)
    }
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code))
    try:
        for build in CASES.values():
            build(mylib).init(random_tree())
    finally:
        sys.setprofile(None)
    assert len(public) > 100
    assert [code.co_name for code in public - called] == []


def test_exemptions_name_real_cases_and_checks():
    assert EXEMPT.keys() <= CASES.keys()
    assert set().union(*EXEMPT.values()) <= {*CHECKS, "optax_values", "optax_layout"}


def test_a_careless_transformation_is_caught():
    def update(grads, state, params=None, **extra):
        state = {key: 0.9 * state[key] + g * g for key, g in grads.items()}
        return {key: g / jnp.sqrt(state[key]) for key, g in grads.items()}, state

    careless = mylib.GradientTransformation(mylib.tree.zeros_like, update)
    wanted = ["half_precision_state", "meta_gradient_at_zero", "extreme_gradients", "odd_leaves"]
    with pytest.raises(AssertionError, match=f"fails {', '.join(wanted)}[.]"):
        mylib.testing.check_transformation(careless, skip=CHECKS.keys() - {*wanted, "donation"})
    with pytest.raises(ValueError, match="skip has 'speed'"):
        mylib.testing.check_transformation(careless, skip="speed")
