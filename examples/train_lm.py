"""Trains a byte-level transformer with mylib, then prints a sample and plots the loss."""

import argparse
import functools
import inspect
import math
import os
import pathlib
import pydoc_data.topics
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec
from language_model import (
    BATCH,
    CONTEXT,
    OPTIMIZERS,
    batches,
    evaluate,
    loss_of,
    schedule,
    train_step,
)
from layout import make_mesh, shardings_of
from matplotlib.figure import Figure
from tqdm import tqdm
from transformer import Transformer

import mylib

HELD_OUT_SHARE = 10  # One part in this many is for validation.
SHORTEST_TEXT = HELD_OUT_SHARE * (CONTEXT + 1)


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


@functools.partial(jax.jit, static_argnums=2)
def sample(state: TrainState, prompt: jax.Array, length: int) -> jax.Array:
    def extend(context: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = state.apply_fn(state.params, context[None])[0, -1]
        byte = jax.random.categorical(key, logits / 0.7).astype(context.dtype)
        return jnp.append(context[1:], byte), byte

    return jax.lax.scan(extend, prompt, jax.random.split(jax.random.key(0), length))[1]


def plot(curves: dict[str, tuple[dict, dict]]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, (training, validation) in curves.items():
        (line,) = axes.plot(list(validation), list(validation.values()), "o-", label=name)
        axes.plot(list(training), list(training.values()), color=line.get_color(), alpha=0.25)
    title = "Validation loss, and training loss behind it"
    axes.set(xlabel="step", ylabel="cross-entropy (nats a byte)", title=title)
    axes.legend()
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=pathlib.Path, metavar="FILE", help="any file (default: Python's manual)")
    add(
        "--optimizer",
        choices=OPTIMIZERS,
        nargs="+",
        default=["adamw", "tuned_muon"],
        help="each in turn",
    )
    add("--steps", type=int, default=1000, help="default: %(default)s")
    add("--learning-rate", type=float, help="the peak (default: one that suits the optimizer)")
    add("--plot", type=pathlib.Path, default="loss.png", metavar="PNG", help="default: %(default)s")
    add("--mesh", default="1x1", metavar="DATAxMODEL", help="devices (default: %(default)s)")
    add(
        "--checkpoints", type=pathlib.Path, metavar="FOLDER", help="save here, and resume from here"
    )
    add("--distributed", nargs=3, metavar=("HOST:PORT", "PROCESSES", "RANK"), help="join others")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"error: --steps must be 1 or more, but it is {args.steps}")
    if args.learning_rate is not None and not 0 < args.learning_rate < np.inf:
        sys.exit(f"error: --learning-rate must be above 0, but it is {args.learning_rate}")
    if args.plot.is_dir() or not os.access(args.plot.parent, os.W_OK):
        sys.exit(f"error: cannot write the plot to {args.plot}")
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)?", args.mesh):
        sys.exit(f"error: --mesh must be like 4 or 2x2, but it is {args.mesh}")
    args.mesh = [*map(int, args.mesh.split("x")), 1][:2]
    if BATCH % args.mesh[0]:
        sys.exit(f"error: --mesh cannot split a batch of {BATCH} in {args.mesh[0]}")
    return args


def train(
    name: str, text: np.ndarray, args: argparse.Namespace
) -> Iterator[tuple[int, TrainState, Any]]:
    """Yields the step, the state and the loss, at the start and then after each step."""
    optimizer, peak = OPTIMIZERS[name]
    rate = schedule(args.learning_rate or peak, args.steps)
    model, mesh, data = Transformer(), make_mesh(*args.mesh), batches(text, args.steps)
    initialize = functools.partial(model.init, jax.random.key(0), data[0, :1, :-1])
    if "routing" in inspect.signature(optimizer).parameters:
        shapes = jax.eval_shape(initialize)
        roles = mylib.find_roles(loss_of, shapes, model.apply, data[0])
        optimizer = functools.partial(optimizer, routing=roles)
        if jax.process_index() == 0:
            tqdm.write(f"{mylib.describe(optimizer(rate), shapes)}")
    tx = mylib.chain(mylib.clip_by_global_norm(1.0), optimizer(rate))

    def create() -> TrainState:
        return TrainState.create(apply_fn=model.apply, params=initialize(), tx=tx)

    layout = shardings_of(create, mesh)
    state = jax.jit(create, out_shardings=layout)()
    manager = args.checkpoints and ocp.CheckpointManager(
        args.checkpoints.absolute() / name,
        options=ocp.CheckpointManagerOptions(
            save_interval_steps=max(args.steps // 10, 1), max_to_keep=2
        ),
    )
    if manager and manager.latest_step() is not None:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
        print(f"Resumed at step {int(state.step)}")

    first = int(state.step)
    yield first, state, None
    advance = jax.jit(train_step, donate_argnums=0, out_shardings=(layout, None))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    for step, batch in enumerate(data[first:], first + 1):
        state, loss = advance(
            state, jax.make_array_from_callback(batch.shape, rows, batch.__getitem__)
        )
        if manager:
            manager.save(step, args=ocp.args.StandardSave(state), force=step == args.steps)
        yield step, state, loss
    if manager:
        manager.close()


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text)
    if args.distributed:
        address, processes, rank = args.distributed
        jax.distributed.initialize(address, int(processes), int(rank))
    if math.prod(args.mesh) > jax.device_count():
        sys.exit(
            f"error: --mesh needs {math.prod(args.mesh)} devices, and has {jax.device_count()}"
        )
    training_text, held_out = np.split(text, [len(text) - len(text) // HELD_OUT_SHARE])
    (validation_batch,) = batches(held_out, 1, 128)

    curves = {}
    for name in args.optimizer:
        training, validation = {}, {}
        with tqdm(desc=name, total=args.steps, unit="step", mininterval=1) as progress:
            for step, state, loss in train(name, training_text, args):
                progress.update(step - progress.n)
                if loss is not None:
                    training[step] = loss
                if (step and step % max(args.steps // 10, 1) == 0) or step >= args.steps:
                    validation[step] = float(evaluate(state, validation_batch))
                    progress.set_postfix(validation=f"{validation[step]:.3f}")
        print(f"Validation loss: {validation[step]:.4f} nats a byte, with {name}")
        curves[name] = jax.device_get(training), validation

    written = bytes(np.asarray(sample(state, held_out[:CONTEXT], 400))).decode(errors="replace")
    if jax.process_index() == 0:
        print(f"{mylib.tree.size(state.params):,} parameters, {len(text):,} bytes")
        plot(curves).savefig(args.plot, format="png")
        print(f"Saved the loss plot to {args.plot}")
        # A model of arbitrary bytes can write a terminal's control codes.
        print("Sample:\n" + "".join(c if c.isprintable() or c in "\n\t" else "?" for c in written))


if __name__ == "__main__":
    main()
