"""Set-up for the tests, and for the examples in docstrings and docs."""

import os
import pathlib

# Test workers share the cores, and OpenBLAS's idle threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import pytest

import mylib

# Test workers share a GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
# An accelerator rounds the factors of a product by default, and the references do not.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_compilation_cache_dir", str(pathlib.Path(__file__).parent / ".cache/jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, mylib=mylib)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def strict():
    """Makes every implicit promotion of a dtype or a rank an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """A process may map only so many regions of memory, and each kernel takes some."""
    yield
    jax.clear_caches()
