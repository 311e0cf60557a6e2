"""Declarations of state: what a field starts as, how a rule gets it, and how it is stored."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mylib._core import dtypes
from mylib._core.types import Params, Scalar, Tree

# Like the parameter; in its shape, but real; real, and a sum of squares; or any tree of arrays.
Form: TypeAlias = Literal["like", "real", "squares", "free"]
_STATIC = dict(static=True)


# Declarations are pytrees for hosts such as Optimistix, which compare optimizers by their leaves.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """A field of the state that holds something for each parameter."""

    start: Callable[[jax.Array], Tree]
    form: Form = dataclasses.field(metadata=_STATIC)

    def create(self, params: Params) -> Tree:
        tree = jax.tree.map(self._for_leaf, params)
        return unbox(tree, _cannot_hold_state) if self.form == "free" else tree

    def _for_leaf(self, param: Any) -> Tree:
        if dtypes.is_inexact(param):
            return self.start(param)
        return jnp.zeros_like(param) if dtypes.is_numeric(param) and self.form != "free" else None


def unbox(tree: Tree, where: Callable[[Any], bool] = lambda box: True) -> Tree:
    """The tree with the contents of NNX's variables in their place."""

    def is_box(node: Any) -> bool:
        return hasattr(type(node), "get_metadata") and hasattr(node, "get_value") and where(node)

    return jax.tree.map(lambda x: x.get_value() if is_box(x) else x, tree, is_leaf=is_box)


def _cannot_hold_state(box: Any) -> bool:
    """NNX would shard a variable's state like the parameter, whatever its shape."""
    annotations = {"out_sharding", "optimizer_sharding", "sharding_names"}
    return not (dtypes.is_array(box.get_value()) and annotations.isdisjoint(box.get_metadata()))


def filled(value: Scalar, dtype: DTypeLike | None = None, *, real: bool = False) -> Slot:
    """State like the parameter, from `value`, in `dtype` or else in float32 or better."""

    def start(param: jax.Array) -> jax.Array:
        stored = _stored_dtype(param, dtype, real)
        if isinstance(value, jax.Array):
            # `full_like` may hand back the very array that it was given.
            return jnp.zeros_like(param, stored) + value.astype(stored)
        return jnp.full_like(param, value, stored)

    return Slot(start, "real" if real else "like")


def zeros(dtype: DTypeLike | None = None) -> Slot:
    """State like the parameter, from zero, in `dtype` or else in float32 or better."""
    return filled(0.0, dtype)


def squares(initial: Scalar = 0.0) -> Slot:
    """A sum or average of squared moduli, from `initial`.

    A rule that has one gets gradients of at most 1.2e18 in float32, so that their squares fit.
    """
    return Slot(filled(initial, real=True).start, "squares")


def copy_of_params(dtype: DTypeLike | None = None) -> Slot:
    """State that starts as the parameter, in a buffer of its own."""
    return Slot(
        lambda p: jnp.array(_as_array(p), _stored_dtype(p, dtype, False), copy=True), "like"
    )


def derived(start: Callable[[jax.Array], Tree]) -> Slot:
    """State of any other shape: the arrays that `start` makes from the widened parameter."""
    return Slot(lambda param: start(dtypes.widen(_as_array(param))), "free")


def _as_array(param: Any) -> jax.Array:
    """`init` may be given only the shapes and dtypes, to make a target for a checkpoint."""
    return jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray(param)


def _stored_dtype(param: jax.Array, asked: DTypeLike | None, real: bool) -> np.dtype:
    natural = dtypes.wide(jnp.result_type(param))
    dtype = natural if asked is None else jax.dtypes.canonicalize_dtype(asked)
    if real:
        return dtypes.real(dtype)
    return dtypes.wide(dtype, np.complex64) if natural.kind == "c" else dtype


def load(value: Tree, grad_dtype: np.dtype, form: Form) -> Tree:
    """One leaf's slot in the precision to compute in."""
    if form == "free":
        precision = dtypes.real(grad_dtype)
        return jax.tree.map(
            lambda x: (
                dtypes.cast(x, dtypes.wide(x.dtype, precision)) if dtypes.is_inexact(x) else x
            ),
            value,
        )
    dtype = dtypes.wide(value.dtype, grad_dtype)
    if form == "like":
        return dtypes.cast(value, dtype)
    return dtypes.cast(value.real if jnp.iscomplexobj(value) else value, dtypes.real(dtype))


def store(new: Tree, old: Tree) -> Tree:
    """New values of a field, in the dtypes that it had."""
    return jax.tree.map(
        lambda x, like: dtypes.cast(jnp.asarray(x), jnp.result_type(like)), new, old
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedSlot:
    """A field that holds one array for the whole tree."""

    value: Any
    dtype: DTypeLike | None = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    counts_steps: bool = dataclasses.field(default=False, metadata=_STATIC)

    def create(self, params: Params) -> jax.Array:
        floats = {jnp.result_type(x) for x in jax.tree.leaves(params) if dtypes.is_inexact(x)}
        dtype = dtypes.real(dtypes.wide(*floats)) if self.dtype is None else self.dtype
        value = self.value if self.shape is None else jnp.full(self.shape, self.value, dtype)
        return jnp.array(value, dtype, copy=True)


def shared(
    value: Any, dtype: DTypeLike | None = None, shape: tuple[int, ...] | None = None
) -> SharedSlot:
    """One array for the whole tree, in `dtype` or else real and as precise as any parameter."""
    return SharedSlot(value, dtype, shape)


def counter() -> SharedSlot:
    """The number of steps, for a state that does not call it `count`."""
    return SharedSlot(0, jnp.int32, counts_steps=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeySlot:
    """A field that holds a PRNG key as raw data, which every checkpoint format can store."""

    seed: int | jax.Array  # A number, or a key's raw data. A key would start a backend at import.
    generator: Any = dataclasses.field(metadata=_STATIC)

    @property
    def key(self) -> jax.Array:
        make: Any = jax.random.wrap_key_data if np.ndim(self.seed) else jax.random.key
        return make(self.seed, impl=self.generator)

    def create(self, params: Params) -> jax.Array:
        return jnp.array(jax.random.key_data(self.key), copy=True)


def random_key(key: int | jax.Array) -> KeySlot:
    """State from `key`, a seed or a PRNG key. A rule finds a fresh key there at each step."""
    if _is_typed(key) and jnp.ndim(key) == 0:
        return KeySlot(jax.random.key_data(jnp.asarray(key)), jax.random.key_impl(jnp.asarray(key)))
    if dtypes.is_numeric(key) and not dtypes.is_inexact(key):
        is_raw = np.ndim(key) == 1 and jnp.result_type(key) == np.uint32
        if is_raw or np.ndim(key) == 0:
            return KeySlot(key, jax.config.jax_default_prng_impl)  # type: ignore[attr-defined]
    raise ValueError(f"key must be an integer or a single PRNG key, but it is {key!r}.")


def advance_key(stored: jax.Array, impl: Any) -> tuple[jax.Array, jax.Array]:
    """Returns what to store next, typed or raw as it was, and a key for this step."""
    if _is_typed(stored):
        kept, fresh = jax.random.split(stored)
        return kept, fresh
    kept, fresh = jax.random.split(jax.random.wrap_key_data(stored, impl=impl))
    return jax.random.key_data(kept), fresh


def advance_count(count: jax.Array) -> jax.Array:
    """Adds one, and stays at the largest value where it would wrap around."""
    if dtypes.is_half(count):
        raise ValueError(
            f"The state's step count is {count.dtype}, in which it would soon stop rising. Cast "
            "only the state's floating-point arrays, as mylib.tree.cast does."
        )
    limits = jnp.finfo if dtypes.is_inexact(count) else jnp.iinfo
    return jnp.minimum(count, limits(count.dtype).max - 1) + 1


def _is_typed(key: Any) -> bool:
    return isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
