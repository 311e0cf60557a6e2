"""Trains a byte-level transformer with mylib, then prints a sample and plots the loss."""

import argparse
import functools
import os
import pathlib
import pydoc_data.topics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
from tqdm import trange
from transformer import Transformer

import mylib

CONTEXT, BATCH = 64, 16
HELD_OUT_SHARE = 10  # One part in this many is for validation.
SHORTEST_TEXT = HELD_OUT_SHARE * (CONTEXT + 1)


def matrices(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


# Each optimizer, and a peak learning rate that suits it on this model.
OPTIMIZERS = {
    "adamw": (functools.partial(mylib.adamw, b2=0.99, weight_decay=0.1, mask=matrices), 6e-3),
    "adam": (functools.partial(mylib.adam, b2=0.99), 6e-3),
    "lamb": (functools.partial(mylib.lamb, weight_decay=0.01, mask=matrices), 2e-2),
    "rmsprop": (functools.partial(mylib.rmsprop, decay=0.99), 3e-3),
    "adagrad": (functools.partial(mylib.adagrad, initial_accumulator_value=1e-5), 3e-2),
    "fromage": (mylib.fromage, 2e-2),
    "sgd": (functools.partial(mylib.sgd, momentum=0.9), 0.3),
    "noisy_sgd": (functools.partial(mylib.noisy_sgd, eta=1e-6), 1.0),
}


def read_text(path: pathlib.Path | None) -> np.ndarray:
    """The bytes of a file, or of Python's reference manual, which repeats some of its topics."""
    if path is None:
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        return np.frombuffer("\n\n".join(dict.fromkeys(paragraphs)).encode(), np.uint8)
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if len(data) < SHORTEST_TEXT:
        sys.exit(f"error: {path} has {len(data)} bytes, and training needs {SHORTEST_TEXT}")
    return np.frombuffer(data, np.uint8)


def windows(text: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Random runs of bytes, each one longer than the context, for its last target."""
    starts = random.integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)]


def loss_of(params: Any, state: TrainState, batch: jax.Array) -> jax.Array:
    logits = state.apply_fn(params, batch[:, :-1])
    return mylib.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
    loss, grads = jax.value_and_grad(loss_of)(state.params, state, batch)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def evaluate(state: TrainState, batch: jax.Array) -> jax.Array:
    return loss_of(state.params, state, batch)


@functools.partial(jax.jit, static_argnums=2)
def sample(state: TrainState, prompt: jax.Array, length: int) -> jax.Array:
    def extend(context: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = state.apply_fn(state.params, context[None])[0, -1]
        byte = jax.random.categorical(key, logits / 0.7).astype(context.dtype)
        return jnp.append(context[1:], byte), byte

    return jax.lax.scan(extend, prompt, jax.random.split(jax.random.key(0), length))[1]


def plot(training: list[float], validation: dict[int, float], title: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(training) + 1), training, linewidth=0.7, label="training")
    axes.plot(list(validation), list(validation.values()), "o-", label="validation")
    axes.set(xlabel="step", ylabel="cross-entropy (nats a byte)", title=title)
    axes.legend()
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=pathlib.Path, metavar="FILE", help="any file (default: Python's manual)")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: %(default)s")
    add("--steps", type=int, default=1000, help="default: %(default)s")
    add("--learning-rate", type=float, help="the peak (default: one that suits the optimizer)")
    add("--plot", type=pathlib.Path, default="loss.png", metavar="PNG", help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"error: --steps must be 1 or more, but it is {args.steps}")
    if args.learning_rate is not None and not 0 < args.learning_rate < np.inf:
        sys.exit(f"error: --learning-rate must be above 0, but it is {args.learning_rate}")
    if args.plot.is_dir() or not os.access(args.plot.parent, os.W_OK):
        sys.exit(f"error: cannot write the plot to {args.plot}")
    return args


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text)
    training_text, held_out = np.split(text, [len(text) - len(text) // HELD_OUT_SHARE])
    random = np.random.default_rng(0)
    validation_batch = windows(held_out, 128, random)

    optimizer, peak = OPTIMIZERS[args.optimizer]
    schedule = mylib.warmup_cosine_decay_schedule(
        0.0, args.learning_rate or peak, warmup_steps=args.steps // 20, decay_steps=args.steps
    )
    tx = mylib.chain(mylib.clip_by_global_norm(1.0), optimizer(schedule))

    model = Transformer()
    params = jax.jit(model.init)(jax.random.key(0), validation_batch[:1, :-1])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    print(f"{mylib.tree.size(params):,} parameters, {len(text):,} bytes, {args.optimizer}")

    training, validation = [], {}
    progress = trange(1, args.steps + 1, unit="step", mininterval=1)
    for step in progress:
        state, loss = train_step(state, windows(training_text, BATCH, random))
        training.append(loss)
        if step % max(args.steps // 10, 1) == 0 or step == args.steps:
            validation[step] = float(evaluate(state, validation_batch))
            progress.set_postfix(validation=f"{validation[step]:.3f}")

    print(f"Validation loss: {validation[args.steps]:.3f} nats a byte")
    plot(jax.device_get(training), validation, args.optimizer).savefig(args.plot, format="png")
    print(f"Saved the loss plot to {args.plot}")
    written = bytes(np.asarray(sample(state, held_out[:CONTEXT], 400))).decode(errors="replace")
    # A model of arbitrary bytes can write a terminal's control codes.
    print("Sample:\n" + "".join(c if c.isprintable() or c in "\n\t" else "?" for c in written))


if __name__ == "__main__":
    main()
