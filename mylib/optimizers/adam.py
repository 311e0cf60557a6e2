"""Adam. Kingma and Ba, 2014, arXiv:1412.6980."""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.moments import Decay, debiased_root, ema, ema_of_square
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, leafwise, squares, unless_zero, zeros
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByAdamState(NamedTuple):
    """The number of steps taken, the average gradient and the average squared gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates


def debiased_mean(mu: jax.Array, grad: jax.Array, b1: Decay, nesterov: bool) -> jax.Array:
    """The average gradient without its bias towards 0; with `nesterov`, as of one step ahead."""
    return ema(mu * b1.next_debias, grad * b1.debias, b1) if nesterov else mu * b1.debias


def _scale_by_adam(
    grad: jax.Array,
    state: ScaleByAdamState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
    nesterov: bool,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    nu = ema_of_square(state.nu, grad, b2)
    mean = debiased_mean(mu, grad, b1, nesterov)
    return mean / (debiased_root(nu, b2, eps_root) + eps), dict(mu=mu, nu=nu)


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Divides the average gradient by the root of the average squared gradient.

    At step `t`, counted from 1::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * |g|**2
        update = mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
      b1: The decay of `mu`.
      b2: The decay of `nu`.
      eps: Added outside the root.
      eps_root: Added inside the root. Meta-gradients are finite without it.
      mu_dtype: The dtype to store `mu` in. By default it is float32 or better.
      nesterov: Look one step ahead with `mu`, as in Dozat's NAdam (2016).
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root)
    checks.float_dtype(mu_dtype=mu_dtype)
    return leafwise(
        _scale_by_adam,
        ScaleByAdamState,
        dict(mu=zeros(mu_dtype), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=unless_zero(eps_root),
        nesterov=bool(nesterov),
    )


def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Adam: `scale_by_adam`, then the learning rate.

    >>> tx = mylib.adam(0.5)
    >>> grads = jnp.array([1e-2, -1e30])
    >>> tx.update(grads, tx.init(grads))[0].round(4)
    Array([-0.5,  0.5], dtype=float32)
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Adam with decoupled weight decay: `-learning_rate * (direction + weight_decay * params)`.

    Loshchilov and Hutter, 2017, arXiv:1711.05101. The direction is `scale_by_adam`'s, and `mask`
    is true for the parameters to decay. `update` needs the parameters.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def nadam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformationExtraArgs:
    """`adam` with Nesterov's momentum. Dozat, 2016, "Incorporating Nesterov momentum into Adam"."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformationExtraArgs:
    """`adamw` with Nesterov's momentum."""
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )
