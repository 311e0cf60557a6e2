"""A jitted step of each of the less common optimizers, beside Optax's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.optimizers import LIBRARIES, NAMES, TINY, Build, looping, random_tree

SIZES = {TINY: NAMES[TINY], (512, 1): "3.3M in 13 leaves"}
_BY_RATE = (
    *("adabelief", "adadelta", "adafactor", "adamax", "adamaxw", "adan", "amsgrad", "lars", "lion"),
    *("nadam", "nadamw", "novograd", "optimistic_adam_v2", "optimistic_gradient_descent"),
    *("polyak_sgd", "radam", "rprop", "sign_sgd", "signum", "sm3", "yogi"),
)


def _by_rate(name: str) -> Build:
    return lambda lib: getattr(lib, name)(1e-3)


BUILDS: dict[str, Build] = {name: _by_rate(name) for name in _BY_RATE} | {
    "scale_by_distance_over_gradients": lambda lib: lib.chain(
        lib.scale_by_distance_over_gradients()
    ),
    "lbfgs": lambda lib: lib.lbfgs(),
    "zoom line search": lambda lib: lib.chain(lib.sgd(0.5), lib.scale_by_zoom_linesearch(20)),
    "backtracking line search": lambda lib: lib.chain(
        lib.sgd(0.5), lib.scale_by_backtracking_linesearch(20, store_grad=True)
    ),
}


def _step(library: ModuleType, tx: Any, searches: bool) -> Callable[..., Any]:
    def step(carry: Any, grads: Any) -> Any:
        params, state = carry
        extra: dict[str, Any] = dict(value=1.0)
        if searches:
            # Every search is the same, from `grads` as the parameters, and ends at its first trial.
            def bowl(point: Any) -> Any:
                return sum(jnp.sum(x * x) for x in jax.tree.leaves(point)) / 2

            params, extra = grads, dict(value=1e9, grad=grads, value_fn=bowl)
        updates, state = tx.update(grads, state, params, **extra)
        return library.apply_updates(carry[0], updates), state

    return step


def optimizers_surface(names: tuple[str, ...] = tuple(BUILDS), budget: float = 0.25) -> None:
    timing.heading("Jitted step", "Optax")
    for size, label in SIZES.items():
        grads = random_tree(size)
        for name in names:
            contenders = {}
            for key, library in LIBRARIES.items():
                tx = BUILDS[name](library)
                step = _step(library, tx, name == "lbfgs" or "search" in name)
                carry = jax.tree.map(jnp.copy, (grads, tx.init(grads)))
                contenders[key] = looping(jax.jit(step, donate_argnums=0), carry, grads)
            timing.row(f"{name}, {label}", timing.medians(contenders, budget))
