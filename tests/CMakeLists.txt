find_package(GTest REQUIRED)

# One binary, linked statically, so that it can be copied to a machine with a GPU.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(blockscale_tests ${sources})
target_include_directories(blockscale_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(blockscale_tests PRIVATE -O1)
target_link_libraries(blockscale_tests PRIVATE blockscale_core GTest::gmock GTest::gtest_main)

add_test(NAME unit COMMAND blockscale_tests)
