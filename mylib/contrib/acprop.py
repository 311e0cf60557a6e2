"""ACProp. Zhuang et al., 2021, arXiv:2110.05454."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, decay_at, ema, ema_of_square, root
from mylib._core.types import GradientTransformationExtraArgs, MaskOrFn, Scalar, ScalarOrSchedule
from mylib._engine import average, columns, each, squares, treewise, zeros
from mylib.optimizers import ScaleByBeliefState
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


def _leaf(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    *,
    b1: Decay,
    b2: Decay,
    root_debias: jax.Array,
    offset: jax.Array,
    eps_root: jax.Array,
) -> tuple[jax.Array, ...]:
    update = grad / (root(nu) * root_debias + offset)
    mu = ema(mu, grad, b1)
    nu = ema_of_square(nu, grad - mu, b2)
    return update, mu, nu + eps_root


def _scale_by_acprop(
    grads: list[jax.Array],
    state: ScaleByBeliefState,
    params: list[None],
    *,
    eps: jax.Array,
    **hyper: Decay,
) -> tuple[list[jax.Array], dict]:
    before = decay_at(hyper["b2"].weight, jnp.maximum(state.count - 1, 1))
    offset = eps + (state.count == 1)
    rows = each(
        _leaf, grads, state.mu, state.nu, root_debias=before.root_debias, offset=offset, **hyper
    )
    updates, mu, nu = columns(rows, 3)
    return updates, dict(mu=mu, nu=nu)


def scale_by_acprop(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-16, eps_root: Scalar = 1e-16
) -> GradientTransformationExtraArgs:
    """Divides the gradient by its spread over the earlier steps, which it has had no part in.

    At step `t`, counted from 1::

        update = g / (sqrt(nu / (1 - b2**(t - 1))) + eps)
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * |g - mu|**2 + eps_root

    The first step has no earlier ones, and takes the root to be 1.
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root)
    return treewise(
        _scale_by_acprop,
        ScaleByBeliefState,
        dict(mu=zeros(), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=eps_root,
    )


def acprop(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """ACProp: `scale_by_acprop`, weight decay where `mask` is true, then the learning rate."""
    return chain(
        scale_by_acprop(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
