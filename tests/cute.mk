# The TMA planner, and the models of Blackwell's instructions, beside CuTe. CuTe's headers come from PyPI, and need those of the CUDA toolkit.

CUTLASS = $(VENV)/nvidia-cutlass-4.2.0.0
CUTE_NVCC := $(realpath $(shell command -v $(or $(CUDACXX),nvcc)))
CUTE_TOOLKIT = $(dir $(CUTE_NVCC))../include
CUTE_TEST = $(BUILD)/bin/tma_against_cute
CUTE_MODELS = $(BUILD)/bin/models_against_cute
CUTE_CXX = $(CXX) -std=c++20 -fpermissive -Iinclude -Isrc -Itests -isystem $(CUTLASS)/cutlass_library/source/include \
	-idirafter $(CUTE_TOOLKIT) -idirafter $(CUTE_TOOLKIT)/cccl

.PHONY: test-cute
test: test-cute

ifeq ($(CUTE_NVCC),)
test-cute:
	@echo "test-cute is skipped: there is no CUDA toolkit"
else
test-cute: $(CUTE_TEST) $(CUTE_MODELS)
	$(CUTE_TEST) --gtest_brief=1
	$(CUTE_MODELS) --gtest_brief=1
endif

$(CUTLASS)/installed: | $(VENV)/build.stamp
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) nvidia-cutlass==4.2.0.0
	touch $@

# The first macro makes CuTe encode its maps, and the second makes it call the encoder by name.
$(CUTE_TEST): tests/arch/tma_against_cute.cpp $(wildcard include/blockscale/tma.* src/formats/*.h) \
		$(CUTLASS)/installed | build-tests
	$(CUTE_CXX) -D__CUDACC_VER_MAJOR__=13 -DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL \
		$< -o $@ -L$(BUILD)/lib -Wl,-rpath,$(abspath $(BUILD))/lib -lblockscale -lgtest_main -lgtest -pthread

$(CUTE_MODELS): tests/models/against_cute.cpp $(wildcard tests/models/*.h src/formats/*.h) src/kernels/sm100/descriptors.h \
		src/kernels/blackwell/operands.h $(CUTLASS)/installed | build-tests
	$(CUTE_CXX) $< -o $@ -lgtest_main -lgtest -pthread
