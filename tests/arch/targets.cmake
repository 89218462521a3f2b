# Architectures, as people type them, choose the right targets. Each case runs this script again, as a user's configure.
cmake_minimum_required(VERSION 3.25)

if(DEFINED CMAKE_CUDA_COMPILER_VERSION)
  include(${SOURCE_DIR}/cmake/Targets.cmake)
  blockscale_choose_targets()
  blockscale_keep_known_targets()
  list(JOIN BLOCKSCALE_TARGETS " " chosen)
  message("chose <${chosen}>")
  return()
endif()

# The only programs on the cases' PATH, and their toolkit.
set(programs ${WORK}/programs)
file(REMOVE_RECURSE ${programs})
set(ENV{PATH} ${programs})

function(pretend program body)
  file(WRITE ${programs}/${program} "#!/bin/sh\n${body}\n")
  file(CHMOD ${programs}/${program} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endfunction()

function(expect variable value pattern)
  execute_process(COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${SOURCE_DIR} -DCMAKE_CUDA_COMPILER=${programs}/nvcc
                          -DCMAKE_CUDA_COMPILER_VERSION=13.0 "-D${variable}=${value}" ${ARGN}
                          -P ${CMAKE_CURRENT_LIST_FILE}
                  OUTPUT_VARIABLE output ERROR_VARIABLE output)
  string(REGEX REPLACE "[ \n]+" " " output "${output}")
  if(NOT output MATCHES "${pattern}")
    message(SEND_ERROR "${variable}=${value} ${ARGN} should give '${pattern}', but gives: ${output}")
  endif()
endfunction()

function(expect_of_both value pattern)
  expect(BLOCKSCALE_TARGETS "${value}" "${pattern}")
  expect(CMAKE_CUDA_ARCHITECTURES "${value}" "${pattern}")
endfunction()

set(all "<80 90a 100f 110f 120f>")
expect_of_both("80;86;8.7;sm_89;8.9+PTX" <80>)
expect_of_both("90;90a;9.0a;sm90;90-real;compute_90" <90a>)
expect_of_both("100;100a;100f;10.3;103a-real" <100f>)
expect_of_both("110;110a;11.0;sm_101" <110f>)
expect_of_both("120;12.1;sm_120a;SM_121A;120f-virtual" <120f>)
expect_of_both("12.0, 8.6 90;120" "<80 90a 120f>")
expect_of_both("7.5;90" "leaving out architecture 7.5.*<90a>")
expect_of_both(all ${all})
expect_of_both(all-major ${all})
expect_of_both("" ${all})
expect(CMAKE_CUDA_ARCHITECTURES OFF ${all})
expect(BLOCKSCALE_TARGETS 90 <90a> -DCMAKE_CUDA_ARCHITECTURES=120)
expect(BLOCKSCALE_TARGETS all "110f, which needs CUDA 13.0.*<80 90a 100f 120f>" -DCMAKE_CUDA_COMPILER_VERSION=12.9)

foreach(typo 12 130 1200 120b hopper)
  expect(BLOCKSCALE_TARGETS "90;${typo}" "Error.*BLOCKSCALE_TARGETS holds '${typo}'")
endforeach()
expect(CMAKE_CUDA_ARCHITECTURES 75 "Error.*CMAKE_CUDA_ARCHITECTURES is '75', but blockscale needs 8.0")

expect_of_both(native "Error.*no GPU was found")
pretend(nvidia-smi "echo 'No devices were found'; exit 6")
expect_of_both(native "Error.*no GPU was found")
pretend(__nvcc_device_query "printf 110")
expect_of_both(native <110f>)
pretend(nvidia-smi "echo 12.1; echo 8.6")
expect_of_both("native;90" "<80 90a 120f>")

# `make run` builds for what is present, unless targets are named.
expect(BLOCKSCALE_THIS_MACHINE ON "<80 120f>")
expect(BLOCKSCALE_THIS_MACHINE ON <90a> -DBLOCKSCALE_TARGETS=90)
pretend(nvidia-smi "echo 7.5")
expect(BLOCKSCALE_THIS_MACHINE ON "chose <>")
file(REMOVE ${programs}/nvidia-smi ${programs}/__nvcc_device_query)
expect(BLOCKSCALE_THIS_MACHINE ON "chose <>")
