"""AMSGrad. Reddi et al., 2018, arXiv:1904.09237."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.moments import Decay, ema, ema_of_square, root
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import average, leafwise, squares, unless_zero, zeros
from mylib.transforms import chain, scale_by_learning_rate


class ScaleByAmsgradState(NamedTuple):
    """Adam's state, and the largest second moment so far."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates
    nu_max: Updates


def _scale_by_amsgrad(
    grad: jax.Array,
    state: ScaleByAmsgradState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
    debias_mu: bool,
    debias_nu: bool,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    nu = ema_of_square(state.nu, grad, b2)
    nu_max = jnp.maximum(state.nu_max, nu * b2.debias if debias_nu else nu)
    mean = mu * b1.debias if debias_mu else mu
    return mean / (root(nu_max, eps_root) + eps), dict(mu=mu, nu=nu, nu_max=nu_max)


def scale_by_amsgrad(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformationExtraArgs:
    """As `scale_by_adam`, with the largest second moment so far, so that no rate ever rises.

    The maximum is taken after the bias correction. The paper has no correction of either moment:
    set both flags to False for that.
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root)
    checks.float_dtype(mu_dtype=mu_dtype)
    return leafwise(
        _scale_by_amsgrad,
        ScaleByAmsgradState,
        dict(mu=zeros(mu_dtype), nu=squares(), nu_max=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=unless_zero(eps_root),
        debias_mu=bool(bias_correction_mu),
        debias_nu=bool(bias_correction_nu),
    )


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformationExtraArgs:
    """AMSGrad: `scale_by_amsgrad`, then the learning rate."""
    return chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scale_by_learning_rate(learning_rate),
    )
