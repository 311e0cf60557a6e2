"""The parts that optimizers are made of."""

from mylib.transforms.accumulation import ApplyEvery, EmaState, TraceState, apply_every, ema, trace
from mylib.transforms.applying import apply_updates
from mylib.transforms.clipping import clip, clip_by_block_rms, clip_by_global_norm
from mylib.transforms.combining import chain, named_chain, with_extra_args_support
from mylib.transforms.decay import WeightDecaySchedule, add_decayed_weights
from mylib.transforms.functions import init_empty_state, stateless, stateless_with_tree_map
from mylib.transforms.masking import (
    MaskedState,
    PartitionState,
    freeze,
    masked,
    partition,
    selective_transform,
)
from mylib.transforms.noise import AddNoiseState, add_noise
from mylib.transforms.normalizing import (
    centralize,
    normalize_by_update_norm,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
)
from mylib.transforms.per_example import per_example_global_norm_clip, per_example_layer_norm_clip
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
    "EmaState",
    "MaskedState",
    "PartitionState",
    "ScaleByScheduleState",
    "TraceState",
    "WeightDecaySchedule",
    "add_decayed_weights",
    "add_noise",
    "apply_every",
    "apply_updates",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "ema",
    "freeze",
    "identity",
    "init_empty_state",
    "masked",
    "named_chain",
    "normalize_by_update_norm",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "scale",
    "scale_by_learning_rate",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_schedule",
    "selective_transform",
    "set_to_zero",
    "stateless",
    "stateless_with_tree_map",
    "trace",
    "with_extra_args_support",
]
