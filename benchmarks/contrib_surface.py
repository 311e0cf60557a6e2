"""Every transformation in `contrib` but Muon, jitted, beside Optax's."""

from collections.abc import Collection
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.optimizers import LIBRARIES, TINY, Build, looping, random_tree

SIZES = {"7k": TINY, "3.2M": (512, 1)}


def _sam(library: ModuleType, **options: Any) -> Any:
    climb = library.chain(library.contrib.normalize(), library.sgd(0.05))
    return library.contrib.sam(library.sgd(1e-3, 0.9), climb, **options)


def _loss(params: Any) -> jax.Array:
    return jnp.stack([jnp.sum(x**4) for x in params.values()]).sum()


_WITH_A_RATE = (
    *("acprop", "ademamix", "simplified_ademamix", "adopt", "cocob", "dadapt_adamw", "prodigy"),
    *("dog", "dowg", "madgrad", "momo", "momo_adam", "sophia"),
    *("schedule_free_sgd", "schedule_free_adamw"),
)
BUILDS: dict[str, Build] = {
    **{name: lambda lib, name=name: getattr(lib.contrib, name)(1e-3) for name in _WITH_A_RATE},
    "galore": lambda lib: lib.contrib.galore(1e-3, rank=8),
    "mechanize": lambda lib: lib.contrib.mechanize(lib.sgd(1.0, 0.9)),
    "sam": _sam,
    "sam, opaque": lambda lib: _sam(lib, opaque_mode=True),
    "reduce_on_plateau": lambda lib: lib.contrib.reduce_on_plateau(min_scale=0.1),
    "dpsgd": lambda lib: lib.contrib.dpsgd(1e-3, 1.0, 1.0, key=0),
    "split_real_and_imaginary": lambda lib: lib.contrib.split_real_and_imaginary(lib.adam(1e-3)),
}


def _stepper(name: str, library: ModuleType, size: tuple[int, int]) -> Any:
    tx = BUILDS[name](library)
    params = random_tree(size, jnp.complex64 if name.startswith("split") else jnp.float32)
    grads = jax.tree.map(lambda x: jnp.stack([x] * 4) if name == "dpsgd" else x + 1, params)
    extra: dict[str, Any] = {}
    if name.startswith(("momo", "reduce")):
        extra = dict(value=1.0)
    elif name == "sophia":
        extra = dict(obj_fn=_loss)
    elif name == "sam, opaque":
        extra = dict(grad_fn=lambda params, i: params)

    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0], **extra)
        return library.apply_updates(carry[0], updates), state

    # Some of Optax's states share buffers with the parameters, and could not be donated.
    carry = jax.tree.map(jnp.copy, (params, tx.init(params)))
    call = looping(jax.jit(step, donate_argnums=0), carry, grads)
    # SAM alternates between two kinds of step.
    return (lambda: [call(), call()][1]) if name == "sam" else call


def contrib_surface(names: Collection[str] = BUILDS) -> None:
    timing.heading("Jitted step, contrib", "Optax")
    for name in names:
        for label, size in SIZES.items():
            contenders = {who: _stepper(name, lib, size) for who, lib in LIBRARIES.items()}
            timing.row(f"{name}, {label}", timing.medians(contenders, budget=0.2))
