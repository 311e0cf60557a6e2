"""Optimizer steps beside Optax's. A step is `update` and then `apply_updates`."""

import functools
import statistics
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import mylib
from benchmarks import timing
from examples.transformer import Transformer

LIBRARIES = {"peer": optax, "mylib": mylib}
Build = Callable[[ModuleType], Any]
# The width and depth of a transformer with so many parameters and leaves.
LARGE, MANY, TINY = (608, 6), (64, 48), (16, 1)
NAMES = {LARGE: "27M in 73 leaves", MANY: "2.4M in 577 leaves", TINY: "7k in 13 leaves"}


def clipped_adamw(library: ModuleType) -> Any:
    schedule = library.warmup_cosine_decay_schedule(0.0, 1e-3, 10, 10_000)
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(schedule))


def adamw(library: ModuleType) -> Any:
    return library.adamw(1e-3)


OTHERS: dict[str, Build] = {
    "SGD with momentum": lambda library: library.sgd(1e-3, 0.9),
    "Noisy SGD": lambda library: library.noisy_sgd(1e-3, key=0),
    "AdaGrad": lambda library: library.adagrad(1e-3),
    "RMSProp": lambda library: library.rmsprop(1e-3),
    "LAMB": lambda library: library.lamb(1e-3),
    "Fromage": lambda library: library.fromage(1e-3),
}


def random_tree(size: tuple[int, int], dtype: Any = np.float32) -> dict[str, jax.Array]:
    d, layers = size
    matrices = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    shapes = [(256, d), *(matrices + [(3 * d,), (4 * d,)] + [(d,)] * 6) * layers]
    random = np.random.default_rng(0)
    arrays = (random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    return {f"leaf{i}": jnp.asarray(array) for i, array in enumerate(arrays)}


def step_function(library: ModuleType, tx: Any) -> Callable[..., Any]:
    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return library.apply_updates(carry[0], updates), state

    return step


def looping(step: Callable[..., Any], carry: Any, data: Any) -> Callable[[], Any]:
    """Takes one more step at each call."""

    def call() -> Any:
        nonlocal carry
        carry = step(carry, data)
        return carry

    return call


def compare_steps(
    title: str,
    build: Build,
    size: tuple[int, int],
    target: float = 1.0,
    jit: bool = True,
    dtype: Any = np.float32,
) -> None:
    grads, contenders, temporaries = random_tree(size, dtype), {}, []
    for name, library in LIBRARIES.items():
        tx, params = build(library), random_tree(size, dtype)
        step, carry = step_function(library, tx), (params, tx.init(params))
        if jit:
            step = jax.jit(step, donate_argnums=0).lower(carry, grads).compile()
            temporaries.append(f"{step.memory_analysis().temp_size_in_bytes / 1e6:.1f}")
        contenders[name] = looping(step, carry, grads)
    times = timing.medians(contenders)
    if build in (adamw, clipped_adamw) and size == LARGE and dtype == np.float32 and jit:
        times |= _in_torch(grads, clip=build is clipped_adamw)
    note = f"temporaries {' and '.join(temporaries)} MB" if jit else ""
    timing.row(f"{title}, {NAMES[size]}", times, target, note)


def _in_torch(grads: dict[str, jax.Array], clip: bool) -> dict[str, float]:
    torch, device = timing.torch_if_installed()
    if not torch:
        return {}
    params = [
        torch.tensor(np.asarray(g), device=device, requires_grad=True) for g in grads.values()
    ]
    for param in params:
        param.grad = param.detach().clone()
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return timing.medians({"fused torch": timing.finished(torch, step)}, budget=0.5)


def steps() -> None:
    timing.heading("Jitted step", "Optax")
    for size in NAMES:
        compare_steps("Clip + AdamW", clipped_adamw, size, 2 if size == LARGE else 1)
        compare_steps("AdamW", adamw, size)
    compare_steps("Clip + AdamW in bfloat16", clipped_adamw, LARGE, dtype=jnp.bfloat16)
    for title, build in OTHERS.items():
        compare_steps(title, build, LARGE)


def eager() -> None:
    timing.heading("Step, not jitted", "Optax")
    for size in NAMES:
        compare_steps("Clip + AdamW", clipped_adamw, size, 5 if size == MANY else 1, jit=False)


def first_call() -> None:
    timing.heading("First call, clip + AdamW", "Optax")
    for size, jit, target in ((MANY, True, 1.5), (LARGE, True, 1), (MANY, False, 1)):
        samples: dict[str, list[float]] = {name: [] for name in LIBRARIES}
        for name, library in [*LIBRARIES.items()] * 3:
            tx, grads = clipped_adamw(library), random_tree(size)
            carry = random_tree(size), tx.init(grads)
            step = step_function(library, tx)
            jax.clear_caches()
            call = looping(jax.jit(step, donate_argnums=0) if jit else step, carry, grads)
            samples[name].append(timing.seconds(call))
        times = {name: statistics.median(values) for name, values in samples.items()}
        timing.row(f"{'Trace + compile' if jit else 'Not jitted'}, {NAMES[size]}", times, target)


def training() -> None:
    timing.heading("Whole Flax training step, clip + AdamW", "Optax")
    for model, batch in ((Transformer(), 16), (Transformer(512, 6, 8), 2)):
        tokens = jnp.asarray(np.random.default_rng(0).integers(256, size=(batch, 65)))
        init, contenders = jax.jit(model.init), {}
        for name, library in LIBRARIES.items():
            params = init(jax.random.key(0), tokens)
            state = TrainState.create(
                apply_fn=model.apply, params=params, tx=clipped_adamw(library)
            )
            step = jax.jit(functools.partial(_train_step, library), donate_argnums=0)
            contenders[name] = looping(step, state, tokens)
        label = f"{mylib.tree.size(params) / 1e6:.2g}M parameters, {batch * 64} tokens"
        timing.row(label, timing.medians(contenders, budget=3))


def _train_step(library: ModuleType, state: TrainState, tokens: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        logits = state.apply_fn(params, tokens[:, :-1])
        return library.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))
