"""The fused output loss beside Optax's on stored logits, and the temporaries of 8-bit steps."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mylib
from benchmarks import timing
from benchmarks.function_cases import output_layer
from benchmarks.report import Comparison, Results, progress, table
from benchmarks.temporaries import measure, transformer
from benchmarks.workloads import LIBRARIES

# Tokens, features and classes.
TIMED = (
    (2048, 256, 16_000),
    (1024, 1024, 8000),
    (8192, 256, 1000),
    (4096, 256, 512),
    (8192, 256, 256),
    (8192, 64, 10),
)


def _with_gradients(library: ModuleType, is_tied: bool, *arrays: Any) -> Any:
    def loss(features: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return output_layer(library, features, kernel.T if is_tied else kernel, labels)

    return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()


def fused_loss_time() -> Results:
    random = np.random.default_rng(0)
    for tokens, width, classes in TIMED:
        features = jnp.asarray(random.standard_normal((tokens, width), np.float32))
        kernel = jnp.asarray(random.standard_normal((width, classes), np.float32) / width**0.5)
        arrays = features, kernel, jnp.asarray(random.integers(classes, size=tokens))
        calls = {
            name: functools.partial(_with_gradients(library, False, *arrays), *arrays)
            for name, library in LIBRARIES.items()
        }
        label = f"{tokens} tokens, {width} features, {classes} classes"
        yield Comparison("Output layer and loss", label, timing.medians(calls, 0.3))


def fused_loss_memory() -> Results:
    rows = []
    for width in (1024, 2048):
        for dtype, is_tied in ("float32", False), ("float32", True), ("bfloat16", False):
            shapes = (8192, width), (100_000, width) if is_tied else (width, 100_000)
            arrays = *(jax.ShapeDtypeStruct(s, dtype) for s in shapes), np.zeros(8192, np.int32)
            peer, ours = (
                _with_gradients(library, is_tied, *arrays).memory_analysis().temp_size_in_bytes
                for library in LIBRARIES.values()
            )
            sizes = f"{peer / 2**30:.2f}", f"{ours / 2**30:.2f}", f"{peer / ours:.1f}x"
            rows.append([f"{width} features, {dtype}" + ", tied" * is_tied, *sizes, "8x"])
    yield table(
        ["GiB for 8,192 tokens, 100,000 classes", "Optax", "mylib", "Saving", "Target"], rows
    )


def eight_bit_temporaries() -> Results:
    def small(tx: Any) -> Any:
        return mylib.stochastically_rounded(mylib.quantized(tx), 0)

    adamw = mylib.adamw(1e-3)
    clipped = small(mylib.chain(mylib.clip_by_global_norm(1.0), adamw))
    cases = {
        "`adamw`": small(adamw),
        "The same with clipping, inside `apply_if_finite`": mylib.apply_if_finite(clipped, 5),
        "`tuned_muon`": small(mylib.tuned_muon(1e-3)),
    }
    forms = {"8 separate layers": (8, False), "24 scanned": (24, True)}
    rows = []
    for name, tx in cases.items():
        found = (measure(tx, transformer(2048, *form, jnp.bfloat16))[0] for form in forms.values())
        rows.append([name, *(f"{size:.2f}" for size in found), 1])
        progress(*rows[-1])
    yield table(
        ["Temporaries of 8-bit, rounded steps, in bytes a parameter", *forms, "Target"], rows
    )
