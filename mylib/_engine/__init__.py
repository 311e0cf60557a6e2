"""Runs a rule over a tree, and owns its structure, dtypes, counting and checks."""

from mylib._engine.hyperparameters import average, unless_zero
from mylib._engine.rules import each, leafwise, treewise
from mylib._engine.slots import random_key, squares, zeros

__all__ = [
    "average",
    "each",
    "leafwise",
    "random_key",
    "squares",
    "treewise",
    "unless_zero",
    "zeros",
]
