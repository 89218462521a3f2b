# The GPU tests without their GPU: on an interpreter of PTX, and for Blackwell also as shadow builds on an H100.
.PHONY: test-emulated test-shadow stand-ins
test-full: test-emulated stand-ins

EMULATED = $(BUILD)/bin/blockscale_emulated_tests --gtest_brief=1
EMULATED_SHADOW = $(BUILD)/bin/blockscale_emulated_shadow_tests --gtest_brief=1
# The largest shapes, and what the interpreter lacks: most kinds of tensor map.
NOT_EMULATED = *Tma*:*AtLimits*:*Most*:*Thousands*:*ManyWaves*:*EveryHeight*:*LargeGrouped*:*LargeOutput*:*MemoryHeld*:*TwoStreams*:*ThirtyTwoBits*:*Route*

# Every kernel of a Blackwell back end on ragged work, and each schedule and way of copying rows on everything.
blackwell_tests = *GpuPacking*Gpu_$1_*:*Ragged*Gpu_$1_*:*Clamped*Gpu_$1_*:*Gpu_$1_matmul_*:*Gpu_$1_nvfp4_nvfp4_*128_gather4*_bf16_as*:$\
	*Gpu_$1_nvfp4_nvfp4_pair256_gather4*_bf16_as*:*SplitGemm*Gpu_$1_*_bf16:*SplitGemm*Gpu_$1_*_bf16_as*:*Quantize.*Gpu*bf16:$\
	*Moe.*Gpu_blackwell_*_bf16_few_*:*Gpu_$1_mxfp4_mxfp8_*_cpasync*_f16_as*:*Gpu_$1_mxfp4_bf16_*_gather4*:*Planned*Gpu_nvfp4_bf16:*Gpu_blackwell_*_bf16_*
hopper_tests = *GpuPacking*:*MoeFromLogits*Gpu*bf16:*Moe.*Gpu_sm90_*bf16_few_*:*MoeExperts.*Gpu_sm90_*bf16_few_*:*MoeExperts.*Gpu_sm90_mxfp4_*bf16_t*:$\
	*FloatScales*Gpu*bf16:*TwoSms/Gpu_sm90_mxfp4_*bf16_t*:*Ragged*Gpu_sm90_*bf16_t*:*Clamped*Gpu_sm90_*bf16_t*:$\
	*AtEveryDepth*Gpu_sm90_mxfp4_*bf16_t*:*SplitGemm*Parts*Gpu_sm90_nvfp4_*bf16_*:*Streamed*Gpu_sm90_nvfp4_*bf16_t256*:$\
	*Odd*Gpu_sm90_mxfp4_*bf16_t80*:*Gpu_sm90_*_backward_*
large_problem = *LargeGrouped*Gpu_$1_nvfp4_nvfp4_*128_*_bf16_as*
shadow_samples = *OneTile*Gpu_$1_*:*Matmul.KeepsANan*Gpu_$1_*

test-emulated: configure-tests
	$(COMPILE) --target blockscale_command blockscale_emulated_tests blockscale_emulated_command \
		blockscale_emulated_shadow_tests $(addprefix emulated_ptx_,80 90a 100f 120f)
	BLOCKSCALE_EMULATED_SM=86 $(EMULATED) --gtest_filter='Kernels/*Gpu*:Devices/Norm*Gpu*:*AnyBatch*Gpu_nvfp4_f16-$(NOT_EMULATED):*_f16_t*:*_sm9*:*_sm1*'
	BLOCKSCALE_EMULATED_SM=90 $(EMULATED) --gtest_filter='*Norm*Gpu*:*Matmul*Gpu*:*AnyBatch*Gpu_*fp4_f16:$(hopper_tests)-$(NOT_EMULATED):*_sm1*'
	BLOCKSCALE_EMULATED_SM=90 $(EMULATED) --gtest_filter='*QuantizedMoeAtLimits*'
	BLOCKSCALE_EMULATED_SM=100 $(EMULATED) --gtest_filter='$(call blackwell_tests,sm100)-$(NOT_EMULATED)'
	BLOCKSCALE_EMULATED_SM=120 $(EMULATED) --gtest_filter='$(call blackwell_tests,sm120)-$(NOT_EMULATED)'
	BLOCKSCALE_EMULATED_SM=100 BLOCKSCALE_EMULATED_SMS=20 $(EMULATED) --gtest_filter='$(call large_problem,sm100)'
	BLOCKSCALE_EMULATED_SM=120 BLOCKSCALE_EMULATED_SMS=20 $(EMULATED) --gtest_filter='$(call large_problem,sm120)'
	BLOCKSCALE_SHADOW_SM=100 $(EMULATED_SHADOW) --gtest_filter='$(call shadow_samples,sm100)'
	BLOCKSCALE_SHADOW_SM=120 $(EMULATED_SHADOW) --gtest_filter='$(call shadow_samples,sm120)'
	$(PYTEST) tests/emulator

test-shadow: configure-tests
	$(COMPILE) --target blockscale_shadow_tests
	BLOCKSCALE_SHADOW_SM=100 $(BUILD)/bin/blockscale_shadow_tests --gtest_brief=1 --gtest_filter='*Gpu_sm100_*:*Gpu_blackwell_*:*AtLimits*Gpu*'
	BLOCKSCALE_SHADOW_SM=120 $(BUILD)/bin/blockscale_shadow_tests --gtest_brief=1 --gtest_filter='*Gpu_sm120_*:*Gpu_blackwell_*:*AtLimits*Gpu*'

stand-ins: configure-tests
	$(COMPILE) --target blockscale_stand_ins
	$(PYTEST) bench/tests/test_stand_ins.py
