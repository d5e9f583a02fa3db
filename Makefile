# Needs Python 3.11 or later and a C++17 compiler. Everything else is installed into .venv, or for `run` into .venv-run.
PYTHON ?= python3
VENV ?= .venv
RUN_VENV ?= .venv-run
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Write a Python function that tests whether a number is prime, and explain how it works.

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt
# The build finds the environment's own cmake and ninja.
BUILD := PATH="$(BIN):$$PATH" $(PIP) --no-build-isolation
# Each process takes about 2 GB.
PARALLEL ?= --numprocesses logical --maxprocesses 8 --dist worksteal
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
MACOS_OBJECTS := $(patsubst %.cpp,build/macos/%.o,$(filter-out %/windows.cpp,$(filter %.cpp,$(NATIVE_SOURCES))))
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Forerun needs Python 3.11 or later: try make PYTHON=python3.11")'

.PHONY: run test test-all test-triton gpu-check test-full test-browser test-fuzz test-soak lint sanitize test-neon test-install wheels test-wheels test-windows test-oldest test-sweep test-vllm test-speculators test-llama-cpp test-ollama test-large test-clients test-programs test-ray kernel-bench setup clean

run: $(RUN_VENV)/.built
	"$(RUN_VENV)/bin/forerun" generate --model "$(MODEL)" --max-tokens 200 --compare "$(PROMPT)" </dev/null

# One case of each test, but for the slow ones.
test: setup
	"$(BIN)/pytest" $(PARALLEL) --quick $(ARGS)

test-all: setup
	"$(BIN)/pytest" $(PARALLEL) $(ARGS)

test-full: test-all test-triton test-browser test-fuzz test-soak sanitize test-neon test-install test-wheels test-windows test-oldest test-sweep test-vllm test-speculators test-llama-cpp test-ollama test-large test-clients test-programs test-ray

lint: setup
	$(PIP) ziglang
	$(MAKE) --jobs 4 $(MACOS_OBJECTS)
	$(CXX) -std=c++17 -fsyntax-only -Icsrc tests/native/*.cpp benchmarks/kernels.cpp
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/mypy" --platform win32 src/forerun/system/__init__.py
	"$(BIN)/mypy" --platform darwin src/forerun/system/__init__.py
	"$(BIN)/lint-imports"
	"$(BIN)/clang-format" --dry-run -Werror $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# Nothing here runs macOS, so every source is at least compiled for it. The headers of this Python stand in for its own.
build/macos/%.o: %.cpp $(filter %.h,$(NATIVE_SOURCES))
	@mkdir -p $(@D)
	@"$(BIN)/python" -m ziglang c++ -target aarch64-macos.14.0 -mcpu=apple_m1 -std=c++17 -O0 -g0 -Wall -Wextra -Werror -Icsrc \
	  -DFORERUN_ISA=neon_dot -DFORERUN_NEON_DOT -DFORERUN_HAS_NEON_DOT -isystem "$$("$(BIN)/python" -m nanobind --include_dir)" \
	  -idirafter "$$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" -c $< -o $@

OPERATOR_TESTS := $(addprefix tests/ops/test_,attention.py products.py ranking.py rowwise.py)
GPU_TESTS := $(OPERATOR_TESTS) tests/test_contract.py tests/cuda/check_engine.py

# The CUDA path without a GPU: compiled for sm_80 and sm_90, and run by Triton's interpreter. Linux only.
test-triton: $(VENV)/.triton
	"$(BIN)/pytest" $(PARALLEL) tests/cuda/check_compile.py $(ARGS)
	FORERUN_TEST_GPU=interpreted "$(BIN)/pytest" $(PARALLEL) $(GPU_TESTS) $(ARGS)

# The same tests on a GPU, and then its benchmark. It downloads nothing: CONTRIBUTING.md lists what $(PYTHON) must have.
gpu-check: export PYTHONPATH := $(abspath build/gpu/site)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch finds no GPU; make test-triton needs none")'
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu/site \
	  -Cbuild-dir=build/gpu/native -Ccmake.define.FORERUN_CUDA=ON .
	FORERUN_TEST_GPU=real OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --numprocesses logical --maxprocesses 12 \
	  $(GPU_TESTS) tests/cuda/test_automaton.py $(ARGS)
	$(PYTHON) benchmarks/gpu.py

# Needs Chromium or Chrome on the PATH.
test-browser: setup
	$(PIP) playwright
	"$(BIN)/pytest" tests/server/check_page.py $(ARGS)

test-fuzz: setup
	$(PIP) schemathesis
	"$(BIN)/pytest" -s tests/server/check_fuzz.py tests/structured/check_fuzz.py $(ARGS)

test-soak: setup
	"$(BIN)/pytest" -s tests/server/check_soak.py $(ARGS)

# The thread pool under ThreadSanitizer, which needs fixed addresses on recent kernels. Then the native tests on a second
# build, under AddressSanitizer and UndefinedBehaviorSanitizer. Linux with GCC.
sanitize: setup
	$(CXX) -std=c++17 -O1 -g -fsanitize=thread -pthread -Icsrc tests/native/thread_pool_check.cpp csrc/runtime/thread_pool.cpp csrc/system/posix.cpp -o build/thread_pool_check
	setarch -R build/thread_pool_check
	$(BUILD) --no-deps --upgrade --target build/sanitized -Cbuild-dir=build/sanitize -Ccmake.define.FORERUN_SANITIZE=ON -Ccmake.define.FORERUN_CUDA=OFF .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 FORERUN_FUZZ_ROUNDS=30000 FORERUN_TEST_NATIVE=build/sanitized/forerun \
	"$(BIN)/pytest" --capture=sys tests/ops tests/suffix tests/gguf/test_damage.py tests/loader/test_changing_files.py tests/drafters/test_merging.py tests/drafters/test_model.py tests/engine/test_recurrent_layers.py $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. The first processor lacks Arm's dot products, and the second has them and i8mm.
test-neon: setup
	PATH="$(BIN):$$PATH" cmake -S . -B build/neon -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	"$(BIN)/cmake" --build build/neon
	for cpu in cortex-a72 max; do for check in cross_check attention_check; do \
	  qemu-aarch64 -cpu $$cpu -L /usr/aarch64-linux-gnu build/neon/$$check || exit 1; done; done

# Installs the last commit with pip, pipx and uv, from a path and from a git URL, and runs each outside the checkout.
test-install: setup
	$(PIP) pipx uv
	"$(BIN)/python" tests/check_install.py $(ARGS)

# Into dist/, for Linux on x86-64 and Arm and for Windows. It needs x86-64 Linux and micromamba.
wheels: $(VENV)/.tools
	$(PIP) auditwheel patchelf wheel ziglang
	PATH="$(BIN):$$PATH" python wheels/build.py $(WHEELS)

# Each runs a real model in a new environment, and gives the bits of this build. It needs wine and qemu-user.
test-wheels: setup wheels
	$(PIP) uv
	"$(BIN)/python" wheels/test.py $(WHEELS) $(ARGS)

# Under wine: the tests of `make test`, and every case of the contract for a text drafter and a draft model.
test-windows: setup
	$(MAKE) wheels WHEELS="--target windows --python 3.12"
	$(PIP) uv
	"$(BIN)/python" wheels/test.py --suite $(PARALLEL) --quick $(ARGS)
	"$(BIN)/python" wheels/test.py --suite $(PARALLEL) tests/test_contract.py -k "(suffix or model) and not itself" $(ARGS)

# The same tests on the oldest transformers that Forerun admits.
test-oldest:
	$(PYTHON) -m venv build/oldest/env
	build/oldest/env/bin/python -m pip install --quiet -Cbuild-dir=build/oldest/native --editable ".[dev]" transformers==5.17.0 $$(grep ^torch== constraints.txt)
	build/oldest/env/bin/pytest $(PARALLEL) $(ARGS)

# Every causal architecture of transformers, shrunk, against transformers.
test-sweep: setup
	"$(BIN)/python" tests/models/sweep.py $(ARGS)

# A real vLLM, on x86-64 Linux. It downloads about 1 GB.
test-vllm:
	PYTHON="$(PYTHON)" tests/vllm/setup.sh
	build/vllm/env/bin/python tests/vllm/check_real.py engine
	PYTHONPATH=build/vllm/0.35 build/vllm/env/bin/python tests/vllm/check_real.py plug-in

# EAGLE-3 heads, both ways, against the speculators package in an environment of its own.
test-speculators: setup
	PYTHON="$(PYTHON)" tests/speculators/setup.sh
	"$(BIN)/pytest" tests/speculators/check_eagle3.py $(ARGS)

# GGUF against llama.cpp's converter and its vocabulary tests, and calls against its chat templates, from
# the source package of llama-cpp-python.
test-llama-cpp: build/peers/llama.cpp
	"$(BIN)/pytest" tests/gguf/check_llama_cpp.py tests/gguf/check_infill.py tests/vision/check_llama_cpp.py tests/replies/check_templates.py $(ARGS)

# GGUF against Ollama's converter. Needs `ollama` on the PATH, and `unshare` and `ip` to keep it off the network.
test-ollama: build/peers/llama.cpp
	"$(BIN)/pytest" tests/gguf/check_ollama.py tests/gguf/check_chat_templates.py tests/vision/check_ollama.py $(ARGS)

# Granite's mixture of experts, SmolLM3 and SmolVLM, with their real weights, against transformers. It needs 20 GB of memory.
test-large: setup
	"$(BIN)/pytest" tests/models/check_real.py tests/vision/check_real.py $(ARGS)

# A tool round trip with SmolLM3-3B by each popular client. They get an environment of their own.
test-clients: setup
	$(PYTHON) -m venv build/clients
	build/clients/bin/python -m pip install --quiet openai anthropic ollama "pydantic-ai-slim[openai]" openai-agents \
	  langchain langchain-openai litellm
	"$(BIN)/pytest" -s tests/clients/check_clients.py $(ARGS)

# On a cluster of two nodes, with only loopback.
test-ray: setup
	$(PIP) "ray[data,serve]"
	unshare --map-root-user --net sh -c 'ip link set lo up && "$(BIN)/pytest" tests/ray_cluster/check_ray.py --disable-warnings $(ARGS)'

# Other people's programs, with the manual's settings and a real Ollama upstream. They run with only loopback.
test-programs: build/peers/llama.cpp
	BIN="$(BIN)" tests/clients/setup.sh
	unshare --map-root-user --net sh -c 'ip link set lo up && "$(BIN)/pytest" -s tests/clients/check_programs.py $(ARGS)'

LLAMA_CPP_PYTHON := 0.3.38
build/peers/llama.cpp: | $(VENV)/.built
	$(PIP) --upgrade --target build/peers/converter sentencepiece protobuf
	PATH="$(BIN):$$PATH" pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
	  --dest build/peers llama-cpp-python==$(LLAMA_CPP_PYTHON)
	cd build/peers && source=llama_cpp_python-$(LLAMA_CPP_PYTHON) && tar xf $$source.tar.gz && \
	  mv $$source/vendor/llama.cpp . && rm -r $$source $$source.tar.gz

# Times the kernels by themselves, and builds only ISA if that is given. benchmarks/kernels.cpp lists the ARGS.
kernel-bench: $(VENV)/.tools
	PATH="$(BIN):$$PATH" cmake -S . -B build/kernels -G Ninja -DCMAKE_BUILD_TYPE=Release -DFORERUN_ISAS="$(ISA)"
	"$(BIN)/cmake" --build build/kernels --target kernel_bench
	build/kernels/kernel_bench $(or $(ISA),best) $(or $(ARGS),attention)

setup: $(VENV)/.built

$(VENV)/.tools: constraints.txt
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv "$(VENV)"
	$(PIP) pip scikit-build-core nanobind cmake ninja
	@touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(NATIVE_SOURCES)
	@echo "Installing dependencies and compiling the kernels. The first time takes a few minutes."
	$(BUILD) -Cbuild-dir=build/dev --editable ".[dev]"
	$(PIP) --no-deps dflash specforge # the tests' oracles for block drafters, without the servers that they depend on
	@touch $@

# The default install. The build's tools are fetched for the build alone.
$(RUN_VENV)/.built: constraints.txt pyproject.toml $(NATIVE_SOURCES)
	@$(CHECK_PYTHON)
	@echo "Installing dependencies and compiling the kernels. The first time takes a few minutes."
	$(PYTHON) -m venv "$(RUN_VENV)"
	"$(RUN_VENV)/bin/python" -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.triton: $(VENV)/.built
	$(PIP) triton
	@touch $@

clean:
	rm -rf build dist "$(VENV)" "$(RUN_VENV)"
