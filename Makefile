PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

.PHONY: run test smoke sync test-slurm lint bench gpu-check

run: .venv/requirements.installed
	$(BIN)/python iql.py --tau 0.9

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

smoke: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m smoke

sync: .venv/requirements-dev.installed
	$(BIN)/python -m tests.helpers.sync $(FROM)

test-slurm: .venv/requirements-dev.installed
	tests/helpers/with_slurm.sh $(BIN)/python -m pytest -m slurm tests/sweeps/test_slurm.py

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(wildcard *.py recipes/*.py) plainrl benchmarks

bench: .venv/requirements-dev.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/requirements-dev.installed
	$(BIN)/python -m benchmarks.speed.gpu_check --device $(DEVICE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@
