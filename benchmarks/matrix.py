"""Muon's step beside Optax's, and the steps of the optimizers that save memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mylib
from benchmarks import timing
from benchmarks.adamw import LARGE
from benchmarks.report import Comparison, Results
from benchmarks.workloads import Size, compiled_stepping, random_tree, stepping


def hidden_matrices(width: int, layers: int, fused: bool) -> list[jax.Array]:
    """Random matrices whose singular values fall as 1/i, about as a real momentum's do."""
    attention = [(width, 3 * width), (width, width)] if fused else [(width, width)] * 4
    random = np.random.default_rng(0)

    def draw(rows: int, columns: int) -> jax.Array:
        left, right = (random.standard_normal((n, width), np.float32) for n in (rows, columns))
        return jnp.asarray(left / np.arange(1, width + 1, dtype=np.float32)) @ right.T

    return [draw(*shape) for shape in [*attention, (width, 4 * width), (4 * width, width)] * layers]


def _distance_from_polar(tx: Any, grad: jax.Array) -> float:
    u, _, vh = np.linalg.svd(np.asarray(grad, np.float64), full_matrices=False)
    return float(np.linalg.norm(tx.update(grad, tx.init(grad))[0] - u @ vh) / len(vh) ** 0.5)


def muon() -> Results:
    layers = 1 if jax.default_backend() == "cpu" else 12
    for width, fused in ((512, False), (768, True), (1024, False), (1024, True)):
        grads = hidden_matrices(width, layers, fused)
        rules = {"peer": optax.contrib.muon(1e-3), "mylib": mylib.muon(1e-3)}
        times = timing.medians({name: stepping(mylib, tx, grads) for name, tx in rules.items()})
        errors = [
            _distance_from_polar(lib.contrib.scale_by_muon(), grads[-1]) for lib in (optax, mylib)
        ]
        note = "singular values are off by {:.3f} and {:.3f}".format(*errors)
        yield Comparison(
            "Muon", f"Width {width}, {'one' if fused else 'three'} QKV", times, 2, note
        )


def low_memory() -> Results:
    plain, half = mylib.adamw(1e-3), jnp.bfloat16
    both = mylib.stochastically_rounded(mylib.quantized(plain), 0)
    # The width 608 is 19 times 32, so its tiles do not fill a vector register.
    for size in Size(1024, 2), LARGE:
        peer = stepping(mylib, plain, random_tree(size))
        for name, tx, dtype in (
            ("quantized", mylib.quantized(plain), np.float32),
            ("stochastically rounded", mylib.stochastically_rounded(plain, 0), half),
            ("compensated", mylib.compensated(plain), half),
            ("quantized, stochastically rounded", both, half),
        ):
            grads = random_tree(size, dtype)
            step, temporaries = compiled_stepping(mylib, tx, grads)
            table = mylib.describe(tx, grads)
            state, temporaries = (n / table.parameters for n in (table.state_bytes, temporaries))
            note = f"state {state:.2f} and temporaries {temporaries:.2f} bytes a parameter"
            times = timing.medians({"peer": peer, "mylib": step})
            yield Comparison(
                "Beside float32 AdamW", f"{name}, width {size.width}", times, 0.5, note
            )
