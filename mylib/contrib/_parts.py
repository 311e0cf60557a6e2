"""What several families share: sums over a tree, and rules that wrap an optimizer."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from mylib._core.moments import Decay, decay_at
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Tree,
    Updates,
)
from mylib._engine import staging
from mylib._engine.slots import SharedSlot


def columns(rows: Sequence[tuple], width: int) -> list[list[jax.Array]]:
    """What `each` returned, as a list for each result. There may be no rows."""
    return [[row[i] for row in rows] for i in range(width)]


def total(terms: Sequence[jax.Array]) -> jax.Array:
    """The sum of one scalar from each leaf."""
    return jnp.stack(terms).sum() if terms else jnp.zeros((), jnp.float32)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner product, with a complex number taken as two real ones."""
    return jnp.sum((jnp.conj(a) * b).real)


def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`, or 0 with a finite derivative where `b` is 0."""
    return jnp.where(b == 0, 0, a) / jnp.where(b == 0, 1, b)


def seeded(decay: Decay, count: jax.Array) -> Decay:
    """The decay of an average that starts at its first sample, and so has no bias."""
    return decay_at(jnp.where(count == 1, 1, decay.weight), None)


@dataclasses.dataclass(frozen=True)
class _Computed(SharedSlot):
    def create(self, params: Params) -> Tree:
        return self.value(params)


def computed(start: Callable[[Params], Tree]) -> SharedSlot:
    """A field of a `treewise` rule's state that `start` makes from all the parameters."""
    return _Computed(start, None)


def following(
    base: GradientTransformation, rule: GradientTransformationExtraArgs
) -> GradientTransformationExtraArgs:
    """Runs `base`, whose state is the field `base_optimizer_state` of the rule's, then `rule`.

    The rule gets the updates that `base` emits, and the gradients as the extra tree `gradients`.
    """

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        if not hasattr(state, "base_optimizer_state"):
            raise staging.wrong_state("The wrapper", "one with a base_optimizer_state", state)
        first = bind_member(base, updates, state.base_optimizer_state)
        return Partial(_one_then_other, first, bind_member(rule, updates, state))

    return staging.composite(rule.init, [base, rule], bind)


def as_extra(name: str, tree: Tree) -> staging.Extra:
    """An extra tree for a rule, which would take a tree that is just None to be missing."""
    return {name: () if tree is None else tree}


def _one_then_other(
    base: staging.Step,
    rule: staging.Step,
    grads: Updates,
    state: OptState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, OptState]:
    updates, base_state = base(grads, state.base_optimizer_state, params, extra)
    updates, state = rule(updates, state, params, as_extra("gradients", grads))
    return updates, state._replace(base_optimizer_state=base_state)
