"""Deciding what each parameter of a model is, and so which rule a matrix optimizer gives it."""

from mylib.routing.axes import MatrixAxes

__all__ = ["MatrixAxes"]
