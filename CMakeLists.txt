cmake_minimum_required(VERSION 3.25...4.1)
project(jax_mkl LANGUAGES CXX)

option(JAX_MKL_WERROR "Treat compiler warnings as errors" OFF)
set(JAX_MKL_DEPS_DIR "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Where oneDNN and XLA's headers go")

set(package_dir "${PROJECT_BINARY_DIR}/jax_mkl_native")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS jax_mkl/_version.py)
file(READ jax_mkl/_version.py version_file)
string(REGEX REPLACE ".*__version__ = \"([^\"]+)\".*" "\\1" JAX_MKL_VERSION "${version_file}")

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

file(READ "${JAX_MKL_DEPS_DIR}/onednn/source" onednn_source)
set(ONEDNN_SOURCE_LITERAL "\"${onednn_source}\"")
configure_file(build_support/native_init.py.in "${package_dir}/__init__.py" @ONLY)
file(COPY "${JAX_MKL_DEPS_DIR}/onednn/lib/" DESTINATION "${package_dir}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_include_directories(settings SYSTEM INTERFACE
  "${JAX_MKL_DEPS_DIR}/onednn/include" "${JAX_MKL_DEPS_DIR}/xla/include")
# Link-time optimisation would mix code across instruction sets, whatever CXXFLAGS asks for.
target_compile_options(settings INTERFACE
  -fno-math-errno -fno-lto -Wall -Wextra $<$<BOOL:${JAX_MKL_WERROR}>:-Werror>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/*.cc)
list(REMOVE_ITEM sources csrc/module.cc)
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "\\.simd\\.cc$")
list(FILTER sources EXCLUDE REGEX "\\.simd\\.cc$")

nanobind_add_module(_extension STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  NB_DOMAIN jax_mkl csrc/module.cc)
target_link_libraries(_extension PRIVATE settings "${package_dir}/libjax_mkl_dnnl.so")
set_target_properties(_extension PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${package_dir}" INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

# Targets register themselves in static initialisers, which the linker would drop from an archive.
# These objects see no Python flags, so a compiler cache shares them between Python versions.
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
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  link_objects(isa1 SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=1 ${avx2})
  link_objects(isa2 SOURCES ${simd_sources} FLAGS -DJAX_MKL_ISA=2 ${avx512})
endif()
