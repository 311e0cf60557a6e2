"""SGD with Polyak's step size. Loizou et al., 2020, arXiv:2002.10542."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.norms import norm
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Scalar, ScalarOrSchedule
from mylib._engine import each, treewise
from mylib.transforms import chain, identity, scale_by_learning_rate


def _along(grad: jax.Array, *, inverse_norm: jax.Array, length: jax.Array) -> jax.Array:
    # The product of the two scalars can underflow where the update does not.
    return grad * inverse_norm * length


def _scale_by_polyak(
    grads: list[jax.Array],
    state: EmptyState,
    params: list[None],
    *,
    value: jax.Array,
    f_min: jax.Array,
    max_learning_rate: jax.Array,
    eps: jax.Array,
    never_uphill: bool,
) -> tuple[list[jax.Array], dict]:
    if value.size != 1:
        raise ValueError(
            f"value must be a scalar loss, but has shape {value.shape}. Take its mean."
        )
    gap = value.reshape(()) - f_min
    gap = jnp.maximum(gap, 0) if never_uphill else gap
    size = norm(grads).astype(gap.dtype)
    size = jnp.where(size == 0, 1, size)
    length = jnp.minimum(gap / (size + eps / size), max_learning_rate * size)
    return each(_along, grads, inverse_norm=1 / size, length=length), {}


def scale_by_polyak(
    f_min: Scalar = 0.0, max_learning_rate: Scalar = 1.0, eps: Scalar = 0.0, variant: str = "sps"
) -> GradientTransformationExtraArgs:
    """Scales the gradients by `min((value - f_min) / (norm(g)**2 + eps), max_learning_rate)`.

    `update` needs the loss, as the extra argument `value`.

    Args:
      f_min: The least that the loss can be.
      max_learning_rate: The cap on the factor.
      eps: Damps the factor where the gradient is small.
      variant: "sps+" stands still at a loss below `f_min`, where "sps" climbs back up to it.
    """
    checks.finite(f_min=f_min)
    checks.non_negative(max_learning_rate=max_learning_rate, eps=eps)
    if variant not in ("sps", "sps+"):
        raise ValueError(f'variant must be "sps" or "sps+", but it is {variant!r}.')
    return treewise(
        _scale_by_polyak,
        extra_numbers=("value",),
        f_min=f_min,
        max_learning_rate=max_learning_rate,
        eps=eps,
        never_uphill=variant == "sps+",
    )


def polyak_sgd(
    max_learning_rate: Scalar = 1.0,
    scaling: ScalarOrSchedule = 1.0,
    f_min: Scalar = 0.0,
    eps: Scalar = 0.0,
    variant: str = "sps",
) -> GradientTransformationExtraArgs:
    """Steps downhill by `scaling` times the result of `scale_by_polyak`.

    >>> tx = mylib.polyak_sgd(scaling=0.5)
    >>> tx.update(jnp.array(2.0), tx.init(0.0), value=1.0)[0]
    Array(-0.25, dtype=float32)
    """
    checks.finite_or_schedule(scaling=scaling)
    step = chain(
        scale_by_polyak(f_min, max_learning_rate, eps, variant), scale_by_learning_rate(scaling)
    )
    return chain(step, identity())  # Nested so, the state has the layout of Optax's.
