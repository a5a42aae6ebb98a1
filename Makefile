PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-ops lint bench gpu-check gpu-bench

demo: $(INSTALLED)
	$(BIN)/python examples/permuted_multiply.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2

test-ops: $(INSTALLED)
	BOXLIFT_ALL_OPS=1 $(BIN)/python -m pytest -q -n auto tests/pytorch/test_opinfo.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	@missed=0; for name in kernels matmul compile_time launch emulator; do \
		echo "benchmarks/$$name.py"; $(BIN)/python benchmarks/$$name.py || missed=1; echo; \
	done; exit $$missed

# These two install nothing: they run this checkout with the packages that $(PYTHON) already has.
IN_PLACE = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

gpu-bench:
	$(IN_PLACE) benchmarks/card.py gpu-bench.json

gpu-check: WORKERS = $(shell $(PYTHON) -c "import xdist; print('--numprocesses=6')" 2>/dev/null)
gpu-check:
	$(IN_PLACE) -m pytest -q -rPsf -m gpu --require-gpu $(WORKERS) \
		tests/runtime tests/host tests/language tests/pytorch --ignore tests/pytorch/test_opinfo.py

$(INSTALLED): requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
