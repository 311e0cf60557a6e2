"""AdamW with a step size that grows towards an estimate of the distance to the solution.

D-Adaptation: Defazio and Mishchenko, 2023, arXiv:2301.07733.
Prodigy: Mishchenko and Defazio, 2023, arXiv:2306.06101.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, decay_at, ema, ema_of_square, root, saturated
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import (
    Extra,
    average,
    columns,
    copy_of_params,
    each,
    labels,
    shared,
    squares,
    treewise,
    wrapper,
    zeros,
)
from mylib._engine.execution import Step
from mylib._engine.rules import Rule
from mylib.contrib._parts import dot, ratio, total


class DAdaptAdamWState(NamedTuple):
    """Adam's averages, and the estimate `estim_lr` with the two sums that it is the ratio of."""

    exp_avg: Updates
    exp_avg_sq: Updates
    grad_sum: Updates
    estim_lr: jax.Array
    numerator_weighted: jax.Array
    count: jax.Array  # type: ignore[assignment]


class ProdigyState(NamedTuple):
    """As `DAdaptAdamWState`, with the parameters that training began at."""

    exp_avg: Updates
    exp_avg_sq: Updates
    grad_sum: Updates
    params0: Params
    estim_lr: jax.Array
    numerator_weighted: jax.Array
    count: jax.Array  # type: ignore[assignment]


def _agreement(grad: jax.Array, v: jax.Array, s: jax.Array, *, eps: jax.Array) -> jax.Array:
    # With the selection, XLA on a CPU stores these terms, and not three arrays on the way to them.
    return jnp.sum(jnp.where(s == 0, 0, (jnp.conj(grad) * s).real / (root(v) + eps)))


def _dadapt_leaf(
    grad: jax.Array,
    m: jax.Array,
    v: jax.Array,
    s: jax.Array,
    decayed: jax.Array,
    *,
    b1: Decay,
    b2: Decay,
    b3: Decay,
    rate: jax.Array,
    eps: jax.Array,
    weight_decay: jax.Array,
) -> tuple[jax.Array, ...]:
    m, v, s = ema(m, rate * grad, b1), ema_of_square(v, grad, b2), ema(s, rate * grad, b3)
    update = -m / (root(v) + eps) - rate * weight_decay * decayed
    return update, m, v, s, jnp.sum(jnp.abs(s))


def _dadapt_adamw(
    grads: list[jax.Array],
    state: DAdaptAdamWState,
    params: list[jax.Array],
    decayed: list[jax.Array],
    *,
    learning_rate: jax.Array,
    **hyper: Any,
) -> tuple[list[jax.Array], dict]:
    rate = state.estim_lr * learning_rate * hyper["b1"].debias / hyper["b2"].root_debias
    progress = total(each(_agreement, grads, state.exp_avg_sq, state.grad_sum, eps=hyper["eps"]))
    b3 = _square_root(hyper["b2"])
    slots = state.exp_avg, state.exp_avg_sq, state.grad_sum
    rows = each(_dadapt_leaf, grads, *slots, decayed, b3=b3, rate=rate, **hyper)
    updates, m, v, s, sizes = columns(rows, 5)
    numerator = ema(state.numerator_weighted, rate * progress, b3)
    estimate = jnp.maximum(state.estim_lr, ratio(numerator, b3.weight * total(sizes)))
    fields = dict(exp_avg=m, exp_avg_sq=v, grad_sum=s)
    return updates, dict(fields, estim_lr=estimate, numerator_weighted=numerator)


def dadapt_adamw(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    estim_lr0: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """AdamW at the rate `learning_rate * d`, where `d` bounds the distance to go from below.

    With `rate` that product times Adam's bias correction, `A` Adam's divisor before this step, and
    `b3 = sqrt(betas[1])`::

        r = b3 * r + (1 - b3) * rate * <g, s / A>
        s = b3 * s + (1 - b3) * rate * g
        d = max(d, r / ((1 - b3) * sum(|s|)))

    Args:
      learning_rate: Best left at 1, or a schedule that peaks at 1.
      betas: Adam's two decays.
      eps: Added to the divisor.
      estim_lr0: The first `d`. It must be too small, since `d` never falls.
      weight_decay: Decoupled, as in AdamW.
      weight_decay_mask: True for the parameters to decay. None decays all.
    """
    shared_arguments = learning_rate, betas, eps, estim_lr0, weight_decay, weight_decay_mask
    return _adapted(_dadapt_adamw, DAdaptAdamWState, {}, *shared_arguments)


def _prodigy_leaf(
    grad: jax.Array,
    m: jax.Array,
    v: jax.Array,
    s: jax.Array,
    start: jax.Array,
    param: jax.Array,
    *,
    b1: Decay,
    b2: Decay,
    b3: Decay,
    d: jax.Array,
    weight: jax.Array,
) -> tuple[jax.Array, ...]:
    weighted = saturated(d * grad)
    m, v = ema(m, weighted, b1), ema_of_square(v, weighted, b2)
    s = (s - b3.weight * s) + weight * grad
    return m, v, s, dot(grad, start - param), jnp.sum(jnp.abs(s))


def _prodigy_step(
    m: jax.Array,
    v: jax.Array,
    decayed: jax.Array,
    *,
    rate: jax.Array,
    eps: jax.Array,
    weight_decay: jax.Array,
) -> jax.Array:
    return -rate * (m / (root(v) + eps) + weight_decay * decayed)


def _prodigy(
    grads: list[jax.Array],
    state: ProdigyState,
    params: list[jax.Array],
    decayed: list[jax.Array],
    *,
    learning_rate: jax.Array,
    b1: Decay,
    b2: Decay,
    b3: Decay | None,
    eps: jax.Array,
    d0: jax.Array,
    coefficient: jax.Array,
    weight_decay: jax.Array,
    safeguard: bool,
) -> tuple[list[jax.Array], dict]:
    d, b3 = state.estim_lr, b3 or _square_root(b2)
    rate = d * learning_rate * b1.debias / b2.root_debias
    weight = d / d0 * (d if safeguard else rate)
    slots = state.exp_avg, state.exp_avg_sq, state.grad_sum, state.params0
    rows = each(_prodigy_leaf, grads, *slots, params, b1=b1, b2=b2, b3=b3, d=d, weight=weight)
    m, v, s, progress, sizes = columns(rows, 5)
    numerator = (1 - b3.weight) * state.numerator_weighted + d / d0 * rate * total(progress)
    estimate = jnp.maximum(d, coefficient * ratio(numerator, total(sizes)))
    updates = each(
        _prodigy_step, m, v, decayed, rate=rate, eps=estimate * eps, weight_decay=weight_decay
    )
    fields = dict(exp_avg=m, exp_avg_sq=v, grad_sum=s)
    return updates, dict(fields, estim_lr=estimate, numerator_weighted=numerator)


def prodigy(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    beta3: Scalar | None = None,
    eps: Scalar = 1e-8,
    estim_lr0: Scalar = 1e-6,
    estim_lr_coef: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """As `dadapt_adamw`, with each gradient weighted by `d`, so that `d` grows faster.

    Adam's averages are those of `d * g`. With `x0` the first parameters::

        r = beta3 * r + d * rate * <g, x0 - x>
        s = beta3 * s + d * rate * g
        d = max(d, estim_lr_coef * r / sum(|s|))

    `beta3` defaults to `sqrt(betas[1])`. `safeguard_warmup` puts `d` for `rate` in `s`, so that
    the small learning rates of a warm-up do not inflate the estimate.
    """
    checks.non_negative(estim_lr_coef=estim_lr_coef)
    if beta3 is not None:
        checks.fraction(beta3=beta3)
    shared_arguments = learning_rate, betas, eps, estim_lr0, weight_decay, weight_decay_mask
    return _adapted(
        _prodigy,
        ProdigyState,
        dict(params0=copy_of_params()),
        *shared_arguments,
        b3=None if beta3 is None else average(beta3),
        d0=estim_lr0,
        coefficient=estim_lr_coef,
        safeguard=bool(safeguard_warmup),
    )


def _square_root(decay: Decay) -> Decay:
    """The decay `sqrt(b)`, with none of the cancellation in `1 - sqrt(b)`."""
    return decay_at(decay.weight / (1 + jnp.sqrt(1 - decay.weight)), None)


def _adapted(
    rule: Rule,
    state_type: Any,
    slots: dict[str, Any],
    learning_rate: ScalarOrSchedule,
    betas: tuple[Scalar, Scalar],
    eps: Scalar,
    estim_lr0: Scalar,
    weight_decay: Scalar,
    mask: MaskOrFn | None,
    **hyper: Any,
) -> GradientTransformationExtraArgs:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair such as (0.9, 0.999), but it is {betas!r}.")
    checks.below_one(**{"betas[0]": betas[0], "betas[1]": betas[1]})
    checks.finite_or_schedule(learning_rate=learning_rate, weight_decay=weight_decay)
    checks.non_negative(eps=eps)
    checks.positive(estim_lr0=estim_lr0)
    slots = dict(slots, exp_avg=zeros(), exp_avg_sq=squares(), grad_sum=zeros())
    slots |= dict(estim_lr=shared(estim_lr0), numerator_weighted=shared(0.0))
    hyper |= dict(b1=average(betas[0]), b2=average(betas[1]), eps=eps, weight_decay=weight_decay)
    tx = treewise(
        rule,
        state_type,
        slots,
        needs_params=True,
        extra_trees=("decayed",),
        learning_rate=learning_rate,
        **hyper,
    )
    known = None if mask is None else labels.constant("weight_decay_mask", mask)
    return wrapper(_with_decayed, tx, kind="forwards", compiled=True, rule=tx, mask=known)


def _with_decayed(
    updates: Updates, state: OptState, params: Params, extra: Extra, *, rule: Step, mask: MaskOrFn
) -> tuple[Updates, OptState]:
    """Gives the rule the parameters a second time, with zeros for those that do not decay."""
    decayed = params
    if mask is not None and params is not None:
        model = labels.as_init_saw(updates, params)
        grouping = labels.group("weight_decay_mask", mask, model, (True, False))
        spared = jax.tree.map(jnp.zeros_like, grouping.select(model, False))
        decayed = grouping.merge(model, {False: spared})
    return rule(updates, state, params, decayed=decayed)
