"""MoMo: Polyak's step size for a model of the loss with momentum.

Schaipp et al., 2023, arXiv:2305.07583.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks, norms
from mylib._core.moments import Decay, debiased_root, ema, ema_of_square
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import average, columns, each, shared, squares, treewise, zeros
from mylib._engine.rules import Rule
from mylib.contrib._parts import dot, ratio, seeded, total


class MomoState(NamedTuple):
    """Averages of the gradient, the loss and `<g, x>`; the lower bound; the number of steps."""

    exp_avg: Updates
    barf: jax.Array
    gamma: jax.Array
    lb: jax.Array
    count: jax.Array  # type: ignore[assignment]


class MomoAdamState(NamedTuple):
    """As `MomoState`, with the average squared gradient."""

    exp_avg: Updates
    exp_avg_sq: Updates
    barf: jax.Array
    gamma: jax.Array
    lb: jax.Array
    count: jax.Array  # type: ignore[assignment]


def _averaged(
    grad: jax.Array, mean: jax.Array, param: jax.Array, *, decay: Decay
) -> tuple[jax.Array, ...]:
    mean = ema(mean, grad, decay)
    return mean, dot(grad, param), dot(mean, param)


def _proximal(
    direction: jax.Array, param: jax.Array, *, step: jax.Array, shrink: jax.Array
) -> jax.Array:
    return -(step * direction + shrink * param)


def _descend(
    state: MomoState | MomoAdamState,
    params: list[jax.Array],
    directions: list[jax.Array],
    products: list[list[jax.Array]],
    slope: tuple[jax.Array, jax.Array],
    decay: Decay,
    *,
    value: jax.Array,
    learning_rate: jax.Array,
    lower_bound: jax.Array,
    weight_decay: jax.Array,
    adapt: bool,
) -> tuple[list[jax.Array], dict]:
    """Steps along `-directions` until the model of the loss meets the lower bound.

    `products` holds each leaf's `<g, x>` and `<mean, x>`. `slope` is `<mean, direction>`, as two
    factors, since their product may overflow. All the averages have the bias of `decay`.
    """
    barf, gamma = ema(state.barf, value, decay), ema(state.gamma, total(products[0]), decay)
    along, growth = total(products[1]), 1 + learning_rate * weight_decay
    height, bound = growth * (barf - gamma) + along, state.lb if adapt else lower_bound
    if adapt:
        ceiling = height * decay.debias / growth
        bound = jnp.where(ceiling < bound, jnp.maximum(ceiling / 2, lower_bound), bound)
    gap = ratio(jnp.maximum(height - growth * bound / decay.debias, 0), slope[0])
    most = learning_rate * decay.debias
    is_short = gap < most * slope[1]
    step = jnp.where(is_short, gap, most) / jnp.where(is_short, slope[1], 1)
    if adapt:
        halfway = barf - gamma + along - step * slope[0] * slope[1] / 2
        bound = jnp.maximum(halfway * decay.debias, lower_bound)
    shrink = learning_rate * weight_decay / growth
    updates = each(_proximal, directions, params, step=step / growth, shrink=shrink)
    return updates, dict(barf=barf, gamma=gamma, lb=bound)


def _momo(
    grads: list[jax.Array], state: MomoState, params: list[jax.Array], *, beta: Decay, **hyper: Any
) -> tuple[list[jax.Array], dict]:
    beta = seeded(beta, state.count)
    means, *products = columns(each(_averaged, grads, state.exp_avg, params, decay=beta), 3)
    size = norms.norm(means)
    updates, fields = _descend(state, params, means, products, (size, size), beta, **hyper)
    return updates, dict(fields, exp_avg=means)


def momo(
    learning_rate: ScalarOrSchedule = 1.0,
    beta: Scalar = 0.9,
    lower_bound: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    adapt_lower_bound: bool = False,
) -> GradientTransformationExtraArgs:
    """SGD with momentum that stops short where the loss would fall below `lower_bound`.

    `update` needs the parameters, and the loss as `value=`. With `m`, `f` and `gamma` the averages
    of the gradient, the loss and `<g, x>`, the step is `-tau * m`, where::

        tau = min(learning_rate, max(f + <m, x> - gamma - lower_bound, 0) / |m|**2)

    Args:
      learning_rate: The most that `tau` may be.
      beta: The decay of the averages, which start at their first samples.
      lower_bound: A value that the loss never falls below.
      weight_decay: Applied as a proximal step, which divides by `1 + learning_rate * weight_decay`.
      adapt_lower_bound: Estimate the least loss while training, never below `lower_bound`.

    >>> tx, x = mylib.contrib.momo(learning_rate=100.0), jnp.array(2.0)
    >>> tx.update(2 * x, tx.init(x), x, value=x**2)[0]
    Array(-1., dtype=float32)
    """
    checks.fraction(beta=beta)
    arguments = learning_rate, lower_bound, weight_decay, adapt_lower_bound
    return _modelled(_momo, MomoState, {}, *arguments, beta=average(beta))


def _preconditioned(
    grad: jax.Array, mean: jax.Array, nu: jax.Array, *, decay: Decay, eps: jax.Array
) -> tuple[jax.Array, ...]:
    nu = ema_of_square(nu, grad, decay)
    direction = mean / (debiased_root(nu, decay) + eps)
    return direction, nu, dot(mean, direction)


def _momo_adam(
    grads: list[jax.Array],
    state: MomoAdamState,
    params: list[jax.Array],
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    **hyper: Any,
) -> tuple[list[jax.Array], dict]:
    means, *products = columns(each(_averaged, grads, state.exp_avg, params, decay=b1), 3)
    rows = each(_preconditioned, grads, means, state.exp_avg_sq, decay=b2, eps=eps)
    directions, nu, slopes = columns(rows, 3)
    slope = jnp.ones_like(eps), total(slopes)
    updates, fields = _descend(state, params, directions, products, slope, b1, **hyper)
    return updates, dict(fields, exp_avg=means, exp_avg_sq=nu)


def momo_adam(
    learning_rate: ScalarOrSchedule = 0.01,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    lower_bound: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    adapt_lower_bound: bool = False,
) -> GradientTransformationExtraArgs:
    """As `momo`, along Adam's direction and with its bias correction. It needs `value=`."""
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps)
    arguments = learning_rate, lower_bound, weight_decay, adapt_lower_bound
    hyper: dict[str, Any] = dict(b1=average(b1), b2=average(b2), eps=eps)
    return _modelled(_momo_adam, MomoAdamState, dict(exp_avg_sq=squares()), *arguments, **hyper)


def _modelled(
    rule: Rule,
    state_type: Any,
    slots: dict[str, Any],
    learning_rate: ScalarOrSchedule,
    lower_bound: Scalar,
    weight_decay: Scalar,
    adapt_lower_bound: bool,
    **hyper: Any,
) -> GradientTransformationExtraArgs:
    checks.finite_or_schedule(learning_rate=learning_rate, weight_decay=weight_decay)
    checks.finite(lower_bound=lower_bound)
    return treewise(
        rule,
        state_type,
        dict(slots, exp_avg=zeros(), barf=shared(0.0), gamma=shared(0.0), lb=shared(lower_bound)),
        needs_params=True,
        extra_numbers=("value",),
        learning_rate=learning_rate,
        lower_bound=lower_bound,
        weight_decay=weight_decay,
        adapt=bool(adapt_lower_bound),
        **hyper,
    )
