import jax
import jax.numpy as jnp
import numpy as np

import mylib
from tests.contract.cases.parts import is_matrix


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_rules_views_and_bytes_of_a_model_too_large_to_allocate():
    params = {"embedding": shaped(10**6, 10**5), "u": shaped(8, 4), "v": shaped(3, 8, 4)}
    tx = mylib.chain(mylib.clip(1.0), mylib.soap(0.1, mask=is_matrix))
    table = mylib.describe(mylib.apply_if_finite(tx, 1), params)
    one = 4 * (2 * 32 + 2 * 64 + 2 * 16 + 1)
    assert [row[2:] for row in table.rows] == [
        (("clip", "adam", "weight decay"), "", 8 * 10**11),
        (("clip", "soap", "weight decay"), "8 x 4", one),
        (("clip", "soap"), "3 matrices of 8 x 4", 3 * one),
    ]
    assert table.parameters == 10**11 + 128
    assert 0 < table.state_bytes - sum(row.state_bytes for row in table.rows) < 32


def test_bytes_find_their_parameter_in_lists_and_at_the_root():
    tx = mylib.adam(0.1)
    assert [r.state_bytes for r in mylib.describe(tx, [jnp.ones(2), jnp.ones(3)]).rows] == [16, 24]
    assert [r.state_bytes for r in mylib.describe(tx, jnp.ones(5)).rows] == [40]
    assert mylib.describe(tx, {}).rows == ()


def test_blocks_are_shown():
    table = mylib.describe(mylib.shampoo(0.1, block_size=4), shaped(8, 7))
    assert table.rows[0].matrix_view == "4 blocks of 4 x 4"


def test_names_stay_text_in_html():
    page = mylib.describe(mylib.sgd(0.1), {"<script>&": shaped(1)})._repr_html_()
    assert "&lt;script&gt;&amp;" in page and "<script>" not in page
