import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mylib.linalg import lstsq
from tests.linalg.derivatives import assert_pullback_is_right, assert_second_order_is_right
from tests.support import assert_close, normal, precise


def reference(a, b, damping=0.0):
    u, s, vh = np.linalg.svd(precise(a), full_matrices=False)
    gains = s / (s**2 + np.asarray(damping)[..., None])
    return vh.conj().mT @ (gains[..., None] * (u.conj().mT @ precise(b)))


@pytest.mark.parametrize("shape", [(7, 3), (3, 7), (300, 4, 4)], ids=str)
def test_agrees_with_the_svd_at_any_damping_and_scale(shape, strict):
    a = normal(shape, np.complex64) + 6 * np.eye(*shape[-2:], dtype=np.float32)
    b = normal((*shape[:-1], 2), np.complex64, seed=1)
    for size in np.float32([1, 1e-25, 1e25]):
        assert_close(lstsq(a * size, b), reference(a * size, b))
    for damping in (0.0, 0.5, 1e12):
        assert_close(lstsq(a, b, damping=np.float32(damping)), reference(a, b, damping))


def test_vectors_and_dampings_broadcast_over_a_batch():
    a, b, damping = normal((2, 5, 3)), normal((2, 5), seed=1), [0.0, 2.0]
    assert_close(lstsq(a, b, damping=damping), reference(a, b[..., None], damping)[..., 0])
    assert_close(lstsq(a[0], b[0], damping=damping), reference(a[0], b[:1].T, damping)[..., 0])
    assert_close(lstsq(a, b[0].tolist()), reference(a, b[:1].T)[..., 0])


def test_columns_of_very_different_scales_are_not_dependent():
    a, scales = normal((9, 3)), np.float32([1e-12, 1, 1e12])
    assert_close(lstsq(a * scales, a.sum(1)) * scales, np.ones(3))


@pytest.mark.parametrize("rows", [4, 300, 20_000])
def test_dependence_gives_nan_for_its_own_matrix_unless_damping_settles_it(rows):
    a, b = normal((20, rows, 4)), normal((20, rows), seed=1)
    a[1:, :, 3] = (a[1:, :, :3] @ normal((19, 3, 1), seed=2))[..., 0]
    a[1] = 0
    for x in lstsq(a, b), lstsq(a.mT, b[:, :4]):
        assert np.isfinite(x[0]).all()
        assert np.isnan(x[1:]).all()
    assert_close(lstsq(a, b, damping=rows), reference(a, b[..., None], rows)[..., 0], 1e-4)


@pytest.mark.parametrize("shape", [(4, 2), (2, 4)], ids=str)
def test_derivatives_in_the_matrix_the_right_side_and_the_damping(shape, x64):
    def unpacked(solve):
        return lambda x, **flags: solve(x[:, 1:], x[:, :1], damping=x[0, 0].real ** 2, **flags)

    both = (shape[0], shape[1] + 1)
    assert_pullback_is_right(unpacked(lstsq), unpacked(reference), normal(both, np.complex128))
    assert_second_order_is_right(unpacked(lstsq), normal(both, np.float64))


def test_the_derivative_in_a_damping_of_zero():
    assert_close(jax.grad(lambda d: lstsq([[2.0]], [6.0], damping=d)[0])(0.0), -0.75)


def test_dtypes_and_empty_systems():
    assert lstsq(jnp.eye(2, dtype=jnp.bfloat16), [1, 2]).dtype == jnp.bfloat16
    assert_close(lstsq([[2], [0]], [3, 1]), np.array([1.5]))
    assert lstsq(np.zeros((0, 2)), np.zeros(0)).tolist() == [0, 0]


def test_bad_input():
    with pytest.raises(ValueError, match=r"b of shape \(2,\)"):
        lstsq(np.ones((3, 2)), np.ones(2))
    with pytest.raises(ValueError, match="damping must be"):
        lstsq(np.eye(2), np.ones(2), damping=-1)


def test_a_large_ill_conditioned_system_keeps_the_digits_that_it_can():
    left, right = (np.linalg.qr(normal((rows, 128), np.float64, rows)).Q for rows in (200, 128))
    a = (left * np.geomspace(1, 1e-4, 128) @ right).astype(np.float32)
    b = a @ normal((128, 1))
    assert_close(lstsq(a, b), reference(a, b), 1e-3)
