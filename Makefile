# Each target installs what it needs. docs/building.md describes them.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_OPTIONS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
export BLOCKSCALE_COMMAND := $(abspath $(BUILD))/bin/blockscale

CONFIGURE = cmake -S . -B $(BUILD) -G Ninja -DPython3_EXECUTABLE=$(abspath $(VENV))/bin/python $(CMAKE_OPTIONS)
EVERY_GPU = -DBLOCKSCALE_THIS_MACHINE=OFF
COMPILE = cmake --build $(BUILD) --parallel $(JOBS)
CTEST = ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
PYTEST = $(VENV)/bin/python -m pytest
FROM_BUILD = --quiet --disable-pip-version-check --no-build-isolation --no-deps . \
	--config-settings cmake.source-dir=python/prebuilt --config-settings cmake.define.BLOCKSCALE_BUILD_DIR=$(abspath $(BUILD))
INSTALL_PREBUILT = install --force-reinstall $(FROM_BUILD)

.PHONY: build run install-python wheel test test-full test-cpu-only test-gpu memcheck racecheck lint clean configure-tests build-tests
.NOTPARALLEL:

build: $(VENV)/build.stamp
	$(CONFIGURE) $(EVERY_GPU) -DBLOCKSCALE_BOUNDED_WAITS=OFF
	$(COMPILE) --target blockscale blockscale_command

# A new folder is built for this machine alone. One that exists keeps its targets, so that nothing is compiled twice.
run: $(VENV)/build.stamp
	$(CONFIGURE) $(if $(wildcard $(BUILD)/CMakeCache.txt),,-DBLOCKSCALE_THIS_MACHINE=ON)
	$(COMPILE) --target blockscale blockscale_command
	$(BUILD)/bin/blockscale run --model gpt-oss-20b

# Into the virtual environment, from the build folder's own objects.
install-python: $(VENV)/dev.stamp
	$(CONFIGURE) -DBLOCKSCALE_PYTHON=ON
	$(COMPILE) --target blockscale_python
	$(VENV)/bin/pip $(INSTALL_PREBUILT)

# PyTorch brings its own libraries, and a second OpenMP in its process would compete with the first.
wheel: build install-python
	rm -rf $(BUILD)/wheel
	$(VENV)/bin/pip wheel $(FROM_BUILD) --wheel-dir $(BUILD)/wheel/plain
	$(VENV)/bin/auditwheel repair --exclude libtorch_cpu.so --exclude libgomp.so.1 --wheel-dir $(BUILD)/wheel \
		$(BUILD)/wheel/plain/*.whl

test: build-tests install-python
	$(CTEST)
	$(PYTEST) -m "not full"

test-full: test test-cpu-only
	$(PYTEST) -m full

# The main job, on a build without CUDA.
test-cpu-only:
	$(MAKE) run BUILD=$(BUILD)/cpu CMAKE_OPTIONS="$(CMAKE_OPTIONS) -DBLOCKSCALE_CUDA=OFF"

test-gpu: build-tests install-python
	$(BUILD)/bin/blockscale_tests --gtest_filter='*Gpu*'
	$(PYTEST) -m "gpu and not full"

# The library checks every CUDA call itself, and expects one to fail on a thread that has no context yet.
memcheck: build-tests
	compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
		$(BUILD)/bin/blockscale_tests --gtest_filter='*Gpu*'

# It is a hundred times slower, so each kernel gets the few tests that use all of its shared memory, and use it again.
RACE_TESTS = *TwoSms/Gpu*bf16*:*OneTile*Gpu*bf16*:*RaggedGroups*Gpu*bf16_t*:*Clamped*Gpu*bf16_*:$\
	*SplitGemm.IsExactAfter*Gpu*nvfp4_bf16*:*StreamedGemm.Leaves*Gpu*nvfp4_bf16*:*OddMoe*Gpu*bf16_t80_with_mxfp4_bf16:$\
	*FusedNorm.GivesThePlain*Gpu*bf16:*NormBackward.Repeats*Gpu*bf16:*Quantize.EveryRecipe*Gpu*bf16:$\
	*Dequantize.EveryCode*Gpu*bf16:*Route.MatchesThe*Gpu*bf16
# Where activations are only rounded first, the kernels are the same.
RACE_REPEATS = *_sm8*_as_mx*:*_sm8*_as_nv*:*_sm9*_as_mx*:*_sm9*_as_nv*

racecheck: build-tests
	compute-sanitizer --tool racecheck --error-exitcode 1 $(BUILD)/bin/blockscale_tests \
		--gtest_filter='$(RACE_TESTS)-$(RACE_REPEATS)'

lint: configure-tests
	tools/debian-packages.sh clang-format-22 clang-tidy-22
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(VENV)/bin/python tools/lint.py --build $(BUILD) --jobs $(JOBS)

clean:
	rm -rf $(BUILD)

configure-tests: $(VENV)/dev.stamp
	tools/debian-packages.sh libgtest-dev libgmock-dev
	$(CONFIGURE) $(EVERY_GPU) -DBLOCKSCALE_TESTS=ON -DBLOCKSCALE_PYTHON=ON -DBLOCKSCALE_BOUNDED_WAITS=ON

build-tests: configure-tests
	$(COMPILE)

include $(wildcard tests/*.mk)

$(VENV)/build.stamp: tools/requirements-build.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(VENV)/dev.stamp: tools/requirements-dev.txt tests/python/requirements.txt | $(VENV)/build.stamp
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@
