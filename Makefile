PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/fedbus demo

test: .venv/installed
	$(BIN)/pytest -q -n 3 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It needs Mosquitto. For its options: make bench OPTIONS=--help
bench: .venv/installed .venv-flower/installed
	$(BIN)/python -m benchmarks.compare $(OPTIONS)

.venv-flower/installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install -q flwr==1.42.0 xgboost-cpu==3.2.0
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
