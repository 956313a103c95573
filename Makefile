# Each target makes .venv if it is missing, with the exact versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: demo serve test test-slow npm-clients lint docs docs-output benchmark

demo serve: .venv/.installed
	@exec $(BIN)/playhead $@ $(ARGS)

test: .venv/.installed-test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.installed-test .venv/oldest-clickhouse/.installed npm-clients
	PLAYHEAD_TEST_NPM=1 $(PYTEST) -m slow $(ARGS)

npm-clients: tests/clients/node_modules/.installed

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/.installed-test
	$(BIN)/python scripts/generate_reference.py

docs-output: .venv/.installed-test
	PLAYHEAD_TEST_REFRESH=1 $(PYTEST) tests/end_to_end/test_manual.py $(ARGS)

benchmark: .venv/.installed-test
	@$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Playhead needs Python 3.11 or newer. Name one, as in: make serve PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Playhead into .venv; embedded ClickHouse makes that about 1 GB."
	$(INSTALL) .
	@touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@

# This release of chdb has ClickHouse 25.8, the oldest that Playhead supports.
.venv/oldest-clickhouse/.installed: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) chdb==4.0.2
	@touch $@

tests/clients/node_modules/.installed: tests/clients/package.json tests/clients/package-lock.json
	@command -v npm >/dev/null || { echo "The slow tests need Node.js 20.19 or newer, with npm. Install it from nodejs.org."; exit 1; }
	@echo "Installing Claude Code, Codex, the Vercel AI SDK and Vitest into $(@D); that takes about 800 MB."
	cd tests/clients && npm ci
	@touch $@
