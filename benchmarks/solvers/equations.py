"""Three partial differential equations on the unit square, for a physics-informed network."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Field = Callable[[jax.Array], jax.Array]
Layers = list[tuple[jax.Array, jax.Array]]

WIDTHS = 2, 20, 20, 1
INSIDE, ON_EACH_EDGE = 500, 30
VISCOSITY = 0.1


def derivatives(u: Field, point: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The first and the second, along an axis."""
    along = jnp.eye(2)[axis]
    return jax.jvp(lambda p: jax.jvp(u, (p,), (along,))[1], (point,), (along,))


def poisson(u: Field, point: jax.Array) -> jax.Array:
    laplacian = derivatives(u, point, 0)[1] + derivatives(u, point, 1)[1]
    return laplacian + 2 * np.pi**2 * poisson_solution(point)


def poisson_solution(point: jax.Array) -> jax.Array:
    return jnp.prod(jnp.sin(np.pi * point))


def heat(u: Field, point: jax.Array) -> jax.Array:
    return derivatives(u, point, 1)[0] - VISCOSITY * derivatives(u, point, 0)[1]


def heat_solution(point: jax.Array) -> jax.Array:
    x, t = point
    return sum(jnp.sin(k * x) * jnp.exp(-VISCOSITY * k**2 * t) for k in (np.pi, 2 * np.pi))


def burgers(u: Field, point: jax.Array) -> jax.Array:
    return heat(u, point) + u(point) * derivatives(u, point, 0)[0]


def burgers_solution(point: jax.Array) -> jax.Array:
    """The Cole-Hopf transform of a solution of the heat equation."""
    x, t = point
    decay = jnp.exp(-VISCOSITY * np.pi**2 * t)
    return 2 * VISCOSITY * np.pi * decay * jnp.sin(np.pi * x) / (1.5 + decay * jnp.cos(np.pi * x))


def network(layers: Layers, point: jax.Array) -> jax.Array:
    x = 2 * point - 1
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    weight, bias = layers[-1]
    return (x @ weight + bias)[0]


def first_layers(seed: int = 0) -> Layers:
    random = np.random.default_rng(seed)
    return [
        (jnp.asarray(random.normal(0, (2 / (m + n)) ** 0.5, (m, n))), jnp.zeros(n))
        for m, n in itertools.pairwise(WIDTHS)
    ]


class Equation(NamedTuple):
    """An operator that is 0 on the solution, which is given on the first `edges` edges."""

    operator: Callable[[Field, jax.Array], jax.Array]
    solution: Field
    edges: int

    def points(self) -> tuple[jax.Array, jax.Array]:
        """Random points inside and a row on each edge, and whether each is on an edge."""
        line = np.linspace(0, 1, ON_EACH_EDGE)
        edges = [(0 * line, line), (0 * line + 1, line), (line, 0 * line), (line, 0 * line + 1)]
        inside = np.random.default_rng(0).random((INSIDE, 2))
        points = np.concatenate([inside, *(np.stack(edge, 1) for edge in edges[: self.edges])])
        return jnp.asarray(points), jnp.arange(len(points)) >= INSIDE

    def residual(self, layers: Layers, example: tuple[jax.Array, jax.Array]) -> jax.Array:
        point, is_on_edge = example
        misfit = network(layers, point) - self.solution(point)
        return jnp.where(is_on_edge, misfit, self.operator(lambda p: network(layers, p), point))

    def loss(self, layers: Layers) -> jax.Array:
        return jnp.sum(jax.vmap(self.residual, (None, 0))(layers, self.points()) ** 2) / 2

    def error(self, layers: Layers) -> jax.Array:
        """In the 2-norm on a grid of 50 by 50, relative to the solution."""
        grid = jnp.asarray(list(itertools.product(np.linspace(0, 1, 50), repeat=2)))
        found, right = jax.vmap(lambda p: (network(layers, p), self.solution(p)))(grid)
        return jnp.linalg.norm(found - right) / jnp.linalg.norm(right)


EQUATIONS = {
    "Poisson": Equation(poisson, poisson_solution, 4),
    "Heat": Equation(heat, heat_solution, 3),
    "Burgers": Equation(burgers, burgers_solution, 3),
}
