include venv.mk

.PHONY: test lint demo

test: lint
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

demo: $(ENVIRONMENT)
	$(PYTHON) models/demo.py
