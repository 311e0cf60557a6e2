"""AdaBelief. Zhuang et al., 2020, arXiv:2010.07468."""

from typing import NamedTuple

import jax

from mylib._core import checks
from mylib._core.moments import Decay, debiased_root, ema, ema_of_square
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, leafwise, squares, zeros
from mylib.optimizers.adam import debiased_mean
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByBeliefState(NamedTuple):
    """The number of steps taken, the average gradient and the average squared surprise."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates


def _scale_by_belief(
    grad: jax.Array,
    state: ScaleByBeliefState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array,
    nesterov: bool,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    nu = ema_of_square(state.nu, grad - mu, b2) + eps_root
    return debiased_mean(mu, grad, b1, nesterov) / (debiased_root(nu, b2) + eps), dict(mu=mu, nu=nu)


def scale_by_belief(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """As `scale_by_adam`, but `nu` measures how far the gradients stray from their average::

        nu = b2 * nu + (1 - b2) * |g - mu|**2 + eps_root

    `eps_root` goes into the state, so it builds up to `eps_root / (1 - b2)`.
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root)
    return leafwise(
        _scale_by_belief,
        ScaleByBeliefState,
        dict(mu=zeros(), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=eps_root,
        nesterov=bool(nesterov),
    )


def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskOrFn | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """AdaBelief: `scale_by_belief`, weight decay as in `adamw` if any, then the learning rate."""
    decay = [] if weight_decay is None else [add_decayed_weights(weight_decay, weight_decay_mask)]
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        *decay,
        scale_by_learning_rate(learning_rate),
    )
