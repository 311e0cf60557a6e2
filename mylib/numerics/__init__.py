"""Numerical helpers, which the top level publishes."""

from mylib.numerics.gaussian import multi_normal
from mylib.numerics.iterations import matrix_inverse_pth_root, nnls, power_iteration
from mylib.numerics.safe import safe_increment, safe_norm, safe_root_mean_squares, scale_gradient

__all__ = [
    "matrix_inverse_pth_root",
    "multi_normal",
    "nnls",
    "power_iteration",
    "safe_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "scale_gradient",
]
