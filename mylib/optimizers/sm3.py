"""SM3, which is AdaGrad with an accumulator for each slice. Anil et al., 2019, arXiv:1901.11150."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, add_square, ema, root, saturated
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import average, derived, leafwise, unless_zero, zeros
from mylib.linalg import sum_as
from mylib.transforms import chain, scale_by_learning_rate


class ScaleBySM3State(NamedTuple):
    """For each leaf, a list with a vector of squares for each axis, and the momentum."""

    mu: Updates
    nu: Updates


def _slices(x: jax.Array) -> list[tuple[int, ...]]:
    """For each axis, the shape that keeps only that axis. A scalar counts as a vector."""
    shape = x.shape or (1,)
    return [tuple(n if i == axis else 1 for i, n in enumerate(shape)) for axis in range(len(shape))]


def _accumulators(param: jax.Array) -> list[jax.Array]:
    x = jnp.atleast_1d(param.real)
    return [jnp.zeros_like(sum_as(x, shape).ravel()) for shape in _slices(x)]


def _scale_by_sm3(
    grad: jax.Array,
    state: ScaleBySM3State,
    param: None,
    *,
    b1: Decay,
    weight: jax.Array | None,
    eps: jax.Array,
) -> tuple[jax.Array, dict]:
    if grad.size == 0:
        return grad, dict(mu=state.mu, nu=state.nu)
    bounds = [mu.reshape(shape) for mu, shape in zip(state.mu, _slices(grad), strict=True)]
    grad = saturated(grad)
    fresh = jnp.atleast_1d(grad)
    if weight is not None:
        bounds = [bound - weight * bound for bound in bounds]
        fresh *= jnp.sqrt(jnp.where(weight == 0, 1, weight))
    total = add_square(functools.reduce(jnp.minimum, bounds), fresh)
    nu = ema(state.nu, grad / root(total, eps).reshape(grad.shape), b1)
    others = [tuple(i for i in range(total.ndim) if i != axis) for axis in range(total.ndim)]
    return nu, dict(mu=[total.max(axes) for axes in others], nu=nu)


def scale_by_sm3(
    b1: Scalar = 0.9, b2: Scalar = 1.0, eps: Scalar = 1e-8
) -> GradientTransformationExtraArgs:
    """The paper's SM3-II, with momentum. For a matrix::

        total[i, j] = min(row[i], column[j]) + |g[i, j]|**2
        row[i], column[j] = max(total[i, :]), max(total[:, j])
        nu = b1 * nu + (1 - b1) * g / sqrt(total + eps)

    It emits `nu`. With `b2` below 1, the first sum becomes an average that decays by `b2`.
    """
    checks.fraction(b1=b1, b2=b2)
    checks.non_negative(eps=eps)
    slots = dict(mu=derived(_accumulators), nu=zeros())
    return leafwise(
        _scale_by_sm3, ScaleBySM3State, slots, b1=average(b1), weight=unless_zero(1 - b2), eps=eps
    )


def sm3(
    learning_rate: ScalarOrSchedule, momentum: Scalar = 0.9, eps: Scalar = 1e-8
) -> GradientTransformationExtraArgs:
    """SM3: `scale_by_sm3`, then the learning rate."""
    checks.fraction(momentum=momentum)
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
