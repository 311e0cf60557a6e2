"""The linear assignment problem."""

from mylib.assignment.hungarian import hungarian_algorithm, base_hungarian_algorithm

__all__ = ['base_hungarian_algorithm', 'hungarian_algorithm']
