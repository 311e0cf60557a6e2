"""Gradient noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar
from mylib._engine import each, random_key, treewise


class AddNoiseState(NamedTuple):
    """The number of steps taken, and the raw data of the next PRNG key."""

    count: jax.Array  # type: ignore[assignment]
    rng_key: jax.Array


def _perturb(grad: jax.Array, key: jax.Array, *, deviation: jax.Array) -> jax.Array:
    return grad + deviation * jax.random.normal(key, grad.shape, grad.dtype)


def _add_noise(
    grads: list[jax.Array],
    state: AddNoiseState,
    params: list[None],
    *,
    eta: jax.Array,
    gamma: jax.Array,
) -> tuple[list[jax.Array], dict]:
    keys = list(jax.random.split(state.rng_key, len(grads)))
    return each(_perturb, grads, keys, deviation=jnp.sqrt(eta / state.count**gamma)), {}


def add_noise(
    eta: Scalar, gamma: Scalar, key: int | jax.Array | None = None
) -> GradientTransformationExtraArgs:
    """Adds Gaussian noise of variance `eta / t**gamma` at step `t`, counted from 1.

    Neelakantan et al., 2015, arXiv:1511.06807.

    Args:
      eta: The variance at the first step.
      gamma: How fast the variance falls.
      key: A seed or a PRNG key. None means the seed 0, so every such run gets the same noise.
    """
    checks.non_negative(eta=eta)
    checks.finite(eta=eta, gamma=gamma)
    slots = dict(rng_key=random_key(0 if key is None else key))
    return treewise(_add_noise, AddNoiseState, slots, eta=eta, gamma=gamma)
