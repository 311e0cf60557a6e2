"""Distance over gradients, leaf by leaf (L-DoG). Ivgi et al., 2023, arXiv:2302.12022."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.compiler import computed_once, widened_apart
from mylib._core.moments import abs_square, add_square, root, saturation
from mylib._core.norms import norm
from mylib._core.rescue import with_rescue
from mylib._core.types import GradientTransformationExtraArgs, Params, Scalar, Updates
from mylib._engine import copy_of_params, derived, leafwise


class ScaleByDistanceOverGradientsState(NamedTuple):
    """Each leaf's furthest distance from its start, sum of squared gradient norms, and start."""

    max_dist: Updates
    grad_sum_of_squares: Updates
    init_params: Params


def _norms(
    grad: jax.Array, state: ScaleByDistanceOverGradientsState, param: jax.Array, **hyper: Any
) -> tuple[jax.Array, jax.Array]:
    """The gradient's, and that of the way from the start, which is not stored for a second pass."""

    def way() -> jax.Array:
        return widened_apart(param) - state.init_params

    total = jnp.sum(abs_square(way()))
    distance = with_rescue(jnp.isfinite(total), root(total), lambda: norm([way()]), param.size)
    return norm([grad]), distance


def _scale_by_distance_over_gradients(
    grad: jax.Array,
    state: ScaleByDistanceOverGradientsState,
    param: jax.Array,
    norms: tuple[jax.Array, jax.Array],
    *,
    eps: jax.Array,
    global_scale: jax.Array,
) -> tuple[jax.Array, dict]:
    distance = jnp.maximum(state.max_dist, norms[1])
    shrink = saturation(norms[0])
    total = add_square(state.grad_sum_of_squares, (norms[0] * shrink).reshape(1))
    update = grad * computed_once(shrink / root(total[0], eps)) * (global_scale * distance)
    return update, dict(max_dist=distance, grad_sum_of_squares=total)


def scale_by_distance_over_gradients(
    reps_rel: Scalar = 1e-6,
    eps: Scalar = 1e-8,
    param_dtype: DTypeLike | None = jnp.float32,
    global_scale: Scalar = 1.0,
) -> GradientTransformationExtraArgs:
    """Scales each leaf's gradient by `global_scale * distance / sqrt(total + eps)`.

    `distance` is the furthest that the leaf has been from its start, and `total` sums the squared
    norms of its gradients. This stands in for a learning rate, but has no minus sign.

    Args:
      reps_rel: The distance starts as `reps_rel * (1 + norm(param))`.
      eps: Keeps the divisor from zero.
      param_dtype: The dtype to store the start in. None means float32 or better.
      global_scale: A factor on every update.
    """
    checks.non_negative(reps_rel=reps_rel, eps=eps)
    checks.finite(global_scale=global_scale)
    checks.float_dtype(param_dtype=param_dtype)
    slots = dict(
        max_dist=derived(lambda p: (1 + norm([p])) * jnp.asarray(reps_rel, p.real.dtype)),
        grad_sum_of_squares=derived(lambda p: jnp.zeros_like(p.real.sum().reshape(1))),
        init_params=copy_of_params(param_dtype),
    )
    return leafwise(
        _scale_by_distance_over_gradients,
        ScaleByDistanceOverGradientsState,
        slots,
        needs_params=True,
        measure=_norms,
        eps=eps,
        global_scale=global_scale,
    )
