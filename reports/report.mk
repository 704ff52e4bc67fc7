# `make report`: checks every library in an environment of its own, and rewrites the compatibility report.
PYTHON ?= python3
TORCH ?= torch==2.13.0
LIBRARY_VENV ?= .venv-libraries
# Rows checked at once.
JOBS ?= 2
# To refresh some rows alone, as in LIBRARIES="vllm jax".
LIBRARIES ?=

LIBRARY_BIN := $(LIBRARY_VENV)/bin
export FPSIM_LIBRARIES ?= $(LIBRARY_VENV)/packages

.PHONY: report test-libraries

# The report is written even if a library has changed, and the target then fails.
report: $(LIBRARY_VENV)/.installed
	$(LIBRARY_BIN)/python -m reports --jobs=$(JOBS) $(LIBRARIES)

# Confirms each finding with the library alone, and tries the page in a browser.
test-libraries: $(LIBRARY_VENV)/.installed
	$(LIBRARY_BIN)/python -m pytest -q -m "slow or not slow" tests/libraries tests/report $(ARGS)

# torch goes first, so that no other library chooses which build of it is installed.
$(LIBRARY_VENV)/.installed: reports/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(LIBRARY_VENV)
	$(LIBRARY_BIN)/python -m pip install --quiet "$(TORCH)"
	$(LIBRARY_BIN)/python -m pip install --quiet "$(TORCH)" --requirement reports/requirements.txt --editable .
	touch $@
