"""The parts of einsum: reading the notation, and choosing the order of contraction."""
