"""Using again what a line search has computed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mylib import tree
from mylib._core.types import OptState, Params, Updates


def value_and_grad_from_state(
    value_fn: Callable[..., Any],
) -> Callable[..., tuple[jax.Array, Updates]]:
    """As `jax.value_and_grad`, but the result takes `state=` and looks there first.

    A line search ends by evaluating the point that the next step starts from, so this saves one
    evaluation a step. It is right only if the objective is the same at every step, and nothing
    else moves the parameters. See `lbfgs` for an example.

    Args:
      value_fn: The objective, of the parameters and any other arguments.

    Returns:
      A function of the same arguments and of `state`, which gives the value and the gradient.
    """

    def value_and_grad(
        params: Params, *fn_args: Any, state: OptState, **fn_kwargs: Any
    ) -> tuple[jax.Array, Updates]:
        # `tree.get` would also find the parameters called "value", as in an attention layer.
        found = list(filter(holds_results, jax.tree.leaves(state, is_leaf=holds_results)))
        holder = found[0] if len(found) == 1 else None
        value, grad = (holder.value, holder.grad) if holder else _look_up(state, len(found))

        def stored() -> tuple[jax.Array, Updates]:
            return jnp.asarray(value), tree.cast_like(grad, params)

        def computed() -> tuple[jax.Array, Updates]:
            loss, slope = jax.value_and_grad(value_fn)(params, *fn_args, **fn_kwargs)
            return jnp.asarray(loss, jnp.result_type(value)), slope

        is_known = jnp.isfinite(value)
        if isinstance(is_known, jax.core.Tracer):
            return jax.lax.cond(is_known, stored, computed)
        return stored() if is_known else computed()

    return value_and_grad


def without_results(state: OptState) -> OptState:
    """The state with each search's results marked unknown, for a wrapper that moves elsewhere."""

    def forget(node: Any) -> Any:
        return node._replace(value=jnp.full_like(node.value, jnp.inf))

    return jax.tree.map(
        lambda node: forget(node) if holds_results(node) else node, state, is_leaf=holds_results
    )


def holds_results(node: Any) -> bool:
    """Whether a node is the state of a search that keeps the value and the gradient."""
    return {"value", "grad"} <= set(getattr(node, "_fields", ())) and node.grad is not None


def _look_up(state: OptState, searches: int) -> tuple[Any, Any]:
    """The results in a state of the user's own making."""
    grad = None if searches else tree.get(state, "grad")
    if grad is None or (value := tree.get(state, "value")) is None:
        raise ValueError(
            f"state must hold one value and gradient, but holds {searches}. Use one "
            "scale_by_zoom_linesearch, or scale_by_backtracking_linesearch(store_grad=True)."
        )
    return value, grad
