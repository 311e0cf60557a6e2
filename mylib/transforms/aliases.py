"""Other names for state classes, which programs written for Optax use."""

from mylib._core.types import EmptyState
from mylib.transforms.masking import PartitionState

AdaptiveGradClipState = EmptyState
AddDecayedWeightsState = EmptyState
ClipByGlobalNormState = EmptyState
ClipState = EmptyState
NonNegativeParamsState = EmptyState
ScaleByTrustRatioState = EmptyState
ScaleState = EmptyState
MultiTransformState = PartitionState
