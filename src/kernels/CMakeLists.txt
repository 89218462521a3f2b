# Every kernel file, with its targets. Between equal estimates the earlier line wins.
set(portable 80 90a 100f 110f 120f)

# Hopper

# Any GPU

# Quantizers and routers

# The CPU's matrix products
target_sources(blockscale_core PRIVATE cpu/gemm.cpp cpu/layout.cpp cpu/moe.cpp cpu/runs.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  blockscale_kernels(cpu/avx512.cpp TARGETS cpu)
  blockscale_kernels(cpu/avx2.cpp TARGETS cpu)
endif()
blockscale_kernels(cpu/portable.cpp TARGETS cpu)

blockscale_write_kernel_table()
