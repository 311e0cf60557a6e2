"""A small byte-level transformer in Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY = 256


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding, for queries or keys of shape (batch, time, heads, size)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def causal_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    mask = nn.make_causal_mask(query[:, :, 0, 0])
    return nn.dot_product_attention(rotate(query), rotate(key), value, mask=mask)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attention = nn.MultiHeadDotProductAttention(self.heads, attention_fn=causal_attention)
        x += attention(nn.LayerNorm()(x))
        hidden = nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        return x + nn.Dense(width)(hidden)


class Transformer(nn.Module):
    """Maps bytes of shape (batch, time) to logits for the byte after each."""

    width: int = 96
    layers: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens.astype(jnp.int32))
        for _ in range(self.layers):
            x = Block(self.heads)(x)
        return nn.Dense(VOCABULARY, name="head")(nn.LayerNorm()(x))
