"""Lion. Chen et al., 2023, arXiv:2302.06675."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.moments import Decay, ema
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, leafwise, zeros
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByLionState(NamedTuple):
    """The number of steps taken and the average gradient."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates


def _scale_by_lion(
    grad: jax.Array,
    state: ScaleByLionState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    mode: str,
    smooth_beta: jax.Array,
) -> tuple[jax.Array, dict]:
    def squash(x: jax.Array) -> jax.Array:
        return jnp.tanh(smooth_beta * x) if mode == "smooth" else jnp.clip(x, -1, 1)

    blend = ema(state.mu, grad, b1)
    if mode == "hard":
        update = jnp.sign(blend)
    elif jnp.iscomplexobj(blend):
        update = jnp.sign(blend) * squash(jnp.abs(blend))
    else:
        update = squash(blend)
    return update, dict(mu=ema(state.mu, grad, b2))


def scale_by_lion(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: Scalar = 1.0,
) -> GradientTransformationExtraArgs:
    """Emits the sign of `c = b1 * mu + (1 - b1) * g`, then sets `mu = b2 * mu + (1 - b2) * g`.

    Args:
      b1: The share of the momentum in the update.
      b2: The decay of the momentum.
      mu_dtype: The dtype to store `mu` in. By default it is float32 or better.
      mode: In place of the sign, "smooth" emits `tanh(smooth_beta * c)`, and "refined" emits `c`
        clipped to [-1, 1]. A complex `c` keeps its phase.
      smooth_beta: The slope at zero, in the smooth mode.
    """
    checks.fraction(b1=b1, b2=b2)
    checks.finite(smooth_beta=smooth_beta)
    checks.float_dtype(mu_dtype=mu_dtype)
    if mode not in ("hard", "smooth", "refined"):
        raise ValueError(f'mode must be "hard", "smooth" or "refined", but it is {mode!r}.')
    return leafwise(
        _scale_by_lion,
        ScaleByLionState,
        dict(mu=zeros(mu_dtype)),
        b1=average(b1),
        b2=average(b2),
        mode=mode,
        smooth_beta=smooth_beta,
    )


def lion(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Lion: `scale_by_lion`, weight decay as in `adamw`, then the learning rate.

    Every entry moves by the whole learning rate, so the paper takes one 3 to 10 times below
    AdamW's, and raises the weight decay by as much.
    """
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
