"""The parts that optimizers are made of."""

from mylib.transforms.accumulation import ApplyEvery, TraceState, apply_every, trace
from mylib.transforms.applying import apply_updates
from mylib.transforms.clipping import clip, clip_by_global_norm
from mylib.transforms.combining import chain, named_chain, with_extra_args_support
from mylib.transforms.decay import WeightDecaySchedule, add_decayed_weights
from mylib.transforms.masking import (
    MaskedState,
    PartitionState,
    freeze,
    masked,
    partition,
    selective_transform,
)
from mylib.transforms.noise import AddNoiseState, add_noise
from mylib.transforms.scaling import (
    ScaleByScheduleState,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)

__all__ = [
    "AddNoiseState",
    "ApplyEvery",
    "MaskedState",
    "PartitionState",
    "ScaleByScheduleState",
    "TraceState",
    "WeightDecaySchedule",
    "add_decayed_weights",
    "add_noise",
    "apply_every",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "freeze",
    "identity",
    "masked",
    "named_chain",
    "partition",
    "scale",
    "scale_by_learning_rate",
    "scale_by_schedule",
    "selective_transform",
    "set_to_zero",
    "trace",
    "with_extra_args_support",
]
