# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PEER ?= ../shared/peer
BIN := .venv/bin
# Most tests wait for timers, so more workers than cores pay off.
PYTEST := -m pytest -q -n 4

# $(call environment,folder,python,what to install)
environment = $(2) -m venv --clear $(1) && $(1)/bin/python -m pip install -q $(3) && touch $(1)/installed

.PHONY: demo test lint protos interop integration

demo: .venv-demo/installed
	@.venv-demo/bin/python examples/demo.py

test: .venv/installed
	$(BIN)/python $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict laichat_client pytest_laichat.py
	$(BIN)/python tools/generate_protos.py --check

protos: .venv/installed
	$(BIN)/python tools/generate_protos.py

# The tests that use the `service` fixture, against a grpc-go server in $(PEER).
interop: .venv/installed
	$(PEER)/run </dev/null >/dev/null
	$(BIN)/python $(PYTEST) --peer=$(PEER) tests

integration: .venv-integration/installed
	tools/install_servers.sh
	.venv-integration/bin/python -m pytest -q tests/integration

.venv/installed: setup.cfg
	$(call environment,$(@D),$(PYTHON),-e '.[test$(comma)dev]')

.venv-demo/installed: setup.cfg
	$(call environment,$(@D),$(PYTHON),-e .)

.venv-integration/installed: setup.cfg
	$(call environment,$(@D),$(PYTHON),-e '.[test$(comma)integration]')

comma := ,
