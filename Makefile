include venv.mk

TARGET ?= cpu

.PHONY: test test-onnx test-torch test-large test-random test-install lint demo

test: lint
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# All of ONNX's operator tests, through compiled libraries. TARGET is cpu or cuda.
test-onnx: $(ENVIRONMENT)
	$(PYTHON) -m tests.tools.node_cases --target $(TARGET) $(if $(filter cpu,$(TARGET)),--table docs/onnx-tests.md) $(ARGS)

# PyTorch's own samples of its operators, in float32 and int64. ARGS="--help" lists the options.
test-torch: $(ENVIRONMENT)
	$(PYTHON) -m tests.tools.torch_samples --target $(TARGET) $(ARGS)

# Weights over 2 GB, and the compiler's peak memory. It needs 6 GB of memory and 10 GB of temporary files.
test-large: $(ENVIRONMENT)
	$(PYTHON) -m tests.runtime.large_weights --target $(TARGET) $(ARGS)

# Random graphs with awkward values, judged against float64. ARGS="--help" lists the options.
test-random: $(ENVIRONMENT)
	$(PYTHON) -m tests.fuzz.long_run --target $(TARGET) $(ARGS)

# Installs from a wheel and from the last commit, into new environments. It needs the package index.
test-install: $(ENVIRONMENT)
	$(PYTHON) -m tests.tools.installing

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

demo: $(ENVIRONMENT)
	$(PYTHON) -m models demo
