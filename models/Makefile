# make test        [TARGET=cpu|cuda] [MODELS="resnet18 bert"] [PRECISIONS="default bf16"]
# make test-light  [TARGET=cpu|cuda]
# make test-zoo    [TARGET=cpu|cuda] [ZOO="minilm gpt2"]
# make test-quantized [TARGET=cpu|cuda]
# make test-generation [TARGET=cpu|cuda] [ZOO="smollm2 seeded-gemma2"]
# make test-seeded [TARGET=cpu|cuda] [ZOO=...]
# make bench       [TARGET=cpu|cuda] [CASES="resnet18:fp16:32 bert"]
# make bench-operators [TARGET=cpu|cuda] [CASES="causal sort"]
# make bench-backend [CASES="resnet18:fp16:32"] [ARGS=--freeze]
# make sweep       [TARGET=cpu|cuda] [CASES="timm.resnet 'transformers.g*'"]
# make npbench     [TARGET=cpu|cuda] [KERNELS="gemm atax"]
# make bench-quantized [TARGET=cpu|cuda] [CASES="resnet50-qdq minilm-int8"]
# make bench-language [ARGS="--weights int4 --cached 0"]
# make bench-decoding [ARGS="--layers 4 --no-peers"]
# make bench-products
# make bench-trees
# make bench-ranges [TARGET=cpu|cuda]
# make steering    [TARGET=cpu|cuda]
# make tuning      [TARGET=cpu|cuda]
# make tile-samples
# make tiles
# make build-time
# make decoding-steps
# make peak-memory
# make export      [MODELS=...]
# make clean
#
# ARGS goes to the program as it is; ARGS=--help lists what each one takes.
#
# zoo/ defines the models. checks/ and benchmarks/ hold the programs, and harness/ what they share.
# tiles/ holds the samples and the fitter of the Hopper tile model.

include ../venv.mk

TARGET ?= cpu
MODELS ?= resnet18 segformer
RUN = $(PYTHON) -P -m models

.PHONY: test test-light test-zoo test-quantized test-generation test-seeded bench bench-quantized bench-operators bench-backend bench-language bench-decoding bench-products bench-trees bench-ranges sweep npbench steering tuning tile-samples tiles build-time decoding-steps peak-memory export clean

test: $(ENVIRONMENT)
	$(RUN) checks.networks --target $(TARGET) --models $(MODELS) $(if $(PRECISIONS),--precisions $(PRECISIONS)) $(ARGS)

test-light: $(ENVIRONMENT)
	$(RUN) checks.light --target $(TARGET) $(ARGS)

test-zoo: $(ENVIRONMENT)
	$(RUN) checks.pretrained --target $(TARGET) $(if $(ZOO),--models $(ZOO))
	$(if $(filter cpu,$(TARGET)),$(RUN) benchmarks.pretrained $(if $(ZOO),--models $(ZOO)) $(ARGS))

test-quantized: $(ENVIRONMENT)
	$(RUN) checks.quantized --target $(TARGET) $(ARGS)

test-generation: $(ENVIRONMENT)
	$(RUN) checks.generation --target $(TARGET) $(if $(ZOO),--models $(ZOO)) $(ARGS)

test-seeded: $(ENVIRONMENT)
	$(RUN) checks.pretrained --seeded --target $(TARGET) $(if $(ZOO),--models $(ZOO)) $(ARGS)

bench: $(ENVIRONMENT)
	$(RUN) benchmarks.networks --target $(TARGET) $(CASES) $(ARGS)

bench-operators: $(ENVIRONMENT)
	$(RUN) benchmarks.operators --target $(TARGET) $(CASES) $(ARGS)

bench-backend: $(ENVIRONMENT)
	$(RUN) benchmarks.backend $(CASES) $(ARGS)

sweep: $(ENVIRONMENT)
	$(RUN) benchmarks.sweep --target $(TARGET) $(CASES) $(ARGS)

npbench: $(ENVIRONMENT)
	$(RUN) benchmarks.npbench --target $(TARGET) $(KERNELS) $(ARGS)

bench-quantized: $(ENVIRONMENT)
	$(RUN) benchmarks.quantized --target $(TARGET) $(CASES) $(ARGS)

bench-language: $(ENVIRONMENT)
	$(if $(ENVIRONMENT),$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable "$(ROOT)[llama-peer]")
	$(RUN) benchmarks.language $(ARGS)

bench-decoding: $(ENVIRONMENT)
	$(RUN) benchmarks.decoding $(ARGS)

bench-products: $(ENVIRONMENT)
	$(RUN) benchmarks.products

bench-trees: $(ENVIRONMENT)
	$(RUN) benchmarks.trees $(ARGS)

bench-ranges: $(ENVIRONMENT)
	$(RUN) benchmarks.ranges --target $(TARGET) $(ARGS)

steering: $(ENVIRONMENT)
	$(RUN) benchmarks.steering --target $(TARGET) $(ARGS)

tuning: $(ENVIRONMENT)
	$(RUN) benchmarks.tuning --target $(TARGET) $(ARGS)

tile-samples: $(ENVIRONMENT)
	$(RUN) tiles.sampling $(ARGS)

tiles: $(ENVIRONMENT)
	$(RUN) tiles.fitting $(ARGS)

build-time: $(ENVIRONMENT)
	$(RUN) benchmarks.build_time $(ARGS)
	$(RUN) benchmarks.build_depth

decoding-steps: $(ENVIRONMENT)
	$(RUN) benchmarks.decoding_steps $(ARGS)

peak-memory: $(ENVIRONMENT)
	$(RUN) benchmarks.peak_memory $(ARGS)

export: $(ENVIRONMENT)
	$(RUN) harness.export $(MODELS) $(ARGS)

clean:
	rm -rf build
