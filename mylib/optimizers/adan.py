"""Adan, or adaptive Nesterov momentum. Xie et al., 2022, arXiv:2208.06677."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, debiased_root, ema, ema_of_square
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, counter, leafwise, squares, unless_zero, zeros
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByAdanState(NamedTuple):
    """The three averages of `scale_by_adan`, the last gradient and the number of steps taken."""

    m: Updates
    v: Updates
    n: Updates
    g: Updates
    t: jax.Array


def _scale_by_adan(
    grad: jax.Array,
    state: ScaleByAdanState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    b3: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
) -> tuple[jax.Array, dict]:
    change = jnp.where(state.t == 1, 0, grad - state.g)
    ahead = 1 - b2.weight
    m = ema(state.m, grad, b1)
    v = ema(state.v, change, b2)
    n = ema_of_square(state.n, grad + ahead * change, b3)
    mean = m * b1.debias + v * (ahead * b2.debias)
    return mean / (debiased_root(n, b3, eps_root) + eps), dict(m=m, v=v, n=n, g=grad)


def scale_by_adan(
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
) -> GradientTransformationExtraArgs:
    """Adam on a gradient that is extrapolated by its last change `d`, which is 0 at first::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * d
        n = b3 * n + (1 - b3) * |g + b2 * d|**2
        update = (m + b2 * v) / (sqrt(n + eps_root) + eps)

    In the last line each average is debiased. The paper's betas are 1 minus these decays.
    """
    checks.below_one(b1=b1, b2=b2, b3=b3)
    checks.non_negative(eps=eps, eps_root=eps_root)
    return leafwise(
        _scale_by_adan,
        ScaleByAdanState,
        dict(m=zeros(), v=zeros(), n=squares(), g=zeros(), t=counter()),
        b1=average(b1),
        b2=average(b2),
        b3=average(b3),
        eps=eps,
        eps_root=unless_zero(eps_root),
    )


def adan(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Adan: `scale_by_adan`, weight decay as in `adamw`, then the learning rate."""
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
