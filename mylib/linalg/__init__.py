"""Linear-algebra primitives, with hand-written derivatives."""

from mylib.linalg.contraction import einsum, einsum_path
from mylib.linalg.extrema import argmax_as, max_as, min_as, reduce_max, reduce_min
from mylib.linalg.least_squares import lstsq
from mylib.linalg.logical import reduce_all, reduce_any
from mylib.linalg.polar import orthogonalize
from mylib.linalg.qr_decomposition import QRResult, qr
from mylib.linalg.roots import inverse_root
from mylib.linalg.softmax import log_softmax_as, logsumexp_as, softmax_as
from mylib.linalg.sums import mean_as, reduce_mean, reduce_sum, sum_as

__all__ = [
    "QRResult",
    "argmax_as",
    "einsum",
    "einsum_path",
    "inverse_root",
    "log_softmax_as",
    "logsumexp_as",
    "lstsq",
    "max_as",
    "mean_as",
    "min_as",
    "orthogonalize",
    "qr",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "softmax_as",
    "sum_as",
]
