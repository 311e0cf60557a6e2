"""The top-level names that Optax does not have."""

from mylib import rules, testing
from mylib._engine.placement import state_shardings
from mylib._engine.views import MatrixAxes
from mylib._inspection.describing import describe
from mylib.low_precision import *
from mylib.optimizers.matrix import *
from mylib.transforms.caution import cautious, cautious_weight_decay
from mylib.transforms.sphere import HyperballState, hyperball
