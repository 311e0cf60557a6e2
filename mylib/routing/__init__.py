"""Deciding what each parameter of a model is, and so which rule a matrix optimizer gives it."""

from mylib.routing.axes import MatrixAxes
from mylib.routing.roles import Role
from mylib.routing.tracing.finding import find_roles

__all__ = ["MatrixAxes", "Role", "find_roles"]
