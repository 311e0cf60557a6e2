"""SGD whose step size is the distance travelled over the size of the gradients so far.

DoG: Ivgi et al., 2023, arXiv:2302.12022. DoWG: Khaled et al., 2023, arXiv:2305.16284.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes
from mylib._core.moments import add_square, root, saturation
from mylib._core.norms import Term, norm, scaled_norms
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Params,
    Scalar,
    ScalarOrSchedule,
)
from mylib._engine import copy_of_params, each, shared, treewise
from mylib.transforms import add_decayed_weights, chain, identity, scale_by_learning_rate
from mylib.transforms.clipping import rescale

_FIRST_STEPS = ("distance", "learning_rate", "heuristic")


class DoGState(NamedTuple):
    """Whether no step was taken yet, the start, the greatest distance from it, and `sum(|g|²)`."""

    is_init_step: jax.Array
    init_params: Params
    max_dist: jax.Array
    sum_sq_norm_grads: jax.Array


class DoWGState(NamedTuple):
    """The start, the weighted sum of squared gradient norms, and the greatest squared distance."""

    init_params: Params
    weighted_sq_norm_grads: jax.Array
    estim_sq_dist: jax.Array


def _norms(grads: list[jax.Array], state: Any, params: list[jax.Array], **hyper: Any) -> list:
    """The norm of the gradients, and the distance of the parameters from their start."""
    ways = [Term(x, origin=start) for x, start in zip(params, state.init_params, strict=True)]
    # Both will be squared, so a norm whose square underflows needs no second pass.
    return [x.value for x in scaled_norms([list(map(Term, grads)), ways], negligible=1.0)]


def _dog(
    grads: list[jax.Array],
    state: DoGState,
    params: list[jax.Array],
    norms: list[jax.Array],
    *,
    first_rate: jax.Array | None,
    eps: jax.Array,
) -> tuple[list[jax.Array], dict]:
    size, distance = (x.astype(state.max_dist.dtype) for x in norms)
    reach = jnp.maximum(state.max_dist, distance)
    squares = add_square(state.sum_sq_norm_grads, size * saturation(size))
    first, second = saturation(size) / root(squares, eps.astype(squares.dtype)), reach
    if first_rate is not None:
        # Until the parameters have moved, and not just once: that step may have had no gradient.
        first, second = jnp.where(reach == 0, 1, first), jnp.where(reach == 0, first_rate, second)
    fields = dict(is_init_step=False, max_dist=reach, sum_sq_norm_grads=squares)
    return each(rescale, grads, first=first, second=second), fields


def dog(
    learning_rate: ScalarOrSchedule = 1.0,
    init_step: tuple[Literal["distance", "learning_rate", "heuristic"], Scalar] = (
        "heuristic",
        1e-6,
    ),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule | None = None,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """DoG: steps by `-learning_rate * r * g / sqrt(sum(|g|**2) + eps)`.

    `r` is the greatest distance so far from the first parameters, `x0`, and the sum is over all
    steps and entries.

    Args:
      learning_rate: Best left at 1.
      init_step: How to begin. `("distance", a)` starts with `r = a`, `("heuristic", a)` with
        `r = a * (1 + |x0|)`, and `("learning_rate", a)` with plain SGD at the rate `a`.
      eps: Added inside the root.
      weight_decay: This multiple of the parameters is added to the gradient.
      mask: True for the parameters to decay. None decays all.
    """
    if not (isinstance(init_step, tuple | list) and len(init_step) == 2) or (
        init_step[0] not in _FIRST_STEPS
    ):
        raise ValueError(
            f"init_step must be a pair of one of {_FIRST_STEPS} and a number, "
            f"but it is {init_step!r}."
        )
    kind, size = init_step
    checks.positive(**{"init_step[1]": size})
    checks.non_negative(eps=eps)

    def first_distance(params: Params) -> jax.Array:
        start = shared(0.0 if kind == "learning_rate" else size).create(params)
        if kind != "heuristic":
            return start
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(params) if dtypes.is_inexact(x)]
        return start * (1 + norm(leaves).astype(start.dtype))

    slots: dict[str, Any] = dict(is_init_step=shared(True, bool), init_params=copy_of_params())
    slots |= dict(max_dist=first_distance, sum_sq_norm_grads=shared(0.0))
    first_rate = size if kind == "learning_rate" else None
    tx = treewise(
        _dog, DoGState, slots, needs_params=True, measure=_norms, first_rate=first_rate, eps=eps
    )
    return _between_decay_and_rate(tx, learning_rate, weight_decay, mask)


def _dowg(
    grads: list[jax.Array],
    state: DoWGState,
    params: list[jax.Array],
    norms: list[jax.Array],
    *,
    eps: jax.Array,
) -> tuple[list[jax.Array], dict]:
    size, distance = (x.astype(state.estim_sq_dist.dtype) for x in norms)
    squared_reach = jnp.maximum(state.estim_sq_dist, distance**2)
    size *= root(squared_reach)
    squares = add_square(state.weighted_sq_norm_grads, size * saturation(size))
    first = saturation(size) / (root(squares) + eps)
    updates = each(rescale, grads, first=first, second=squared_reach)
    return updates, dict(weighted_sq_norm_grads=squares, estim_sq_dist=squared_reach)


def dowg(
    learning_rate: ScalarOrSchedule = 1.0,
    init_estim_sq_dist: Scalar | None = None,
    eps: Scalar = 1e-4,
    weight_decay: ScalarOrSchedule | None = None,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """DoWG: steps by `-learning_rate * r**2 * g / (sqrt(sum(r**2 * |g|**2)) + eps)`.

    It is `dog` with more weight on the later gradients. `r**2` starts at `init_estim_sq_dist`,
    which defaults to `eps`.
    """
    start = eps if init_estim_sq_dist is None else init_estim_sq_dist
    checks.non_negative(eps=eps)
    checks.positive(**{"init_estim_sq_dist, which defaults to eps,": start})
    slots: dict[str, Any] = dict(
        init_params=copy_of_params(),
        weighted_sq_norm_grads=shared(0.0),
        estim_sq_dist=shared(start),
    )
    tx = treewise(_dowg, DoWGState, slots, needs_params=True, measure=_norms, eps=eps)
    return _between_decay_and_rate(tx, learning_rate, weight_decay, mask)


def _between_decay_and_rate(
    tx: GradientTransformationExtraArgs,
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule | None,
    mask: MaskOrFn | None,
) -> GradientTransformationExtraArgs:
    decay = identity() if weight_decay is None else add_decayed_weights(weight_decay, mask)
    return chain(decay, tx, scale_by_learning_rate(learning_rate))
