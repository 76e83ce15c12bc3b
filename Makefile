PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installed before the project, so that pip does not choose a newer build.
TORCH ?= torch==2.13.0
COLAB := 'ipython==7.34.*' 'ipykernel==6.17.*' 'ipywidgets==7.7.*' 'anywidget==0.9.21' \
	'rich==13.9.*' 'graphviz==0.21.*'
COLAB_PYTHON ?= python3.13
NEWEST_PYTHON ?= python3.14
# Where the environments of other versions go.
VENVS ?= .venv
# A file's tests share a browser or a server. Torch's own threads would only wait for each other.
PARALLEL ?= -n auto --dist loadfile
FIRST_NOTEBOOK := notebooks/01_five_classic_faults.ipynb

.PHONY: demo lab test test-quick test-oldest test-colab test-newest lint bench notebooks

demo: $(VENV)/.has-notebooks
	@$(BIN)/python notebooks/run.py --demo build/demo.html $(FIRST_NOTEBOOK)

lab: $(VENV)/.has-notebooks
	$(BIN)/jupyter lab $(FIRST_NOTEBOOK)

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) $(ARGS)

# Those two files are slow even to import.
test-quick: $(VENV)/.has-test
	$(BIN)/python -m pytest -m "not slow" \
		--ignore tests/capture/test_op_db.py --ignore tests/capture/test_real_models.py $(ARGS)

test-oldest:
	$(MAKE) test VENV=$(VENVS)-oldest TORCH="'torch==2.9.*'" PINS="$(COLAB)"

test-colab:
	$(MAKE) test VENV=$(VENVS)-colab PYTHON=$(COLAB_PYTHON) TORCH="'torch==2.11.*'" PINS="$(COLAB)"

test-newest:
	rm -f $(VENVS)-newest/.has-torch
	$(MAKE) test VENV=$(VENVS)-newest PYTHON=$(NEWEST_PYTHON) TORCH="--upgrade torch"

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m tests.benchmarks.overhead
	$(BIN)/python -m tests.benchmarks.interfaces
	$(BIN)/python -m tests.benchmarks.anomaly
	$(BIN)/python -m tests.benchmarks.explorer

# Runs the tutorials again, and stores their outputs.
notebooks: $(VENV)/.has-notebooks
	$(BIN)/python notebooks/run.py notebooks/*.ipynb

$(VENV)/.has-torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-torch
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
