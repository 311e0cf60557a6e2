"""Agreement with each paper, on a noisy bowl."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib import contrib
from tests.contrib import references
from tests.support import assert_close, normal

STEPS = 25
START = normal(7, np.float64)
CENTRES = 2 + 0.3 * normal((STEPS, 7), np.float64, seed=1)
SETTINGS = {
    "acprop": dict(lr=0.01),
    "ademamix": dict(lr=0.05, b3=0.99),
    "adopt": dict(lr=0.1),
    "cocob": dict(alpha=5.0),
    "dadapt_adamw": dict(estim_lr0=1e-3),
    "dog": dict(init_step=("heuristic", 1e-2)),
    "dowg": dict(),
    "madgrad": dict(lr=0.1),
    "momo": dict(lr=2.0, weight_decay=0.05),
    "momo_adam": dict(lr=1.0, weight_decay=0.05, lower_bound=0.1),
    "prodigy": dict(estim_lr0=1e-2, weight_decay=0.1, safeguard_warmup=True),
    "schedule_free_sgd": dict(lr=0.5, warmup_steps=5),
    "simplified_ademamix": dict(lr=0.01, alpha=2.0),
    "sophia": dict(lr=0.1, gamma=20.0, update_interval=3),
}


def bowl(x, centre):
    return ((x - centre) ** 2).sum() / 2, x - centre


def in_leaves(x):
    return {"a": x[:3], "b": x[3:]}


def flat(tree):
    return jnp.concatenate([tree["a"], tree["b"]])


@pytest.mark.parametrize("name", SETTINGS)
def test_the_iterates_are_the_papers(name, x64):
    settings, centres = dict(SETTINGS[name]), iter(CENTRES)
    iterates = getattr(references, name)(START, lambda x: bowl(x, next(centres)), **settings)
    rate = [settings.pop("lr")] if "lr" in settings else []
    tx = getattr(contrib, name)(*rate, **settings)

    def step(carry, centre):
        params, state = carry
        value, grad = bowl(flat(params), centre)
        extra = dict(value=value, obj_fn=lambda p: jnp.sum(flat(p) ** 4) / 4)
        updates, state = tx.update(in_leaves(grad), state, params, **extra)
        params = mylib.apply_updates(params, updates)
        return (params, state), flat(params)

    params = in_leaves(jnp.asarray(START))
    ours = jax.lax.scan(step, (params, tx.init(params)), CENTRES)[1]
    assert_close(ours, np.stack(list(itertools.islice(iterates, STEPS))), 1e-9)
