"""Large batches in little memory."""

from mylib.microbatching.accumulators import AccumulationType, Accumulator
from mylib.microbatching.batching import micro_grad, micro_vmap, microbatch, reshape_batch_axis

__all__ = [
    "AccumulationType",
    "Accumulator",
    "micro_grad",
    "micro_vmap",
    "microbatch",
    "reshape_batch_axis",
]
