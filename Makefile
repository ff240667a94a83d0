# Each target first sets up what it needs, in .venv.

PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && echo $$p && break; done)
# MLX's back end on Linux. The cuda one is of use to the kit only on a Hopper GPU.
BACKEND ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -qx '9\.0' && echo cuda,sim || echo cpu)
BIN := .venv/bin

.PHONY: demo test test-sweeps lint check-mac check-mutants check-hopper check-registers check-install \
	check-packages

demo: .venv/with-lm
	$(BIN)/steelkit demo $(ARGS)

test: .venv/with-dev
	$(BIN)/python -m pytest -n auto $(ARGS)

# What `make test` only samples: every tile, format, chip and model.
test-sweeps: .venv/with-dev
	$(BIN)/python -m pytest -n auto -m sweep $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# After those two test targets, most of its kernels are compiled already. The stock route needs a real GPU.
check-mac: .venv/with-dev
	$(BIN)/python -m pytest -n auto -m gpu --pretend-mac m3-max \
		--ignore tests/families/test_stock_layouts.py $(ARGS)

check-mutants: .venv/with-dev
	$(BIN)/python -m pytest -n auto tests/sim/check_mutants.py

check-hopper: .venv/with-dev
	$(BIN)/python -m pytest -n auto tests/hopper/check_builds.py

check-registers: .venv/with-dev
	$(BIN)/python -m pytest -n auto tests/metal/check_registers.py -k sampled $(ARGS)

check-install: .venv/with-dev
	$(BIN)/python -m pytest tests/installed/check_*.py

# Other projects' models. It downloads two small ones' weights, which are 600 MB.
check-packages: .venv/with-dev .venv/packages
	PYTHONPATH=.venv/packages $(BIN)/python -m pytest -n auto tests/packages/check_*.py $(ARGS)

.venv/packages: bench/packages.txt | $(BIN)/pip
	rm -rf $@
	$(BIN)/pip install --disable-pip-version-check --no-compile --no-deps --target $@ -r $<

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[$(BACKEND),$*]'
	@touch $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.10 or later is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv
