"""KL-SOAP: SOAP, with covariances whose product best fits the gradient's second moment."""

from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
)
from mylib.optimizers.matrix.routed import descend
from mylib.optimizers.matrix.soap import adam_in_bases
from mylib.routing.choices import Routing


def scale_by_kl_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    b3: Scalar = 0.95,
    refresh_every: int = 10,
    max_size: int = 4096,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """As `scale_by_soap`, with each side's covariance taken after whitening the other side.

    Their Kronecker product is then nearest, in KL divergence, to the gradient's second moment
    (Lin et al., 2025, arXiv:2509.03378)::

        L = b3 * L + (1 - b3) * g @ R**-1 @ gᴴ
        R = b3 * R + (1 - b3) * gᴴ @ L**-1 @ g

    Args:
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that average.
      b3: The decay of the covariances.
      refresh_every: The steps between refreshes of the bases. There is also one at each of
        the first `refresh_every` steps.
      max_size: A longer side keeps the identity as its basis, and has no factors.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_kl_soap()
    >>> tx.update(grads, tx.init(grads))[0]["kernel"].diagonal().round(2)
    Array([1., 1.], dtype=float32)
    """
    return adam_in_bases(True, b1, b2, eps, b3, refresh_every, max_size, routing)


def kl_soap(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    b3: Scalar = 0.95,
    refresh_every: int = 10,
    max_size: int = 4096,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """KL-SOAP: `soap`, with bases from the Kronecker product that best fits the second moment.

    It costs what `soap` does. Choose it where a few rows or columns have most of the gradient, as
    they would otherwise decide the other side's basis. `scale_by_kl_soap` has the formula. Lin et
    al., 2025, arXiv:2509.03378.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that average.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      b3: The decay of the covariances.
      refresh_every: The steps between refreshes of the bases. There is also one at each of
        the first `refresh_every` steps.
      max_size: A longer side keeps the identity as its basis, and has no factors.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.kl_soap(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 90., 290.], dtype=float32)
    """
    direction = scale_by_kl_soap(
        b1, b2, eps, b3=b3, refresh_every=refresh_every, max_size=max_size, routing=routing
    )
    return descend(direction, learning_rate, weight_decay, mask)
