"""Derivatives through rounding, which are those of the value that it keeps on average.

Integer codes have no derivative, so one can pass from step to step only beside them.
"""

from typing import NamedTuple, NoReturn

import jax

from mylib._core.types import Tree


class Tracked(NamedTuple):
    """A moment's scales, and float32 zeros in its shape that have its derivative."""

    scales: jax.Array
    zeros: jax.Array


def instead_of(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`."""
    return _instead_of(exact, jax.lax.stop_gradient(rounded))


_instead_of = jax.custom_jvp(lambda exact, rounded: rounded)
_instead_of.defjvps(lambda tangent, out, exact, rounded: tangent.astype(out.dtype), None)


@jax.custom_jvp
def untracked(x: jax.Array) -> jax.Array:
    """`x`, for storing where its derivative would be lost. It refuses to have one."""
    return x


@untracked.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise ValueError(
        "quantized: 8-bit state cannot carry a derivative to the next step, and inside jit, scan "
        "or cond it cannot be given room for one. Pass differentiable=True."
    )


def is_differentiated(tree: Tree) -> bool:
    """Whether a derivative is being taken through these arrays, with no `jit` in between."""
    calls = []
    probe = jax.custom_jvp(lambda arrays: 0.0)

    @probe.defjvp
    def note(primals: tuple, tangents: tuple) -> tuple[float, float]:
        calls.append(True)
        return 0.0, 0.0

    probe([x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)])
    return bool(calls)
