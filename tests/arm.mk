# Cross-compiled for AArch64, and emulated. With nvcc this is the whole build for Jetson Thor.
.PHONY: test-arm configure-arm
test-full: test-arm

ARM = $(abspath $(BUILD))/arm
FOR_ARM = -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
QEMU = qemu-aarch64 -L /usr/aarch64-linux-gnu

ARM_NVCC := $(realpath $(shell command -v $(or $(CUDACXX),nvcc)))
ARM_RUNTIME = $(ARM)/cuda/nvidia/cu13/lib

ifeq ($(ARM_NVCC),)
ARM_CUDA = -DBLOCKSCALE_CUDA=OFF
else
# The toolkit's headers serve any host. Its runtime comes from PyPI.
ARM_CUDA = -DBLOCKSCALE_TARGETS=110a -DCMAKE_CUDA_COMPILER=$(ARM_NVCC) -DCMAKE_CUDA_HOST_COMPILER=aarch64-linux-gnu-g++ \
	-DCMAKE_CUDA_FLAGS='--target-directory x86_64-linux -L$(ARM_RUNTIME)' -DCUDAToolkit_ROOT=$(dir $(ARM_NVCC)).. \
	-DCUDA_cudart_static_LIBRARY=$(ARM_RUNTIME)/libcudart_static.a
configure-arm: $(ARM_RUNTIME)/libcudart_static.a
endif

$(ARM_RUNTIME)/libcudart_static.a: | $(VENV)/build.stamp
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
		--platform manylinux2014_aarch64 --target $(ARM)/cuda 'nvidia-cuda-runtime==13.0.*'

configure-arm: $(VENV)/build.stamp
	tools/debian-packages.sh g++-aarch64-linux-gnu qemu-user googletest
	cmake -S /usr/src/googletest -B $(ARM)/googletest -G Ninja $(FOR_ARM) -DCMAKE_INSTALL_PREFIX=$(ARM)/prefix
	cmake --build $(ARM)/googletest --parallel $(JOBS) --target install
	$(CONFIGURE) -B $(ARM) $(FOR_ARM) $(ARM_CUDA) -DCMAKE_PREFIX_PATH=$(ARM)/prefix -DBLOCKSCALE_TESTS=ON

# The CPU's kernels run on a recent core, and on one without dot products.
test-arm: configure-arm
	cmake --build $(ARM) --parallel $(JOBS) --target blockscale blockscale_command blockscale_tests
	$(QEMU) $(ARM)/bin/blockscale explain --device cpu --operation=moe | grep '^selected  cpu_neon'
ifneq ($(ARM_NVCC),)
	$(QEMU) $(ARM)/bin/blockscale explain --arch 110 --operation=grouped_gemm --format=nvfp4 --m=1024 --n=768 --k=5120 \
		| grep '^selected  sm100_'
endif
	$(QEMU) -cpu neoverse-n1 $(ARM)/bin/blockscale_tests --gtest_brief=1 --gtest_filter='*cpu_neon*:Cpu*'
	$(QEMU) -cpu cortex-a72 $(ARM)/bin/blockscale_tests --gtest_brief=1 --gtest_filter='*CpuInt8*:*PlannedMoe*Cpu*'
