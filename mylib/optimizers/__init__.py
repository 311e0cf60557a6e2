"""Optimizers, one family a file."""

from mylib.optimizers.adagrad import ScaleByRssState, adagrad, scale_by_rss
from mylib.optimizers.adam import ScaleByAdamState, adam, adamw, scale_by_adam
from mylib.optimizers.rmsprop import (
    ScaleByRmsState,
    ScaleByRmsWithCountState,
    ScaleByRStdDevState,
    ScaleByRStdDevWithCountState,
    rmsprop,
    scale_by_rms,
    scale_by_stddev,
)
from mylib.optimizers.sgd import noisy_sgd, sgd
from mylib.optimizers.trust_ratio import fromage, lamb, scale_by_trust_ratio

__all__ = [
    "ScaleByAdamState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRssState",
    "adagrad",
    "adam",
    "adamw",
    "fromage",
    "lamb",
    "noisy_sgd",
    "rmsprop",
    "scale_by_adam",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "sgd",
]
