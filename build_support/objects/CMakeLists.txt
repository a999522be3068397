# Everything in csrc/ but module.cc. These objects see no Python flags, and as a directory of their
# own they outlive the reset of the top-level CMakeFiles/ that each new pip build environment
# causes. So one build directory compiles them once, for any number of installs and Python versions.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cc")
list(REMOVE_ITEM sources "${PROJECT_SOURCE_DIR}/csrc/module.cc")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "\\.simd\\.cc$")
list(FILTER sources EXCLUDE REGEX "\\.simd\\.cc$")

# Targets register themselves in static initialisers, which the linker would drop from an archive.
function(link_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FLAGS")
  if(arg_SOURCES)
    add_library(${name} OBJECT ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE settings)
    target_compile_options(${name} PRIVATE ${arg_FLAGS})
    # As link items, not sources, which CMake would put ahead of module.cc.
    target_link_libraries(_extension PRIVATE $<TARGET_OBJECTS:${name}>)
  endif()
endfunction()

# The order matters. The linker keeps the first copy of an inline function that it meets, so the
# copy that is safe on every processor must come first.
link_objects(ordinary SOURCES ${sources})
link_objects(isa0 SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=0)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  link_objects(isa1 SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=1 ${avx2})
  if(JAX_MKL_THIS_MACHINE_ONLY)
    file(STRINGS /proc/cpuinfo has_avx512 REGEX " avx512f " LIMIT_COUNT 1)
  endif()
  if(JAX_MKL_THIS_MACHINE_ONLY AND NOT has_avx512)
    target_compile_options(settings INTERFACE "-include${CMAKE_CURRENT_LIST_DIR}/without_avx512.h")
  else()
    link_objects(isa2 SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=2 ${avx512})
  endif()
endif()
