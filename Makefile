# Each target sets up what it needs in its own interpreter's virtual environment.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; v = sys.version_info; v < (3, 11) or print("%d.%d" % v[:2])')
ifeq ($(VERSION),)
$(error $(PYTHON) is not a working Python 3.11 or later. Name one, as in: make PYTHON=/usr/bin/python3.12)
endif
VENV := .venv-$(VERSION)
NEWEST := .venv-$(VERSION)-newest

.PHONY: demo test lint bench test-newest-jax conformance
.PRECIOUS: $(VENV)/has-% .venv-%/bin/pip

demo: $(VENV)/has-examples
	$(VENV)/bin/python examples/train_lm.py $(ARGS)

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -n logical --maxprocesses 8 -q $(ARGS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(VENV)/bin/python -m benchmarks $(ARGS)

# Flax cannot follow JAX to its newest release, so these are the tests that need no framework.
test-newest-jax: $(NEWEST)/bin/pip
	$(NEWEST)/bin/pip install -q --upgrade -e '.[contract]' jax jaxlib
	$(NEWEST)/bin/python -m pytest -n logical --maxprocesses 8 -q tests/contract tests/optimizers tests/linalg $(ARGS)

# The tests that ship inside Optax's wheel, run against mylib.
conformance: $(VENV)/has-conformance
	$(VENV)/bin/python -m tests.conformance -n logical --maxprocesses 8 --tb=no $(ARGS)

$(VENV)/has-%: $(VENV)/bin/pip pyproject.toml constraints.txt
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[$*]'
	@touch $@

.venv-%/bin/pip:
	$(PYTHON) -m venv .venv-$*
