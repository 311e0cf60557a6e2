"""Losses, projections and the other plain functions, jitted, beside Optax."""

import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mylib
from benchmarks import timing

# A label, `run(library, *arrays)`, and the arrays.
Case = tuple[str, Callable[..., Any], tuple]
SIZES = {"small": (8, 16), "large": (512, 1024)}


def _call(name: str, *rest: Any) -> Callable[..., Any]:
    return lambda library, *arrays: operator.attrgetter(name)(library)(*arrays, *rest)


def _losses(rows: int, columns: int) -> Iterator[Case]:
    random = np.random.default_rng(0)
    x, y, z = random.standard_normal((3, rows, columns), np.float32)
    p, labels = jax.nn.softmax(y), random.integers(columns, size=rows)
    images = x.reshape(4, -1, 4), np.eye(4)[y.reshape(4, -1, 4).argmax(-1)]
    speech = x.reshape(4, -1, columns // 8)[:, :200]
    text = random.integers(1, columns // 8, size=(4, speech.shape[1] // 4))
    groups = {
        "squared_error l2_loss huber_loss log_cosh cosine_similarity cosine_distance": (x, y),
        "kl_divergence_with_log_targets": (x, y),
        "hinge_loss perceptron_loss": (x, np.sign(y)),
        "sigmoid_binary_cross_entropy sigmoid_focal_loss sparsemax_loss": (x, np.float32(y > 0)),
        "safe_softmax_cross_entropy poly_loss_cross_entropy ranking_softmax_loss": (x, p),
        "kl_divergence generalized_kl_divergence": (x, p),
        "smooth_labels": (p, 0.1),
        "multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss": (x, labels),
        "ntxent": (x, labels % 4),
        "triplet_margin_loss": (x, y, z),
        "dice_loss binary_dice_loss multiclass_generalized_dice_loss": images,
        "ctc_loss": (speech, np.zeros(speech.shape[:2]), text, np.zeros(text.shape)),
    }
    for names, arrays in groups.items():
        for name in names.split():
            yield name, _call(f"losses.{name}"), arrays
    yield (
        "make_fenchel_young_loss",
        lambda library, *xs: library.losses.make_fenchel_young_loss(jax.nn.logsumexp)(*xs),
        (x, p),
    )


def _others(rows: int, columns: int) -> Iterator[Case]:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, rows, columns), np.float32)
    a, b = ({"w": w, "b": w[0]} for w in (x, y))
    part = x[:128, :128]
    for name in ("simplex", "l1_sphere", "l1_ball", "l2_sphere", "l2_ball", "linf_ball"):
        yield f"projection_{name}", _call(f"projections.projection_{name}"), (a,)
    for name, arrays, rest in [
        ("projections.projection_non_negative", (a,), ()),
        ("projections.projection_hypercube", (x,), ()),
        ("projections.projection_box", (x,), (-1.0, 1.0)),
        ("projections.projection_vector", (a, b), ()),
        ("projections.projection_hyperplane", (a, b), (1.0,)),
        ("projections.projection_halfspace", (a, b), (1.0,)),
        ("assignment.hungarian_algorithm", (part,), ()),
        ("assignment.base_hungarian_algorithm", (part,), ()),
        ("tree.sum", (a,), ()),
        ("tree.max", (a,), ()),
        ("tree.add_scale", (a, 0.5, b), ()),
        ("tree.allclose", (a, b), ()),
        ("tree.random_like", (jax.random.key(0), a), ()),
        ("bias_correction", (a, 0.9, 3), ()),
        ("update_moment", (a, b), (0.9, 1)),
        ("update_moment_per_elem_norm", (a, b), (0.9, 2)),
        ("update_infinity_moment", (a, b), (0.9, 1e-8)),
        ("safe_norm", (x,), (0.0,)),
        ("safe_root_mean_squares", (x,), (0.0,)),
        ("power_iteration", (x @ x.T,), ()),
        ("matrix_inverse_pth_root", (x[:128] @ x[:128].T,), (4,)),
        ("nnls", (x.T, y[0]), (50,)),
    ]:
        yield name.removeprefix("projections."), _call(name, *rest), arrays

    def smooth(library: ModuleType, v: jax.Array) -> jax.Array:
        fun = library.perturbations.make_perturbed_fun(jnp.max, 100)
        return jax.grad(fun, 1)(jax.random.key(0), v)

    def loss(w: jax.Array, batch: jax.Array) -> jax.Array:
        return jnp.tanh(batch @ w).sum()

    def summed(library: ModuleType, *args: jax.Array) -> jax.Array:
        return library.microbatch(jax.grad(loss), 1, rows // 4)(*args)

    def one_by_one(library: ModuleType, *args: jax.Array) -> Any:
        return library.microbatching.micro_grad(loss, microbatch_size=rows // 4)(*args)

    yield "make_perturbed_fun", smooth, (x[0],)
    yield "microbatch", summed, (y[:8].T, x)
    yield "micro_grad", one_by_one, (y[:8].T, x)


def _with_gradient(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda library, *xs: jax.value_and_grad(lambda *xs: run(library, *xs).sum())(*xs)


def functions_surface(budget: float = 0.05, keep: Callable[[str], Any] = bool) -> None:
    timing.heading("Jitted function", "Optax")
    for size, shape in SIZES.items():
        losses = list(_losses(*shape))
        slopes = [(f"{name} and gradient", _with_gradient(run), xs) for name, run, xs in losses]
        for name, run, arrays in [*losses, *slopes, *_others(*shape)]:
            if keep(label := f"{name}, {size}"):
                contenders = {
                    key: functools.partial(
                        jax.jit(functools.partial(run, library)), *jax.device_put(arrays)
                    )
                    for key, library in (("peer", optax), ("mylib", mylib))
                }
                timing.row(label, timing.medians(contenders, budget))
