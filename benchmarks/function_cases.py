"""Every public loss, projection, primitive and schedule, and the other functions on arrays."""

import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mylib


class Case(NamedTuple):
    """`run` takes the library and the arrays. `in_torch` takes torch and the same as tensors."""

    name: str
    run: Callable[..., Any]
    arrays: tuple
    in_torch: Callable[..., Any] | None = None


def _call(name: str, *rest: Any, **options: Any) -> Callable[..., Any]:
    return lambda library, *arrays: operator.attrgetter(name)(library)(*arrays, *rest, **options)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _in_torch(name: str) -> Callable[..., Any]:
    return _call(f"nn.functional.{name}", reduction="none")


_TORCH_LOSSES = {
    "squared_error": _in_torch("mse_loss"),
    "huber_loss": _in_torch("huber_loss"),
    "cosine_similarity": _call("nn.functional.cosine_similarity"),
    "sigmoid_binary_cross_entropy": _in_torch("binary_cross_entropy_with_logits"),
    "softmax_cross_entropy": _in_torch("cross_entropy"),
    "softmax_cross_entropy_with_integer_labels": lambda torch, x, labels: _in_torch(
        "cross_entropy"
    )(torch, x, labels.long()),
    "kl_divergence": lambda *args: _in_torch("kl_div")(*args).sum(-1),
    "triplet_margin_loss": _in_torch("triplet_margin_loss"),
}


def output_layer(
    library: ModuleType, features: jax.Array, kernel: jax.Array, labels: jax.Array
) -> jax.Array:
    """The mean cross-entropy of an output layer, for which Optax has to store the logits."""
    if library is mylib:
        return mylib.losses.linear_softmax_cross_entropy(features, kernel, labels, reduction="mean")
    logits = jnp.matmul(features, kernel, preferred_element_type=jnp.float32)
    return library.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def losses(rows: int, columns: int) -> Iterator[Case]:
    """Each loss alone, and its sum with the gradient."""
    random = np.random.default_rng(0)
    x, y, z = _normal(3, rows, columns)
    p, labels = np.exp(y) / np.exp(y).sum(1, keepdims=True), random.integers(columns, size=rows)
    images = x.reshape(4, -1, 5), np.eye(5)[y.reshape(4, -1, 5).argmax(-1)]
    speech = x.reshape(4, -1, columns // 5)[:, :200]
    text = random.integers(1, columns // 5, size=(4, speech.shape[1] // 4))
    groups = {
        "squared_error l2_loss huber_loss log_cosh cosine_similarity cosine_distance": (x, y),
        "kl_divergence_with_log_targets": (x, y),
        "hinge_loss perceptron_loss": (x, np.sign(y)),
        "sigmoid_binary_cross_entropy sigmoid_focal_loss sparsemax_loss": (x, np.float32(y > 0)),
        "softmax_cross_entropy safe_softmax_cross_entropy poly_loss_cross_entropy": (x, p),
        "ranking_softmax_loss kl_divergence": (x, p),
        "generalized_kl_divergence convex_kl_divergence": (x, p),
        "softmax_cross_entropy_with_integer_labels": (x, labels),
        "multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss": (x, labels),
        "ntxent": (x, labels % 4),
        "triplet_margin_loss": (x, y, z),
        "dice_loss binary_dice_loss multiclass_generalized_dice_loss": images,
        "ctc_loss": (speech, np.zeros(speech.shape[:2]), text, np.zeros(text.shape)),
    }
    cases = [
        Case(name, _call(f"losses.{name}"), arrays, _TORCH_LOSSES.get(name))
        for names, arrays in groups.items()
        for name in names.split()
    ]

    layer = _normal(rows, 64), _normal(64, columns) / 8

    def fenchel_young(library: ModuleType, *arrays: jax.Array) -> jax.Array:
        return library.losses.make_fenchel_young_loss(jax.nn.logsumexp)(*arrays)

    for case in [
        *cases,
        Case("make_fenchel_young_loss", fenchel_young, (x, p)),
        Case("linear_softmax_cross_entropy", output_layer, (*layer, labels)),
    ]:
        yield case
        yield Case(f"{case.name} and gradient", functools.partial(_summed, case.run), case.arrays)
    yield Case("smooth_labels", _call("losses.smooth_labels", 0.1), (p,))
    yield Case(
        "ctc_loss_with_forward_probs", _call("ctc_loss_with_forward_probs"), cases[-1].arrays
    )


def _summed(run: Callable[..., Any], library: ModuleType, *arrays: jax.Array) -> Any:
    return jax.value_and_grad(lambda *xs: run(library, *xs).sum())(*arrays)


def _inverse_root(a: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(a.astype(float))
    return (vectors * values**-0.5) @ vectors.T


def _polar(a: jax.Array) -> jax.Array:
    u, _, vh = jnp.linalg.svd(a.astype(float), full_matrices=False)
    return u @ vh


def _winners(x: jax.Array) -> jax.Array:
    wins = (x == x.max(1, keepdims=True)).astype(x.dtype)
    return wins / wins.sum(1, keepdims=True)


def primitives(rows: int, columns: int) -> Iterator[Case]:
    """The peer of each is plain JAX."""
    x = _normal(rows, columns)
    part = x[:200, :300]

    def case(name: str, plain: Callable[..., Any], arrays: tuple, *rest: Any) -> Case:
        ours = _call(f"linalg.{name}", *rest)
        return Case(name, lambda lib, *xs: ours(lib, *xs) if lib is mylib else plain(*xs), arrays)

    for name in ("sum", "mean", "max", "min"):
        reduce = functools.partial(getattr(jnp, name), axis=1)
        yield case(f"{name}_as", functools.partial(reduce, keepdims=True), (x,), (rows, 1))
        yield case(f"reduce_{name}", reduce, (x,), 1)
    for name in ("all", "any"):
        yield case(f"reduce_{name}", functools.partial(getattr(jnp, name), axis=1), (x > 0,), 1)
    yield case("argmax_as", _winners, (x,), (rows, 1))
    yield case("softmax_as", jax.nn.softmax, (x,), (rows, 1))
    yield case("log_softmax_as", jax.nn.log_softmax, (x,), (rows, 1))
    yield case("logsumexp_as", lambda x: jax.nn.logsumexp(x, 1, keepdims=True), (x,), (rows, 1))
    yield case("qr", lambda a: jnp.linalg.qr(a.astype(float)), (part,))
    yield case("lstsq", lambda a, b: jnp.linalg.lstsq(a.astype(float), b)[0], (part, x[:200, 0]))
    yield case("inverse_root", _inverse_root, (part @ part.T,))
    yield case("orthogonalize", _polar, (part,))

    def chained(library: ModuleType, *arrays: jax.Array) -> jax.Array:
        return (mylib.linalg if library is mylib else jnp).einsum("ij,kj,kl", *arrays)

    yield Case("einsum", chained, (x, x, x[:, :8]))


def on_trees(a: dict[str, Any]) -> Iterator[Case]:
    """Projections and the other functions of trees."""
    b = jax.tree.map(lambda x: np.float32(0.5) + x[::-1], a)
    batch = jax.tree.map(lambda x: x.reshape(4, -1), a)
    step = np.int32(3)
    for names, arrays, rest in [
        ("simplex l1_sphere l1_ball l2_sphere l2_ball linf_ball non_negative", (a,), ()),
        ("vector", (a, b), ()),
        ("hyperplane halfspace", (a, b), (1.0,)),
        ("hypercube", (max(a.values(), key=np.size),), ()),  # Optax's takes no tree.
        ("box", (a, b, b), ()),
    ]:
        for name in names.split():
            yield Case(f"projection_{name}", _call(f"projections.projection_{name}", *rest), arrays)
    for names, arrays, rest in [
        ("tree.sum tree.max tree.min tree.norm", (a,), ()),
        ("tree.add tree.vdot tree.allclose apply_updates", (a, b), ()),
        ("tree.add_scale", (a, 0.5, b), ()),
        ("tree.random_like", (jax.random.key(0), a), ()),
        ("bias_correction", (a, 0.9, step), ()),
        ("update_moment", (a, b), (0.9, 1)),
        ("update_moment_per_elem_norm", (a, b), (0.9, 2)),
        ("update_infinity_moment", (a, b), (0.9, 1e-8)),
        ("incremental_update", (a, b), (0.01,)),
        ("periodic_update", (a, b, step), (4,)),
        ("skip_large_updates", (a, step, b), (1.0,)),
        ("per_example_global_norm_clip per_example_layer_norm_clip", (batch,), (1.0,)),
    ]:
        for name in names.split():
            yield Case(name, _call(name, *rest), arrays)


def others(rows: int, columns: int) -> Iterator[Case]:
    x, y = _normal(2, rows, columns)
    part = x[:120, :120]
    for name, arrays, rest in [
        ("assignment.hungarian_algorithm", (part,), ()),
        ("assignment.base_hungarian_algorithm", (part,), ()),
        ("safe_norm", (x,), (0.0,)),
        ("safe_root_mean_squares", (x,), (0.0,)),
        ("transforms.unitwise_norm", (x,), ()),
        ("transforms.unitwise_clip", (abs(x), abs(y), x), ()),
        ("power_iteration", (x @ x.T,), ()),
        ("matrix_inverse_pth_root", (x[:120] @ x[:120].T,), (4,)),
        ("nnls", (x.T, y[0]), (50,)),
    ]:
        yield Case(name.rpartition(".")[2], _call(name, *rest), arrays)

    def smooth(library: ModuleType, v: jax.Array) -> jax.Array:
        fun = library.perturbations.make_perturbed_fun(jnp.max, 100)
        return jax.grad(fun, 1)(jax.random.key(0), v)

    def loss(w: jax.Array, batch: jax.Array) -> jax.Array:
        return jnp.tanh(batch @ w).sum()

    def summed(library: ModuleType, *args: jax.Array) -> jax.Array:
        return library.microbatch(jax.grad(loss), 1, rows // 4)(*args)

    def one_by_one(library: ModuleType, *args: jax.Array) -> Any:
        return library.microbatching.micro_grad(loss, microbatch_size=rows // 4)(*args)

    yield Case("make_perturbed_fun", smooth, (x[0],))
    yield Case("microbatch", summed, (y[:8].T, x))
    yield Case("micro_grad", one_by_one, (y[:8].T, x))


def schedules() -> Iterator[Case]:
    scales = {100: 0.5, 200: 0.5, 300: 0.1}
    cycle = dict(init_value=0.0, peak_value=1.0, warmup_steps=10, decay_steps=100)
    for name, args in {
        "constant_schedule": (1.0,),
        "linear_schedule": (1.0, 0.0, 1000),
        "polynomial_schedule": (1.0, 0.0, 2, 1000),
        "cosine_decay_schedule": (1.0, 1000),
        "exponential_decay": (1.0, 100, 0.5),
        "warmup_constant_schedule": (0.0, 1.0, 100),
        "warmup_cosine_decay_schedule": (0.0, 1.0, 100, 1000),
        "warmup_exponential_decay_schedule": (0.0, 1.0, 100, 100, 0.5),
        "piecewise_constant_schedule": (1.0, scales),
        "piecewise_interpolate_schedule": ("linear", 1.0, scales),
        "linear_onecycle_schedule": (1000, 1.0),
        "cosine_onecycle_schedule": (1000, 1.0),
        "sgdr_schedule": ([cycle] * 3,),
    }.items():
        build = functools.cache(_call(name, *args))
        yield Case(name, lambda library, step, build=build: build(library)(step), (np.int32(150),))
