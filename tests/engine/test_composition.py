"""Any wrapper around any other works, or is refused as it is built."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import mylib
from mylib import contrib
from tests.support import random_tree, types

WRAPPERS = {
    "MultiSteps": lambda tx: mylib.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: mylib.apply_if_finite(tx, 1),
    "cautious": mylib.cautious,
    "compensated": mylib.compensated,
    "conditionally_mask": lambda tx: mylib.conditionally_mask(tx, lambda step: step > 0),
    "flatten": mylib.flatten,
    "galore": lambda tx: contrib.scale_by_galore(2, base_optimizer=tx),
    "hyperball": lambda tx: mylib.hyperball(tx, 0.1),
    "inject_hyperparams": lambda tx: mylib.inject_hyperparams(lambda unused=1.0: tx)(),
    "masked": lambda tx: mylib.masked(tx, lambda tree: jax.tree.map(lambda x: x.size > 3, tree)),
    "mechanize": contrib.mechanize,
    "quantized": mylib.quantized,
    "sam": lambda tx: contrib.sam(tx, mylib.sgd(0.1)),
    "schedule_free": lambda tx: contrib.schedule_free(tx, 0.1),
    "split_real_and_imaginary": contrib.split_real_and_imaginary,
    "stochastically_rounded": lambda tx: mylib.stochastically_rounded(tx, 0),
}
ROUNDING = {"compensated", "stochastically_rounded"}
CHANGING = {"cautious", "flatten", "galore", "hyperball", "mechanize", "sam", "schedule_free"}
REFUSED = {
    *itertools.product(CHANGING | ROUNDING, ROUNDING),
    *itertools.product(["flatten"], ["galore", "hyperball"]),
}


@pytest.mark.parametrize("outer", WRAPPERS)
def test_every_pair_keeps_its_types_or_is_refused(outer):
    params = random_tree(0, jnp.bfloat16)
    for inner, wrap in WRAPPERS.items():
        if (outer, inner) in REFUSED:
            with pytest.raises(ValueError, match=r"Put the rounding around|no matrix"):
                WRAPPERS[outer](wrap(mylib.adamw(0.1)))
            continue
        tx = WRAPPERS[outer](wrap(mylib.adamw(0.1)))
        state = jax.eval_shape(tx.init, params)
        result = jax.eval_shape(tx.update, params, state, params)
        assert types(result) == types((params, state)), inner


def test_a_matrix_optimizer_is_not_flattened_into_adam():
    with pytest.raises(ValueError, match="no matrix"):
        mylib.flatten(mylib.chain(mylib.clip(1.0), mylib.muon(0.1)))
