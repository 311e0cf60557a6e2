import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import mylib

STEPS = np.arange(0, 1300)


def fraction(begin, length):
    return np.clip((STEPS - begin) / length, 0, 1)


def wave(x):
    return np.where(x == 1, 0, (1 + np.cos(np.pi * x)) / 2)


CASES = [
    ("constant_schedule", (0.3,), 0.3),
    ("linear_schedule", (1e-9, 1, 1000), 1e-9 + (1 - 1e-9) * fraction(0, 1000)),
    ("linear_schedule", (1, 1e-9, 1000, 50), 1e-9 + (1 - 1e-9) * (1 - fraction(50, 1000))),
    ("linear_schedule", (2, 1, 0), 2),
    ("polynomial_schedule", (0, 2, 0.5, 900, -3), 2 - 2 * (1 - fraction(0, 900)) ** 0.5),
    ("polynomial_schedule", (3, 1, 2, 900, 7), 1 + 2 * (1 - fraction(7, 900)) ** 2),
    ("cosine_decay_schedule", (2, 1000), 2 * wave(fraction(0, 1000))),
    ("cosine_decay_schedule", (2, 1000, 0.1, 2), 0.2 + 1.8 * wave(fraction(0, 1000)) ** 2),
    ("exponential_decay", (2, 100, 0.5, 30), 2 * 0.5 ** (np.maximum(STEPS - 30, 0) / 100)),
    ("exponential_decay", (1, 100, 2, 0, True, 20), np.minimum(2 ** (STEPS // 100), 20)),
    ("exponential_decay", (2, 0, 0.5), 2),
    ("warmup_constant_schedule", (0, 2, 100), 2 * fraction(0, 100)),
    (
        "warmup_cosine_decay_schedule",
        (0, 2, 100, 1000, 0.5),
        np.where(STEPS < 100, STEPS / 50, 0.5 + 1.5 * wave(fraction(100, 900))),
    ),
    (
        "warmup_exponential_decay_schedule",
        (0, 2, 100, 200, 0.5, 0, False, 0.1),
        np.where(STEPS < 100, STEPS / 50, np.maximum(2 * 0.5 ** ((STEPS - 100) / 200), 0.1)),
    ),
]


@pytest.mark.parametrize(("name", "arguments", "right"), CASES)
def test_every_step_is_right_in_relative_terms(name, arguments, right):
    schedule = getattr(mylib, name)(*arguments)
    values = jax.jit(jax.vmap(schedule))(STEPS)
    assert_allclose(values, right, rtol=2e-6)
    assert_allclose(schedule(75), values[75], rtol=1e-6)
    assert_allclose(values, jax.vmap(getattr(optax, name)(*arguments))(STEPS), 1e-5, 1e-6)


@pytest.mark.parametrize(("name", "arguments", "right"), CASES)
def test_double_precision(name, arguments, right, x64, strict):
    assert_allclose(getattr(mylib, name)(*arguments)(STEPS.astype(np.int32)), right, 1e-10)


@pytest.mark.parametrize(
    "schedule",
    [
        mylib.warmup_constant_schedule(0, 1e-3, 0),
        mylib.warmup_cosine_decay_schedule(0, 1e-3, 0, 10**6),
        mylib.warmup_exponential_decay_schedule(0, 1e-3, 0, 10**9, 0.5),
    ],
)
def test_no_warm_up_starts_at_the_peak(schedule):
    assert_allclose([schedule(0), schedule(5)], 1e-3, rtol=1e-6)


def test_steps_beyond_float32_and_int32():
    assert_allclose(mylib.linear_schedule(0, 1, 4, 2**30)(2**30 + 1), 0.25, rtol=1e-6)
    assert_allclose(mylib.linear_schedule(0, 1, 10**10)(10**9), 0.1, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint8, np.int8, np.float32])
def test_the_dtype_of_the_step_does_not_matter(dtype):
    assert mylib.linear_schedule(1, 0, 1000, 5)(dtype(3)) == 1
    assert_allclose(mylib.warmup_constant_schedule(0, 1, 1000)(dtype(3)), 3e-3, rtol=1e-6)


def test_arguments_may_be_traced():
    def value(peak, warmup):
        return mylib.warmup_cosine_decay_schedule(0, peak, warmup, 100)(jnp.array([5, 100])).sum()

    assert_allclose(jax.jit(jax.value_and_grad(value))(2.0, 10), (1, 0.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mylib.cosine_decay_schedule(1, 0), "decay_steps must be"),
        (lambda: mylib.warmup_cosine_decay_schedule(0, 1, 100, 50), "includes the warm-up"),
        (lambda: mylib.warmup_constant_schedule(0, 1, -1), "warmup_steps must be"),
        (lambda: mylib.join_schedules([abs, abs], []), "2 schedules and 0 boundaries"),
        (lambda: mylib.join_schedules([abs] * 3, [5, 2]), "rising order"),
        (lambda: mylib.join_schedules([abs, 0.1], [5]), r"schedules\[1\] must be a function"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
