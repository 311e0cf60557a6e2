"""`find_roles`, and the default routing, on the models of Keras 3, haliax and transformers."""

import os
import re

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import haliax as hax
import jax
import keras
import numpy as np
import pytest
import transformers

import mylib
from mylib.routing import default
from tests.routing.brief import brief, traced

KEY, TOKENS = jax.random.key(0), np.zeros((2, 6), np.int32)
IMAGES = np.zeros((2, 3, 16, 16), np.float32)
SMALL = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)


def by_default(params):
    roles = {name: brief(role) for name, role in default.read(params).roles.items()}
    return {name: role for name, role in roles.items() if role != "other"}


def test_keras_flat_list():
    layers = keras.layers
    tokens = keras.Input((6,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(50, 16)(tokens))
    x = x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x)
    x = layers.SeparableConv1D(12, 3, padding="same")(x)
    x = layers.BatchNormalization()(layers.Conv1DTranspose(10, 3)(x))
    x = layers.EinsumDense("btd,hfd->bthf", (8, 2, 4), activation="relu")(x)
    x = layers.GRU(8)(layers.LSTM(8, return_sequences=True)(layers.Reshape((8, 8))(x)))
    model = keras.Model(tokens, layers.Dense(50)(layers.Dropout(0.1)(x)))

    def loss(params, others, tokens):
        return model.stateless_call(params, others, tokens, training=True)[0].sum()

    roles = mylib.find_roles(loss, model.trainable_variables, model.non_trainable_variables, TOKENS)
    assert [x for x in map(brief, roles) if x != "other"] == [
        *("table", "0>12", "0>12", "0>12", "01>2"),
        *("01>2", "02>1", "2>01"),
        *("0>1", "0>1", "0>1", "0>1", "head"),
    ]


@pytest.mark.parametrize("out_first", [False, True])
def test_haliax(out_first):
    sizes = dict(vocab=50, embed=16, heads=2, size=4, mlp=24, layers=3, position=6)
    vocab, embed, heads, size, mlp, layers, position = (hax.Axis(*x) for x in sizes.items())

    def linear(inputs, outputs, key):
        return hax.nn.Linear.init(inputs, outputs, key=key, use_bias=False, out_first=out_first)

    class Block(eqx.Module):
        norm: hax.nn.LayerNorm
        a: hax.nn.Linear
        b: hax.nn.Linear
        c: hax.nn.Linear

        @staticmethod
        def init(key):
            shapes = (embed, (heads, size)), ((heads, size), mlp), (mlp, embed)
            return Block(hax.nn.LayerNorm.init(embed), *(linear(*x, key) for x in shapes))

        def __call__(self, x):
            return x + self.c(hax.nn.gelu(self.b(hax.tanh(self.a(self.norm(x))))))

    def loss(model, tokens):
        table, blocks, head = model
        return head(blocks.fold(table(hax.named(tokens, position)))).sum().array

    stack = hax.nn.Stacked.init(layers, Block, gradient_checkpointing=True)
    model = (
        hax.nn.Embedding.init(vocab, embed, key=KEY),
        stack(jax.random.split(KEY, 3)),
        linear(embed, vocab, KEY),
    )
    axes = ("3>12", "23>1", "2>1") if out_first else ("1>23", "12>3", "1>2")
    hidden = {f"1/stacked/{name}/weight/0": x for name, x in zip("abc", axes, strict=True)}
    assert traced(loss, model, TOKENS[0]) == hidden | {"0/weight/0": "table", "2/weight/0": "head"}
    assert hidden.items() <= by_default(model).items()
    tx = mylib.muon(0.1, routing=mylib.find_roles(loss, model, TOKENS[0]))
    assert sum(bool(row.matrix_view) for row in mylib.describe(tx, model).rows) == 3


def language_loss(model):
    return lambda params: model(TOKENS, params=params).logits.sum()


def gpt2():
    config = transformers.GPT2Config(50, 6, 16, 2, 2)
    model = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)
    return model, language_loss(model), {"wte": "tied", "wpe": "table", "kernel": "1>0"}


def llama():
    config = transformers.LlamaConfig(
        50, max_position_embeddings=16, num_key_value_heads=1, **SMALL
    )
    model = transformers.FlaxLlamaForCausalLM(config, _do_init=False)
    return model, language_loss(model), {"embed_": "table", "lm_head": "head", "kernel": "0>1"}


def t5():
    config = transformers.T5Config(50, 16, 4, 24, 2, num_heads=2, feed_forward_proj="gated-gelu")
    model = transformers.FlaxT5ForConditionalGeneration(config, _do_init=False)

    def loss(params):
        return model(TOKENS, decoder_input_ids=TOKENS, params=params).logits.sum()

    return model, loss, {"shared": "tied", "relative_attention_bias": "table", "kernel": "0>1"}


def clip():
    text = SMALL | dict(vocab_size=50, max_position_embeddings=6, eos_token_id=1, bos_token_id=0)
    config = transformers.CLIPConfig(text, SMALL | dict(image_size=16, patch_size=8), 12)
    model = transformers.FlaxCLIPModel(config, _do_init=False)

    def loss(params):
        return model(TOKENS, IMAGES, params=params).logits_per_text.sum()

    roles = {"/embedding$": "table", "patch_": "012>3", "_projection": "head", "kernel": "0>1"}
    return model, loss, roles


def resnet():
    config = transformers.ResNetConfig(3, 8, [16, 32], [1, 2], num_labels=5)
    model = transformers.FlaxResNetForImageClassification(config, (1, 16, 16, 3), _do_init=False)

    def loss(params):
        return model(IMAGES, params=params).logits.sum()

    return model, loss, {"classifier.*kernel": "head", "kernel": "012>3"}


@pytest.mark.parametrize("build", [gpt2, llama, t5, clip, resnet])
def test_transformers(build, monkeypatch):
    # T5 calls `clip` by a keyword that JAX has renamed.
    monkeypatch.setattr(jax.numpy, "clip", lambda x, a_max: jax.numpy.minimum(x, a_max))
    model, loss, patterns = build()
    params = model.params_shape_tree
    expected = {
        name.removeprefix("params/"): roles[0]
        for name in default.read(params).roles
        if (roles := [role for pattern, role in patterns.items() if re.search(pattern, name)])
    }
    assert traced(loss, params) == expected

    found = {name.removeprefix("params/"): role for name, role in by_default(params).items()}
    matrices = {name: role for name, role in expected.items() if ">" in role}
    assert {n: x for n, x in found.items() if ">" in x and "_projection" not in n} == matrices
