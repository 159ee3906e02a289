# An active environment that has torch is used as it is. Otherwise .venv is built from constraints.txt.
PYTHON ?= $(shell python3 -c 'import importlib.util as u; print("python3" if u.find_spec("torch") else ".venv/bin/python")')
PYTHON := $(PYTHON)
PINS = $(if $(filter .venv/%,$(PYTHON)),-c constraints.txt)

.PHONY: report test lint install generated mutants confirm history bench matrix

report: | $(filter .venv/%,$(PYTHON))
	$(PYTHON) scripts/install.py report $(PINS)
	$(PYTHON) -m attn_conformance run --backend 'torch-*' --backend 'ort-*' --out attn-results

install: | $(filter .venv/%,$(PYTHON))
	$(PYTHON) scripts/install.py dev $(PINS)

.venv/bin/python:
	python3 -m venv .venv

test lint generated mutants confirm history bench matrix: install

lint:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test:
	$(PYTHON) -m pytest -q -m conformance conformance --attn-backend torch-sdpa-cpu-flash --attn-profile smoke --attn-out build/smoke
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m "not conformance"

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
	$(PYTHON) scripts/relabel_stored.py
	$(PYTHON) -m attn_conformance report docs/matrix/*.jsonl.xz --out docs/matrix
	$(PYTHON) scripts/findings_pages.py
	$(PYTHON) scripts/budget_table.py
	$(PYTHON) scripts/screenshot.py docs/matrix/index.html docs/matrix/screenshot.png
