# Each target makes the virtual environment that it needs. docs/contributing.rst describes them.
PYTHON ?= python3
BIN := .venv/bin
# Most tests wait for timers, so more workers than cores pay off.
PYTEST := -m pytest -q -n 6 --dist worksteal
SOAKED := tests/rules/test_exhaustive.py tests/subscription/test_resources.py tests/process/test_fork_without_hooks.py
LOWEST := $(shell sed -n '/^install_requires/,/^$$/s/>=\([0-9.]*\).*/==\1/p' setup.cfg)

.PHONY: demo team test simulate lint protos versions interop integration docs package soak bench

demo: .venv-demo/installed
	@.venv-demo/bin/python examples/demo.py

team: .venv-demo/installed
	@.venv-demo/bin/python examples/team_sandbox.py

test: .venv/installed
	$(BIN)/python $(PYTEST)

simulate: .venv/installed
	$(BIN)/python -m tests.simulation --seeds 900 --jobs 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict laichat_client pytest_laichat.py
	$(BIN)/python tools/generate_protos.py --check

protos: .venv/installed
	$(BIN)/python tools/generate_protos.py

versions: .venv-lowest/installed .venv-newest/installed
	.venv-lowest/bin/python $(PYTEST)
	.venv-newest/bin/python --version
	.venv-newest/bin/python $(PYTEST)

# The first line builds the server once, before the workers all try to.
interop: .venv/installed
	tests/peer/run </dev/null >/dev/null
	$(BIN)/python $(PYTEST) --peer tests

integration: .venv-integration/installed
	tools/require_packages.sh haproxy nginx postgresql redis-server
	tests/peer/run </dev/null >/dev/null
	.venv-integration/bin/python -m pytest -q -n 4 --dist worksteal tests/integration

docs: .venv-docs/installed
	.venv-docs/bin/sphinx-build -q -E -W --keep-going docs build/docs

package: .venv/installed
	tools/check_package.sh $(BIN)/python

soak: .venv/installed
	$(BIN)/python -m pytest -q -s --soak $(SOAKED) $(ARGS)
	$(BIN)/python -m tests.simulation --first 900 --seeds 5000 --jobs 2

bench: .venv-bench/installed
	tools/require_packages.sh haproxy postgresql
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/installed: INSTALL = '.[test,dev]'
.venv-demo/installed: INSTALL = .
.venv-docs/installed: INSTALL = '.[docs]'
.venv-bench/installed: INSTALL = '.[bench]'
.venv-integration/installed: INSTALL = '.[test,integration]'
.venv-newest/installed: INSTALL = '.[test]'
.venv-newest/installed: PYTHON = "$$(tools/find_python.sh 3.14 2>/dev/null || tools/find_python.sh 3.13)"
.venv-lowest/installed: INSTALL = '.[test]' $(LOWEST)
.venv-lowest/installed: PYTHON = "$$(tools/find_python.sh 3.10)"

%/installed: setup.cfg
	$(PYTHON) -m venv --clear $*
	$*/bin/python -m pip install -q -e $(INSTALL)
	@touch $@
