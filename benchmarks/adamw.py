"""AdamW, with and without clipping, beside Optax, torch and the speed of memory."""

import functools
import statistics
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState

import mylib
from benchmarks import timing, workloads
from benchmarks.report import Comparison, Results
from benchmarks.workloads import LIBRARIES, Build, Size, fresh, looping, random_tree, stepping
from examples.transformer import Transformer

LARGE, MANY, TINY = Size(608, 6), Size(64, 48), Size(16, 1)


def clipped(library: ModuleType) -> Any:
    schedule = library.warmup_cosine_decay_schedule(0.0, 1e-3, 10, 10_000)
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(schedule))


def plain(library: ModuleType) -> Any:
    return library.adamw(1e-3)


def adamw() -> Results:
    for size in (LARGE, MANY, TINY):
        yield _jitted("Clip + AdamW", clipped, size, np.float32, 2 if size == LARGE else 1)
        yield _jitted("AdamW", plain, size, np.float32, 1)
        grads = random_tree(size)
        calls = {n: stepping(lib, clipped(lib), grads, jit=False) for n, lib in LIBRARIES.items()}
        label = f"Clip + AdamW, not jitted, {size}"
        yield Comparison("AdamW", label, timing.medians(calls), 5 if size == MANY else 1)
    yield _jitted("Clip + AdamW in bfloat16", clipped, LARGE, jnp.bfloat16, 1)
    yield _first_call(MANY, True, 2)
    yield _first_call(LARGE, True, 1)
    yield _first_call(MANY, False, 1)
    yield _training(Transformer(), 16)
    yield _training(Transformer(512, 6, 8), 2)


def _jitted(title: str, build: Build, size: Size, dtype: Any, target: float) -> Comparison:
    grads, calls, temporaries = random_tree(size, dtype), {}, {}
    for name, library in LIBRARIES.items():
        calls[name], temporaries[name] = workloads.compiled_stepping(library, build(library), grads)
    is_headline = size == LARGE and dtype == np.float32
    if is_headline:
        calls["memory floor"] = _memory_floor(grads, build is clipped)
    times = timing.medians(calls, 2)
    if is_headline:
        in_torch = functools.partial(workloads.torch_stepping, "AdamW", grads, build is clipped)
        times |= timing.in_torch(in_torch)
    note = "temporaries {:.1f} and {:.1f} MB".format(*(n / 1e6 for n in temporaries.values()))
    return Comparison("AdamW", f"{title}, {size}", times, target, note)


def _memory_floor(grads: Any, clip: bool) -> timing.Call:
    """AdamW's traffic with no arithmetic: it reads the gradient, and rewrites three arrays.

    Clipping reads the gradient once more. A copy would be slower, as it also reads its target.
    """

    def move(arrays: tuple, grad: jax.Array) -> tuple:
        first, second, third = arrays
        return -first, -second, third + (grad * grad.sum() if clip else grad)

    grad, *arrays = (jnp.zeros(mylib.tree.size(grads)) for _ in range(4))
    return looping(jax.jit(move, donate_argnums=0), fresh(tuple(arrays)), fresh(grad))


def _first_call(size: Size, jit: bool, target: float) -> Comparison:
    samples: dict[str, list[float]] = {name: [] for name in LIBRARIES}
    for name, library in [*LIBRARIES.items()] * 3:
        call = stepping(library, clipped(library), random_tree(size), jit)
        samples[name].append(timing.first_seconds(call))
    times = {name: statistics.median(values) for name, values in samples.items()}
    label = f"Clip + AdamW, first call, {'' if jit else 'not '}jitted, {size}"
    return Comparison("AdamW", label, times, target)


def _training(model: Transformer, batch: int) -> Comparison:
    tokens = jnp.asarray(np.random.default_rng(0).integers(256, size=(batch, 65)))
    init, calls = jax.jit(model.init), {}
    for name, library in LIBRARIES.items():
        params = init(jax.random.key(0), tokens)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=clipped(library))
        step = jax.jit(functools.partial(_train_step, library), donate_argnums=0)
        calls[name] = looping(step, state, tokens)
    label = f"Training step, {mylib.tree.size(params) / 1e6:.2g}M parameters, {batch * 64} tokens"
    return Comparison("AdamW", label, timing.medians(calls, budget=3))


def _train_step(library: ModuleType, state: TrainState, tokens: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        logits = state.apply_fn(params, tokens[:, :-1])
        return library.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))
