PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-slow test-gpu test-versions test-lowest test-newest lint install constraints

demo: $(READY)
	$(BIN)/python -m orchestrator +experiment=digits

# Without compiled bytecode, every process that a test starts would compile our modules again.
test test-slow test-gpu: export PYTHONDONTWRITEBYTECODE =

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not gpu"

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "slow and not gpu"

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu

test-versions: $(READY)
	$(MAKE) --jobs 2 --keep-going test-lowest test-newest

test-lowest test-newest: test-%: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" .ci/versions $*

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --compile --constraint constraints.txt --editable ".[dev,onnx,pretrained]"
	touch $@

# Pins the newest versions that install together, for every platform and Python that we allow.
constraints:
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra onnx --extra pretrained --universal \
		--python-version 3.11 --upgrade --no-header --no-annotate --quiet --output-file constraints.txt
