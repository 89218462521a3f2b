target_sources(blockscale_core PRIVATE gemm.cpp group.cpp moe.cpp operand.cpp plan.cpp quantize.cpp route.cpp unpack.cpp)
