# make test        [TARGET=cpu|cuda] [MODELS="resnet18 bert"] [PRECISIONS="default bf16"]
# make bench       [TARGET=cpu|cuda] [CASES="resnet18:fp16:32 bert"]
# make build-time
# make export      [MODELS=...]
# make clean
#
# ARGS goes to the script as it is; ARGS=--help lists what each one takes.

include ../venv.mk

TARGET ?= cpu
MODELS ?= resnet18 segformer

.PHONY: test bench build-time export clean

test: $(ENVIRONMENT)
	$(PYTHON) check.py --target $(TARGET) --models $(MODELS) $(if $(PRECISIONS),--precisions $(PRECISIONS)) $(ARGS)

bench: $(ENVIRONMENT)
	$(PYTHON) bench.py --target $(TARGET) $(CASES) $(ARGS)

build-time: $(ENVIRONMENT)
	$(PYTHON) build_time.py $(ARGS)

export: $(ENVIRONMENT)
	$(PYTHON) export.py $(MODELS) $(ARGS)

clean:
	rm -rf build
