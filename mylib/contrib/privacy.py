"""Differentially private SGD. Abadi et al., 2016, arXiv:1607.00133."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mylib._core import checks, dtypes, paths
from mylib._core.types import (
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import each, random_key, staging
from mylib.optimizers.sgd import optional_momentum
from mylib.transforms import chain, per_example_global_norm_clip, scale_by_learning_rate


class DifferentiallyPrivateAggregateState(NamedTuple):
    """The raw data of the next PRNG key."""

    rng_key: jax.Array


def differentially_private_aggregate(
    l2_norm_clip: Scalar, noise_multiplier: Scalar, key: int | jax.Array | None = None
) -> GradientTransformationExtraArgs:
    """Turns a gradient for each example into one noisy mean. It must come first in a chain.

    Each leaf has the examples along its first axis, as `jax.vmap(jax.grad(loss))` gives them::

        update = (sum(g * min(1, l2_norm_clip / |g|)) + noise) / batch size

    Args:
      l2_norm_clip: The largest norm, over the whole tree, that one example may contribute.
      noise_multiplier: The noise's standard deviation over `l2_norm_clip`. Each part of a complex
        entry gets that much.
      key: A seed or a PRNG key. Whoever knows it can subtract the noise, so keep it, and the state,
        secret. None means the seed 0, with a warning.

    >>> tx = mylib.contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    >>> tx.update(jnp.array([[0.0, 8.0], [0.5, 0.0]]), tx.init(jnp.zeros(2)))[0]
    Array([0.25, 0.5 ], dtype=float32)
    """
    return _per_example(_aggregate(l2_norm_clip, noise_multiplier, key))


def dpsgd(
    learning_rate: ScalarOrSchedule,
    l2_norm_clip: Scalar,
    noise_multiplier: Scalar,
    key: int | jax.Array | None = None,
    momentum: Scalar | None = None,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """DP-SGD: `differentially_private_aggregate` of each example's gradient, then `sgd`."""
    aggregate = _aggregate(l2_norm_clip, noise_multiplier, key)
    rest = optional_momentum(momentum, nesterov), scale_by_learning_rate(learning_rate)
    return _per_example(chain(aggregate, *rest))


def _aggregate(
    limit: Scalar, multiplier: Scalar, key: int | jax.Array | None
) -> GradientTransformationExtraArgs:
    """Replaces the updates by the noisy mean of the extra argument `examples`."""
    checks.non_negative(l2_norm_clip=limit, noise_multiplier=multiplier)
    checks.finite(noise_multiplier=multiplier)
    if key is None:
        message = "With no key the noise comes from the seed 0, and gives no privacy. Pass key=."
        warnings.warn(message, stacklevel=3)
    slot, state_type = random_key(0 if key is None else key), DifferentiallyPrivateAggregateState

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("differentially_private_aggregate", state_type, state)
        key = state.rng_key
        if dtypes.is_numeric(key):
            key = jax.random.wrap_key_data(key, impl=jax.random.key_impl(slot.key))
        return Partial(_noisy_mean, key, limit, multiplier)

    return staging.composite(lambda params: state_type(slot.create(params)), [], bind, ["examples"])


def _noisy_mean(
    key: jax.Array,
    limit: jax.Array,
    multiplier: jax.Array,
    updates: Updates,
    state: DifferentiallyPrivateAggregateState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, OptState]:
    examples = jax.tree.map(
        lambda like, x: None if like is None else x.astype(like.dtype),
        updates,
        extra["examples"],
        is_leaf=paths.is_none,
    )
    sums = jax.tree.leaves(per_example_global_norm_clip(examples, limit)[0])
    kept, *keys = jax.random.split(key, len(sums) + 1)
    size = float(len(jax.tree.leaves(examples)[0])) if sums else 1.0
    deviation = multiplier * jnp.where(multiplier == 0, 0, limit)  # The limit may be infinite.
    means = each(_perturbed, sums, keys, deviation=deviation, share=jnp.asarray(1 / size))
    kept = jax.random.key_data(kept) if dtypes.is_numeric(state.rng_key) else kept
    return jax.tree.unflatten(jax.tree.structure(examples), means), state._replace(rng_key=kept)


def _perturbed(
    total: jax.Array, key: jax.Array, *, deviation: jax.Array, share: jax.Array
) -> jax.Array:
    if jnp.iscomplexobj(total):
        deviation *= 2**0.5  # A complex normal shares its variance between its parts.
    return (total + deviation * jax.random.normal(key, total.shape, total.dtype)) * share


def _per_example(tx: GradientTransformationExtraArgs) -> GradientTransformationExtraArgs:
    """Hands the batch to `tx` as `examples`, and zeros like one example as the updates."""

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        blank = jax.tree_util.tree_map_with_path(_like_one_example, updates)
        return tx.update(blank, state, params, examples=updates)

    return GradientTransformationExtraArgs(tx.init, update)


def _like_one_example(path: jax.tree_util.KeyPath, batch: jax.Array) -> jax.Array | np.ndarray:
    if jnp.ndim(batch) == 0 or len(batch) == 0:
        raise ValueError(
            f"The gradient at {paths.show(paths.plain(path))} has shape {jnp.shape(batch)}, with "
            "no examples along a first axis. Take per-example gradients with vmap(grad(...))."
        )
    if not dtypes.is_numeric(batch):
        return np.zeros(batch.shape[1:], batch.dtype)
    return jnp.zeros(batch.shape[1:], jnp.result_type(batch))
