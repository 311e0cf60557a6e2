"""Validation loss of the example's transformer, on text that no run repeats."""

import functools
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from matplotlib.figure import Figure

import mylib
from examples.language_model import batches, evaluate, schedule, train_step
from examples.transformer import Transformer

SOURCES = pathlib.Path("/usr/share/doc/python3.11/html/_sources")
PLOT = pathlib.Path("time_to_loss.png")
STEPS = 1000
Build = Callable[[mylib.Schedule], Any]


class Run(NamedTuple):
    loss: float
    seconds: float
    curve: list[tuple[float, float]]  # Seconds so far, and the loss on part of the held-out text.


@functools.cache
def corpus() -> tuple[np.ndarray, np.ndarray]:
    """Python's documentation: text to train on, and a batch from every twentieth file."""
    files = [path.read_bytes() for path in sorted(SOURCES.rglob("*.rst.txt"))]
    if not files:
        sys.exit("error: this benchmark needs Debian's python3.11-doc; `make corpus` installs it")
    held_out = files[10::20]
    del files[10::20]
    text, held_out = (np.frombuffer(b"".join(part), np.uint8) for part in (files, held_out))
    return text, batches(held_out, 1, 1024)[0]


def trainer(build: Build, steps: int, dtype: Any = np.float32) -> Callable[..., Run]:
    """A function from the peak learning rate and a seed to a run. All share one compilation."""
    model = Transformer()
    text, held_out = corpus()

    def optimizer(peak: Any) -> Any:
        return mylib.chain(mylib.clip_by_global_norm(1.0), build(schedule(peak, steps)))

    def apply(params: Any, tokens: jax.Array) -> jax.Array:
        return model.apply(mylib.tree.cast(params, np.float32), tokens)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: TrainState, batch: jax.Array, peak: jax.Array) -> TrainState:
        return train_step(state.replace(tx=optimizer(peak)), batch)[0].replace(tx=None)

    init = jax.jit(model.init)

    def run(peak: float, seed: int = 0) -> Run:
        data = batches(text, steps, seed=seed)
        params = mylib.tree.cast(init(jax.random.key(seed), data[0, :1, :-1]), dtype)
        state = TrainState(
            jnp.array(0, np.int32), apply, params, None, optimizer(peak).init(params)
        )
        state = jax.block_until_ready(advance(state, data[0], peak))
        seconds, curve = 0.0, []
        for part in np.array_split(data[1:], 10):
            start = time.perf_counter()
            for batch in part:
                state = advance(state, batch, peak)
            jax.block_until_ready(state)
            seconds += time.perf_counter() - start
            curve.append((seconds, float(evaluate(state, held_out[:128]))))
        losses = [evaluate(state, part) for part in np.split(held_out, 8)]
        return Run(float(np.mean(losses)), seconds, curve)

    return run


def steps_to_loss() -> None:
    rates = (3e-3, 6e-3, 1.2e-2)
    print(f"\n| Optimizer | Steps | {' | '.join(map(str, rates))} | Seconds |\n|{'---|' * 6}")
    contenders = {"Optax's adamw": (optax.adamw, STEPS)} | {
        name: (getattr(mylib, name), STEPS * 55 // 100)
        for name in ("muon", "soap", "normuon", "kl_soap", "shampoo", "kron")
    }
    best = {}
    for name, (build, steps) in contenders.items():
        runs = list(map(trainer(build, steps), rates))
        best[f"{name}, {steps} steps"] = min(runs)
        losses = " | ".join(f"{run.loss:.3f}" for run in runs)
        seconds = statistics.median(run.seconds for run in runs)
        print(f"| {name} | {steps} | {losses} | {seconds:.1f} |", flush=True)
    _plot(dict(list(best.items())[:3]))


def _plot(runs: dict[str, Run]) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.plot(*zip(*run.curve, strict=True), "o-", label=name)
    axes.set(xlabel="seconds of training", ylabel="validation loss (nats a byte)", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(PLOT)
    print(f"\nSaved the plot to {PLOT}")


def low_memory_loss() -> None:
    print(f"\n| AdamW, {STEPS} steps | Seeds 0, 1, 2 | Mean | Change |\n|{'---|' * 4}")

    def small(rate: mylib.Schedule) -> Any:
        return mylib.quantized(mylib.adamw(rate))

    contenders = {
        "float32": (mylib.adamw, np.float32),
        "quantized": (small, np.float32),
        "quantized, stochastically rounded": (
            lambda rate: mylib.stochastically_rounded(small(rate), 0),
            jnp.bfloat16,
        ),
        "quantized, compensated": (lambda rate: mylib.compensated(small(rate)), jnp.bfloat16),
    }
    means = []
    for name, (build, dtype) in contenders.items():
        run = trainer(build, STEPS, dtype=dtype)
        losses = [run(3e-3, seed).loss for seed in range(3)]
        means.append(statistics.mean(losses))
        shown = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"| {name} | {shown} | {means[-1]:.3f} | {means[-1] / means[0] - 1:+.2%} |", flush=True
        )
