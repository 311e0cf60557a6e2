"""Libraries that are written for Optax, given mylib's optimizers."""

import subprocess
import sys

import blackjax
import equinox as eqx
import flowjax.distributions
import flowjax.train
import gpjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

import mylib
from tests.support import assert_close, normal

KEY = jax.random.key(0)
BOTH = (mylib, optax)


def clipped(library, rate=0.05):
    schedule = library.cosine_decay_schedule(rate, 100)
    return library.chain(library.clip_by_global_norm(10.0), library.adam(schedule))


def test_numpyro():
    def model(data):
        mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 10))
        numpyro.sample("data", numpyro.distributions.Normal(mean, 1), obs=data)

    def fit(library):
        svi = SVI(model, autoguide.AutoDelta(model), clipped(library, 0.2), Trace_ELBO())
        return svi.run(KEY, 100, jnp.full(99, 2.0), progress_bar=False).params["mean_auto_loc"]

    assert_close(*map(fit, BOTH), 1e-4)
    assert_close(fit(mylib), np.array(2.0), 0.01)


def regression():
    x = jnp.linspace(0, 3, 12)[:, None]
    prior = gpjax.gps.Prior(gpjax.kernels.RBF(), gpjax.mean_functions.Zero())
    return dict(
        model=prior * gpjax.likelihoods.Gaussian(),
        objective=lambda model, data: -gpjax.objectives.conjugate_mll(model, data),
        train_data=gpjax.Dataset(x, jnp.sin(x) + 0.1 * normal((12, 1))),
    )


def test_gpjax(x64):
    def losses(library):
        return gpjax.fit(**regression(), optim=clipped(library), num_iters=20, verbose=False)[1]

    assert_close(*map(losses, BOTH), 1e-5)


def test_gpjax_with_mylib_standing_in_for_optax(x64, monkeypatch):
    right = gpjax.fit_lbfgs(**regression(), max_iters=40)[1]
    monkeypatch.setattr(sys.modules["gpjax.fit"], "ox", mylib)
    assert_close(gpjax.fit_lbfgs(**regression(), max_iters=40)[1], right, 1e-3)


def minimise(tx, fn=lambda x, _: jnp.sum((x["kernel"] - 2) ** 2)):
    solver = optimistix.OptaxMinimiser(tx, rtol=1e-6, atol=1e-6)
    start = {"kernel": jnp.asarray(normal((3, 2)))}
    return optimistix.minimise(fn, solver, start, max_steps=20, throw=False).value


BUILDERS = {
    "adam": lambda rate: mylib.adam(rate),
    "clipped": lambda rate: clipped(mylib, rate),
    "closure": lambda rate: mylib.adamw(lambda step: rate, mask={"kernel": True}),
    "muon": lambda rate: mylib.muon(rate),
    "wrapped": lambda rate: mylib.apply_if_finite(mylib.cautious(mylib.adam(rate)), 1),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_optimistix_compiles_once_for_every_rate(name):
    traces = []

    def fn(x, _):
        traces.append(None)
        return jnp.sum((x["kernel"] - 2) ** 2)

    first = minimise(BUILDERS[name](jnp.array(0.1)), fn)
    count = len(traces)
    second = minimise(BUILDERS[name](jnp.array(0.01)), fn)
    assert len(traces) == count
    assert fn(first, None) < fn(second, None)


def test_optimistix_takes_a_traced_rate():
    def ends(library):
        return jax.vmap(lambda rate: minimise(library.adam(rate)))(jnp.array([0.1, 0.02]))

    assert_close(*map(ends, BOTH), 1e-4)


def test_blackjax():
    def fit(library):
        vi = blackjax.meanfield_vi(lambda x: -jnp.sum((x - 1) ** 2), clipped(library))
        first = vi.init(jnp.zeros(2))
        return jax.lax.scan(lambda s, k: vi.step(k, s), first, jax.random.split(KEY, 60))[0].mu

    assert_close(*map(fit, BOTH), 1e-4)


def test_flowjax():
    def fit(library):
        start = flowjax.distributions.Normal(jnp.zeros(2))
        flow, _ = flowjax.train.fit_to_data(
            KEY, start, data=normal((200, 2)) + 1, optimizer=clipped(library), max_epochs=5,
            show_progress=False,
        )  # fmt: skip
        return jax.tree.leaves(eqx.filter(flow, eqx.is_inexact_array))

    assert_close(*map(fit, BOTH), 1e-4)


PROGRAM = """
import optax
from flax import nnx
from flax.training.train_state import TrainState

import mylib

nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), mylib.adamw(0.1), wrt=nnx.Param)
TrainState.create(apply_fn=print, params={}, tx=mylib.tuned_muon(0.1))
optax.chain(mylib.clip(1.0), mylib.adam(optax.cosine_decay_schedule(0.1, 10)))
mylib.chain(optax.clip(1.0), optax.adam(mylib.cosine_decay_schedule(0.1, 10)))
mylib.chain(0.1)
"""


def test_pyright_takes_either_librarys_optimizer_for_the_others(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text(f'{{"extraPaths": ["{mylib.__path__[0]}/.."]}}')
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if " - error" in line]
    # Only the last line is wrong.
    assert [line.split(":")[1] for line in errors] == ["12"], report
