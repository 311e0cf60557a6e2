"""L-BFGS-B: L-BFGS inside a box."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes
from mylib._core.arrays import nonzero, reciprocal
from mylib._core.norms import norm
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Tree,
    Updates,
)
from mylib._engine import treewise
from mylib._engine.wrappers import wrapper
from mylib.optimizers.lbfgs import ScaleByLBFGSState, memory_slots, ring_order, with_new_pair
from mylib.optimizers.linesearch._line import USAGE, real_scalar
from mylib.optimizers.linesearch._moving import Leaves, Moving, moved, with_extra
from mylib.optimizers.solvers import _bounds
from mylib.optimizers.solvers._box_model import model_step, room
from mylib.optimizers.solvers._constraints import map_by_name
from mylib.optimizers.solvers._vectors import (
    dot,
    first_step_size,
    from_vector,
    real_size,
    to_vector,
)
from mylib.optimizers.solvers.bfgs import WOLFE_SEARCH


class LBFGSBState(NamedTuple):
    """The bounds in the shapes of the parameters, the pairs of L-BFGS, and the search's state."""

    lower: Params
    upper: Params
    memory: ScaleByLBFGSState
    linesearch: OptState

    def feasible(self, params: Params) -> Params:
        """The nearest parameters in the box."""
        return map_by_name(_bounds.clipped, params, self.lower, self.upper)

    def free_gradient(self, grads: Updates, params: Params) -> Updates:
        """The gradient, with 0 wherever it presses a parameter against a bound."""
        return map_by_name(_unless_blocked, grads, params, self.lower, self.upper)


def _unless_blocked(g: jax.Array, x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    return jnp.where(((g > 0) & (x <= lower)) | ((g < 0) & (x >= upper)), 0, g)


def _lbfgsb_direction(
    grads: Leaves, state: ScaleByLBFGSState, params: Leaves, lower: Leaves, upper: Leaves
) -> tuple[Leaves, dict]:
    state, gamma = with_new_pair(grads, state, params)
    x, g, low, high = map(to_vector, (params, grads, lower, upper))
    order = ring_order(state)
    is_used = state.weights_memory[order, None] > 0
    s, y = (
        jnp.where(is_used, to_vector(ring, 1)[order], 0)
        for ring in (state.diff_params_memory, state.diff_updates_memory)
    )
    free = _unless_blocked(g, x, low, high)
    gamma = jnp.where(gamma > 0, gamma, first_step_size(x, free)).astype(x.dtype)
    # A pair means the same at any length, and a step scales with the gradient and the box. So all
    # are made about 1, and no product leaves the range of float32.
    per_s = reciprocal(jax.lax.stop_gradient(jnp.max(jnp.abs(s), 1, keepdims=True)))
    unit = nonzero(jax.lax.stop_gradient(gamma * norm([free])))
    g, below, above = gamma * g / unit, (low - x) / unit, (high - x) / unit
    step = model_step(g, below, above, s * per_s, gamma * y * per_s)

    # Rounding can spoil the model. Then it is dropped, for a step down the gradient.
    slope = dot(g, step)
    is_sound = (slope < 0) & jnp.isfinite(slope)
    step = jnp.where(is_sound, step, jnp.clip(-g, below, above))
    step = jnp.where(step <= below, low - x, jnp.where(step >= above, high - x, step * unit))
    state = state._replace(weights_memory=jnp.where(is_sound, state.weights_memory, 0))
    return from_vector(step, grads), state._asdict()


def _lbfgsb(
    grads: Updates,
    state: LBFGSBState,
    params: Params,
    extra: dict[str, Any],
    *,
    lower: Tree,
    upper: Tree,
    direction: Callable[..., Any],
    search: Callable[..., Any],
) -> tuple[Updates, LBFGSBState]:
    moving = Moving("lbfgsb", grads)
    if not real_size(moving.take(grads, "updates")):
        return grads, state
    value, grad, value_fn = map(extra.get, ("value", "grad", "value_fn"))
    moving.require(USAGE, params=params, value=value, grad=grad, value_fn=value_fn)
    given = moving.take(params, "params")
    box = _bounds.box(lower, upper, moving.put(given, jax.tree.map(lambda _: None, grads)))
    low, high = (moving.take(bound, "the bounds") for bound in box)
    origin = list(map(_bounds.clipped, given, low, high))
    start = moving.put(origin, params)

    # From outside the box, where the value and gradient mean nothing, the step is only to enter it.
    is_inside = jnp.all(to_vector(origin) == to_vector(given))
    value = real_scalar("value", value, jnp.result_type(state.memory.weights_memory))
    value = jnp.where(is_inside, value, jnp.finfo(value.dtype).max)
    grads, grad = (
        moving.put([jnp.where(is_inside, g, 0) for g in moving.take(tree, "grad")], tree)
        for tree in (grads, grad)
    )
    steps, memory = direction(grads, state.memory, start, lower=box[0], upper=box[1])
    memory = memory._replace(count=jnp.where(is_inside, memory.count, 0))

    function = with_extra(extra["value_fn"], extra)

    def inside(point: Leaves) -> Leaves:
        return list(map(_just_inside, point, low, high))

    def objective(point: Params) -> Any:
        return function(moving.put(inside(moving.take(point, "params")), point))

    x, step = to_vector(origin), to_vector(moving.take(steps, "updates"))
    limit = jnp.maximum(room(step, to_vector(low) - x, to_vector(high) - x), 1)
    ours = dict(value=value, grad=grad, value_fn=objective, max_step_size=limit)
    steps, linesearch = search(steps, state.linesearch, start, **extra | ours)
    target = inside(moved(origin, moving.take(steps, "updates")))
    updates = list(map(_bounds.update_towards, target, given, low, high))
    bounds = moving.store(low, state.lower), moving.store(high, state.upper)
    return moving.store(updates, grads), LBFGSBState(*bounds, memory, linesearch)


def _just_inside(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """Clips a point that rounding took outside. The gradient there is still the objective's."""
    fixed = jax.lax.stop_gradient(x)
    return jax.lax.stop_gradient(_bounds.clipped(x, lower, upper)) + (x - fixed)


def _first_bound(side: int, lower: Tree, upper: Tree, params: Params) -> Params:
    return _bounds.box(lower, upper, params)[side]


def lbfgsb(
    lower: Tree = None,
    upper: Tree = None,
    *,
    memory_size: int = 10,
    linesearch: GradientTransformation = WOLFE_SEARCH,
) -> GradientTransformationExtraArgs:
    """L-BFGS-B, for smooth objectives without noise whose real parameters have bounds.

    Each step follows the gradient along the faces of the box to the first minimum of the L-BFGS
    model, takes the model's Newton step in the parameters that are then off their bounds, and
    searches towards the result. No iterate and no trial point leaves the box. From a start outside
    it, the first update only moves to the nearest point inside. `update` takes `value`, `grad` and
    `value_fn`, as that of `lbfgs` does. Byrd, Lu, Nocedal and Zhu, 1995, "A limited memory
    algorithm for bound constrained optimization".

    Args:
      lower: A number, an array that broadcasts to each parameter, or a tree of those in the
        structure of the parameters or of their outer levels. None or `-inf` is no bound.
      upper: Likewise, with None or `inf` for no bound. Equal bounds hold a parameter fixed.
      memory_size: How many pairs to keep, of a change in the parameters and in the gradient.
      linesearch: Chooses the step, by default with `scale_by_zoom_linesearch`.

    Returns:
      The optimizer.

    >>> def loss(p):
    ...     return (p["rate"] + 1) ** 2 + jnp.sum((p["shares"] - jnp.array([0.5, 3.0])) ** 2)
    >>> tx = mylib.lbfgsb(0.0, {"rate": None, "shares": 1.0})
    >>> best = mylib.minimize(loss, {"rate": 2.0, "shares": jnp.zeros(2)}, tx).params
    >>> float(best["rate"]), best["shares"].round(4).tolist()
    (0.0, [0.5, 1.0])
    """
    checks.transformation("linesearch", linesearch)
    if dtypes.is_array(lower) and dtypes.is_array(upper) and not jnp.ndim(lower) * jnp.ndim(upper):
        _bounds.require_box(lower, upper)
    direction = treewise(
        _lbfgsb_direction,
        ScaleByLBFGSState,
        memory_slots(memory_size),
        needs_params=True,
        extra_trees=("lower", "upper"),
    )
    bounds = (functools.partial(_first_bound, side, lower, upper) for side in (0, 1))
    state = LBFGSBState._make((*bounds, direction, linesearch))
    return wrapper(_lbfgsb, state, lower=lower, upper=upper, direction=direction, search=linesearch)
