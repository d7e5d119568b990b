SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-core lint test-live bench demo-site

demo: $(VENV)/.demo
	$(BIN)/reflight demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# What depends most on the interpreter, for an environment that is already set up.
test-core:
	$(BIN)/pytest -q -p no:cacheprovider tests/replay/test_order.py tests/capture/test_codec.py \
		tests/instrument/test_{tools,draws,transparency}.py tests/end_to_end/test_processes.py $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Needs llama.cpp's llama-server on PATH, and a model file: make test-live MODEL=model.gguf
test-live: $(VENV)/.test
	LIVE_MODEL="$(MODEL)" $(BIN)/pytest -s tests/live/real_model.py

# PEER_PYTHON must be 3.12 or later, for reflight 0.1.0.
PEER_PYTHON ?= python3.12
bench: $(VENV)/.test .tools/peers/.installed
	$(BIN)/python -m benchmarks --peers .tools/peers/bin/python $(ARGS)

.tools/peers/.installed: benchmarks/peers.txt
	$(PEER_PYTHON) -m venv .tools/peers
	.tools/peers/bin/python -m pip install --quiet -c constraints.txt -r benchmarks/peers.txt
	touch $@

demo-site: $(VENV)/.test
	$(BIN)/python examples/demo_site.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	touch $@
