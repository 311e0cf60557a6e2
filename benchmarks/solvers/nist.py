"""NIST's nonlinear regression problems, read from lmfit's source package."""

import functools
import pathlib
import re
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.numpy import exp, pi

import mylib
from benchmarks import report

FOLDER = pathlib.Path(__file__).parents[2] / ".cache/problems"
MOST_STEPS = 5000


def _rational(b: jax.Array, x: jax.Array) -> jax.Array:
    top, bottom = jnp.split(b, [len(b) // 2 + 1])
    return jnp.polyval(top[::-1], x) / (1 + x * jnp.polyval(bottom[::-1], x))


def _seasons(b: jax.Array, x: jax.Array) -> jax.Array:
    waves = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(
        c * jnp.cos(2 * pi * x / t) + s * jnp.sin(2 * pi * x / t) for t, c, s in waves
    )


def _peaks(b: jax.Array, x: jax.Array) -> jax.Array:
    return b[0] * exp(-b[1] * x) + sum(
        a * exp(-(((x - c) / w) ** 2)) for a, c, w in (b[2:5], b[5:])
    )


# Each key matches the names of the problems that have the model.
MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD|Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _seasons,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss": _peaks,
    "Hahn1|Kirby2|Thurber": _rational,
    "Lanczos": lambda b, x: sum(size * exp(-rate * x) for size, rate in b.reshape(3, 2)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
}


class Problem(NamedTuple):
    name: str
    starts: np.ndarray
    certified: np.ndarray
    data: np.ndarray  # The response, and then a row for each predictor.

    def residuals(self, b: jax.Array) -> jax.Array:
        model = next(model for names, model in MODELS.items() if re.match(names, self.name))
        y, *predictors = self.data
        return model(b, *predictors) - (np.log(y) if self.name == "Nelson" else y)

    def digits(self, b: jax.Array) -> float:
        """How many digits of the worst parameter agree. NIST certifies 11."""
        error = np.nan_to_num(np.abs(np.asarray(b) / self.certified - 1), nan=1).max()
        return float(np.log10(1 / np.clip(error, 1e-11, 1)))


def problems() -> Iterator[Problem]:
    if not (archives := sorted(FOLDER.glob("lmfit-*.tar.gz"))):
        raise SystemExit(
            "NIST's problems are missing. Run `make bench-solvers`, which fetches them."
        )
    with tarfile.open(archives[-1]) as archive:
        for path in sorted(archive.getnames()):
            if match := re.search(r"NIST_STRD/(\w+)\.dat$", path):
                text = archive.extractfile(path).read().decode()
                values = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)", text, re.MULTILINE)).T
                data = np.loadtxt(text.rpartition("\nData:")[2].splitlines()[1:]).T
                yield Problem(match[1], values[:2], values[2], data)


def nist() -> report.Results:
    """SciPy gets exact Jacobians, and is run with its default tolerances and with the tightest."""
    tight = dict(ftol=1e-15, xtol=1e-15, gtol=1e-15, max_nfev=MOST_STEPS)
    peers = {
        "SciPy, defaults": {},
        "SciPy trf, tight": tight,
        "SciPy lm, tight": tight | dict(method="lm"),
    }
    tx, rows = mylib.levenberg_marquardt(), []
    for problem in problems():
        residuals = jax.jit(problem.residuals)
        peer = functools.partial(scipy.optimize.least_squares, residuals)
        jacobian = jax.jit(jax.jacfwd(residuals))
        for number, start in enumerate(problem.starts, 1):
            ours = mylib.minimize(residuals, start, tx, max_steps=MOST_STEPS)
            with np.errstate(all="ignore"):
                ends = [peer(start, jacobian, **options).x for options in peers.values()]
            rows.append([problem.digits(end) for end in (ours.params, *ends)])
            reason = mylib.StopReason(int(ours.reason)).name
            report.progress(problem.name, number, np.round(rows[-1], 1), ours.steps, reason)
    yield report.table(
        (f"NIST, {len(rows)} runs", "4 digits", "6 digits", "8 digits"),
        (
            (name, *(np.sum(digits >= least) for least in (4, 6, 8)))
            for name, digits in zip(["mylib", *peers], np.transpose(rows), strict=True)
        ),
    )
