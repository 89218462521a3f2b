# The GPU tests on an interpreter of PTX: as an RTX 30, which has the least shared memory, and as an H100.
# Left out are those with the largest shapes, and what the interpreter lacks: tensor maps and the grid-wide barrier.
.PHONY: test-emulated
test-full: test-emulated

EMULATED = $(BUILD)/bin/blockscale_emulated_tests --gtest_brief=1
NOT_EMULATED = *Tma*:*_few_*:*AtLimits*:*Most*:*Thousands*:*ManyWaves*:*MemoryHeld*:*TwoStreams*:*ThirtyTwoBits*:*Route*

test-emulated: configure-tests
	$(COMPILE) --target blockscale_emulated_tests emulated_ptx_80 emulated_ptx_90a
	BLOCKSCALE_EMULATED_SM=86 $(EMULATED) --gtest_filter='Kernels/*Gpu*:Devices/Norm*Gpu*-$(NOT_EMULATED):*_f16_t*'
	BLOCKSCALE_EMULATED_SM=90 $(EMULATED) --gtest_filter='*Norm*Gpu*:*Matmul*Gpu*:*IsExactAtEvery*Gpu_sm90_*bf16-$(NOT_EMULATED)'
