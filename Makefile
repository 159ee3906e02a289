PYTHON ?= python

.PHONY: confirm install lint test report generated mutants history bench matrix

install:
	$(PYTHON) -m pip install -e '.[dev]'

# mypy cannot follow setuptools' package-dir mapping, so it reads the four folders through links.
lint:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	rm -rf build/types && mkdir -p build/types/attn_conformance
	ln -s $(abspath $(wildcard conformance/*) cases backends reports) build/types/attn_conformance/
	cd build/types && $(PYTHON) -m mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p attn_conformance

test:
	$(PYTHON) -m pytest -n 2 -m "not conformance"

report:
	$(PYTHON) -m attn_conformance run --backend 'torch-*' --out attn-results

generated:
	$(PYTHON) scripts/draw_generated.py 150 0

mutants:
	$(PYTHON) benchmarks/mutants.py

confirm:
	$(PYTHON) scripts/confirm/run.py

history:
	$(PYTHON) scripts/history.py

bench:
	$(PYTHON) benchmarks/speed.py

matrix:
	$(PYTHON) -m attn_conformance report docs/matrix/*.jsonl.xz --out docs/matrix
	$(PYTHON) scripts/readme_findings.py
	$(PYTHON) benchmarks/screenshot.py docs/matrix/index.html docs/matrix/screenshot.png
