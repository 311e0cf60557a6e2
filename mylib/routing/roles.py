"""What a parameter is to its model."""

import dataclasses

from mylib.routing.axes import MatrixAxes

ROLE_NAMES = ("matrix", "table", "head", "tied", "other")


@dataclasses.dataclass(frozen=True)
class Role:
    """What a parameter is to its model. `find_roles` returns one for each leaf.

    Args:
      name: "matrix" maps features to features, and is the only role that gets a matrix rule.
        A "table" is only looked up. A "head" has no other weight matrix between it and the loss.
        "tied" is both a table and a head, and "other" is none of these. "auto" leaves the
        parameter to the default routing.
      axes: A matrix's inputs and outputs, or a table's rows and features. None leaves them to the
        default routing.
      reason: What decided the role, for `describe` to show.

    >>> table = mylib.Role("table", mylib.MatrixAxes(inputs=1, outputs=0), "a column a word")
    >>> tx = mylib.tuned_muon(1e-3, routing={"words": table})
    >>> mylib.describe(tx, {"words": jnp.ones((16, 100))}).rows[0].role
    'table'
    """

    name: str
    axes: MatrixAxes | None = None
    reason: str = "routing"

    def __post_init__(self) -> None:
        if self.name not in (*ROLE_NAMES, "auto"):
            raise ValueError(f"Role: name must be in {ROLE_NAMES} or 'auto', not {self.name!r}.")
        if not isinstance(self.axes, MatrixAxes | None):
            raise ValueError(f"Role: axes must be a MatrixAxes or None, not {self.axes!r}.")
