"""Walks a jaxpr, into every call, branch and loop, and gathers evidence about the parameters."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from mylib.routing.tracing import layers
from mylib.routing.tracing.evidence import Evidence
from mylib.routing.tracing.rearranging import is_plain, rearrange
from mylib.routing.tracing.values import CONSTANT, DATA, Value, joined, shape_of


def walk(
    evidence: Evidence, jaxpr: Jaxpr, arguments: Sequence[Value], backward: bool = False
) -> list[Value]:
    """What is known of a jaxpr's results. `backward` says that it is part of a reverse pass."""
    known: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return DATA if shape_of(variable) else CONSTANT
        return known.get(variable, DATA)  # A jaxpr's constants are arrays that it closed over.

    for eqn in jaxpr.eqns:
        if eqn.outvars:
            results = _results(evidence, eqn, [read(x) for x in eqn.invars], backward)
            for variable, value in zip(eqn.outvars, results, strict=True):
                if value.last_layers and not jnp.issubdtype(variable.aval.dtype, jnp.inexact):  # type: ignore[attr-defined]
                    value = value._replace(last_layers=frozenset())  # No gradient passes.
                known[variable] = value
    return [read(x) for x in jaxpr.outvars]


def _results(
    evidence: Evidence, eqn: JaxprEqn, operands: list[Value], backward: bool
) -> list[Value]:
    name = eqn.primitive.name
    if name == "cond":
        branches = jaxprs_in_params(eqn.params)
        options = [walk(evidence, x, operands[1:], backward or _is_backward(eqn)) for x in branches]
        return [joined(values) for values in zip(*options, strict=True)]
    if name == "while":
        (body,) = jaxprs_in_params({"body": eqn.params["body_jaxpr"]})
        arguments = operands[eqn.params["cond_nconsts"] :]
        carried = range(eqn.params["body_nconsts"], len(arguments))
        return _loop(evidence, body, arguments, carried, backward or _is_backward(eqn))
    if (called := _called(eqn)) is not None:
        backward = backward or _is_backward(eqn)
        if name == "scan":
            return _scan(evidence, eqn, called, operands, backward)
        return walk(evidence, called, operands, backward)

    weights = [trail for value in operands for trail in value.weights]
    evidence.used.update(trail.leaf for trail in weights)
    if name in ("dot_general", "ragged_dot_general"):
        return [layers.product(evidence, eqn, operands, backward or _is_backward(eqn))]
    if name == "conv_general_dilated":
        return [layers.convolution(evidence, eqn, operands, backward or _is_backward(eqn))]
    if name == "gather":
        return [layers.gather(evidence, eqn, operands)]
    if name == "dynamic_slice" and (rows := _rows_chosen_by_data(eqn, operands)):
        kept = [None if i in rows else i for i in range(len(operands) - 1)]
        return [layers.look_up(evidence, operands[0], rows, kept)]
    if operands and is_plain(eqn):
        return rearrange(evidence, eqn, operands)

    result = joined([value.without_trails() for value in operands] or [CONSTANT])
    matrices = {trail.leaf for trail in weights if len(trail.axes()) > 1}
    if matrices:  # What takes a matrix may well be a layer.
        evidence.lost |= dict.fromkeys(matrices, name)
        result = layers.apply_layer(evidence, {}, CONSTANT, result)
    return [result] * len(eqn.outvars)


def _is_backward(eqn: JaxprEqn) -> bool:
    """Whether JAX made the operation by transposing a derivative, as `jax.grad` does."""
    return "transpose(" in str(eqn.source_info.name_stack)


def _called(eqn: JaxprEqn) -> Jaxpr | None:
    """The jaxpr that an operation runs on its operands, as `jit`, `remat` and their like do."""
    if not eqn.params or (is_plain(eqn) and eqn.primitive.name != "scan"):
        return None
    bodies = list(jaxprs_in_params(eqn.params))
    signatures = [(len(body.invars), len(body.outvars)) for body in bodies]
    return bodies[0] if signatures == [(len(eqn.invars), len(eqn.outvars))] else None


def _rows_chosen_by_data(eqn: JaxprEqn, operands: Sequence[Value]) -> list[int]:
    """The dimensions of a weight that `table[token]` looks up. A loop's counter looks up none."""
    table, *starts = operands
    sizes = zip(shape_of(eqn.invars[0]), eqn.params["slice_sizes"], starts, strict=False)
    return [
        position
        for position, (whole, size, start) in enumerate(sizes)
        if table.weights and size == 1 < whole and (start.is_data or start.is_activation)
    ]


def _scan(
    evidence: Evidence, eqn: JaxprEqn, body: Jaxpr, operands: list[Value], backward: bool
) -> list[Value]:
    """Operands are constants, carries and stacks. Results are carries and stacks."""

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(len(shape_of(x)) == len(shape_of(y)) for x, y in zip(outer, inner, strict=True))

    carries, first_stack = unstacked(eqn.outvars, body.outvars), unstacked(eqn.invars, body.invars)
    arguments = operands[:first_stack] + [
        value.rearranged(lambda trail: trail.moved(range(1, len(trail.dimensions))))
        for value in operands[first_stack:]
    ]
    results = _loop(evidence, body, arguments, range(first_stack - carries, first_stack), backward)
    return results[:carries] + [
        value.rearranged(lambda trail: trail.moved([None, *range(len(trail.dimensions))]))
        for value in results[carries:]
    ]


def _loop(
    evidence: Evidence, body: Jaxpr, arguments: list[Value], carried: range, backward: bool
) -> list[Value]:
    """A second pass shows which layers feed the next iteration's."""
    results = walk(evidence, body, arguments, backward)
    again = [*arguments[: carried.start], *results[: len(carried)], *arguments[carried.stop :]]
    return results if again == arguments else walk(evidence, body, again, backward)
