# The sanitizers, the fuzzers and the emulated old CPU. docs/internals/testing.md describes them.

DEPS ?= $(abspath $(BUILD))/deps
SEED ?= 1
CASES ?= 150

SANITIZED = $(BUILD)/sanitized
SANITIZERS = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
SANITIZED_TESTS = $(SANITIZED)/bin/blockscale_sanitized_tests --gtest_brief=1

FUZZED = $(BUILD)/fuzz
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= json safetensors gguf model
FUZZ_CXX = clang++-22 -std=c++20 -O1 -gline-tables-only $(SANITIZERS)
# These take the place of their twins in the archive, which supplies the rest.
FUZZ_SOURCES = src/base/json.cpp $(wildcard src/checkpoint/*/*.cpp) $(filter-out %_test.cpp,$(wildcard tests/fuzz/*.cpp))
FUZZ_OBJECTS = $(FUZZ_SOURCES:%.cpp=$(FUZZED)/%.o)

THREADED = $(BUILD)/threads

.PHONY: sanitize sanitize-threads fuzz test-old-cpu configure-sanitized build-sanitized

test-full: sanitize sanitize-threads test-old-cpu

sanitize: build-sanitized
	RC_PARAMS='seed=$(SEED) max_success=$(CASES)' UBSAN_OPTIONS=print_stacktrace=1 $(SANITIZED_TESTS) --gtest_filter='-*Gpu*'

# With one OpenMP thread, since ThreadSanitizer cannot see libgomp's barriers. The callers' threads are the subject.
sanitize-threads: $(VENV)/build.stamp
	tools/debian-packages.sh libgtest-dev libgmock-dev
	$(CONFIGURE) -B $(THREADED) -DBLOCKSCALE_DEPS_DIR=$(DEPS) -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_TESTS=ON \
		-DBLOCKSCALE_WERROR=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O0 -g1 -fsanitize=thread'
	cmake --build $(THREADED) --parallel $(JOBS) --target blockscale_thread_tests
	OMP_NUM_THREADS=1 setarch --addr-no-randomize $(THREADED)/bin/blockscale_thread_tests --gtest_brief=1

# An x86-64 CPU from before AVX.
test-old-cpu: build-tests
	tools/debian-packages.sh qemu-user
	qemu-x86_64 -cpu Nehalem $(BUILD)/bin/blockscale doctor
	qemu-x86_64 -cpu Nehalem $(BUILD)/bin/blockscale_tests --gtest_brief=1 --gtest_filter='*CApi*Cpu*'

configure-sanitized: $(VENV)/build.stamp
	tools/debian-packages.sh libgtest-dev libgmock-dev librapidcheck-dev
	$(CONFIGURE) -B $(SANITIZED) -DBLOCKSCALE_DEPS_DIR=$(DEPS) -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_TESTS=ON \
		-DBLOCKSCALE_WERROR=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-Og -g1 $(SANITIZERS)'

build-sanitized: configure-sanitized
	cmake --build $(SANITIZED) --parallel $(JOBS) --target blockscale_sanitized_tests

fuzz: configure-sanitized
	tools/debian-packages.sh clang-22 libclang-rt-22-dev
	cmake --build $(SANITIZED) --parallel $(JOBS) --target blockscale_core
	$(MAKE) $(FUZZED)/fuzzer $(FUZZ_TARGETS:%=fuzz-%)

fuzz-%:
	mkdir -p $(FUZZED)/$*
	OMP_NUM_THREADS=1 TMPDIR=/dev/shm $(FUZZED)/fuzzer --$* $(FUZZED)/$* -artifact_prefix=$(FUZZED)/$*- \
		-max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=25 -malloc_limit_mb=256 -print_final_stats=1

# To g++, which built the archive, vptr is a part of "undefined".
$(FUZZED)/fuzzer: $(FUZZ_OBJECTS) $(SANITIZED)/libblockscale_core.a
	$(FUZZ_CXX) -fsanitize=fuzzer,vptr $^ $(shell g++ -print-file-name=libgomp.so) -o $@

$(FUZZED)/%.o: %.cpp
	mkdir -p $(@D)
	$(FUZZ_CXX) -fsanitize=fuzzer-no-link -Isrc -Itests -isystem $(DEPS)/include -DBLOCKSCALE_VERSION='"fuzzed"' -MMD -MP \
		-c $< -o $@

-include $(FUZZ_OBJECTS:.o=.d)
