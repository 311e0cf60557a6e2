"""Wrappers, clipping, monitoring and schedules beside Optax's, all jitted."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.optimizers import LIBRARIES, TINY, Build, looping, random_tree, step_function

SIZES = {"7k": TINY, "3.3M": (512, 1)}


def _odd(step: jax.Array) -> jax.Array:
    return step % 2 == 1


STEPS: dict[str, Build] = {
    "ema": lambda lib: lib.ema(0.9),
    "clip_by_block_rms": lambda lib: lib.clip_by_block_rms(0.5),
    "scale_by_param_block_rms": lambda lib: lib.scale_by_param_block_rms(),
    "scale_by_param_block_norm": lambda lib: lib.scale_by_param_block_norm(),
    "normalize_by_update_norm": lambda lib: lib.normalize_by_update_norm(),
    "adaptive_grad_clip": lambda lib: lib.adaptive_grad_clip(0.01),
    "centralize": lambda lib: lib.centralize(),
    "keep_params_nonnegative": lambda lib: lib.keep_params_nonnegative(),
    "zero_nans": lambda lib: lib.zero_nans(),
    "stateless_with_tree_map": lambda lib: lib.stateless_with_tree_map(lambda g, p: jnp.sign(g)),
    "flatten": lambda lib: lib.flatten(lib.adam(1.0)),
    "apply_if_finite": lambda lib: lib.apply_if_finite(lib.adam(1.0), 5),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adam(1.0), _odd),
    "conditionally_transform": lambda lib: lib.conditionally_transform(lib.adam(1.0), _odd),
    "MultiSteps": lambda lib: lib.MultiSteps(lib.adam(1.0), 4),
    "MultiSteps, skip_not_finite": lambda lib: lib.MultiSteps(
        lib.adam(1.0), 4, should_skip_update_fn=lib.skip_not_finite
    ),
    "snapshot": lambda lib: lib.snapshot("norm", lib.tree.norm),
    "monitor": lambda lib: lib.monitor({"norm": lib.measure_with_ema(lib.tree.norm, 0.9)}),
    "inject_hyperparams": lambda lib: lib.inject_hyperparams(lib.adamw)(1.0),
    "lookahead": lambda lib: lib.lookahead(lib.adam(1.0), 4, 0.5),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "incremental_update": lambda lib, x, y, step: lib.incremental_update(x, y, 0.01),
    "periodic_update": lambda lib, x, y, step: lib.periodic_update(x, y, step, 4),
    "skip_large_updates": lambda lib, x, y, step: lib.skip_large_updates(x, step, y, 1.0),
    "unitwise_norm": lambda lib, x, y, step: jax.tree.map(lib.transforms.unitwise_norm, x),
    "unitwise_clip": lambda lib, x, y, step: jax.tree.map(lib.transforms.unitwise_clip, x, y, x),
    "per_example_global_norm_clip": lambda lib, x, y, step: lib.per_example_global_norm_clip(
        x, 1.0
    ),
    "per_example_layer_norm_clip": lambda lib, x, y, step: lib.per_example_layer_norm_clip(x, 1.0),
}

_SCALES = {100: 0.5, 200: 0.5, 300: 0.1}
_CYCLE = dict(init_value=0.0, peak_value=1.0, warmup_steps=10, decay_steps=100)
SCHEDULES: dict[str, Build] = {
    "piecewise_constant": lambda lib: lib.piecewise_constant_schedule(1.0, _SCALES),
    "piecewise_interpolate": lambda lib: lib.piecewise_interpolate_schedule("linear", 1.0, _SCALES),
    "linear_onecycle": lambda lib: lib.linear_onecycle_schedule(1000, 1.0),
    "cosine_onecycle": lambda lib: lib.cosine_onecycle_schedule(1000, 1.0),
    "sgdr": lambda lib: lib.sgdr_schedule([_CYCLE] * 3),
}


def _four_steps(name: str, size: tuple[int, int], lib: ModuleType) -> Callable[[], Any]:
    """Four, so that each sample holds a whole window of a wrapper that acts only sometimes."""
    tx, params = STEPS[name](lib), random_tree(size)
    if name == "lookahead":
        params = lib.LookaheadParams(params, random_tree(size))
    step = jax.jit(step_function(lib, tx), donate_argnums=0)
    # Small gradients keep the parameters in range however long this runs.
    grads = jax.tree.map(lambda x: 1e-8 * x, random_tree(size))
    call = looping(step, (params, tx.init(params)), grads)
    return lambda: [call() for _ in range(4)][-1]


def _call(name: str, size: tuple[int, int], lib: ModuleType) -> Callable[[], Any]:
    x, y = random_tree(size), random_tree(size)
    if name.startswith("per_example"):
        x = {key: leaf.reshape(16, -1) for key, leaf in x.items()}
    function = jax.jit(functools.partial(FUNCTIONS[name], lib))
    return functools.partial(function, x, y, jnp.asarray(3))


def wrappers_surface(only: str = "", budget: float = 0.25) -> None:
    """Times each name that contains one of the words in `only`, or all of them."""

    def compare(label: str, contender: Callable[[ModuleType], Callable[[], Any]]) -> None:
        if any(word in label for word in only.split() or [""]):
            calls = {side: contender(lib) for side, lib in LIBRARIES.items()}
            timing.row(label, timing.medians(calls, budget))

    timing.heading("Wrappers (four steps), functions and schedules", "Optax")
    for names, prepare in ((STEPS, _four_steps), (FUNCTIONS, _call)):
        for name in names:
            for label, size in SIZES.items():
                compare(f"{name}, {label}", functools.partial(prepare, name, size))
    for name, build in SCHEDULES.items():
        compare(name, lambda lib, b=build: functools.partial(jax.jit(b(lib)), jnp.asarray(150)))
