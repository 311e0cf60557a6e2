"""Loss functions."""

from mylib.losses.classification import (
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)

__all__ = ["softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels"]
