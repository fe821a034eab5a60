include venv.mk

TARGET ?= cpu

.PHONY: test test-onnx lint demo

test: lint
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# All of ONNX's operator tests, through compiled libraries. TARGET is cpu or cuda.
test-onnx: $(ENVIRONMENT)
	$(PYTHON) -m tests.node_cases --target $(TARGET) $(if $(filter cpu,$(TARGET)),--table docs/onnx-tests.md) $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

demo: $(ENVIRONMENT)
	$(PYTHON) models/demo.py
