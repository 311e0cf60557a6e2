"""Rectified Adam. Liu et al., 2019, arXiv:1908.03265."""

from typing import Any

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, debiased_root, ema, ema_of_square
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule
from mylib._engine import average, columns, each, squares, treewise, unless_zero, zeros
from mylib.optimizers.adam import ScaleByAdamState, debiased_mean
from mylib.transforms import chain, scale_by_learning_rate


def _shortfall(x: jax.Array) -> jax.Array:
    """`1 - x / expm1(x)`, by its series where that would cancel."""
    small, large = jnp.minimum(x, 0.25), jnp.maximum(x, 0.25)
    series = small / 2 - small**2 / 12 + small**4 / 720 - small**6 / 30240 + small**8 / 1209600
    return jnp.where(x < 0.25, series, 1 + large * jnp.exp(-large) / jnp.expm1(-large))


def _rectifier(weight: jax.Array, step: jax.Array, threshold: jax.Array) -> jax.Array:
    """The paper's `r`, or 0 while the second moment rests on too few gradients."""
    t = step.astype(weight.dtype)
    rate = -jnp.log1p(-jnp.minimum(weight, 1 - float(jnp.finfo(weight.dtype).epsneg)))
    limit = 2 / weight - 1
    # This is `limit - 2 * t * b**t / (1 - b**t)`, whose two terms agree in most of their digits.
    length = jnp.minimum(1 + 2 / rate * (_shortfall(t * rate) - _shortfall(rate)), t)
    is_ready = length > jnp.maximum(threshold, 4)
    length, limit = jnp.where(is_ready, length, 5), jnp.where(is_ready, limit, 5)
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return jnp.where(is_ready, jnp.sqrt(ratio), 0)


def _leaf(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    *,
    rectifier: jax.Array,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
    nesterov: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mu, nu = ema(mu, grad, b1), ema_of_square(nu, grad, b2)
    factor = jnp.where(rectifier > 0, rectifier / (debiased_root(nu, b2, eps_root) + eps), 1)
    return debiased_mean(mu, grad, b1, nesterov) * factor, mu, nu


def _scale_by_radam(
    grads: list[jax.Array],
    state: ScaleByAdamState,
    params: list[None],
    *,
    threshold: jax.Array,
    **hyper: Any,
) -> tuple[list[jax.Array], dict]:
    rectifier = _rectifier(hyper["b2"].weight, state.count, threshold)
    results = each(_leaf, grads, state.mu, state.nu, rectifier=rectifier, **hyper)
    updates, mu, nu = columns(results, 3)
    return updates, dict(mu=mu, nu=nu)


def scale_by_radam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """As `scale_by_adam`, damped while the second moment is uncertain. It needs no warm-up.

    At step `t`, that moment is worth a plain average of `n` gradients::

        limit = 2 / (1 - b2) - 1
        n = limit - 2 * t * b2**t / (1 - b2**t)
        r = sqrt((n - 4) * (n - 2) * limit / ((limit - 4) * (limit - 2) * n))

    Once `n` passes `threshold`, and 4 in any case, the update is `r` times Adam's. Until then it is
    the debiased average gradient.
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root, threshold=threshold)
    return treewise(
        _scale_by_radam,
        ScaleByAdamState,
        dict(mu=zeros(), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=unless_zero(eps_root),
        threshold=threshold,
        nesterov=bool(nesterov),
    )


def radam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """RAdam: `scale_by_radam`, then the learning rate."""
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )
