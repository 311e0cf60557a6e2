"""Functions of whole pytrees."""

from mylib.tree.creation import cast, full_like, ones_like, zeros_like
from mylib.tree.reductions import norm, size, vdot

__all__ = ["cast", "full_like", "norm", "ones_like", "size", "vdot", "zeros_like"]
