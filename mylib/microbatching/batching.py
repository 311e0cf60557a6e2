"""Running a function on a batch one part at a time, to save memory.

With `n` microbatches, the `i`th takes the examples `i`, `i + n`, `i + 2 * n` and so on. Each then
draws evenly on all the devices that hold the batch.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index

from mylib._core import checks, paths
from mylib._core.types import Tree
from mylib.microbatching.accumulators import AccumulationType, accumulate, aggregate


class Aux(NamedTuple):
    """What `micro_grad` reports for each example."""

    values: jax.Array
    metrics: Tree
    aux: Tree


def _split(x: Any, microbatch_size: int, axis: int) -> jax.Array:
    """The batch axis as two: the place within a microbatch, and then the microbatch."""
    x = jnp.asarray(x)
    count, left_over = divmod(x.shape[axis], microbatch_size)
    if left_over:
        raise ValueError(
            f"The batch size {x.shape[axis]} must be divisible by microbatch_size="
            f"{microbatch_size}. Pad the batch, or choose a divisor."
        )
    return x.reshape(*x.shape[:axis], microbatch_size, count, *x.shape[axis + 1 :])


def _take(table: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    if table.shape[axis] == 0:  # An empty batch still needs the shapes of a result.
        return jnp.zeros(table.shape[:axis] + table.shape[axis + 1 :], table.dtype)
    return jax.lax.dynamic_index_in_dim(table, index, axis, keepdims=False)


def reshape_batch_axis(tree: Tree, microbatch_size: int, axis: int = 0) -> Tree:
    """The tree with each array's batch axis as two, of sizes `(microbatches, microbatch_size)`.

    >>> mylib.microbatching.reshape_batch_axis(jnp.arange(6), 2).tolist()
    [[0, 3], [1, 4], [2, 5]]
    """
    checks.positive_integer(microbatch_size=microbatch_size)

    def reshape(x: Any) -> jax.Array:
        at = normalize_axis_index(axis, jnp.ndim(x))
        return _split(x, microbatch_size, at).swapaxes(at, at + 1)

    return jax.tree.map(reshape, tree)


def microbatch(
    fun: Callable[..., Tree],
    argnums: int | Sequence[int],
    microbatch_size: int | None,
    accumulator: Tree = AccumulationType.SUM,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    num_real_microbatches: int | jax.Array | None = None,
) -> Callable[..., Tree]:
    """A function that calls `fun` on one microbatch after another, and combines the results.

    Args:
      fun: A function of a batch.
      argnums: The positions of the arguments that have a batch axis.
      microbatch_size: A divisor of the batch size. None returns `fun` itself.
      accumulator: An `AccumulationType` or an `Accumulator`, or a tree of them like the outer
        levels of the result.
      argnames: The names of further arguments that have a batch axis.
      in_axes: The batch axis, or one for each of `argnums` and then of `argnames`.
      num_real_microbatches: Stop after this many, which may be traced. Means are over those, and
        `CONCAT` leaves zeros for the others.

    >>> mylib.microbatch(jnp.sum, argnums=0, microbatch_size=2)(jnp.arange(6.0))
    Array(15., dtype=float32)
    """
    if microbatch_size is None:
        return fun
    checks.positive_integer(microbatch_size=microbatch_size)
    if num_real_microbatches is not None:
        checks.non_negative(num_real_microbatches=num_real_microbatches)
    batched = (*_several(argnums), *_several(argnames))
    axes = (in_axes,) * len(batched) if isinstance(in_axes, int) else tuple(in_axes)
    if len(axes) != len(batched):
        raise ValueError(f"in_axes must have an axis for each of {batched}, but it is {in_axes}.")

    @functools.wraps(fun)
    @jax.named_scope(f"microbatch_size_{microbatch_size}")
    def in_parts(*args: Any, **kwargs: Any) -> Tree:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        places = [_place(fun, name, len(args), given) for name in batched]
        leaves, structure = jax.tree.flatten([given[place] for place in places])
        leaf_axes = jax.tree.leaves(jax.tree.broadcast(list(axes), [given[p] for p in places]))
        pairs = [
            (x, normalize_axis_index(axis, jnp.ndim(x), "in_axes"))
            for x, axis in zip(leaves, leaf_axes, strict=True)
        ]
        sizes = {jnp.shape(x)[axis] for x, axis in pairs}
        if len(sizes) != 1:
            raise ValueError(f"The batch axes must have one size, but they have {sorted(sizes)}.")
        tables = [(_split(x, microbatch_size, axis), axis + 1) for x, axis in pairs]

        def result_of(i: jax.Array) -> Tree:
            parts = (_take(x, i, axis) for x, axis in tables)
            now = given | dict(zip(places, jax.tree.unflatten(structure, parts), strict=True))
            return fun(*(now[n] for n in range(len(args))), **{name: now[name] for name in kwargs})

        count = sizes.pop() // microbatch_size
        real: Any = count if num_real_microbatches is None else num_real_microbatches
        real = jnp.minimum(real, count) if isinstance(real, jax.Array) else min(real, count)
        with jax.named_scope(f"{count}_microbatches"):
            return accumulate(accumulator, result_of, count, real)

    return in_parts


def micro_vmap(
    fun: Callable[..., Tree],
    in_axes: Tree = 0,
    out_axes: int = 0,
    *,
    microbatch_size: int | None = None,
    vmap_fn: Callable[..., Callable[..., Tree]] = jax.vmap,
    accumulator: Tree = AccumulationType.CONCAT,
    num_real_microbatches: int | jax.Array | None = None,
) -> Callable[..., Tree]:
    """As `jax.vmap`, over one microbatch at a time. The accumulator also combines the examples.

    `out_axes` is where `CONCAT` puts the batch axis, and `vmap_fn(f, in_axes, 0)` maps over one
    microbatch. The other arguments are as in `microbatch`.
    """

    def place_axis(kind: Any, part: Tree) -> Tree:
        if kind is not AccumulationType.CONCAT or out_axes == 0:
            return part
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, out_axes), part)

    @functools.wraps(fun)
    @jax.named_scope(f"micro_vmap_size_{microbatch_size}")
    def mapped(*args: Any, **kwargs: Any) -> Tree:
        outer = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        if isinstance(outer, tuple) and len(outer) > len(args):
            args, kwargs = _by_position(fun, args, kwargs)
        leaves, structure = paths.flatten((args, kwargs))
        every_axis = jax.tree.broadcast((outer, 0), (args, kwargs), is_leaf=paths.is_none)
        axes = {
            i: axis
            for i, axis in enumerate(paths.flatten(every_axis)[0])
            if axis is not None and leaves[i] is not None
        }

        def on_example(*values: Any) -> Tree:
            now = dict(enumerate(leaves)) | dict(zip(axes, values, strict=True))
            args, kwargs = structure.unflatten(now.values())
            return fun(*args, **kwargs)

        @jax.named_scope("micro_vmap_step")
        def on_microbatch(*values: Any) -> Tree:
            return aggregate(accumulator, vmap_fn(on_example, tuple(axes.values()), 0)(*values))

        results = microbatch(
            on_microbatch,
            range(len(axes)),
            microbatch_size,
            accumulator,
            in_axes=tuple(axes.values()),
            num_real_microbatches=num_real_microbatches,
        )(*(leaves[i] for i in axes))
        return jax.tree.map(place_axis, accumulator, results)

    return mapped


def micro_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    microbatch_size: int | None = None,
    accumulator: Tree = AccumulationType.SUM,
    transform_fn: Callable[[Tree], Tree] = lambda grads: grads,
    metrics_fn: Callable[[Tree], Tree] = lambda grads: None,
    num_real_microbatches: int | jax.Array | None = None,
) -> Callable[..., tuple[Tree, Aux]]:
    """A function that combines the gradients of single examples, and returns them with an `Aux`.

    Args:
      fun: A loss, as for `jax.grad`.
      has_aux: As for `jax.grad`.
      argnums: As for `jax.grad`.
      batch_argnums: The positions of the arguments whose first axis is the batch.
      keep_batch_dim: Whether `fun` gets each example as a batch of one.
      microbatch_size: How many gradients to hold at once. None means all.
      accumulator: How to combine the gradients; see `microbatch`.
      transform_fn: Applied to each example's gradient first, as clipping is in DP-SGD.
      metrics_fn: Maps each example's gradient, before `transform_fn`, to `Aux.metrics`.
      num_real_microbatches: See `microbatch`.
    """
    value_and_grad = jax.value_and_grad(fun, argnums, has_aux)

    @jax.named_scope(f"micro_grad_size_{microbatch_size}")
    def gradients(*args: Any, **kwargs: Any) -> tuple[Tree, Aux]:
        args, kwargs = _by_position(fun, args, kwargs)
        given: dict[Any, Any] = dict(enumerate(args))
        places = [_place(fun, n, len(args), given) for n in _several(batch_argnums)]

        @jax.named_scope("micro_grad_step")
        def on_example(*example: Tree) -> tuple[Tree, Aux]:
            if keep_batch_dim:
                example = jax.tree.map(lambda x: x[None], example)
            now = given | dict(zip(places, example, strict=True))
            output, grads = value_and_grad(*now.values(), **kwargs)
            value, aux = output if has_aux else (output, None)
            return transform_fn(grads), Aux(value, metrics_fn(grads), aux)

        return micro_vmap(
            on_example,
            microbatch_size=microbatch_size,
            accumulator=(accumulator, AccumulationType.CONCAT),
            num_real_microbatches=num_real_microbatches,
        )(*(given[place] for place in places))

    return gradients


def _several(value: Any) -> tuple:
    return (value,) if isinstance(value, int | str) else tuple(value)


def _by_position(fun: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """The same call, with as many of its arguments as possible passed by position."""
    if not kwargs:
        return args, kwargs
    bound = inspect.signature(fun).bind(*args, **kwargs)
    return bound.args, bound.kwargs


def _place(fun: Callable[..., Any], name: int | str, positional: int, given: dict) -> int | str:
    """Where a call put an argument, which it may pass by position or by name."""
    if isinstance(name, int) and name < 0:
        name += positional
    if name in given:
        return name
    for aliases in enumerate(inspect.signature(fun).parameters):
        for alias in aliases:
            if name in aliases and alias in given:
                return alias
    raise ValueError(f"The argument {name!r} should have a batch axis, but the call lacks it.")
