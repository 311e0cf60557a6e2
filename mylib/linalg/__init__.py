"""Linear-algebra primitives, with hand-written derivatives."""

__all__ = []
