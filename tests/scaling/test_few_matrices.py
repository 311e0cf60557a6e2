"""Stacks that the number of devices does not divide, and factors that `init` splits itself."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import mylib
from tests.scaling.programs import compiled_update, mesh_of, placed
from tests.support import assert_close, normal, train

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="These count on 8 devices.")


@pytest.mark.parametrize(("name", "count"), [("muon", 1), ("muon", 3), ("muon", 12), ("kron", 2)])
def test_devices_share_a_matrix_and_do_not_repeat_it(name, count):
    tx, params = getattr(mylib, name)(0.1), [placed((128, 128), mesh_of("auto"), P("x"))] * count
    alone = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params]
    one = compiled_update(tx, alone).cost_analysis()["flops"]
    each = compiled_update(tx, params, mylib.state_shardings(tx, params)).cost_analysis()["flops"]
    assert each < 1.3 * one / 8


@pytest.mark.parametrize("name", ["muon", "shampoo"])
def test_a_shared_matrix_takes_the_same_steps(name):
    """Nine matrices go to two teams of four, and neither side divides among them."""
    tx, mesh = getattr(mylib, name)(0.1, routing=mylib.MatrixAxes(1, 2)), mesh_of("auto", 4, 2)
    plain = [normal((9, 6, 5), seed=seed) for seed in range(3)]
    params, *grads = jax.device_put(plain, NamedSharding(mesh, P(None, "y")))
    assert_close(train(tx, params, grads)[0], train(tx, plain[0], plain[1:])[0], 1e-3)


@pytest.mark.parametrize("call", [lambda init: init, jax.jit], ids=["eager", "jitted"])
@pytest.mark.parametrize("count", [3, 8])
def test_a_bare_init_splits_the_factors_on_an_explicit_mesh(call, count):
    mesh, tx = mesh_of("explicit", 4, 2), mylib.soap(0.1)
    params = jax.device_put([np.ones((16, 8), np.float32)] * count, NamedSharding(mesh, P("x")))
    wanted = mylib.tree.get(mylib.state_shardings(tx, params), "left").basis
    with jax.set_mesh(mesh):
        inside = call(tx.init)(params)
    for state in (inside, tx.init(params)):
        basis = mylib.tree.get(state, "left").basis
        assert basis.sharding.is_equivalent_to(wanted, 3)
        assert basis.addressable_shards[0].data.size == basis.size // 8
        assert_close(basis, np.tile(np.eye(16), (count, 1, 1)), 0)
