"""ADOPT. Taniguchi et al., 2024, arXiv:2411.02853."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from mylib._core import checks
from mylib._core.moments import Decay, ema, ema_of_square, root
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Schedule
from mylib._engine import average, columns, each, squares, treewise, zeros
from mylib.contrib._parts import seeded
from mylib.optimizers import ScaleByAdamState
from mylib.transforms import chain, scale_by_learning_rate


def _fourth_root(step: ArrayLike) -> jax.Array:
    return jnp.sqrt(jnp.sqrt(jnp.asarray(step, float)))


def _leaf(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    per_limit: jax.Array | None,
    is_first: jax.Array,
    nesterov: bool,
) -> tuple[jax.Array, ...]:
    divisor = jnp.maximum(root(nu), eps)
    if per_limit is not None:
        # Clipping through the divisor cannot overflow, and keeps a complex entry's phase.
        divisor = jnp.maximum(divisor, jnp.abs(grad) * per_limit)
    normalized = jnp.where(is_first, 0, grad) / divisor
    mu = ema(mu, normalized, b1)
    return ema(mu, normalized, b1) if nesterov else mu, mu, ema_of_square(nu, grad, b2)


def _scale_by_adopt(
    grads: list[jax.Array],
    state: ScaleByAdamState,
    params: list[None],
    *,
    b2: Decay,
    limit: jax.Array | None,
    **hyper: Any,
) -> tuple[list[jax.Array], dict]:
    is_first = state.count == 1
    per_limit = None if limit is None else 1 / jnp.where(is_first, 1, jnp.maximum(limit, 1e-30))
    hyper |= dict(b2=seeded(b2, state.count), per_limit=per_limit, is_first=is_first)
    updates, mu, nu = columns(each(_leaf, grads, state.mu, state.nu, **hyper), 3)
    return updates, dict(mu=mu, nu=nu)


def scale_by_adopt(
    b1: Scalar = 0.9,
    b2: Scalar = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _fourth_root,
) -> GradientTransformationExtraArgs:
    """Averages gradients that were each divided by the root mean square of those before them.

    Step 0 only sets `nu = |g|**2`, and emits zeros. After that::

        update = mu = b1 * mu + (1 - b1) * clip(g / max(sqrt(nu), eps), clip_value_fn(step))
        nu = b2 * nu + (1 - b2) * |g|**2

    Args:
      b1: The decay of `mu`.
      b2: The decay of `nu`. Unlike Adam, ADOPT converges whatever it is.
      eps: The least divisor.
      mu_dtype: The dtype to store `mu` in. By default it is float32 or better.
      nesterov: Look one step ahead with `mu`.
      use_clipping: False leaves out `clip`, which guards against small early gradients.
      clip_value_fn: The bound at each step. By default it is `step**0.25`.
    """
    checks.fraction(b1=b1, b2=b2)
    checks.non_negative(eps=eps)
    checks.float_dtype(mu_dtype=mu_dtype)
    checks.schedule(clip_value_fn=clip_value_fn)
    bound = Partial(_fourth_root) if clip_value_fn is _fourth_root else clip_value_fn
    return treewise(
        _scale_by_adopt,
        ScaleByAdamState,
        dict(mu=zeros(mu_dtype), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        limit=bound if use_clipping else None,
        nesterov=bool(nesterov),
    )


def adopt(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _fourth_root,
) -> GradientTransformationExtraArgs:
    """ADOPT: `scale_by_adopt`, then the learning rate."""
    scaler = scale_by_adopt(
        b1, b2, eps, mu_dtype,
        nesterov=nesterov, use_clipping=use_clipping, clip_value_fn=clip_value_fn,
    )  # fmt: skip
    return chain(scaler, scale_by_learning_rate(learning_rate))
