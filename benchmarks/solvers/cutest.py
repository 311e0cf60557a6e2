"""`lbfgsb` beside SciPy's L-BFGS-B, on CUTEst's bounded problems as `sif2jax` has them."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import mylib
from benchmarks import report

MOST_VARIABLES, MOST_EVALUATIONS, TOLERANCE = 100, 5000, 1e-5


def problems() -> Iterator[Any]:
    """Every problem with bounds alone, and at most `MOST_VARIABLES` at its default size."""
    sif2jax = importlib.import_module("sif2jax")
    every = {
        problem.name: problem
        for problem in (*sif2jax.bounded_minimisation_problems, *sif2jax.bounded_quadratic_problems)
    }
    for _, problem in sorted(every.items()):
        if problem.y0.size <= MOST_VARIABLES:
            yield problem


def is_solved(x: Any, grad: Any, lower: Any, upper: Any) -> Any:
    """SciPy's own test: the projected gradient is within the tolerance."""
    return abs((x - grad).clip(lower, upper) - x).max() <= TOLERANCE


def by_mylib(loss: Callable, start: Any, lower: Any, upper: Any) -> tuple[np.ndarray, int]:
    """The last point and the number of evaluations."""
    tx = mylib.lbfgsb(lower, upper)

    def goes_on(carry: tuple) -> jax.Array:
        x, _, grad, _, evaluations = carry
        return ~is_solved(x, grad, lower, upper) & (evaluations < MOST_EVALUATIONS)

    def step(carry: tuple) -> tuple:
        x, value, grad, state, evaluations = carry
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        _, value, grad, info = state.linesearch
        return x + updates, value, grad, state, evaluations + info.num_linesearch_steps

    def run(x: jax.Array) -> tuple:
        first = x, *jax.value_and_grad(loss)(x), tx.init(x), jnp.int32(1)
        return jax.lax.while_loop(goes_on, step, first)

    x, *_, evaluations = jax.jit(run)(start)
    return np.asarray(x), int(evaluations)


def by_scipy(both: Callable, start: Any, lower: Any, upper: Any) -> tuple[np.ndarray, int]:
    """It may stop only for the same reasons, or when its search fails."""
    options = dict(ftol=0, gtol=TOLERANCE, maxfun=MOST_EVALUATIONS, maxiter=MOST_EVALUATIONS)
    bounds = scipy.optimize.Bounds(lower, upper)
    end = scipy.optimize.minimize(both, start, (), "L-BFGS-B", True, bounds=bounds, options=options)
    return end.x, end.nfev


def cutest() -> report.Results:
    rows = []
    for problem in problems():
        lower, upper = (np.asarray(bound, float) for bound in problem.bounds)
        box = np.clip(np.asarray(problem.y0, float), lower, upper), lower, upper
        loss = jax.jit(lambda x, problem=problem: problem.objective(x, problem.args))
        both = jax.jit(jax.value_and_grad(loss))
        row = []
        for x, evaluations in by_mylib(loss, *box), by_scipy(both, *box):
            value, grad = jax.device_get(both(x))
            row.append((is_solved(x, grad, lower, upper), evaluations, value))
        report.progress(problem.name, len(lower), *("{} {} {:.6g}".format(*cell) for cell in row))
        rows.append(row)
        jax.clear_caches()
    solved, evaluations, values = np.transpose(rows, (2, 1, 0))
    ours, theirs = evaluations[:, solved.all(0)]
    lead = np.diff(values[:, solved.all(0)], axis=0)[0] / (1 + abs(values[1, solved.all(0)]))
    yield (
        f"CUTEst, {len(rows)} bounded problems of at most {MOST_VARIABLES} variables: mylib solves "
        f"{solved[0].sum():.0f} and SciPy {solved[1].sum():.0f} (target: as many). On the "
        f"{len(ours)} that both solve, mylib takes {ours.sum() / theirs.sum():.2f}x the calls "
        f"in all, and {np.exp(np.log(ours / theirs).mean()):.2f}x in the geometric mean (target "
        f"1.2x). Its value is lower by over 1e-4 on {np.sum(lead > 1e-4)}, and higher on "
        f"{np.sum(lead < -1e-4)}."
    )
