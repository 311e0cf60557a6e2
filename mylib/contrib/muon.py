"""Muon behind Optax's signature, with Optax's step size and state."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.arrays import nonzero
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import Extra, shared, wrapper
from mylib._engine.execution import Step
from mylib._engine.matrices import stackwise
from mylib._engine.views import View
from mylib.contrib._parts import as_matrix_axes
from mylib.linalg._matrices import SharedProduct, adjoint, unit_scaled
from mylib.linalg.polar import newton_schulz, polar_express
from mylib.optimizers.adam import adamw
from mylib.optimizers.matrix.muon import momentum
from mylib.optimizers.matrix.routed import routed
from mylib.routing import choices, stored
from mylib.routing.choices import Routing
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate

_JORDAN = (3.4445, -4.775, 2.0315)
_PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")


class MuonDimensionNumbers(NamedTuple):
    """A parameter's input axes and output axes. Any others count separate matrices."""

    reduction_axis: int | tuple[int, ...] = 0
    output_axis: int | tuple[int, ...] = 1


class MuonState(NamedTuple):
    """The number of steps taken, the momentum, and a record of `ns_coeffs`."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    ns_coeffs: jax.Array


def _muon(
    grad: jax.Array,
    state: EmptyState,
    *,
    matmul: SharedProduct,
    steps: int,
    ns_coeffs: Any,
    adaptive: bool,
    aol: bool,
) -> tuple[jax.Array, dict]:
    start = _almost_orthogonal(grad, matmul) if aol else grad
    if ns_coeffs is None:
        direction = polar_express(start, max(steps - 1, 1), matmul)
    else:
        rows = jnp.broadcast_to(ns_coeffs, (steps, 3)) if ns_coeffs.ndim == 1 else ns_coeffs[:steps]
        direction = newton_schulz(start, [tuple(row) for row in rows], matmul, tight=False)
    if adaptive:
        direction *= jnp.sum((grad.conj() * direction).real, axis=(1, 2), keepdims=True)
    return direction, {}


def _almost_orthogonal(x: jax.Array, matmul: SharedProduct) -> jax.Array:
    """Rescales along the shorter side. Prach and Lampert, 2022, arXiv:2208.03160."""
    if x.shape[1] > x.shape[2]:
        return _almost_orthogonal(x.mT, matmul).mT
    x = unit_scaled(x)
    return x * jax.lax.rsqrt(nonzero(jnp.abs(matmul(x, adjoint(x))).sum(axis=2, keepdims=True)))


def _scale_by_shape(
    grad: jax.Array, state: EmptyState, *, rms: jax.Array | None
) -> tuple[jax.Array, dict]:
    _, inputs, outputs = grad.shape
    if rms is None:
        return grad * max(1, outputs / inputs) ** 0.5, {}
    return grad * (rms * max(inputs, outputs) ** 0.5), {}


def _direction(
    ns_coeffs: Any,
    ns_steps: int,
    beta: Scalar,
    eps: Scalar,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    adaptive: bool,
    preconditioning: str,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    checks.positive_integer(ns_steps=ns_steps)
    checks.below_one(beta=beta)
    checks.non_negative(eps=eps)
    if preconditioning not in _PRECONDITIONINGS:
        raise ValueError(
            f"Unknown preconditioning {preconditioning!r}. Use one of {_PRECONDITIONINGS}."
        )
    own = _own_coefficients(ns_coeffs, ns_steps)
    record = shared(_JORDAN if own is None else own, jnp.float32)
    mean = momentum(beta, nesterov, eps, mu_dtype, MuonState, ns_coeffs=record)
    options = dict(steps=int(ns_steps), adaptive=bool(adaptive), aol=preconditioning == "aol")

    polar = stackwise(_muon, (), options=options, ns_coeffs=own)
    return wrapper(
        _one_state,
        mean,
        name="muon",
        kind="forwards",
        compiled=True,
        extra_arrays=("views",),
        mean=mean,
        polar=polar,
        routing=choices.constant(routing),
    )


def _own_coefficients(ns_coeffs: Any, ns_steps: int) -> np.ndarray | jax.Array | None:
    """None for the default and for the named sets, which the Polar Express improves on."""
    if isinstance(ns_coeffs, str):
        if ns_coeffs not in ("standard", "dion", "polar_express"):
            raise ValueError(f"Unknown ns_coeff preset {ns_coeffs!r}. Leave ns_coeffs as it is.")
        return None
    values = ns_coeffs if isinstance(ns_coeffs, jax.Array) else np.asarray(ns_coeffs, float)
    if (
        values.shape[-1:] != (3,)
        or values.ndim > 2
        or (values.ndim == 2 and len(values) < ns_steps)
    ):
        raise ValueError(
            f"ns_coeffs must have shape (3,), or a row for each of the {ns_steps} steps, but it "
            f"has shape {values.shape}."
        )
    return None if isinstance(values, np.ndarray) and values.tolist() == list(_JORDAN) else values


def _one_state(
    updates: Updates,
    state: MuonState,
    params: Params,
    extra: Extra,
    *,
    mean: Step,
    polar: Step,
    routing: Routing | None,
) -> tuple[Updates, OptState]:
    """Two rules with the state of the first. Without a `routing`, the views are among `extra`."""
    views = extra["views"] if routing is None else stored.chosen_views(state.mu, routing)
    updates, state = mean(updates, state, params)
    return polar(updates, EmptyState(), params, views=views)[0], state


def scale_by_muon(
    ns_coeffs: Any = _JORDAN,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    weight_dimension_numbers: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """The orthogonalised momentum of each matrix, and the plain momentum of other parameters.

    Args:
      ns_coeffs: `(a, b, c)`, or a row of them for each step, for the polynomial
        `a s + b s**3 + c s**5`. The default and the named sets stand for `linalg.orthogonalize`.
      ns_steps: The number of polynomials. `orthogonalize` needs, and takes, one fewer.
      beta: The decay of the momentum.
      eps: Momentum below this is dropped where the gradient is zero, so that a matrix can rest.
      mu_dtype: The dtype to store the momentum in.
      nesterov: Look one step ahead with the momentum.
      adaptive: Multiply by the momentum's nuclear norm.
      preconditioning: "aol" first rescales the rows. The others only name a norm to divide by,
        and are all treated alike.
      weight_dimension_numbers: A tree, or a function that returns one, of `MuonDimensionNumbers`
        for matrices and None for the rest. By default all of two or more dimensions are matrices.
    """
    routing = as_matrix_axes(weight_dimension_numbers)
    rule = ns_coeffs, ns_steps, beta, eps, mu_dtype, nesterov, adaptive, preconditioning
    return _direction(*rule, True if routing is None else routing)


def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = _JORDAN,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: MaskOrFn | None = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Scalar = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: MaskOrFn | None = None,
    consistent_rms: Scalar | None = None,
) -> GradientTransformationExtraArgs:
    """`scale_by_muon` for the matrices that `mylib.muon` finds, and AdamW for the rest.

    A weight whose axes the default routing cannot tell gets AdamW too, and is not refused.
    A matrix's direction is multiplied by `sqrt(max(1, outputs / inputs))`, or if `consistent_rms`
    is given by `consistent_rms * sqrt(max(inputs, outputs))`. `eps`, `mu_dtype`, `nesterov` and
    `weight_decay_mask` apply to AdamW too, and `learning_rate` unless it has its own.
    """
    rule = ns_coeffs, ns_steps, beta, eps, mu_dtype, nesterov, adaptive, preconditioning
    direction = _direction(*rule)
    decay = add_decayed_weights(weight_decay, weight_decay_mask)
    step = scale_by_learning_rate(learning_rate)

    def for_matrices(views: tuple[View, ...]) -> GradientTransformationExtraArgs:
        by_shape = stackwise(_scale_by_shape, views, rms=consistent_rms)
        return chain(direction, by_shape, decay, step)

    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    adam = adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay, weight_decay_mask
    rest = adamw(rate, *adam, nesterov=nesterov)
    routing = as_matrix_axes(muon_weight_dimension_numbers)
    return routed(for_matrices, rest, routing, label="muon", refuse=False)
