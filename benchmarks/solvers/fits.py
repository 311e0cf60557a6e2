"""A thousand small curve fits at once, beside a loop over SciPy and beside Optimistix."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import mylib
from benchmarks import report, timing

FITS, TOLERANCE = 1000, 1e-8
TIMES = np.linspace(0, 5, 50)
START = np.array([1.0, 1.0, 0.0])


def residuals(p: Any, seen: Any, xp: Any = jnp) -> Any:
    return p[0] * xp.exp(-p[1] * TIMES) + p[2] - seen


def by_scipy(data: np.ndarray) -> np.ndarray:
    """With its fastest method, on NumPy residuals and a Jacobian written out."""

    def jacobian(p: np.ndarray, seen: np.ndarray, xp: Any) -> np.ndarray:
        decay = np.exp(-p[1] * TIMES)
        return np.stack([decay, -p[0] * TIMES * decay, np.ones_like(decay)], 1)

    fit = functools.partial(scipy.optimize.least_squares, residuals, START, jacobian, method="lm")
    return np.stack([fit(args=(seen, np)).x for seen in data])


def by_mylib(seen: jax.Array) -> jax.Array:
    return mylib.minimize(residuals, START, mylib.levenberg_marquardt(), args=(seen,)).params


def by_optimistix(seen: jax.Array) -> jax.Array:
    optimistix = importlib.import_module("optimistix")
    solver = optimistix.LevenbergMarquardt(TOLERANCE, TOLERANCE)
    return optimistix.least_squares(residuals, solver, jnp.asarray(START), seen, throw=False).value


def small_fits() -> report.Results:
    random = np.random.default_rng(0)
    truths = random.uniform([1, 0.3, -1], [10, 3, 1], (FITS, 3))
    data = residuals(truths.T[..., None], random.normal(0, 0.05, (FITS, len(TIMES))), np)
    calls = {
        "SciPy": functools.partial(by_scipy, data),
        "Optimistix": functools.partial(jax.jit(jax.vmap(by_optimistix)), jnp.asarray(data)),
        "mylib": functools.partial(jax.jit(jax.vmap(by_mylib)), jnp.asarray(data)),
    }
    losses = {
        name: np.sum(residuals(np.asarray(call()).T[..., None], data, np) ** 2, 1)
        for name, call in calls.items()
    }
    least = np.nanmin(list(losses.values()), 0)
    found = {name: np.sum(loss <= least * (1 + 1e-8)) for name, loss in losses.items()}
    times = timing.medians(calls, budget=3)
    for peer, target in ("SciPy", 10), ("Optimistix", 1):
        pair = {"peer": times[peer], "mylib": times["mylib"]}
        note = f"The least loss in {found['mylib']} fits; the peer in {found[peer]}"
        yield report.Comparison("Solvers", f"{FITS} fits, against {peer}", pair, target, note)
