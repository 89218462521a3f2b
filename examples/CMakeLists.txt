cmake_minimum_required(VERSION 3.16)
project(blockscale_examples LANGUAGES C CXX)

find_package(blockscale 0.1 REQUIRED)

add_executable(gemm gemm.c)
set_target_properties(gemm PROPERTIES C_STANDARD 99)
target_link_libraries(gemm PRIVATE blockscale::blockscale)

add_executable(moe moe.cpp)
target_compile_features(moe PRIVATE cxx_std_17)
target_link_libraries(moe PRIVATE blockscale::blockscale)
