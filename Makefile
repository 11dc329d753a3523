comma := ,
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
EXTRAS := dev$(if $(filter 0,$(GPUS)),,$(comma)cuda12)
# The most GPUs that divide the demo model's 32 experts, or one device.
DEMO_RANKS := $(shell n=1; while [ $$((n * 2)) -le $(GPUS) ]; do n=$$((n * 2)); done; echo $$n)
DEMO_LAYOUT := $(if $(filter 1,$(DEMO_RANKS)),single,dep$(DEMO_RANKS))
PROMPT := Explain what a mixture-of-experts model is in two sentences.
PYTEST := -m pytest -q -n 2 --dist worksteal
SPECIAL := h100 or hub or next_jax or torch or matrix
OLDEST_CASES := not (large_models or layer_budgets or a_training_step or kimis_sums or blackwell or (granites and not tep8) or \
	(generations and not h100-gpt))
# Their environments lack what some other tests import.
H100_TESTS := $(shell grep -l mark.h100 tests/test_*.py)
GPU_TESTS := $(foreach name,gpu whole_models router grouped_matmul linear mosaic fp8_activations add_norm cache_write gated_delta sinkhorn \
	paged_attention mosaic_attention flash_attention quant layer exchange machines model hybrid newer_families llm sampling speculation train,tests/test_$(name).py)
# It goes in a folder of its own: in an environment, JAX would take it for all of CUDA 13, and find no ptxas.
DISASSEMBLER = --target $(@D)/disassembler nvidia-cuda-nvdisasm==13.5.76
# The built wheel, with any extras, and what scripts/test-installed needs beside it.
WHEEL = "$$(echo build/wheel/*.whl)$(1)"
TEST_TOOLS := pytest pytest-xdist jsonschema anthropic openai

# What `make check` runs unless it is given other SUITES. CONTRIBUTING.md lists them all.
SUITES := slow h100 oldest install next

.PHONY: setup demo lint test test-gpu check

setup: .venv/installed

demo: setup
	.venv/bin/python -m moe_jax generate --model ibm-granite/granite-3.1-1b-a400m-instruct \
		--layout $(DEMO_LAYOUT) --dtype bfloat16 --temperature 0 --max-tokens 128 --prompt "$(PROMPT)"

test: setup
	.venv/bin/python $(PYTEST)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The kernel, layer and model tests on this machine's real GPUs. It fails if there are none.
test-gpu: setup
	.venv/bin/python -m pytest -q --gpu -n auto --maxprocesses 12 --dist worksteal -m "not ($(SPECIAL))" $(GPU_TESTS)

check: $(SUITES:%=suite/%)

# The cases that compile longest, several processes, the soak, the notebooks, the docs' examples and installing.
suite/slow: setup
	.venv/bin/python $(PYTEST) -m "slow and not matrix"

# More layouts and formats for the tests on a CPU.
suite/matrix: setup
	.venv/bin/python $(PYTEST) -m "matrix and not h100"

# Compile for absent H100s with the locked JAX and CUDA 12.
suite/h100: .venv-h100/installed
	.venv-h100/bin/python $(PYTEST) $(H100_TESTS) -m "h100 and not matrix and not full_size"

# Most of that with the lowest versions and CUDA 13, and a model and the two-level exchange on its CPU.
suite/oldest: setup .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST) $(H100_TESTS) -m "h100 and not matrix and not full_size" -k "$(OLDEST_CASES)"
	.venv-oldest/bin/python $(PYTEST) tests/test_model.py tests/test_machines.py -k "dep8-auto or dep4-in-2s"

# The kernel configurations and full-size steps that those two leave out.
suite/gpu-matrix: setup .venv-h100/installed .venv-oldest/installed
	.venv-h100/bin/python $(PYTEST) $(H100_TESTS) -m "h100 and (matrix or full_size)"
	.venv-oldest/bin/python $(PYTEST) $(H100_TESTS) -m "h100 and not full_size"

# The wheel with no lock, at both ends of every range. The newest end is resolved anew each time, and starts with no extras.
# The CUDA and notebook extras, which are large, are only resolved.
suite/install: build/wheel/built .venv-oldest/installed
	rm -rf .venv-newest
	@for extra in cuda12 cuda13 notebooks; do \
		scripts/make-env .venv-newest --dry-run $(call WHEEL,[$$extra]) && \
		scripts/make-env .venv-newest --dry-run -c build/floors.txt $(call WHEEL,[$$extra]) || exit; \
	done
	@scripts/make-env .venv-newest $(WHEEL) pytest
	scripts/test-installed .venv-newest generate
	@scripts/make-env .venv-newest $(call WHEEL,[serve]) $(TEST_TOOLS)
	scripts/test-installed .venv-newest dependencies
	scripts/test-installed .venv-oldest generate
	scripts/test-installed .venv-oldest dependencies

# The package on the first JAX above its cap. Flax does not import there until the test mends it, so conftest.py is left out.
suite/next: .venv-next/installed
	.venv-next/bin/python -m pytest -q --noconftest -m next_jax tests/test_next_jax.py

# Downloads the real Granite model, 2.7 GB, and needs 12 GB of memory.
suite/hub: setup
	.venv/bin/python -m pytest -q -m hub

# Every family beside transformers itself, or Kimi-K3 beside mlx-lm, on checkpoints that are written there and then.
# The objectives beside TRL.
suite/transformers: .venv-torch/installed
	.venv-torch/bin/python $(PYTEST) -m torch tests/test_transformers.py tests/test_trl.py tests/test_mlx.py tests/test_gguf.py tests/test_gguf_tokenizers.py

# The native kernels' share of the kernel tests, under GCC's address and undefined-behaviour sanitizers.
suite/sanitizers: setup
	@mkdir -p build
	.venv/bin/python hatch_build.py --output build/sanitized.so -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		.venv/bin/python $(PYTEST) --native-library build/sanitized.so -k "native and not memory" \
		$(foreach name,native native_attention router add_norm linear grouped_matmul paged_attention cache_write gated_delta quant,tests/test_$(name).py)

# It only compiles them. Needs Debian's g++-aarch64-linux-gnu, or another cross-compiler in ARM_CXX.
suite/neon: setup
	@mkdir -p build
	CXX=$(or $(ARM_CXX),aarch64-linux-gnu-g++) .venv/bin/python hatch_build.py --machine aarch64 --output build/neon.so -Werror

.venv/installed: pyproject.toml requirements.lock hatch_build.py $(shell find moe_jax/kernels/native/src -type f)
	@scripts/make-env .venv --reinstall-package moe-jax --compile-bytecode -c requirements.lock -e ".[$(EXTRAS)]"
	@touch $@

.venv-h100/installed: pyproject.toml requirements.lock
	@scripts/make-env .venv-h100 -c requirements.lock -e ".[triton]" pytest pytest-xdist \
		jax-cuda12-plugin nvidia-cuda-nvcc-cu12 tokamax
	@scripts/make-env .venv-h100 $(DISASSEMBLER)
	@touch $@

build/wheel/built: pyproject.toml hatch_build.py $(shell find moe_jax models sharding -type f ! -name '*.pyc' ! -name '*.so') | setup
	rm -rf $(@D)
	.venv/bin/python -m pip wheel -q --no-deps --wheel-dir $(@D) .
	@touch $@

# Each `name>=version` as `name==version`, so a floor that cannot be installed is an error.
build/floors.txt: pyproject.toml
	@mkdir -p build
	grep -oE '"[a-z0-9-]+>=[0-9.]+' $< | sed 's/"//; s/>=/==/' > $@

.venv-oldest/installed: build/wheel/built build/floors.txt
	@scripts/make-env .venv-oldest --reinstall-package moe-jax -c build/floors.txt $(call WHEEL,[serve$(comma)triton]) \
		$(TEST_TOOLS) tokamax jax-cuda13-plugin==0.11.2 nvidia-cuda-nvcc==13.5.37
	@scripts/make-env .venv-oldest $(DISASSEMBLER)
	@touch $@

.venv-next/installed: pyproject.toml requirements.lock
	@mkdir -p build && printf '%s==0.12.2\n' jax jaxlib > build/next.txt
	@grep -vE '^jax(lib)?==' requirements.lock > build/next.lock
	@scripts/make-env .venv-next -c build/next.lock --overrides build/next.txt -e ".[serve,triton]" pytest tokamax
	@touch $@

.venv-torch/installed: pyproject.toml requirements.lock
	@scripts/make-env .venv-torch -c requirements.lock -e . pytest pytest-xdist torch torchvision compressed-tensors peft trl accelerate sentencepiece \
		"mlx[cpu]" mlx-lm
	@touch $@
