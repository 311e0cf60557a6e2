"""The less common optimizers against their papers in float64, and on their own hard inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from tests.contract.cases.parts import schedule
from tests.optimizers import references as ref
from tests.optimizers.test_references import LIMIT, SCALES, within
from tests.support import assert_close, normal, precise, updates_for

START = normal((4, 3), seed=99)

PAIRS = {
    "adabelief": (mylib.adabelief(0.1), lambda: ref.adabelief(0.1)),
    "adadelta": (mylib.adadelta(1.0), ref.adadelta),
    "adafactor": (mylib.adafactor(0.1, 3), lambda: ref.adafactor(0.1)),
    "adamax": (mylib.adamax(0.1), lambda: ref.adamax(0.1)),
    "adan": (mylib.adan(0.1), lambda: ref.adan(0.1)),
    "amsgrad": (mylib.amsgrad(0.1, b2=0.9), lambda: ref.amsgrad(0.1, b2=0.9)),
    "amsgrad-biased": (
        mylib.amsgrad(0.1, b2=0.5, bias_correction_mu=False, bias_correction_nu=False),
        lambda: ref.amsgrad(0.1, b2=0.5, debias=False),
    ),
    "distance_over_gradients": (
        mylib.scale_by_distance_over_gradients(0.1),
        lambda: ref.distance_over_gradients(precise(START), 0.1),
    ),
    "lars": (mylib.lars(0.1, 0.2), lambda: ref.lars(0.1, 0.2)),
    "lion": (mylib.lion(0.1, weight_decay=0.2), lambda: ref.lion(0.1, 0.2)),
    "lion-refined": (
        mylib.scale_by_lion(mode="refined"),
        lambda: ref.lion(-1, squash=lambda c: np.minimum(c, 1)),
    ),
    "lion-smooth": (
        mylib.scale_by_lion(mode="smooth", smooth_beta=3.0),
        lambda: ref.lion(-1, squash=lambda c: np.tanh(3 * c)),
    ),
    "nadamw": (mylib.nadamw(0.1), lambda: ref.adam(0.1, nesterov=True, decay=1e-4)),
    "novograd": (mylib.novograd(0.1, weight_decay=schedule), lambda: ref.novograd(0.1, schedule)),
    "optimistic_adam": (
        mylib.optimistic_adam_v2(0.1, alpha=0.7, beta=0.4),
        lambda: ref.optimistic(ref.adam(0.1, nesterov=True), 0.7, 0.4),
    ),
    "radam": (mylib.radam(0.1), lambda: ref.radam(0.1)),
    "radam-short": (mylib.radam(0.1, b2=0.8), lambda: ref.radam(0.1, b2=0.8)),
    "rprop": (mylib.rprop(0.1, 0.5, 1.2, 0.01, 0.13), lambda: ref.rprop(0.1, 0.01, 0.13)),
    "signum": (mylib.signum(0.1, 0.8), lambda: ref.signum(0.1, 0.8)),
    "sm3": (mylib.sm3(0.1), lambda: ref.sm3(0.1)),
    "sm3-decaying": (mylib.scale_by_sm3(0.5, 0.7), lambda: ref.sm3(-1, 0.5, 0.7)),
    "yogi": (mylib.yogi(0.1, b2=0.7), lambda: ref.yogi(0.1, b2=0.7)),
}


def as_seen(name, grad):
    """The gradient after saturation, which `docs/numerics.md` describes."""
    if name in ("novograd", "distance_over_gradients"):
        return grad * min(1, LIMIT / np.linalg.norm(grad))
    if name.startswith(("adamax", "lars", "lion", "rprop", "signum")):
        return grad
    return within(2.0**48 if name == "adafactor" else LIMIT, grad)


def compare(name, scales, dtype, tolerance):
    """Runs each sequence of scales, with the hyperparameters as constants that XLA may move."""
    tx, build = PAIRS[name]
    update = jax.jit(tx.update)
    for sizes in scales:
        state, reference = tx.init(START.astype(dtype)), build()
        for step, size in enumerate(sizes):
            grad, param = (
                normal((4, 3), dtype, step) * float(size),
                normal((4, 3), dtype, 50 + step),
            )
            updates, state = update(grad, state, param)
            assert_close(
                updates, reference(as_seen(name, precise(grad)), precise(param)), tolerance
            )


@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_the_paper_at_every_scale(name):
    compare(name, SCALES.values(), np.float32, 2e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_the_paper_in_complex_double_precision(name, x64):
    compare(name, [[1.0] * 8], np.complex128, 1e-9)


@pytest.mark.parametrize(
    ("tx", "gradients", "right"),
    [
        (mylib.rprop(0.1), [1, 1, 1, -1, 1], [-0.1, -0.12, -0.144, 0, -0.072]),
        (mylib.rprop(-0.1), [1, 1, -1, -1], [0.1, 0.12, 0, -0.06]),
        (mylib.adan(1), [1, 2, 0.5], [-1, -0.907, -0.524]),
        (mylib.radam(1, b2=0.9999), [1] * 5, [-1] * 5),
        (mylib.radam(1, b2=1 - 1e-9), [1] * 5, [-1] * 5),
        (mylib.radam(1, b2=0.0, threshold=0), [1] * 2, [-1] * 2),
        (mylib.sm3(1, 0.0), [3, 4], [-1, -0.8]),
        (mylib.adamax(1, eps=0), [0, 2], [0, -0.526]),
        (mylib.scale_by_factored_rms(step_offset=2), [1, 2, 3, 3], [1] * 4),
        (mylib.scale_by_factored_rms(decay_rate_fn=lambda t, b: b), [1], [5**0.5]),
    ],
)
def test_known_values_on_a_scalar(tx, gradients, right):
    np.testing.assert_allclose(updates_for(tx, np.float32(gradients)), right, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "value", "grad", "right"),
    [
        (dict(scaling=0.5), 1, 2, -0.25),
        (dict(scaling=lambda step: 0.5, max_learning_rate=0.1), 1, 2, -0.1),
        (dict(f_min=2, eps=1), 1, 2, 0.4),
        (dict(f_min=2, variant="sps+"), 1, 2, 0),
        ({}, 1, 0, 0),
        ({}, 1, 1e25, -1e-25),
        ({}, 1e-12, 1e-5, -1e-7),
    ],
)
def test_polyaks_step(options, value, grad, right):
    tx = mylib.polyak_sgd(**options)
    update, _ = jax.jit(tx.update)(jnp.float32(grad), tx.init(0.0), value=value)
    np.testing.assert_allclose(update, right, 1e-6)


def test_polyaks_step_needs_one_loss():
    tx = mylib.polyak_sgd()
    with pytest.raises(ValueError, match="needs the extra argument value"):
        tx.update(1.0, tx.init(0.0))
    with pytest.raises(ValueError, match="Take its mean"):
        tx.update(1.0, tx.init(0.0), value=jnp.ones(2))


@pytest.mark.parametrize("size", [1e4, 1e36])
def test_adafactor_is_finite_beside_a_zero_row_and_column(size):
    grad = np.full((130, 128), size, np.float32)
    grad[0] = grad[:, 0] = 0
    right = ref.adafactor(0.1)(precise(grad), np.ones(grad.shape))
    assert_close(updates_for(mylib.adafactor(0.1), [grad])[0], right)


def test_adafactor_takes_a_stack_of_matrices_one_by_one():
    grads, tx = normal((3, 4, 2, 5)), mylib.scale_by_factored_rms(min_dim_size_to_factor=3)
    assert_close(updates_for(tx, grads)[:, :, 1], updates_for(tx, grads[:, :, 1]))
    with pytest.raises(ValueError, match=r"not made for a gradient of shape \(4, 5\)"):
        tx.update(grads[0, :, 0], tx.init(jnp.ones((4, 4))))


@pytest.mark.parametrize("tx", [mylib.scale_by_distance_over_gradients(0.0), mylib.sm3(0.1)])
def test_a_large_leaf_takes_its_own_path_to_the_same_result(tx):
    # Tiling changes no maximum, and cancels out of a distance over a gradient.
    update, results = jax.jit(tx.update), []
    for tiles in (1, 1), (40, 40):
        state, history = tx.init(np.tile(START, tiles)), []
        for step, size in enumerate([1.0, 2.0, 1e15, 1.0]):
            grad, param = (np.tile(normal((4, 3), seed=step + s) * size, tiles) for s in (0, 9))
            updates, state = update(grad, state, param)
            history.append(updates[:4, :3])
        results.append(history)
    assert_close(*results, 1e-4)


def test_sm3_covers_every_axis():
    grads, reference = normal((4, 2, 3, 4)), ref.sm3(1)
    right = np.array([reference(g, None) for g in precise(grads)])
    assert_close(updates_for(mylib.sm3(1), grads), right)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: mylib.adabelief(0.1, b2=1), "b2"),
        (lambda: mylib.adadelta(1, rho=2), "rho"),
        (lambda: mylib.adafactor(eps=-1), "epsilon"),
        (lambda: mylib.adan(0.1, b3=1), "b3"),
        (lambda: mylib.amsgrad(0.1, mu_dtype=int), "mu_dtype"),
        (lambda: mylib.scale_by_lion(mode="soft"), "mode"),
        (lambda: mylib.polyak_sgd(variant="max"), "variant"),
        (lambda: mylib.rprop(schedule), "learning_rate"),
        (lambda: mylib.sm3(0.1, 1.5), "momentum"),
    ],
)
def test_bad_hyperparameters_are_named(build, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        build()
