# Every target installs what it needs. torch goes into an environment of its own, so `make test` runs without it.
PYTHON ?= python3
VENV ?= .venv
PEERS := $(VENV)-peers
CLOUD := $(VENV)-cloud
SHELLCHECK ?= $(or $(shell command -v shellcheck),$(VENV)-shellcheck/bin/shellcheck)
METHOD ?= dpo
WORKDIR ?= runs/sentiment

.PHONY: install install-checks demo test test-slow verify lint docs benchmark

install: $(VENV)/.installed

install-checks: install $(PEERS)/.installed $(SHELLCHECK)

$(VENV)/.installed: EXTRAS := dev
$(PEERS)/.installed: EXTRAS := dev,docs,peers
%/.installed: pyproject.toml setup.cfg
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

# Programs come from conda-forge, which needs micromamba.
$(VENV)-shellcheck/bin/shellcheck:
	micromamba create --quiet --yes --prefix "$(abspath $(VENV)-shellcheck)" --channel conda-forge shellcheck

$(CLOUD)/.ready:
	micromamba create --quiet --yes --no-pyc --prefix "$(abspath $(CLOUD))" --channel conda-forge google-cloud-sdk
	$(PYTHON) -m venv $(CLOUD)/xpk
	$(CLOUD)/xpk/bin/python -m pip install --quiet xpk
	touch $@

demo: install
	$(VENV)/bin/jaxrl-lm train sentiment --workdir "$(WORKDIR)"

test: install
	$(VENV)/bin/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

# The comparisons with the peers are compiled as users' programs are. tests/conftest.py sets faster flags for the rest.
SLOW := $(PEERS)/bin/pytest --quiet --numprocesses 2 --dist worksteal -m "slow and not verify"
test-slow: $(PEERS)/.installed
	XLA_FLAGS= $(SLOW) tests/peers
	$(SLOW) --ignore tests/peers

VERIFY := JAXRL_LM_CLOUD_TOOLS="$(abspath $(CLOUD))" $(PEERS)/bin/pytest --quiet
verify: $(PEERS)/.installed $(CLOUD)/.ready
	$(VERIFY) --numprocesses 2 --dist worksteal -m "verify and not full_size"
	$(VERIFY) --capture no -m full_size

lint: install $(SHELLCHECK)
	$(SHELLCHECK) tpu_scripts/*.sh tpu_scripts/*.sbatch
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(PEERS)/.installed
	$(PEERS)/bin/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/site

benchmark: $(PEERS)/.installed
	$(PEERS)/bin/python experiments/benchmarks/steps.py $(METHOD) "$(DATA)" $(OPTIONS)
