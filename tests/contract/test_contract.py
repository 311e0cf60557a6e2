"""The promises that every transformation keeps; `docs/architecture.md` lists them."""

import inspect
import re
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mylib
from tests.contract.cases import CASES, holds
from tests.support import assert_close, normal, precise, random_tree, train, types


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def tx(name):
    return CASES[name](mylib)


def gradients(dtype=np.float32, steps=2):
    return [random_tree(seed, dtype) for seed in range(1, steps + 1)]


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]


def floats_of(key, tree):
    """The floating-point arrays that belong to the parameter `key`."""
    found = jax.tree.leaves_with_path(tree)
    return floats([x for path, x in found if jax.tree_util.DictKey(key) in path])


def test_every_public_transformation_has_a_case():
    public = {
        function.__code__
        for module in (mylib, mylib.contrib)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if "GradientTransformation" in str(inspect.signature(function).return_annotation)
    }
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code))
    try:
        for build in CASES.values():
            build(mylib).init(random_tree())
    finally:
        sys.setprofile(None)
    assert len(public) > 30
    assert [code.co_name for code in public - called] == []


class MixedPrecisionTest(chex.TestCase):
    @chex.all_variants
    @parameterized.named_parameters(*CASES.items())
    def test_float32_and_float64_keep_their_dtypes(self, build):
        with jax.enable_x64():
            tx = build(mylib)
            params = {"b": jnp.asarray(normal(3)), "w": jnp.asarray(normal((4, 3), np.float64))}
            state = self.variant(tx.init)(params)
            updates, new_state = self.variant(tx.update)(params, state, params)
            new_params = self.variant(mylib.apply_updates)(params, updates)

            assert types(new_state) == types(state) == types(tx.init(params))
            assert types(updates) == types(new_params) == types(params)
            for key, param in params.items():
                assert all(leaf.dtype == param.dtype for leaf in floats_of(key, state))
            assert_close(updates, tx.update(params, tx.init(params), params)[0], 1e-6)


def test_scan_and_vmap_agree_with_a_loop(tx):
    def run(params):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0], unused=1.0)
            return (mylib.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), stack(gradients()))[0][0]

    def stack(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    starts = [random_tree(7), random_tree(8)]
    expected = [train(tx, start, gradients())[0] for start in starts]
    assert_close(jax.jit(jax.vmap(run))(stack(starts)), stack(expected))


def test_each_shard_of_a_shard_map_is_its_own_problem(tx):
    def two_steps(params):
        return train(tx, params, [params, params])[0]

    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    params = {"w": normal((mesh.size * 4, 3))}
    mapped = jax.jit(jax.shard_map(two_steps, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    assert_close(mapped(params)["w"][-4:], two_steps({"w": params["w"][-4:]})["w"])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_state_and_updates_are_sharded_like_the_parameters(tx, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))
    rows = NamedSharding(mesh, P("x", None))
    params = {"v": normal((8, 3), seed=1), "w": normal((8, 3))}
    sharded = jax.device_put(params, rows)
    with jax.set_mesh(mesh):
        first = tx.init(sharded)
        moved, state, _ = train(tx, sharded, [sharded] * 2)
    for leaf in floats([moved, first, state]):
        assert leaf.shape != (8, 3) or leaf.sharding.is_equivalent_to(rows, 2)
    assert_close(moved, train(tx, params, [params] * 2)[0])


def test_meta_gradients_are_right_and_finite_at_zero(tx, name, x64):
    params, (first, second) = random_tree(0, np.float64), gradients(np.float64)

    def outcome(grads):
        moved = train(tx, params, [grads, jax.tree.map(jnp.multiply, grads, second)])[0]
        return mylib.tree.vdot(moved, second)

    value_and_slope = jax.jit(jax.value_and_grad(outcome))
    up, down = (jax.tree.map(lambda g, d, h=h: g + h * d, first, params) for h in (1e-6, -1e-6))
    difference = (value_and_slope(up)[0] - value_and_slope(down)[0]) / 2e-6
    slope = mylib.tree.vdot(value_and_slope(first)[1], params)
    if holds(name, "meta_gradient"):
        np.testing.assert_allclose(slope, difference, rtol=1e-5, atol=1e-7)
    chex.assert_tree_all_finite(value_and_slope(mylib.tree.zeros_like(first)))


def test_meta_gradients_are_finite_at_zero_in_float32(tx):
    params = random_tree()
    outcome = jax.grad(lambda g: mylib.tree.vdot(train(tx, params, [g, g])[0], params))
    chex.assert_tree_all_finite(jax.jit(outcome)(mylib.tree.zeros_like(params)))


def test_parameters_and_state_can_be_donated_and_nothing_retraces(tx):
    traces = []

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, grads):
        traces.append(None)
        updates, state = tx.update(grads, state, params)
        return mylib.apply_updates(params, updates), state

    expected = train(tx, random_tree(), gradients())[0]
    for _ in range(2):  # A donated state must not take anything from the next `init`.
        params = random_tree()
        state = tx.init(params)
        for grads in gradients():
            params, state = step(params, state, grads)
        assert_close(params, expected)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("param_dtype", "grad_dtype", "update_dtype"),
    [
        (jnp.bfloat16, jnp.bfloat16, jnp.bfloat16),
        (jnp.bfloat16, jnp.float32, jnp.float32),
        (jnp.float32, jnp.float16, jnp.float32),
    ],
)
def test_half_precision_is_computed_and_stored_in_float32(
    tx, param_dtype, grad_dtype, update_dtype, strict
):
    params, (grads, _) = random_tree(0, param_dtype), gradients(grad_dtype)
    state = tx.init(params)
    updates, new_state = tx.update(grads, state, params)
    assert types(new_state) == types(state)
    assert all(leaf.dtype == np.float32 for leaf in floats(state))
    assert all(leaf.dtype == update_dtype for leaf in updates.values())
    assert types(mylib.apply_updates(params, updates)) == types(params)

    wide_params, wide_grads = (mylib.tree.cast(tree, np.float32) for tree in (params, grads))
    expected = tx.update(wide_grads, tx.init(wide_params), wide_params)
    assert_close(new_state, expected[1], 1e-6)
    assert_close(updates, mylib.tree.cast(expected[0], update_dtype), 1e-6)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1e20, 1e36])
def test_extreme_gradients_give_finite_results(tx, size):
    extreme = jax.tree.map(lambda x: jnp.full_like(x, size), random_tree())
    for update in (tx.update, jax.jit(tx.update)):
        chex.assert_tree_all_finite(train(tx, random_tree(), [extreme] * 3 + gradients(), update))


def test_odd_leaves_are_left_alone_and_affect_no_others(tx):
    ordinary = {"empty": jnp.ones((0, 3)), "scalar": jnp.array(2.0, np.float32), **random_tree()}
    odd = {"int": jnp.array([2**30 + 1]), "bool": jnp.array(True), "no": None, "idle": jnp.ones(2)}
    odd_grads = {
        "int": np.zeros(1, jax.dtypes.float0),
        "bool": jnp.array(False),
        "no": None,
        "idle": None,
    }
    moved, state, history = train(tx, ordinary | odd, [ordinary | odd_grads] * 2)
    chex.assert_trees_all_equal({name: moved.pop(name) for name in odd}, odd, strict=True)
    assert_close(moved, train(tx, ordinary, [ordinary] * 2)[0])
    assert types(state) == types(tx.init(ordinary | odd))
    # Flax adds the updates itself, and cannot add `float0`.
    assert odd["int"] + history[-1]["int"] == odd["int"]


@pytest.mark.parametrize("empty", [{}, (), None])
def test_empty_trees_work(tx, empty):
    updates, state = tx.update(empty, tx.init(empty), empty)
    assert updates == empty
    assert types(state) == types(tx.init(empty))


def test_numpy_arrays_give_the_same_result(tx):
    params, grads = jax.tree.map(precise, (random_tree(), gradients()))
    assert_close(train(tx, params, grads)[0], train(tx, random_tree(), gradients())[0], 0)


def test_a_complex_phase_passes_through(tx, name, strict):
    phase = np.complex64(np.exp(0.7j))
    params, *grads = jax.tree.map(lambda x: phase * np.asarray(x), [random_tree(), *gradients()])
    moved, state, _ = train(tx, params, grads)
    assert types(state) == types(tx.init(params))
    assert types(moved) == types(params)
    if holds(name, "complex_phase"):
        expected = train(tx, random_tree(), gradients())[0]
        assert_close(moved, jax.tree.map(lambda x: phase * np.asarray(x), expected))


def test_mismatched_trees_are_refused_by_path(tx):
    params = random_tree()
    state = tx.init(params)
    with pytest.raises(ValueError, match="only params has 'b'"):
        tx.update({"w": params["w"]}, state, params)
    with pytest.raises(ValueError, match=re.escape("'b' has shape (1,)")):
        tx.update(params | {"b": jnp.ones(1)}, state, params)
    with pytest.raises(ValueError, match="in that order"):
        tx.update(params, params, state)
