"""Optimizers, one family a file."""

from mylib.optimizers.adabelief import ScaleByBeliefState, adabelief, scale_by_belief
from mylib.optimizers.adadelta import ScaleByAdaDeltaState, adadelta, scale_by_adadelta
from mylib.optimizers.adafactor import FactoredState, adafactor, scale_by_factored_rms
from mylib.optimizers.adagrad import ScaleByRssState, adagrad, scale_by_rss
from mylib.optimizers.adam import ScaleByAdamState, adam, adamw, nadam, nadamw, scale_by_adam
from mylib.optimizers.adamax import adamax, adamaxw, scale_by_adamax
from mylib.optimizers.adan import ScaleByAdanState, adan, scale_by_adan
from mylib.optimizers.amsgrad import ScaleByAmsgradState, amsgrad, scale_by_amsgrad
from mylib.optimizers.distance_over_gradients import scale_by_distance_over_gradients
from mylib.optimizers.lbfgs import ScaleByLBFGSState, lbfgs, scale_by_lbfgs
from mylib.optimizers.linesearch.backtracking import (
    ScaleByBacktrackingLinesearchState,
    scale_by_backtracking_linesearch,
)
from mylib.optimizers.linesearch.reuse import value_and_grad_from_state
from mylib.optimizers.linesearch.zoom import (
    ScaleByZoomLinesearchState,
    ZoomLinesearchInfo,
    scale_by_zoom_linesearch,
)
from mylib.optimizers.lion import ScaleByLionState, lion, scale_by_lion
from mylib.optimizers.novograd import ScaleByNovogradState, novograd, scale_by_novograd
from mylib.optimizers.optimistic import (
    optimistic_adam,
    optimistic_adam_v2,
    optimistic_gradient_descent,
    scale_by_optimistic_gradient,
)
from mylib.optimizers.polyak import polyak_sgd, scale_by_polyak
from mylib.optimizers.radam import radam, scale_by_radam
from mylib.optimizers.rmsprop import (
    ScaleByRmsState,
    ScaleByRmsWithCountState,
    ScaleByRStdDevState,
    ScaleByRStdDevWithCountState,
    rmsprop,
    scale_by_rms,
    scale_by_stddev,
)
from mylib.optimizers.rprop import ScaleByRpropState, rprop, scale_by_rprop
from mylib.optimizers.sgd import noisy_sgd, sgd
from mylib.optimizers.sign import scale_by_sign, sign_sgd, signum
from mylib.optimizers.sm3 import ScaleBySM3State, scale_by_sm3, sm3
from mylib.optimizers.solvers._stopping import MinimizeResult, StopReason
from mylib.optimizers.solvers.bfgs import ScaleByBFGSState, bfgs, ssbroyden
from mylib.optimizers.solvers.lbfgsb import LBFGSBState, lbfgsb
from mylib.optimizers.solvers.levenberg_marquardt import (
    LevenbergMarquardtState,
    levenberg_marquardt,
)
from mylib.optimizers.solvers.minimize import minimize
from mylib.optimizers.solvers.simplex import SimplexState, on_simplex
from mylib.optimizers.solvers.stiefel import StiefelState, on_stiefel
from mylib.optimizers.trust_ratio import fromage, lamb, lars, scale_by_trust_ratio
from mylib.optimizers.yogi import scale_by_yogi, yogi

__all__ = [
    "FactoredState",
    "LBFGSBState",
    "LevenbergMarquardtState",
    "MinimizeResult",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAmsgradState",
    "ScaleByBFGSState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByBeliefState",
    "ScaleByLBFGSState",
    "ScaleByLionState",
    "ScaleByNovogradState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleBySM3State",
    "ScaleByZoomLinesearchState",
    "SimplexState",
    "StiefelState",
    "StopReason",
    "ZoomLinesearchInfo",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "amsgrad",
    "bfgs",
    "fromage",
    "lamb",
    "lars",
    "lbfgs",
    "lbfgsb",
    "levenberg_marquardt",
    "lion",
    "minimize",
    "nadam",
    "nadamw",
    "noisy_sgd",
    "novograd",
    "on_simplex",
    "on_stiefel",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "polyak_sgd",
    "radam",
    "rmsprop",
    "rprop",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_lion",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "sgd",
    "sign_sgd",
    "signum",
    "sm3",
    "ssbroyden",
    "value_and_grad_from_state",
    "yogi",
]
