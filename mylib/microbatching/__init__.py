"""Large batches in little memory."""

from mylib.microbatching.batching import reshape_batch_axis, microbatch, micro_vmap, micro_grad
from mylib.microbatching.accumulators import AccumulationType, Accumulator

__all__ = ['AccumulationType', 'Accumulator', 'micro_grad', 'micro_vmap', 'microbatch', 'reshape_batch_axis']
