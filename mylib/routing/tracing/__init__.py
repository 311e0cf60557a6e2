"""Reads each parameter's role from the jaxpr of a loss."""
