# make test        [TARGET=cpu|cuda] [MODELS="resnet18 bert"] [PRECISIONS="default bf16"]
# make test-light  [TARGET=cpu|cuda]
# make test-zoo    [TARGET=cpu|cuda] [ZOO="minilm gpt2"]
# make test-seeded [TARGET=cpu|cuda] [ZOO=...]
# make bench       [TARGET=cpu|cuda] [CASES="resnet18:fp16:32 bert"]
# make npbench     [TARGET=cpu|cuda] [KERNELS="gemm atax"]
# make bench-products
# make bench-ranges [TARGET=cpu|cuda]
# make steering    [TARGET=cpu|cuda]
# make tuning      [TARGET=cpu|cuda]
# make build-time
# make peak-memory
# make export      [MODELS=...]
# make clean
#
# ARGS goes to the script as it is; ARGS=--help lists what each one takes.

include ../venv.mk

TARGET ?= cpu
MODELS ?= resnet18 segformer

.PHONY: test test-light test-zoo test-seeded bench bench-products bench-ranges npbench steering tuning build-time peak-memory export clean

test: $(ENVIRONMENT)
	$(PYTHON) check.py --target $(TARGET) --models $(MODELS) $(if $(PRECISIONS),--precisions $(PRECISIONS)) $(ARGS)

test-light: $(ENVIRONMENT)
	$(PYTHON) check_light.py --target $(TARGET) $(ARGS)

test-zoo: $(ENVIRONMENT)
	$(PYTHON) check_pretrained.py --target $(TARGET) $(if $(ZOO),--models $(ZOO))
	$(if $(filter cpu,$(TARGET)),$(PYTHON) time_pretrained.py $(if $(ZOO),--models $(ZOO)) $(ARGS))

test-seeded: $(ENVIRONMENT)
	$(PYTHON) check_pretrained.py --seeded --target $(TARGET) $(if $(ZOO),--models $(ZOO)) $(ARGS)

bench: $(ENVIRONMENT)
	$(PYTHON) bench.py --target $(TARGET) $(CASES) $(ARGS)

npbench: $(ENVIRONMENT)
	$(PYTHON) npbench.py --target $(TARGET) $(KERNELS) $(ARGS)

bench-products: $(ENVIRONMENT)
	$(PYTHON) time_products.py

bench-ranges: $(ENVIRONMENT)
	$(PYTHON) time_ranges.py --target $(TARGET) $(ARGS)

steering: $(ENVIRONMENT)
	$(PYTHON) steering.py --target $(TARGET) $(ARGS)

tuning: $(ENVIRONMENT)
	$(PYTHON) tuning.py --target $(TARGET) $(ARGS)

build-time: $(ENVIRONMENT)
	$(PYTHON) build_time.py $(ARGS)
	$(PYTHON) build_depth.py

peak-memory: $(ENVIRONMENT)
	$(PYTHON) peak_memory.py $(ARGS)

export: $(ENVIRONMENT)
	$(PYTHON) export.py $(MODELS) $(ARGS)

clean:
	rm -rf build
