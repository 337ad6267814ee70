PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
DEBIAN_PACKAGES := prometheus prometheus-alertmanager mosquitto chromium jq shellcheck systemd
# Debian 12 lacks the first, and its build of the second is too old for our file.
CONDA_VALIDATORS := kustomize docker-compose
BENCHMARKS ?= matching capture events logs databases assemble idle latency scaling aggregator probe history
# Most tests wait on processes, so there are more workers than a small machine has cores.
PYTEST_ARGS ?= --numprocesses 3

.PHONY: install install-torch demo test lint bench scorecard scorecard_live scorecard_captures scorecard_endings soak chaos parallelisms fuzz generate debian-packages validators

install: .venv/.installed

install-torch: .venv/.installed-torch

demo: install
	$(BIN)/stream-svc demo

test: .venv/.installed-dev debian-packages validators
	@$(BIN)/python -m compileall -q stream_svc
	$(BIN)/python -m pytest -q -rsfE $(PYTEST_ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev debian-packages
	@failed=; for name in $(BENCHMARKS); do \
		printf '\n== %s\n' $$name; $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

scorecard scorecard_live scorecard_captures scorecard_endings soak chaos parallelisms: .venv/.installed-dev debian-packages
	$(BIN)/python -m benchmarks.$@ $(ARGS)

fuzz: .venv/.installed-fuzz
	$(BIN)/python -m fuzz

# Files that are made from the code. Tests fail when they are out of date.
generate: .venv/.installed-dev
	$(BIN)/python -m deploy.generate
	$(BIN)/python -m tests.compat.surface
	$(BIN)/python -m tests.compat.shapes

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "stream-svc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable .
	@touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable '.[$*]'
	@touch $@ .venv/.installed

# Only as root, and only what is missing. Otherwise the tests that need a package skip, and name it.
debian-packages:
	@command -v apt-get >/dev/null && test "$$(id -u)" = 0 || exit 0; \
	missing=; for name in $(DEBIAN_PACKAGES); do \
		dpkg-query --show --showformat '$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || missing="$$missing $$name"; \
	done; \
	test -z "$$missing" || { echo "Installing$$missing"; apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $$missing >/dev/null; }

# Without micromamba, or if this fails, the tests that need one of them skip unless it is on the PATH.
validators: | $(BIN)/python
	@command -v micromamba >/dev/null && ! test -x .venv/tools/bin/kustomize || exit 0; \
	echo "Installing $(CONDA_VALIDATORS)"; \
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge $(CONDA_VALIDATORS) || \
		echo "$(CONDA_VALIDATORS) could not be installed"
