# Everything in csrc/ but module.cc. These objects see no Python flags, and as a directory of their
# own they outlive the reset of the top-level CMakeFiles/ that each new pip build environment
# causes. So one build directory compiles them once, for any number of installs and Python versions.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cc")
set(stand_in "${PROJECT_SOURCE_DIR}/csrc/without_onednn.cc")
list(REMOVE_ITEM sources "${PROJECT_SOURCE_DIR}/csrc/module.cc" "${stand_in}")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "\\.simd\\.cc$")
list(FILTER sources EXCLUDE REGEX "\\.simd\\.cc$")

# Only these see oneDNN's headers, so all other objects are the same with and without it.
set(needs_onednn "/(onednn[a-z_]*|trial|trust|allow_list)\\.cc$")
set(onednn_sources ${sources})
list(FILTER onednn_sources INCLUDE REGEX "${needs_onednn}")
list(FILTER sources EXCLUDE REGEX "${needs_onednn}")

# The instruction sets to build, by their numbers in runtime/isa.h.
if(target_processor STREQUAL "x86_64")
  set(isas 0 1 2)
  if((JAX_MKL_THIS_MACHINE_ONLY OR JAX_MKL_ONE_ISA_ONLY) AND EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
    if(NOT features MATCHES " avx2 ")
      set(isas 0)
    elseif(NOT features MATCHES " avx512bw ")
      set(isas 0 1)
    endif()
    list(GET isas -1 newest_isa)
    if(JAX_MKL_ONE_ISA_ONLY)
      set(isas ${newest_isa})
    endif()
    list(GET isas 0 oldest_isa)
    target_compile_definitions(settings INTERFACE
      JAX_MKL_OLDEST_ISA=${oldest_isa} JAX_MKL_NEWEST_ISA=${newest_isa})
  endif()
elseif(target_processor MATCHES "^(aarch64|arm64)$")
  set(isas 3)
else()
  set(isas 0)
endif()

# Most of the time for a small file goes into the templates that its neighbours instantiate too. So
# each group is compiled as one file, and files of one namespace in it cannot share a private name.
function(join_sources group folders)
  list(FILTER sources INCLUDE REGEX "/csrc/${folders}/[^/]+$")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()
join_sources(runtime runtime)
join_sources(conv "(gemm|kernels/conv)")
join_sources(kernels "kernels/(activation|add|extrema|norm|pool|reorder)")

# Targets register themselves in static initialisers, which the linker would drop from an archive.
function(link_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg ONE_FILE "" "SOURCES;FLAGS;FIRST_HEADERS")
  if(arg_SOURCES)
    add_library(${name} OBJECT ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE settings)
    target_compile_options(${name} PRIVATE ${arg_FLAGS})
    if(CMAKE_DISABLE_PRECOMPILE_HEADERS OR arg_ONE_FILE)
      list(TRANSFORM arg_FIRST_HEADERS PREPEND -include)
      target_compile_options(${name} PRIVATE ${arg_FIRST_HEADERS})
    else()
      # The compiler ignores a precompiled header that comes after another, so it holds them all.
      target_precompile_headers(${name} PRIVATE ${arg_FIRST_HEADERS} precompiled.h)
    endif()
    if(arg_ONE_FILE)
      set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    endif()
    # As link items, not sources, which CMake would put ahead of module.cc. CMake counts the
    # precompiled header among the objects, and the linker cannot read it.
    target_link_libraries(_extension PRIVATE
      "$<FILTER:$<TARGET_OBJECTS:${name}>,EXCLUDE,[.][gp]ch$>")
  endif()
endfunction()

# The order matters. The linker keeps the first copy of an inline function that it meets, so the
# copy that is safe on every processor must come first.
link_objects(ordinary SOURCES ${sources})
set_target_properties(ordinary PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
if(with_onednn)
  # See bundle.py for that header.
  link_objects(onednn ONE_FILE SOURCES ${onednn_sources}
    FIRST_HEADERS "${deps}/onednn/include/private_symbols.h"
    # One method overrides only in later releases of oneDNN.
    FLAGS $<$<CXX_COMPILER_ID:Clang>:-Wno-inconsistent-missing-override>)
  target_include_directories(onednn SYSTEM PRIVATE "${deps}/onednn/include")
else()
  link_objects(without_onednn ONE_FILE SOURCES "${stand_in}")
endif()
# On x86-64 the baseline serves only processors without AVX2. On aarch64 NEON replaces it.
if(1 IN_LIST isas AND light_optimisation AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Without these passes, arrays of vectors stay in memory and the loops over integers stay scalar.
  set(isa0_flags ${light_optimisation} -fpeel-loops -ftree-vectorize -funswitch-loops)
  # With less analysis GCC guesses wrongly, and the other two builds check the same code.
  list(APPEND isa0_flags -Wno-maybe-uninitialized)
endif()
# GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
set(isa1_flags -mavx2 -mfma -mf16c -mbmi2 -Wno-init-self)
set(isa2_flags ${isa1_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
# This pass, which GCC skips for x86, moves loads so far ahead that the sums are spilled.
set(isa3_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
foreach(isa IN LISTS isas)
  link_objects(isa${isa} SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=${isa} ${isa${isa}_flags})
endforeach()
