"""Plain functions agree with Optax on random input, in values and in gradients."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mylib
from tests.support import assert_close, normal, random_tree

X, Y, Z = (normal((5, 5), seed=i) * 2 for i in range(3))
P = np.exp(Y) / np.exp(Y).sum(1, keepdims=True)
LABELS = np.array([0, 4, 2, 2, 0])
MASK = (Z > -1) | np.eye(5, dtype=bool)
IMAGES = normal((2, 3, 4, 3))
REGIONS = np.eye(3, dtype=np.float32)[normal((2, 3, 4, 3), seed=1).argmax(-1)]
SPEECH = normal((3, 7, 4)), np.float32(np.arange(7) >= np.c_[[7, 5, 6]])
TEXT = np.array([[1, 1, 2], [3, 2, 0], [2, 1, 1]]), np.float32(np.arange(3) >= np.c_[[3, 2, 0]])
A, B = random_tree(0), random_tree(1)
SQUARE = X @ X.T + np.eye(5, dtype=np.float32)
KEY = np.array([0, 7], np.uint32)

# The name, the arguments to differentiate, the other positional ones, and the keywords.
CASES = [
    *((f"losses.{name}", (X, Y), (), {}) for name in ("squared_error", "l2_loss", "log_cosh")),
    ("losses.huber_loss", (X, Y), (), dict(delta=1.5)),
    ("losses.cosine_similarity", (X, Y), (), dict(epsilon=15.0, axis=0)),
    ("losses.cosine_distance", (X, Y), (), dict(where=MASK)),
    ("losses.sigmoid_binary_cross_entropy", (X, P), (), {}),
    ("losses.sigmoid_focal_loss", (X, P), (), dict(alpha=0.25, gamma=1.5)),
    ("losses.hinge_loss", (X, np.sign(Y)), (), {}),
    ("losses.perceptron_loss", (X, np.sign(Y)), (), {}),
    ("losses.sparsemax_loss", (X,), (Y > 0,), {}),
    ("losses.safe_softmax_cross_entropy", (X, P), (), {}),
    ("losses.softmax_cross_entropy", (X, P), (0,), {}),
    (
        "losses.softmax_cross_entropy_with_integer_labels",
        (IMAGES,),
        (np.ones((2, 3), int), (2, 1)),
        {},
    ),
    ("losses.poly_loss_cross_entropy", (X,), (P,), dict(where=MASK)),
    ("losses.poly_loss_cross_entropy", (X, P), (), dict(axis=0, epsilon=-0.5)),
    ("losses.smooth_labels", (P, 0.1), (), {}),
    *((f"losses.multiclass_{n}_loss", (X,), (LABELS,), {}) for n in ("hinge", "perceptron")),
    ("losses.multiclass_sparsemax_loss", (X / 3,), (LABELS,), {}),
    ("losses.kl_divergence", (X, P), (), dict(where=MASK[0])),
    ("losses.generalized_kl_divergence", (X, P), (0,), {}),
    ("losses.kl_divergence_with_log_targets", (X, Y), (), {}),
    ("losses.ntxent", (X,), (LABELS, 0.3), {}),
    ("losses.triplet_margin_loss", (X, Y, Z), (), {}),
    ("losses.triplet_margin_loss", (X, Y, Z), (0, 4, 2.0, 0.5), {}),
    ("losses.ranking_softmax_loss", (X,), (P,), dict(where=MASK, weights=abs(Z))),
    ("losses.dice_loss", (IMAGES, REGIONS), (), dict(alpha=0.3, class_weights=P[0, :3])),
    ("losses.dice_loss", (IMAGES,), (REGIONS,), dict(axis=(0, 1), ignore_background=True)),
    ("losses.binary_dice_loss", (IMAGES,), (REGIONS,), {}),
    ("losses.multiclass_generalized_dice_loss", (IMAGES,), (REGIONS,), {}),
    ("losses.ctc_loss", SPEECH[:1], (SPEECH[1], *TEXT), {}),
    *(
        (f"projections.projection_{name}", (A, 2.0), (), {})
        for name in ("simplex", "l1_sphere", "l1_ball", "l2_sphere", "l2_ball")
    ),
    *((f"projections.projection_{n}", (X,), (0.5,), {}) for n in ("hypercube", "linf_ball")),
    ("projections.projection_non_negative", (A,), (), {}),
    ("projections.projection_box", (X, -P, P), (), {}),
    ("projections.projection_vector", (A, B), (), {}),
    *((f"projections.projection_{n}", (A, B, -9.0), (), {}) for n in ("hyperplane", "halfspace")),
    *((f"tree.{name}", (A, B), (), {}) for name in ("add", "sub", "mul", "div", "cast_like")),
    *((f"tree.{name}", (A,), (), {}) for name in ("sum", "max", "min", "conj", "real")),
    ("tree.scale", (0.3, A), (), {}),
    ("tree.add_scale", (A, 0.3, B), (), {}),
    ("tree.clip", (A, -0.3, 0.5), (), {}),
    ("tree.batch_shape", (A,), ((2, 1),), {}),
    ("tree.where", (), (False, A, B), {}),
    ("tree.allclose", (), (A, B, 0.1, 9.0), {}),
    ("tree.random_like", (), (KEY, A), {}),
    ("bias_correction", (A, 0.9), (3,), {}),
    ("update_moment", (A, B, 0.9), (3,), {}),
    ("update_moment_per_elem_norm", (A, B, 0.9), (2,), {}),
    ("update_infinity_moment", (A, B, 0.9, 0.1), (), {}),
    *(("safe_norm", (X,), (4.0, order, 1), {}) for order in (None, 1, 3, np.inf, -1)),
    ("safe_norm", (X,), (0.0, "nuc"), dict(keepdims=True)),
    ("safe_root_mean_squares", (X,), (0.1,), {}),
    ("scale_gradient", (A,), (0.3,), {}),
    ("power_iteration", (), (SQUARE,), dict(num_iters=3)),
    ("nnls", (), (X[:, :3], Y, 300), {}),
    ("assignment.hungarian_algorithm", (), (jnp.asarray(X),), {}),
    ("assignment.base_hungarian_algorithm", (), (jnp.asarray(X[:, :3]),), {}),
    ("microbatching.reshape_batch_axis", (IMAGES,), (2, 2), {}),
]


def agree(run, *args, tolerance=2e-5):
    """Compares `run(library, *args)`, and the gradient of a sum of its entries."""

    def both(library, *args):
        if not args:
            return run(library)
        value, pullback = jax.vjp(lambda *args: run(library, *args), *args)
        return value, pullback(jax.tree.map(lambda x: normal(x.shape, x.dtype, 5), value))

    ours, theirs = (jax.jit(both, static_argnums=0)(library, *args) for library in (mylib, optax))
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), tolerance)


@pytest.mark.parametrize(("name", "args", "rest", "options"), CASES, ids=[c[0] for c in CASES])
def test_values_and_gradients(name, args, rest, options):
    agree(lambda library, *args: operator.attrgetter(name)(library)(*args, *rest, **options), *args)


def test_the_tables_of_ctc():
    agree(lambda lib: [jnp.exp(x) for x in lib.ctc_loss_with_forward_probs(*SPEECH, *TEXT)[1:]])


def test_fenchel_young():
    agree(lambda lib, *args: lib.losses.make_fenchel_young_loss(jax.nn.logsumexp)(*args), X, P)


def test_the_inverse_root():
    agree(lambda lib: lib.matrix_inverse_pth_root(SQUARE, 4, ridge_epsilon=0.01)[0])


def test_the_normal_distribution():
    def run(library, loc, log_scale):
        distribution = library.multi_normal(loc, log_scale)
        return distribution.sample((2,), KEY), distribution.log_prob(Z)

    agree(run, X[0], P[0])


@pytest.mark.parametrize(("noise", "baseline"), [("Gumbel", True), ("Normal", False)])
def test_perturbations(noise, baseline):
    def run(library, x):
        module = library.perturbations
        smooth = module.make_perturbed_fun(jnp.floor, 20, 0.5, getattr(module, noise)(), baseline)
        return smooth(KEY, x)

    agree(run, X[0])


def test_microbatching():
    def run(library, w):
        module, batch = library.microbatching, normal((6, 5))
        kinds = list(module.AccumulationType)
        loss = lambda w, x: ((x @ w).sum() ** 2, x)  # noqa: E731
        return (
            module.microbatch(lambda x: [x * w] * 4, 0, 2, kinds)(batch),
            module.micro_vmap(jnp.dot, (None, 0), microbatch_size=3)(w, batch),
            module.micro_grad(loss, True, microbatch_size=2, metrics_fn=jnp.sum)(w, batch),
        )

    agree(run, X[0])


def test_searching_a_state():
    state = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1, 0, 3)).init(A)
    for key in ("count", "learning_rate", "w", "ScaleByAdamState"):
        ours, theirs = (library.tree.get_all_with_path(state, key) for library in (mylib, optax))
        assert repr(ours) == repr(theirs)
    for key in ("learning_rate", "w", "ScaleByAdamState"):
        ours, theirs = (library.tree.set(state, **{key: 7}) for library in (mylib, optax))
        assert_close(ours, theirs)
