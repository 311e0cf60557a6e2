"""The types that transformations are made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import chex
import jax
from jax.typing import ArrayLike

__all__ = [
    "ArrayTree",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "MaskOrFn",
    "MaskedNode",
    "OptState",
    "Params",
    "ScalarOrSchedule",
    "Schedule",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
]

# Frameworks register their own nodes, so no narrower type describes a pytree.
Tree: TypeAlias = Any
ArrayTree: TypeAlias = chex.ArrayTree
Params: TypeAlias = Tree
Updates: TypeAlias = Tree
OptState: TypeAlias = Tree

Scalar: TypeAlias = float | jax.Array
# It returns a number, which Optax declares more loosely. Either's must pass for the other's.
Schedule: TypeAlias = Callable[[ArrayLike], Any]
ScalarOrSchedule: TypeAlias = Scalar | Schedule
MaskOrFn: TypeAlias = Tree | Callable[[Params], Tree]


class TransformInitFn(Protocol):
    """Builds the first state from the parameters."""

    def __call__(self, params: Params) -> OptState: ...


class TransformUpdateFn(Protocol):
    """Maps updates and a state to new updates and the next state."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None
    ) -> tuple[Updates, OptState]: ...


class TransformUpdateExtraArgsFn(Protocol):
    """An update function that takes any keyword arguments and ignores those it has no use for."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]: ...


# NumPyro, GPJax and Optax's own wrappers accept only instances of Optax's classes.
if TYPE_CHECKING:
    import optax
    from optax import EmptyState, GradientTransformation, MaskedNode

    class GradientTransformationExtraArgs(optax.GradientTransformationExtraArgs):
        """Optax declares a state to be a tree of arrays, whose fields a checker would not find."""

        init: TransformInitFn
        update: TransformUpdateExtraArgsFn

else:
    try:
        from optax import (
            EmptyState,
            GradientTransformation,
            GradientTransformationExtraArgs,
            MaskedNode,
        )
    except ImportError:

        class GradientTransformation(NamedTuple):
            """A pair of pure functions: `init(params)` and `update(updates, state, params)`."""

            init: TransformInitFn
            update: TransformUpdateFn

        class GradientTransformationExtraArgs(GradientTransformation):
            """A transformation whose `update` also takes keyword arguments, as all of ours do."""

            update: TransformUpdateExtraArgsFn

        class EmptyState(NamedTuple):
            """The state of a transformation that remembers nothing."""

        class MaskedNode(NamedTuple):
            """Stands in for the part of a tree that a mask hides. It has no leaves."""
