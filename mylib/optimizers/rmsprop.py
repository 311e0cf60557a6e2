"""RMSProp. Tieleman and Hinton, 2012; the centred form is from Graves, 2013, arXiv:1308.0850."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, abs_square, debiased_root, ema, ema_of_square
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import average, leafwise, squares, zeros
from mylib.optimizers.sgd import optional_momentum
from mylib.transforms import chain, scale_by_learning_rate


class ScaleByRmsState(NamedTuple):
    """The average squared gradient."""

    nu: Updates


class ScaleByRmsWithCountState(NamedTuple):
    """As `ScaleByRmsState`, with the number of steps taken, for bias correction."""

    count: jax.Array  # type: ignore[assignment]
    nu: Updates


class ScaleByRStdDevState(NamedTuple):
    """The average gradient and the average squared gradient."""

    mu: Updates
    nu: Updates


class ScaleByRStdDevWithCountState(NamedTuple):
    """As `ScaleByRStdDevState`, with the number of steps taken, for bias correction."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates


def _scale_by_rms(
    grad: jax.Array,
    state: ScaleByRmsState,
    param: None,
    *,
    decay: Decay,
    eps: jax.Array,
    eps_in_sqrt: bool,
) -> tuple[jax.Array, dict]:
    nu = ema_of_square(state.nu, grad, decay)
    return grad / _divisor(nu, decay, eps, eps_in_sqrt), dict(nu=nu)


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformationExtraArgs:
    """Emits `g / sqrt(nu + eps)`, where `nu = decay * nu + (1 - decay) * |g|**2`.

    Args:
      decay: How much of the average each step keeps.
      eps: Keeps the divisor from zero.
      initial_scale: What `nu` starts as.
      eps_in_sqrt: False divides by `sqrt(nu) + eps`, as PyTorch does.
      bias_correction: Divide the average by `1 - decay**t` before using it, as Adam does.
    """
    _check(decay, eps, initial_scale, bias_correction)
    return leafwise(
        _scale_by_rms,
        ScaleByRmsWithCountState if bias_correction else ScaleByRmsState,
        dict(nu=squares(initial_scale)),
        decay=average(decay),
        eps=eps,
        eps_in_sqrt=bool(eps_in_sqrt),
    )


def _scale_by_stddev(
    grad: jax.Array,
    state: ScaleByRStdDevState,
    param: None,
    *,
    decay: Decay,
    eps: jax.Array,
    eps_in_sqrt: bool,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, decay)
    nu = ema_of_square(state.nu, grad, decay)
    variance = jnp.maximum(nu - abs_square(mu) * decay.debias, 0)
    return grad / _divisor(variance, decay, eps, eps_in_sqrt), dict(mu=mu, nu=nu)


def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformationExtraArgs:
    """As `scale_by_rms`, with the variance `nu - |mu|**2` for `nu`, where `mu` averages `g`."""
    _check(decay, eps, initial_scale, bias_correction)
    return leafwise(
        _scale_by_stddev,
        ScaleByRStdDevWithCountState if bias_correction else ScaleByRStdDevState,
        dict(mu=zeros(), nu=squares(initial_scale)),
        decay=average(decay),
        eps=eps,
        eps_in_sqrt=bool(eps_in_sqrt),
    )


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformationExtraArgs:
    """RMSProp: `scale_by_rms` (`scale_by_stddev` if centered), the learning rate, then `trace`."""
    scaler = scale_by_stddev if centered else scale_by_rms
    return chain(
        scaler(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        optional_momentum(momentum, nesterov),
    )


def _divisor(nu: jax.Array, decay: Decay, eps: jax.Array, eps_in_sqrt: bool) -> jax.Array:
    return debiased_root(nu, decay, eps) if eps_in_sqrt else debiased_root(nu, decay) + eps


def _check(decay: Scalar, eps: Scalar, initial_scale: Scalar, bias_correction: bool) -> None:
    (checks.below_one if bias_correction else checks.fraction)(decay=decay)
    checks.non_negative(eps=eps, initial_scale=initial_scale)
