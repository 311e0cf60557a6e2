"""Muon, with a step size and a weight decay that suit each kind of parameter."""

import jax
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
)
from mylib._engine import leafwise
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix.muon import orthogonalized_momentum
from mylib.optimizers.matrix.routed import descend, routed
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


def _embedding_scale(
    grad: jax.Array, state: EmptyState, param: None, *, factor: jax.Array | None
) -> tuple[jax.Array, dict]:
    return grad * (grad.shape[-1] ** 0.5 if factor is None else factor), {}


def tuned_muon(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.85,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.1,
    mask: MaskOrFn | None = None,
    embedding_scale: Scalar | None = None,
    nesterov: bool = True,
    steps: int = 4,
    mu_dtype: DTypeLike | None = None,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """The recommended optimizer: `muon`, with longer steps for embeddings and decay for matrices.

    A matrix's step is multiplied by all of a layer's inputs, and an embedding's by a single 1, so
    at one learning rate the embedding lags. Its step is therefore `sqrt(features)` times Adam's
    (Hayou and Liu, 2025, arXiv:2506.15025). That is too long for an output layer, so it applies
    only where the model has a separate head as large as its largest table.

    Args:
      learning_rate: A number or a schedule. Try four to eight times AdamW's.
      b1: The decay of the momentum, which for the other parameters is Adam's.
      b2: The decay of Adam's second moment.
      eps: Adam's.
      weight_decay: As for `adamw`.
      mask: True for the parameters to decay. None decays the matrices.
      embedding_scale: A factor in place of `sqrt(features)`. For pretrained embeddings, use 1.
      nesterov: Look one step ahead with the matrices' momentum.
      steps: For `linalg.orthogonalize`.
      mu_dtype: The dtype to store the momentum in. By default it is float32 or better.
      routing: As for `scale_by_muon`. An embedding that it marks False gets Adam's own step.

    >>> grads = {"embedding": jnp.ones((3, 16)), "head": {"kernel": jnp.ones((16, 3))}}
    >>> tx = mylib.tuned_muon(0.5)
    >>> updates, _ = tx.update(grads, tx.init(grads), grads)
    >>> updates["embedding"].mean().round(3), updates["head"]["kernel"].mean().round(3)
    (Array(-2., dtype=float32), Array(-0.5, dtype=float32))
    """
    checks.non_negative(embedding_scale=1 if embedding_scale is None else embedding_scale)
    muon = orthogonalized_momentum(b1, nesterov, eps, steps, mu_dtype)
    adam = scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype)
    tables = chain(adam, leafwise(_embedding_scale, factor=embedding_scale))
    if mask is not None:
        direction = routed(muon, adam, routing, for_tables=tables)
        return descend(direction, learning_rate, weight_decay, mask)
    decay = add_decayed_weights(weight_decay)
    direction = routed(lambda views: chain(muon(views), decay), adam, routing, for_tables=tables)
    return chain(direction, scale_by_learning_rate(learning_rate))
