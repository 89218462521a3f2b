find_package(GTest REQUIRED)

# One binary, linked statically, so that it can be copied to a machine with a GPU.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(fuzz|property)/[^/]+$")
add_executable(blockscale_tests ${sources})
target_include_directories(blockscale_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(blockscale_tests PRIVATE -O1)
target_link_libraries(blockscale_tests PRIVATE blockscale_capi blockscale_harness GTest::gmock GTest::gtest_main)
add_subdirectory(arch)
if(BLOCKSCALE_HAS_CUDA)
  add_subdirectory(emulator)
  add_subdirectory(shadow)
endif()

# What `make sanitize` builds: the properties, the fuzzers' targets, and the tests of parsers and plans.
find_package(rapidcheck QUIET)
if(rapidcheck_FOUND)
  file(GLOB sources CONFIGURE_DEPENDS
       base/*_test.cpp checkpoint/*_test.cpp fuzz/*_test.cpp property/*_test.cpp support/*.cpp)
  add_executable(blockscale_sanitized_tests EXCLUDE_FROM_ALL ${sources}
                 fuzz/seeds.cpp fuzz/targets.cpp ops/plan_test.cpp ops/threads_test.cpp)
  target_include_directories(blockscale_sanitized_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(blockscale_sanitized_tests PRIVATE -O0)
  target_link_libraries(blockscale_sanitized_tests PRIVATE blockscale_core rapidcheck GTest::gmock GTest::gtest_main)
endif()

# What `make sanitize-threads` builds.
file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_executable(blockscale_thread_tests EXCLUDE_FROM_ALL ${sources} ops/threads_test.cpp)
target_include_directories(blockscale_thread_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(blockscale_thread_tests PRIVATE blockscale_core GTest::gmock GTest::gtest_main)

add_test(NAME cpu COMMAND blockscale_tests --gtest_filter=-*Gpu* --gtest_brief=1)
add_test(NAME gpu COMMAND blockscale_tests --gtest_filter=*Gpu*)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU: ")

foreach(script exports install layering)
  add_test(NAME ${script} COMMAND ${CMAKE_COMMAND}
    -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -DBINARY_DIR=${PROJECT_BINARY_DIR} -DLIBRARY=$<TARGET_FILE:blockscale>
    -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/package/${script}.cmake)
endforeach()
