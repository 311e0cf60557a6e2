"""The default routing is right, or says that it cannot know."""

import cProfile
import pathlib

import jax
import pytest

import mylib
from mylib.routing import default
from tests.routing.brief import brief, shaped


def parse(lines):
    """A tree, and each leaf's role, from lines of a path, a shape and a role."""
    params, roles = {}, {}
    for path, shape, role in map(str.split, lines):
        *outer, name = path.split("/")
        node = params
        for key in outer:
            node = node.setdefault(key, {})
        node[name] = shaped(tuple(int(size) for size in shape.split("x") if size != "-"))
        roles[path] = role
    if all(name.isdigit() for name in params):
        params = list(params.values())
    return params, roles


def found(params):
    return {name: brief(role) for name, role in default.read(params).roles.items()}


def trees_in(file):
    _, *trees = pathlib.Path(__file__).with_name(file).read_text().split("\n\n")
    return [pytest.param(text.splitlines()[1:], id=text[1 : text.index("]")]) for text in trees]


@pytest.mark.parametrize("lines", trees_in("model_trees.txt"))
def test_real_models(lines):
    params, labels = parse(lines)
    roles = {name: role.replace("tied", "head") for name, role in found(params).items()}
    assert "open" not in roles.values()
    wrong = {name: role for name, role in roles.items() if labels[name] not in ("either", role)}
    assert wrong == {}


@pytest.mark.parametrize("lines", trees_in("small_trees.txt"))
def test_small_trees(lines):
    params, expected = parse(lines)
    assert found(params) == expected


def test_a_list_of_weights_and_biases():
    sizes = [(3, 3, 4, 8), (72, 16), (5, 16, 16), (16, 2)]
    biases = [(8,), (16,), (5, 16), (2,)]
    params = [(shaped(w), shaped(b)) for w, b in zip(sizes, biases, strict=True)]
    assert " ".join(found(params).values()) == "012>3 other 0>1 other 1>2 other 0>1 other"


def test_open_axes_are_refused_with_the_remedy():
    params = {"u": shaped((32, 4, 8)), "v": shaped((3, 16, 24)), "w": shaped((4, 4))}
    with pytest.raises(ValueError, match=r"(?s)u: \(32, 4, 8\)\n  v: \(3, 16, 24\)\n.*find_roles"):
        mylib.describe(mylib.soap(0.1), params)
    with pytest.raises(ValueError, match=r"(?s)layers:\n  v: .*MatrixAxes"):
        mylib.describe(mylib.muon(0.1, routing={"u": "other", "v": "matrix"}), params)
    rows = mylib.describe(mylib.contrib.muon(0.1), params).rows
    assert [(row.role, "adam" in row.rules) for row in rows] == [("other", True)] * 2 + [
        ("matrix", False)
    ]


def test_reading_takes_time_in_proportion_to_the_model():
    def calls(count):
        params = {f"embed_{i}": {"embedding": shaped((50 + i, 8))} for i in range(count)}
        params |= {f"layer_{i}": {"kernel": shaped((8, 8))} for i in range(count)}
        with cProfile.Profile() as profile:
            jax.eval_shape(mylib.tuned_muon(0.1).init, params)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(160) < 5 * calls(40)
