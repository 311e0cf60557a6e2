"""The time that `find_roles` takes beside tracing the loss, and how the default routing grows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mylib
from benchmarks import report, timing

_TOKENS = np.zeros((8, 128), np.int32)


def routing() -> report.Results:
    rows = []
    for name, loss, params, batch in _models():
        # A new function each time, so that JAX traces it again. Its own functions stay cached.
        times = timing.medians(
            {
                "trace": functools.partial(_afresh, _trace, loss, params, batch),
                "find": functools.partial(_afresh, mylib.find_roles, loss, params, batch),
            }
        )
        ratio = times["find"] / times["trace"]
        verdict = f"{ratio:.2f}x" + ", missed" * (ratio >= 2)
        rows.append([name, *map(report.duration, times.values()), verdict])
        report.progress(*rows[-1])
    yield report.table(
        ("Model", "Tracing the loss", "find_roles", "Ratio (target: under 2x)"), rows
    )

    trees = {
        f"{count} tables": {f"embed_{i}": _shaped(50 + i, 16) for i in range(count)}
        for count in (50, 500)
    }
    calls = {name: functools.partial(_decide, tree) for name, tree in trees.items()}
    times = timing.medians(calls)
    yield report.table(
        ("Default routing", "Time"), [(n, report.duration(t)) for n, t in times.items()]
    )


def _afresh(tracer: Callable[..., Any], loss: Callable[..., Any], *args: Any) -> None:
    tracer(lambda *args: loss(*args), *args)


def _trace(loss: Callable[..., Any], *args: Any) -> None:
    jax.make_jaxpr(loss)(*args)


def _decide(params: Any) -> None:
    jax.eval_shape(mylib.tuned_muon(1e-3).init, params)


def _shaped(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _models() -> Iterator[tuple[str, Callable[..., Any], Any, Any]]:
    """Plain JAX traces fastest, and so is the hardest case."""
    shapes = dict(qkv=(256, 3, 4, 64), out=(4, 64, 256), up=(256, 1024), down=(1024, 256), g=(256,))
    layer = {name: _shaped(*shape) for name, shape in shapes.items()}
    stack = {name: _shaped(24, *shape) for name, shape in shapes.items()}
    table = _shaped(1000, 256)

    def loss(params: Any, tokens: jax.Array, block: Callable[..., jax.Array] = _block) -> jax.Array:
        table, layers = params
        x = table[tokens]
        if isinstance(layers, dict):
            x, _ = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, layers)
        else:
            x = functools.reduce(block, layers, x)
        return mylib.softmax_cross_entropy_with_integer_labels(x @ table.T, tokens).mean()

    def with_remat(params: Any, tokens: jax.Array) -> jax.Array:
        return loss(params, tokens, jax.checkpoint(lambda x, layer: _block(x, layer)))

    yield "Transformer, 24 layers", loss, (table, [layer] * 24), _TOKENS
    yield "The same, scanned", loss, (table, stack), _TOKENS
    yield "The same, with one block traced once for all", with_remat, (table, [layer] * 24), _TOKENS
    sizes = [(2, 64), *[(64, 64)] * 6, (64, 1)]
    yield "Physics-informed MLP", _laplacian, [_shaped(*size) for size in sizes], _shaped(128, 2)


def _block(x: jax.Array, layer: dict[str, jax.Array]) -> jax.Array:
    normed = layer["g"] * x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
    query, key, value = jnp.einsum("btd,dchf->cbthf", normed, layer["qkv"])
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x += jnp.einsum("bthf,hfd->btd", mixed, layer["out"])
    return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]


def _laplacian(params: list[jax.Array], points: jax.Array) -> jax.Array:
    def field(x: jax.Array) -> jax.Array:
        return (functools.reduce(lambda x, w: jnp.tanh(x @ w), params[:-1], x) @ params[-1])[0]

    return jnp.mean(jax.vmap(lambda x: jnp.trace(jax.hessian(field)(x)))(points) ** 2)
