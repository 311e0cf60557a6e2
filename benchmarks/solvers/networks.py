"""The error of a physics-informed network after equal seconds of each solver."""

import time
from typing import Any

import jax
import optax

import mylib
from benchmarks import report
from benchmarks.solvers.equations import EQUATIONS, Equation, first_layers

SECONDS = 10


def error_after(seconds: float, equation: Equation, tx: Any, library: Any) -> tuple[float, int]:
    """The error and the number of steps. Compiling is not counted."""

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        layers, state = carry
        if library is None:
            grads, extra = layers, dict(residual_fn=equation.residual, examples=equation.points())
        else:
            value, grads = library.value_and_grad_from_state(equation.loss)(layers, state=state)
            extra = dict(value=value, grad=grads, value_fn=equation.loss)
        updates, state = tx.update(grads, state, layers, **extra)
        return (mylib.apply_updates(layers, updates), state), None

    length = 4 if library is None else 50
    carry = first_layers(), tx.init(first_layers())
    carry = jax.tree.map(lambda x: x.astype(x.dtype), carry)  # Optax starts with weak types.
    run = jax.jit(lambda carry: jax.lax.scan(step, carry, length=length)[0]).lower(carry).compile()
    steps, deadline = 0, time.perf_counter() + seconds
    while True:
        later = jax.block_until_ready(run(carry))
        if time.perf_counter() > deadline:
            return float(equation.error(carry[0])), steps
        carry, steps = later, steps + length


def networks(names: tuple[str, ...] = tuple(EQUATIONS), seconds: float = SECONDS) -> report.Results:
    # Each optimizer, and the library that reads its search's state, if it has one.
    solvers = {
        "Optax's lbfgs": (optax.lbfgs(), optax),
        "bfgs": (mylib.bfgs(), mylib),
        "ssbroyden": (mylib.ssbroyden(), mylib),
        "levenberg_marquardt": (mylib.levenberg_marquardt(), None),
    }
    rows = []
    for name in names:
        results = [error_after(seconds, EQUATIONS[name], *solver) for solver in solvers.values()]
        cells = [f"{error:.1e} ({results[0][0] / error:.0f}x, {n} steps)" for error, n in results]
        rows.append([name, *cells])
        report.progress(*rows[-1])
    yield report.table((f"Error after {seconds} s (target 100x smaller)", *solvers), rows)
