import jax
import pytest

import mylib
from tests.contract.cases import solvers
from tests.support import random_tree


@pytest.mark.parametrize("name", ["bfgs", "lbfgsb", "levenberg_marquardt", "on_stiefel"])
def test_every_product_asks_for_full_precision(name):
    tx, params = solvers.CASES[name](mylib), random_tree()
    with jax.default_matmul_precision("default"):
        text = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {True}
