"""Wrappers that save memory: 8-bit state, and half-precision weights that lose no steps."""

from mylib.low_precision.quantization import (
    QuantizedState,
    dequantize_state,
    quantize_state,
    quantized,
)
from mylib.low_precision.rounding import (
    CompensationState,
    StochasticRoundingState,
    compensated,
    stochastically_rounded,
)

__all__ = [
    "CompensationState",
    "QuantizedState",
    "StochasticRoundingState",
    "compensated",
    "dequantize_state",
    "quantize_state",
    "quantized",
    "stochastically_rounded",
]
