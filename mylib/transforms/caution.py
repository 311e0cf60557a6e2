"""Leaving out the parts of a step that disagree with the gradient, or with the weight decay."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.types import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import Extra, leafwise, wrapper
from mylib._engine.execution import Step
from mylib.transforms.combining import chain
from mylib.transforms.masking import masked
from mylib.transforms.scaling import ScaleByScheduleState

# The least share of a leaf that is made up for, which bounds the factor.
_LEAST_SHARE = 1e-3


def _agreement(a: jax.Array, b: jax.Array) -> jax.Array:
    """Positive where the entries point the same way. Their product could underflow."""
    return (jnp.sign(a).conj() * jnp.sign(b)).real


def _cautious(
    update: jax.Array, state: EmptyState, param: None, grad: jax.Array, *, downhill: bool
) -> tuple[jax.Array, dict]:
    agrees = _agreement(-update if downhill else update, grad) > 0
    keep = (agrees | (grad == 0)).astype(update.real.dtype)
    share = jnp.sum(keep) / max(keep.size, 1)
    return update * keep * (1 / jnp.maximum(share, _LEAST_SHARE)), {}


def cautious(
    tx: GradientTransformation, *, downhill: bool = True
) -> GradientTransformationExtraArgs:
    """Zeroes each entry of `tx`'s update that would raise the loss, and scales up the others.

    Each leaf is divided by the share of its entries that are kept, as those with no gradient are.
    The state is `tx`'s. Liang et al., 2024, arXiv:2411.16085.

    Args:
      tx: An optimizer. Its weight decay is masked too; to keep that whole, as the paper does, wrap
        only its `scale_by_*`.
      downhill: Whether `tx`'s updates oppose the gradient. Those of a `scale_by_*` do not.

    >>> tx = mylib.cautious(mylib.sgd(1.0, momentum=0.5))
    >>> _, state = tx.update(jnp.array([4.0, 4.0]), tx.init(jnp.zeros(2)))
    >>> tx.update(jnp.array([1.0, -1.0]), state)[0] + 0
    Array([-6.,  0.], dtype=float32)
    """
    checks.transformation("tx", tx)
    screen = leafwise(_cautious, extra_trees=("gradients",), downhill=bool(downhill))
    return wrapper(_screened, tx, name="cautious", compiled=True, inner=tx, screen=screen)


def _screened(
    grads: Updates, state: OptState, params: Params, extra: Extra, *, inner: Step, screen: Step
) -> tuple[Updates, OptState]:
    updates, state = inner(grads, state, params, **extra)
    return screen(updates, EmptyState(), params, gradients=grads)[0], state


def _cautious_weight_decay(
    update: jax.Array, state: tuple, param: jax.Array, *, rate: jax.Array, decay: jax.Array
) -> tuple[jax.Array, dict]:
    return update - jnp.where(_agreement(update, param) <= 0, rate * decay * param, 0), {}


def cautious_weight_decay(
    tx: GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Decays a weight only where `tx` does not move it away from zero.

    There it adds `-learning_rate * weight_decay * param` to the update, so the decay never holds a
    weight back from the loss's minimum. Chen et al., 2025, arXiv:2510.12402.

    Args:
      tx: An optimizer, with no weight decay of its own.
      learning_rate: The one that `tx` has.
      weight_decay: A number or a schedule.
      mask: True for the parameters to decay. None decays all.
    """
    checks.transformation("tx", tx)
    checks.finite_or_schedule(learning_rate=learning_rate, weight_decay=weight_decay)
    counts = callable(learning_rate) or callable(weight_decay)
    decay = leafwise(
        _cautious_weight_decay,
        ScaleByScheduleState if counts else EmptyState,
        needs_params=True,
        rate=learning_rate,
        decay=weight_decay,
    )
    return chain(tx, decay if mask is None else masked(decay, mask))
