"""What an optimizer of your own is built from. `docs/adding.md` shows how."""

from mylib._core.moments import (
    Decay,
    abs_square,
    add_square,
    debiased_root,
    ema,
    ema_of_square,
    root,
)
from mylib._engine import (
    average,
    copy_of_params,
    counter,
    derived,
    each,
    filled,
    leafwise,
    random_key,
    shared,
    squares,
    treewise,
    wrapper,
    zeros,
)
from mylib.optimizers.matrix.custom import matrixwise

__all__ = [
    "Decay",
    "abs_square",
    "add_square",
    "average",
    "copy_of_params",
    "counter",
    "debiased_root",
    "derived",
    "each",
    "ema",
    "ema_of_square",
    "filled",
    "leafwise",
    "matrixwise",
    "random_key",
    "root",
    "shared",
    "squares",
    "treewise",
    "wrapper",
    "zeros",
]
