"""Finding the parameter that an array of the state belongs to, in any library's state."""

from collections.abc import Mapping

from jax.tree_util import GetAttrKey, KeyPath

from mylib._core import paths


def is_stacked(path: KeyPath) -> bool:
    """Whether an array has an entry for each matrix of a stack, and so belongs to several."""
    return GetAttrKey("factors") in path


def owner(path: KeyPath, ndim: int, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """The parameter whose name comes after a field of the state, as near the end as may be.

    Args:
      path: The array's place in the state.
      ndim: Its rank. A scalar that is not at a parameter's very place is a counter or the like.
      shapes: The parameters' shapes, by name.
    """
    fields = [i for i, key in enumerate(path) if isinstance(key, GetAttrKey)]
    if not fields or is_stacked(path):
        return None
    # Some fields are flat dicts, whose keys are whole paths.
    names = "/".join(map(str, paths.plain(path[fields[0] + 1 :]))).split("/")
    for end in range(len(names), 0, -1):
        for start in range(end):
            name = "/".join(names[start:end])
            if name and name in shapes and (ndim or end == len(names) or not shapes[name]):
                return name
    return "" if "" in shapes and (ndim or not shapes[""]) else None
