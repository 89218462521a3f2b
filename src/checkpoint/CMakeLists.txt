file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(blockscale_core PRIVATE ${sources})
