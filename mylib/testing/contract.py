"""The promises that every transformation keeps; `docs/architecture.md` lists them."""

import copy
import functools
import pickle
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mylib import tree
from mylib._core import checks, dtypes
from mylib._core.types import GradientTransformation, OptState, Params, Tree, Updates
from mylib.testing._tools import (
    assert_close,
    assert_lowers_for_accelerators,
    assert_same,
    normal,
    precise,
    random_tree,
    train,
    types,
)
from mylib.transforms import apply_updates, chain, scale, snapshot, stateless

_Tx: TypeAlias = GradientTransformation
# A way to run a function, such as `jax.jit` or one of chex's variants.
_Variant: TypeAlias = Callable[[Any], Any]
CHECKS: dict[str, Callable[..., None]] = {}


def check_transformation(tx: GradientTransformation, *, skip: Collection[str] = ()) -> None:
    """Runs `tx` on test trees, and raises an AssertionError that names each check that fails.

    The checks cover mixed and half precision, `scan`, `vmap`, `shard_map`, meshes of the devices
    that there are, lowering for accelerators, meta-gradients, donation, extreme gradients, large,
    odd and complex leaves, chains, pickling, coming to rest, and errors. The cause of the
    AssertionError has the details of each failure. `TransformationTestCase` makes a test of each.

    Args:
      tx: A transformation that needs no extra arguments, and fits any tree.
      skip: The names of checks that its mathematics rules out, such as "complex_phase".
    """
    checks.transformation("tx", tx)
    skipped = known_checks(skip)
    failures = {}
    for name, check in CHECKS.items():
        try:
            if name not in skipped:
                check(tx)
        except Exception as error:
            error.add_note(f"In the check {name}: {check.__doc__}")
            failures[name] = error
    if failures:
        causes = ExceptionGroup("The failures", list(failures.values()))
        raise AssertionError(f"The transformation fails {', '.join(failures)}.") from causes


def known_checks(skip: Collection[str]) -> set[str]:
    """The names in `skip`, which must all be those of checks."""
    names = {skip} if isinstance(skip, str) else set(skip)
    if unknown := names - CHECKS.keys():
        raise ValueError(f"skip has {min(unknown)!r}, which is none of {list(CHECKS)}.")
    return names


def _check(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def check(*args: Any) -> None:
        with jax.default_matmul_precision("highest"):
            function(*args)

    CHECKS[function.__name__] = check
    return function


def _as_it_is(function: Any) -> Any:
    return function


def _gradients(dtype: Any = np.float32) -> list[Updates]:
    return [random_tree(seed, dtype) for seed in (1, 2)]


def _floats(values: Tree, key: str | None = None) -> list[jax.Array]:
    """The floating-point arrays, or only those that belong to the parameter `key`."""
    return [
        x
        for path, x in jax.tree.leaves_with_path(values)
        if dtypes.is_inexact(x) and (key is None or jax.tree_util.DictKey(key) in path)
    ]


def _stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@_check
def mixed_precision(tx: _Tx, variant: _Variant = jax.jit) -> None:
    """A float32 leaf and a float64 leaf each keep their dtype, and the state keeps its types."""
    with jax.enable_x64():
        params, grads = ({**random_tree(i), "w": random_tree(i, np.float64)["w"]} for i in (0, 1))
        state = variant(tx.init)(params)
        updates, new_state = variant(tx.update)(grads, state, params)
        for later in (state, new_state):
            assert_same(types(later), types(tx.init(params)), "The state's types")
        for like_params in (updates, variant(apply_updates)(params, updates)):
            assert_same(types(like_params), types(params), "The updates' types")
        for key, param in params.items():
            for leaf in _floats(state, key):
                assert_same(leaf.dtype, param.dtype, f"The dtype of the state for {key!r}")
        assert_close(updates, tx.update(grads, tx.init(params), params)[0], 1e-6)


def _half_steps(tx: _Tx, variant: _Variant) -> Iterator[tuple[Params, Updates, Updates, OptState]]:
    """Parameters and gradients of which one or both are narrow, and what a step makes of them."""
    half, full = jnp.bfloat16, jnp.float32
    for param_dtype, grad_dtype in [(half, half), (half, full), (full, jnp.float16)]:
        params, grads = random_tree(0, param_dtype), random_tree(1, grad_dtype)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            updates, state = variant(tx.update)(grads, tx.init(params), params)
        yield params, grads, updates, state


@_check
def half_precision_state(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """With half-precision input the state is float32, and the parameters keep their dtype."""
    for params, _, updates, state in _half_steps(tx, variant):
        assert_same(types(apply_updates(params, updates)), types(params), "The parameters")
        assert_same(types(state), types(tx.init(params)), "The state's types")
        for leaf in _floats(state):
            assert_same(leaf.dtype, np.float32, "The state's dtype")


@_check
def half_precision_updates(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """Its updates have the promoted dtype of gradient and parameter."""
    for params, grads, updates, _ in _half_steps(tx, variant):
        for key, leaf in updates.items():
            assert_same(leaf.dtype, jnp.result_type(params[key], grads[key]), "The updates' dtype")


@_check
def half_precision_values(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """Its results are those for the same numbers in float32, rounded once."""
    for params, grads, updates, state in _half_steps(tx, variant):
        params, grads = tree.cast((params, grads), np.float32)
        expected = tx.update(grads, tx.init(params), params)
        assert_close(state, expected[1], 1e-6)
        assert_close(updates, tree.cast_like(expected[0], updates), 1e-6)


@_check
def scan_and_vmap(tx: _Tx) -> None:
    """Under `scan` and `vmap`, with an unused extra argument, it gives what a loop gives."""

    def step(carry: tuple[Params, OptState], grads: Updates) -> tuple[Any, None]:
        updates, state = tx.update(grads, carry[1], carry[0], unused=1.0)  # type: ignore[call-arg]
        return (apply_updates(carry[0], updates), state), None

    def run(params: Params) -> Params:
        return jax.lax.scan(step, (params, tx.init(params)), _stack(_gradients()))[0][0]

    starts = [random_tree(7), random_tree(8)]
    expected = [train(tx, start, _gradients())[0] for start in starts]
    assert_close(jax.jit(jax.vmap(run))(_stack(starts)), _stack(expected))


@_check
def shard_map(tx: _Tx) -> None:
    """Each shard of a `shard_map` is its own problem."""

    def two_steps(params: Params) -> Params:
        return train(tx, params, [params, params])[0]

    mesh, rows = _mesh(AxisType.Auto), PartitionSpec(("x", "y"))
    params = {"b": normal(mesh.size * 3), "w": normal((mesh.size * 4, 3), seed=1)}
    mapped = jax.jit(jax.shard_map(two_steps, mesh=mesh, in_specs=rows, out_specs=rows))
    ours, last = (
        {"b": x["b"][-3:], "w": x["w"][-4:]} for x in (jax.device_get(mapped(params)), params)
    )
    assert_close(ours, two_steps(jax.device_put(last)))


def _mesh(axis_type: AxisType) -> Any:
    side = 2 if jax.device_count() >= 4 else 1
    return jax.make_mesh((side, side), ("x", "y"), (axis_type,) * 2)


def _on_mesh(tx: _Tx, axis_type: AxisType) -> None:
    mesh = _mesh(axis_type)
    params = {"u": normal(6), "v": normal((8, 6), seed=1), "w": normal((8, 6))}
    specs = {"u": PartitionSpec(), "v": PartitionSpec(("x", "y")), "w": PartitionSpec("x", "y")}
    sharded = {key: jax.device_put(x, NamedSharding(mesh, specs[key])) for key, x in params.items()}
    with jax.set_mesh(mesh):
        first = tx.init(sharded)
        moved, state, _ = train(tx, sharded, [sharded] * 2)
    for key, param in sharded.items():
        for leaf in _floats([moved, first, state], key):
            fits = leaf.shape != param.shape or leaf.sharding.is_equivalent_to(
                param.sharding, leaf.ndim
            )
            assert fits, f"An array for {key!r} has {leaf.sharding}, not {param.sharding}."
    assert_close(moved, train(tx, params, [params] * 2)[0])


@_check
def auto_mesh(tx: _Tx) -> None:
    """With replicated, fully sharded and 2-D layouts, state and updates are laid out likewise."""
    _on_mesh(tx, AxisType.Auto)


@_check
def explicit_mesh(tx: _Tx) -> None:
    """As `auto_mesh`, where shardings are part of the types."""
    _on_mesh(tx, AxisType.Explicit)


def _outcome(tx: _Tx, grads: Updates) -> jax.Array:
    """A number that depends on two steps."""
    params, weights = (random_tree(seed, grads["b"].dtype) for seed in (0, 2))
    moved = train(tx, params, [grads, jax.tree.map(jnp.multiply, grads, weights)])[0]
    return tree.vdot(moved, weights)


@_check
def accelerators(tx: _Tx) -> None:
    """With its gradient, it lowers for GPUs and TPUs."""
    assert_lowers_for_accelerators(
        jax.value_and_grad(functools.partial(_outcome, tx)), random_tree()
    )


@_check
def meta_gradient(tx: _Tx) -> None:
    """The derivative with respect to the gradient agrees with finite differences."""
    with jax.enable_x64():
        direction, grads = random_tree(0, np.float64), random_tree(1, np.float64)
        value_and_slope = jax.jit(jax.value_and_grad(functools.partial(_outcome, tx)))
        up, down = (value_and_slope(tree.add_scale(grads, h, direction))[0] for h in (1e-6, -1e-6))
        slope = tree.vdot(value_and_slope(grads)[1], direction)
        np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-5, atol=1e-7)
        chex.assert_tree_all_finite(value_and_slope(tree.zeros_like(grads)))


@_check
def meta_gradient_at_zero(tx: _Tx) -> None:
    """That derivative is finite in float32, at a zero gradient too."""
    slope = jax.jit(jax.grad(functools.partial(_outcome, tx)))
    chex.assert_tree_all_finite([slope(tree.zeros_like(random_tree())), slope(random_tree(1))])


@_check
def donation(tx: _Tx) -> None:
    """Parameters and state can be donated, and a second step does not retrace."""
    traces: list[None] = []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: OptState, grads: Updates) -> tuple[Params, OptState]:
        traces.append(None)
        updates, state = tx.update(grads, state, params)
        return apply_updates(params, updates), state

    expected = train(tx, random_tree(), _gradients())[0]
    for _ in range(2):  # A donated state must not take anything from the next `init`.
        params = random_tree()
        state = tx.init(params)
        for grads in _gradients():
            params, state = step(params, state, grads)
        assert_close(params, expected)
    assert_same(len(traces), 1, "The number of traces")


@_check
def extreme_gradients(tx: _Tx) -> None:
    """Zero, tiny and huge gradients give finite results, and so do those that follow."""
    for update in (tx.update, jax.jit(tx.update)):
        for size in (0.0, 1e-25, 1e20, 1e36):
            grads = [tree.full_like(random_tree(), size)] * 3 + _gradients()
            chex.assert_tree_all_finite(train(tx, random_tree(), grads, update))


@_check
def large_leaves(tx: _Tx, variant: _Variant = jax.jit) -> None:
    """Leaves large enough to be quantized, and for the routes of large arrays, work too."""

    def large(seed: int, size: float = 1.0) -> Tree:
        # Both dtypes hold these numbers exactly.
        values = (size * normal((130, 140), seed=seed)).astype(jnp.bfloat16)
        return {"w": jnp.asarray(values), "v": jnp.asarray(values[:, :130].T, np.float32)}

    update, params = variant(tx.update), large(0)
    gradients = [large(seed, size) for seed, size in enumerate([1, 1, 0, 1e-25, 1e30, 1], start=1)]
    moved, state, history = train(tx, params, gradients, update)
    chex.assert_tree_all_finite((moved, state))
    assert_same(types((moved, state)), types((params, tx.init(params))), "The types")
    for ours, given in zip(history[:2], train(tx, params, gradients[:2])[2], strict=True):
        error = tree.norm(tree.sub(*tree.cast((ours, given), np.float32)))
        assert error <= 0.02 * tree.norm(given), f"The update is off by {error} in norm."


@_check
def any_chain(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """Members that change nothing do not, even where rounding between them would leave zeros."""
    untouched = stateless(lambda updates, params: updates)
    foreign = GradientTransformation(
        lambda params: (), lambda updates, state, params=None: (updates, state)
    )
    shrink, grow = scale(2.0**-30), scale(2.0**30)
    longer = chain(shrink, untouched, foreign, grow, tx, snapshot("size", tree.size))
    params, grads = random_tree(0, jnp.float16), _gradients(jnp.float16)
    updates = train(longer, params, grads, variant(longer.update))[2]
    assert_same(types(updates), types(grads), "The updates' types")
    assert_close(updates, train(tx, params, grads)[2], 2e-3)


@_check
def pickling(tx: _Tx) -> None:
    """A copy by cloudpickle or `deepcopy` goes on from a pickled state, with the same step."""
    params, state, _ = train(tx, random_tree(), _gradients())
    expected = tx.update(params, state, params)
    for twin in (pickle.loads(cloudpickle.dumps(tx)), copy.deepcopy(tx)):
        assert_same(types(twin.init(params)), types(state), "The state's types")
        assert_close(twin.update(params, pickle.loads(cloudpickle.dumps(state)), params), expected)


@_check
def coming_to_rest(tx: _Tx) -> None:
    """Ten thousand steps after the last gradient, only weight decay moves the parameters."""

    def step(carry: tuple[Params, OptState], size: Any) -> tuple[Any, tuple]:
        updates, state = tx.update(tree.scale(size, random_tree(1)), carry[1], carry[0])
        outwards = jax.tree.map(lambda u, p: jnp.where(u * p < 0, 0, u), updates, carry[0])
        sizes = tree.norm(updates, 1), tree.norm(outwards, 1)
        return (apply_updates(carry[0], updates), state), sizes

    params = random_tree()
    gradient_sizes = np.float32(0.01) * (np.arange(10_000) < 3)
    steps, outwards = jax.lax.scan(step, (params, tx.init(params)), gradient_sizes)[1]
    assert outwards[-4:].max() <= 1e-3 * steps.max(), f"The last steps are {outwards[-4:]}."


@_check
def odd_leaves(tx: _Tx) -> None:
    """Integers and leaves without a gradient stay as they are, and affect no others."""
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
    assert_same(types(state), types(tx.init(ordinary | odd)), "The state's types")
    # Flax adds the updates itself, and cannot add `float0`.
    assert_same(odd["int"] + history[-1]["int"], odd["int"], "An integer with its update")


@_check
def empty_trees(tx: _Tx) -> None:
    """A tree may have no leaves."""
    empty: Tree
    for empty in ({}, (), None):
        updates, state = tx.update(empty, tx.init(empty), empty)
        assert_same((updates, types(state)), (empty, types(tx.init(empty))), "Updates and state")


@_check
def numpy_arrays(tx: _Tx) -> None:
    """NumPy's arrays give the same result as JAX's."""
    params, grads = jax.tree.map(precise, (random_tree(), _gradients()))
    assert_close(train(tx, params, grads)[0], train(tx, random_tree(), _gradients())[0], 0)


def _turned(values: Tree) -> Tree:
    return jax.tree.map(lambda x: np.complex64(np.exp(0.7j)) * np.asarray(x), values)


@_check
def complex_leaves(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """Complex parameters and their state keep their types."""
    params = _turned(random_tree())
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        moved, state, _ = train(tx, params, _turned(_gradients()), variant(tx.update))
    assert_same(types((moved, state)), types((params, tx.init(params))), "The types")
    chex.assert_tree_all_finite(moved)


@_check
def complex_phase(tx: _Tx, variant: _Variant = _as_it_is) -> None:
    """Turning every input by a phase turns the result by it."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        moved = train(tx, _turned(random_tree()), _turned(_gradients()), variant(tx.update))[0]
    assert_close(moved, _turned(train(tx, random_tree(), _gradients())[0]))


@_check
def mismatched_trees(tx: _Tx) -> None:
    """Arguments that do not fit get a ValueError that names the place or the remedy."""
    params = random_tree()
    state = tx.init(params)
    for arguments, message in [
        (({"w": params["w"]}, state, params), "only params has 'b'"),
        ((params | {"b": jnp.ones(1)}, state, params), r"'b' has shape \(1,\)"),
        ((params, params, state), "in that order"),
    ]:
        with np.testing.assert_raises_regex(ValueError, message):
            tx.update(*arguments)
