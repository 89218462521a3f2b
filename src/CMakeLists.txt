# A folder includes only those before it.
add_subdirectory(base)
add_subdirectory(reference)
add_subdirectory(arch)
add_subdirectory(kernels)
add_subdirectory(ops)
add_subdirectory(checkpoint)
add_subdirectory(capi)
add_subdirectory(cli)
