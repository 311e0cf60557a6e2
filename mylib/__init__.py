"""Functional optimizers and linear-algebra primitives for JAX."""

from mylib import (
    assignment,
    contrib,
    linalg,
    losses,
    microbatching,
    optimizers,
    perturbations,
    projections,
    schedules,
    transforms,
    tree,
    tree_utils,
)
from mylib._core.types import *
from mylib._own import *
from mylib.losses import *
from mylib.microbatching import microbatch
from mylib.numerics import *
from mylib.numerics import safe_increment as safe_int32_increment
from mylib.optimizers import *
from mylib.schedules import *
from mylib.transforms import *
from mylib.transforms import partition as multi_transform
from mylib.tree import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from mylib.tree import map_params as tree_map_params
from mylib.tree.reductions import global_norm
