import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from mylib import softmax_cross_entropy as dense
from mylib import softmax_cross_entropy_with_integer_labels as sparse
from tests.support import assert_close, normal, precise

LOGITS = normal((4, 5)) * 3
LABELS = np.array([0, 4, 2, 2])


def both(logits, labels, **options):
    """The values and gradients of both losses."""
    one_hot = jax.nn.one_hot(jnp.asarray(labels), np.shape(logits)[-1], dtype=int)
    for loss, y in ((sparse, labels), (dense, one_hot)):
        value, pullback = jax.vjp(lambda x, f=loss, y=y: f(x, y, **options), jnp.asarray(logits))
        yield precise(value), precise(pullback(jnp.ones_like(value))[0])


def test_values_and_gradients_agree_with_float64(strict):
    p = np.exp(precise(LOGITS)) / np.exp(precise(LOGITS)).sum(1, keepdims=True)
    for result in both(LOGITS, LABELS):
        assert_close(result, (-np.log(p[range(4), LABELS]), p - np.eye(5)[LABELS]))


@pytest.mark.parametrize(
    ("logits", "label", "right"),
    [
        (jnp.array([-np.inf, 0, 0]), 1, np.log(2)),
        (jnp.array([1e8, 1e8]), 0, np.log(2)),
        (jnp.array([20, 19], jnp.bfloat16), 0, np.log1p(np.exp(-1))),
        (jnp.array([np.inf, 0]), 0, 0),
        (jnp.array([-np.inf, 0]), 0, np.inf),
    ],
)
def test_hard_logits(logits, label, right):
    for value, slope in both(logits, label):
        assert_allclose(value, right, rtol=float(jnp.finfo(logits.dtype).eps) * 2)
        assert np.isfinite(slope).all()


@pytest.mark.parametrize("logits", [[1.0, 2.0], [-np.inf, -np.inf]])
def test_padding_has_no_loss_and_no_gradient(logits):
    for value, slope in both(logits, -100):
        assert value == 0
        assert (slope == 0).all()


def test_a_label_past_the_last_class_is_nan():
    assert np.isnan(sparse([1.0, 2.0], 2))


def test_bytes_are_labels():
    assert_allclose(sparse(jnp.zeros((1, 256)), np.array([255], np.uint8)), np.log(256), rtol=1e-6)


def test_where_hides_examples_or_classes():
    hidden = np.where(np.arange(4)[:, None] == 1, np.nan, LOGITS)
    kept = np.arange(4) != 1
    for (value, slope), full in zip(
        both(hidden, LABELS, where=kept), both(LOGITS, LABELS), strict=True
    ):
        assert_close((value, slope), (full[0] * kept, full[1] * kept[:, None]))
    for value, _ in both(LOGITS, LABELS, where=np.arange(5)[None] < 4):
        assert_close(value, sparse(LOGITS[:, :4], LABELS % 4) * kept)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), (2, 1)])
def test_axes_agree_with_optax(axis):
    logits = normal((3, 4, 5))
    labels = np.random.default_rng(0).integers(3, size=logits.sum(axis).shape)
    theirs = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis)
    assert_close(sparse(logits, labels, axis), theirs)
    soft = abs(normal((3, 4, 5), seed=1))
    ours, theirs = (
        jax.value_and_grad(lambda x, y, f=f: f(x, y, axis).sum(), (0, 1))(logits, soft)
        for f in (dense, optax.softmax_cross_entropy)
    )
    assert_close(ours, theirs)


def test_second_derivatives_in_forward_mode():
    p = precise(jax.nn.softmax(LOGITS[0]))
    for loss in (lambda x: sparse(x, 1), lambda x: dense(x, np.eye(5)[1])):
        assert_close(jax.jacfwd(jax.jacfwd(loss))(LOGITS[0]), np.diag(p) - np.outer(p, p))


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (sparse, np.eye(5)[LABELS], "use softmax_cross_entropy"),
        (sparse, LABELS[:, None], r"shape \(4,\)"),
        (dense, LABELS, "with_integer_labels"),
        (dense, LABELS[:, None], "with_integer_labels"),
    ],
)
def test_the_wrong_kind_of_labels_is_refused(loss, labels, message):
    with pytest.raises(ValueError, match=message):
        loss(LOGITS, labels)
