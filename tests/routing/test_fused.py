"""A fused matrix steps as its parts would if they were separate parameters."""

import numpy as np
import pytest

import mylib
from tests.support import assert_close, normal, train


@pytest.mark.parametrize(("name", "parts", "cuts"), [("muon", 2, [4]), ("soap", (4, 2, 2), [4, 6])])
def test_parts_step_as_separate_matrices(name, parts, cuts):
    params, *grads = (normal((2, 8, 4), seed=seed) for seed in range(3))
    build = getattr(mylib, name)
    fused = train(build(0.1, routing=mylib.MatrixAxes(2, 1, parts)), params, grads)[0]
    params, *grads = (np.split(x, cuts, axis=1) for x in (params, *grads))
    apart = train(build(0.1, routing=mylib.MatrixAxes(2, 1)), params, grads)[0]
    assert_close(fused, np.concatenate(apart, axis=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1, 3), "must exactly fill axis 1"),
        ((0, 1, (4, 3)), "must exactly fill axis 1"),
        ((0, 1, 0), "parts must be 1 or more"),
        (((), 1), "inputs must be one integer or several"),
        ((0, 1.5), "outputs must be one integer or several"),
    ],
)
def test_axes_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mylib.muon(0.1, routing=mylib.MatrixAxes(*arguments)).init(np.ones((4, 8)))
