# Needs only make and Python 3.11 or newer: each target prepares .venv itself.

PYTHON ?= python3
WORKERS ?= 4

# Folders of server binaries, used instead of Docker or the system's packages.
export SEMEL_TEST_RABBITMQ_BIN ?= $(RABBITMQ_BIN)
export SEMEL_TEST_REDIS_BIN ?= $(REDIS_BIN)
export SEMEL_TEST_POSTGRES_BIN ?= $(POSTGRES_BIN)

# Tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

export PATH := $(CURDIR)/.venv/bin:$(PATH)

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python \
	--constraints constraints.txt --build-constraints constraints.txt --reinstall-package semel
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
NEWEST_RABBITMQ := .servers/rabbitmq-4.2.5
NEWEST_REDIS := .servers/redis-8.8.0
NEWEST_VALKEY := .servers/valkey-9.1.0
NEWEST_POSTGRES := .servers/postgresql-18.6
QUICK := tests/messages tests/api tests/runtime tests/brokers tests/dedupe tests/operations \
	tests/test_app.py

.PHONY: help demo docs lint quick test pytest test-slow test-newest-servers chaos chaos-clusters bench \
	constraints clean FORCE
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-20s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo 'ARGS=...        goes to the program that the target runs: make test ARGS="-k redis"'
	@echo 'PYTHON=...      the Python that .venv is made from (default python3)'
	@echo 'WORKERS=...     test processes (default 4)'
	@echo 'RABBITMQ_BIN=, REDIS_BIN=, POSTGRES_BIN=    folders of server binaries to test on'

demo: .venv/run-time ## Send duplicates, kill a worker and check the books; needs no server
	@$(BIN)/semel demo $(ARGS)

lint: .venv/development ## Check style, formatting, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/development ## Build the manual as a site, in ./site
	rm -rf .manual && mkdir .manual
	tar -cf - --exclude __pycache__ --exclude '.*' *.md docs examples compose | tar -xf - -C .manual
	$(BIN)/zensical build --clean --strict

test: lint docs pytest ## Lint, build the manual, then test on throwaway servers; as root, installs those that are missing

quick: .venv/development ## The quick loop: ruff, and the core's tests with no server
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -n $(WORKERS) --no-servers -q -rfE $(QUICK) $(ARGS)

pytest: .venv/development ## The tests of `make test`, without the lint
	$(BIN)/python -m tests.servers
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test-slow: ## The tests that `make test` leaves out: more pairs of servers, more failovers, a million records
	$(MAKE) pytest ARGS='-m slow $(ARGS)'

test-newest-servers: ## Test brokers and stores on the newest servers; needs micromamba
	$(MAKE) $(NEWEST_RABBITMQ) $(NEWEST_REDIS) $(NEWEST_VALKEY) $(NEWEST_POSTGRES)
	$(MAKE) pytest ARGS='tests/brokers tests/dedupe tests/faults/test_deploys.py tests/clusters/test_rabbitmq.py $(ARGS)' \
		SEMEL_TEST_RABBITMQ_BIN=$(NEWEST_RABBITMQ)/bin SEMEL_TEST_REDIS_BIN=$(NEWEST_VALKEY)/bin \
		SEMEL_TEST_POSTGRES_BIN=$(NEWEST_POSTGRES)/bin
	$(MAKE) pytest ARGS='tests/brokers tests/dedupe -k redis $(ARGS)' \
		SEMEL_TEST_REDIS_BIN=$(NEWEST_REDIS)/bin

chaos: .venv/development ## Crash workers and servers under load, then check the books
	$(BIN)/python -m tests.servers
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-clusters: .venv/development ## Fail real clusters over under load, then check the books
	$(BIN)/python -m tests.servers
	$(BIN)/python -m tests.chaos.clusters $(ARGS)

bench: .venv/development ## Measure speed beside FastStream, Dramatiq and Celery; wants a quiet machine
	$(BIN)/python -m tests.servers
	$(BIN)/python -m benchmarks $(ARGS)

constraints: | $(BIN)/uv ## Pin the dependencies in constraints.txt; ARGS=--upgrade moves the pins
	printf 'uv\nsetuptools>=77\n' | $(BIN)/uv pip compile --quiet - pyproject.toml \
		--all-extras --group dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt $(ARGS)

clean: ## Remove .venv, downloaded servers and build output
	rm -rf .venv .servers .manual .cache site build dist semel.egg-info

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "semel needs Python 3.11 or newer, which '$(PYTHON)' is not." \
			"Name one that is: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@echo "Creating .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

# The editable install links each source file into build/, so it is redone when their list changes.
.venv/sources: FORCE | $(BIN)/uv
	@find consumers brokers dedupe -type f ! -name '*.pyc' | sort > $@.new
	@if test -d build && cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

.venv/run-time: pyproject.toml constraints.txt .venv/sources
	@echo "Installing semel"
	@$(INSTALL) --editable .
	@touch $@

.venv/development: pyproject.toml constraints.txt .venv/sources
	@echo "Installing semel and its development tools"
	@$(INSTALL) --editable '.[all]' --group dev
	@touch $@ .venv/run-time

.servers/%:
	@command -v micromamba >/dev/null || { \
		echo "micromamba is missing, and these servers come from conda-forge. Install it," \
			"or use your own: make test RABBITMQ_BIN=folder REDIS_BIN=folder" >&2; exit 1; }
	$(CONDA) --prefix "$(CURDIR)/$@" $(subst postgresql-server,postgresql,$(subst -,-server=,$*)) || { rm -rf $@; exit 1; }
