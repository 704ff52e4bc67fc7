# `make report`: checks every library in an environment of its own, and rewrites the compatibility report.
PYTHON ?= python3
TORCH ?= torch==2.13.0
LIBRARY_VENV ?= .venv-libraries
# Backends checked at once.
JOBS ?= 2

# In the order of the report's rows.
REPORTED := ml_dtypes torch torchao jax onnxruntime gguf modelopt compressed-tensors fbgemm triton-native cuda \
	fastpath-cpu
LIBRARY_BIN := $(LIBRARY_VENV)/bin
RUNS := $(addprefix $(LIBRARY_VENV)/runs/,$(REPORTED))

.PHONY: report test-libraries $(RUNS)

# The report is written even if a library has changed, and the target then fails.
report: $(LIBRARY_VENV)/.installed
	$(MAKE) --no-print-directory --jobs=$(JOBS) $(RUNS)
	$(LIBRARY_BIN)/fpsim report --out=reports $(RUNS)
	@! ls $(LIBRARY_VENV)/runs/*/failed 2> /dev/null

$(RUNS):
	@rm -rf $@ && mkdir -p $@ && echo "checking $(@F)"
	@OMP_NUM_THREADS=1 $(LIBRARY_BIN)/fpsim check $(@F) --report=$@ > $@/log.txt 2>&1 || { cat $@/log.txt; touch $@/failed; }

# Confirms each finding with the library alone, and tries the page in a browser.
test-libraries: $(LIBRARY_VENV)/.installed
	$(LIBRARY_BIN)/python -m pytest -q -m "slow or not slow" tests/libraries tests/report $(ARGS)

# torch goes first, so that no other library chooses which build of it is installed.
$(LIBRARY_VENV)/.installed: reports/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(LIBRARY_VENV)
	$(LIBRARY_BIN)/python -m pip install --quiet "$(TORCH)"
	$(LIBRARY_BIN)/python -m pip install --quiet "$(TORCH)" --requirement reports/requirements.txt --editable .
	touch $@
