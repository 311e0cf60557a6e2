"""Testing a transformation against the contract that mylib's own keep."""

from mylib.testing.case import TransformationTestCase
from mylib.testing.contract import check_transformation

__all__ = ["TransformationTestCase", "check_transformation"]
