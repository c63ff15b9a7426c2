PYTHON ?= python3
BIN := .venv/bin
# The folder of data sets that examples/make_data.py builds.
DATA ?= examples/data

.PHONY: demo test lint docs constraints benchmark benchmark-speed benchmark-savings benchmark-confidence benchmark-operations

demo: .venv/installed
	$(BIN)/autotune demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

docs: .venv/installed
	$(BIN)/python docs/write_config.py > docs/config.md

constraints: .venv/installed-dev
	$(BIN)/pip install -q --upgrade --upgrade-strategy eager -e '.[dev]'
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed -E 's/\+cpu$$//; /^(nvidia-|cuda-|triton=)/d'; } > constraints.new
	mv constraints.new constraints.txt

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.table1
	$(BIN)/python -m benchmarks.boosted --data $(DATA)
	$(BIN)/python -m benchmarks.rollouts --data $(DATA)
	$(BIN)/python -m benchmarks.promise
	$(BIN)/python -m benchmarks.certificate

benchmark-speed: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed --data $(DATA)
	$(BIN)/python -m benchmarks.memory

benchmark-savings: .venv/installed
	$(BIN)/python -m benchmarks.savings --data $(DATA)
	$(BIN)/python -m benchmarks.ablation
	$(BIN)/python -m benchmarks.forecast
	$(BIN)/python -m benchmarks.pretrained --data $(DATA)

benchmark-confidence: .venv/installed
	$(BIN)/python -m benchmarks.share --data $(DATA)
	$(BIN)/python -m benchmarks.unlabelled --data $(DATA)

benchmark-operations: .venv/installed-dev
	$(BIN)/python -m benchmarks.operations --data $(DATA)
	$(BIN)/python -m benchmarks.firings --data $(DATA)
	$(BIN)/python -m benchmarks.soak

# PyPI's torch for Linux brings gigabytes of CUDA. Without a GPU, take PyTorch's CPU build if it can be reached.
.venv/torch:
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install -q --retries 1 --timeout 15 --no-deps -c constraints.txt torch \
			--index-url https://download.pytorch.org/whl/cpu 2>/dev/null || echo "No CPU build of torch was found. Taking the one on PyPI."; \
	fi
	touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
