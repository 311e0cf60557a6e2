import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mylib
from mylib._core import norms
from tests.support import assert_close, normal, precise, random_tree


def flat(tree):
    return np.concatenate([precise(leaf).ravel() for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("size", [0, 1e-30, 1e-21, 1e-12, 1, 1e17, 1e19, 1e35])
@pytest.mark.parametrize(
    "shapes", [[(5,)], [(3, 2), (), (0,)], [(200, 100), (200, 100), (7,), (2,)]]
)
def test_the_norm_at_any_scale(size, shapes):
    leaves = [jnp.asarray(normal(shape, seed=i) * size) for i, shape in enumerate(shapes)]
    right = np.linalg.norm(flat(leaves))
    assert_allclose(mylib.global_norm(leaves), right, rtol=2e-6)
    assert_allclose(np.divide(*norms._on_accelerator(leaves)), right, rtol=2e-6)
    slope = jax.jit(jax.grad(mylib.tree.norm))(leaves)
    assert_close(flat(slope), flat(leaves) / (right or 1))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.int32, np.complex64])
@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_norms_of_other_orders_and_dtypes(order, dtype):
    tree = [(normal(shape, np.complex64) * 300) for shape in [(900,), (3, 2), (0,)]]
    tree = [(leaf if dtype == np.complex64 else leaf.real).astype(dtype) for leaf in tree]
    right = np.linalg.norm(flat(tree), order)
    assert_allclose(mylib.tree.norm(tree, order), right, rtol=2e-6)
    assert_allclose(mylib.tree.norm(tree, order, squared=True), right**2, rtol=4e-6)


def test_the_hessian_of_the_norm():
    right = (np.eye(2) - np.outer([0.6, 0.8], [0.6, 0.8])) / 5
    assert_close(jax.hessian(mylib.tree.norm)(jnp.array([3.0, 4.0])), right)


def test_the_norm_of_odd_trees():
    assert mylib.tree.norm({}) == mylib.tree.norm([None], "inf") == 0
    assert mylib.tree.norm([-2.0, np.zeros(3, jax.dtypes.float0), print]) == 2
    assert mylib.tree.norm([np.inf, 1.0]) == np.inf
    with pytest.raises(ValueError, match="ord must be"):
        mylib.tree.norm([1.0], 3)


def test_vdot():
    x, y = random_tree(0, np.complex64), random_tree(1, np.complex64)
    assert_allclose(mylib.tree.vdot(x, y), np.vdot(flat(x), flat(y)), rtol=1e-5)
    with pytest.raises(ValueError, match="at 'b'"):
        mylib.tree.vdot(x, y | {"b": jnp.ones(1)})


def test_creation_and_size():
    tree = {"w": np.full(3, 2.5, np.float32), "f": print, "n": None}
    assert mylib.tree.size(tree) == 3
    ones = mylib.tree.ones_like(tree, jnp.bfloat16)
    assert (ones["w"].dtype, ones["w"].tolist(), ones["f"]) == (jnp.bfloat16, [1, 1, 1], print)
    assert mylib.tree.zeros_like(tree)["w"].tolist() == [0, 0, 0]
    assert mylib.tree.cast(tree, int)["w"].tolist() == [2, 2, 2]
