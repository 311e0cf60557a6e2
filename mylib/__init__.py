"""Functional optimizers and linear-algebra primitives for JAX."""

from mylib import contrib, linalg, losses, optimizers, schedules, transforms, tree
from mylib._core.types import *
from mylib.losses import *
from mylib.optimizers import *
from mylib.schedules import *
from mylib.transforms import *
from mylib.transforms import partition as multi_transform
from mylib.tree.reductions import global_norm
