cmake_minimum_required(VERSION 3.25...4.1)
project(jax_mkl LANGUAGES NONE)

option(JAX_MKL_NO_EXTENSION "Install the Python package alone, without the kernels" OFF)
option(JAX_MKL_WERROR "Treat compiler warnings as errors" OFF)
option(JAX_MKL_THIS_MACHINE_ONLY "Leave out AVX-512 if this processor lacks it: for tests" OFF)
option(JAX_MKL_ONE_ISA_ONLY "Build only this processor's best instruction set: for tests" OFF)
set(JAX_MKL_DEPS_DIR "" CACHE PATH "A directory that build_support.dependencies has filled already")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS jax_mkl/_version.py)
file(READ jax_mkl/_version.py version_file)
string(REGEX REPLACE ".*__version__ = \"([^\"]+)\".*" "\\1" JAX_MKL_VERSION "${version_file}")

# The package is laid out in the build directory too, so that it can be imported from there.
set(package_dir "${PROJECT_BINARY_DIR}/jax_mkl_native")
function(add_package_init ONEDNN_SOURCE_LITERAL HEADERS_JAXLIB_LITERAL)
  configure_file(build_support/native_init.py.in "${package_dir}/__init__.py" @ONLY)
  install(FILES "${package_dir}/__init__.py" DESTINATION jax_mkl_native)
endfunction()

if(JAX_MKL_NO_EXTENSION)
  add_package_init(None None)
  return()
endif()

enable_language(CXX)
# Earlier ones do not let a lambda capture a structured binding. Apple's numbers are Xcode's.
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "The kernels need GCC 12, Clang 16 or Xcode 16, or a later release, but this is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Name another compiler in CXX.")
endif()
include(build_support/platform.cmake)
if(POLICY CMP0190)
  # A cross build runs this machine's Python, and is given the target's Python_INCLUDE_DIR.
  cmake_policy(SET CMP0190 OLD)
endif()
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

set(deps "${JAX_MKL_DEPS_DIR}")
if(NOT deps)
  set(deps "${PROJECT_BINARY_DIR}/deps")
  execute_process(COMMAND "${Python_EXECUTABLE}" -B -m build_support.dependencies "${deps}"
    "--system=${CMAKE_SYSTEM_NAME}" "--processor=${target_processor}"
    "--strip=${CMAKE_STRIP}" "--nm=${CMAKE_NM}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "A dependency is missing; the lines above say what to do.")
  endif()
endif()

file(READ "${deps}/onednn/source" onednn_source)
string(COMPARE NOTEQUAL "${onednn_source}" none with_onednn)
message(STATUS "oneDNN's source: ${onednn_source}")
file(READ "${deps}/xla/key" headers_jaxlib)
message(STATUS "XLA's headers from jaxlib ${headers_jaxlib}")
add_package_init("\"${onednn_source}\"" "\"${headers_jaxlib}\"")
file(GLOB notices build_support/licenses/*.txt)
file(COPY ${notices} DESTINATION "${package_dir}/licenses")
install(FILES ${notices} DESTINATION jax_mkl_native/licenses)
if(with_onednn)
  # The notices that came with this oneDNN go last, to replace our copy of the default one's.
  set(bundled "${deps}/onednn/lib/" build_support/licenses "${deps}/onednn/licenses")
  file(COPY ${bundled} DESTINATION "${package_dir}")
  install(DIRECTORY ${bundled} DESTINATION jax_mkl_native USE_SOURCE_PERMISSIONS)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_include_directories(settings SYSTEM INTERFACE "${deps}/xla/include")
target_compile_options(settings INTERFACE
  -fno-lto  # It would mix code across instruction sets.
  $<$<CXX_COMPILER_ID:Clang,AppleClang>:-ffp-contract=fast>  # As GCC does unasked.
  -fno-math-errno -Wall -Wextra $<$<BOOL:${JAX_MKL_WERROR}>:-Werror>)
# For code whose speed matters less than its time to compile. It never raises a lower level.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
  set(light_optimisation $<$<CONFIG:Release>:-O1>)
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_extension STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  NB_DOMAIN jax_mkl csrc/module.cc)
# No call of a kernel goes through the bindings. nanobind's sources are written to be joined.
get_target_property(nanobind_library _extension LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(${nanobind_library} PRIVATE ${light_optimisation})
target_compile_options(_extension PRIVATE ${light_optimisation})
add_subdirectory(build_support/objects objects)
target_link_libraries(_extension PRIVATE settings)
if(with_onednn)
  link_bundled_onednn(_extension "${package_dir}")
endif()
export_only_the_module(_extension)
set_target_properties(_extension PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package_dir}")
if(CMAKE_CROSSCOMPILING AND NOT SKBUILD_SOABI)
  # The usual suffix would name this machine's processor, and the target's Python would not see it.
  set_target_properties(_extension PROPERTIES SUFFIX .so)
endif()
install(TARGETS _extension LIBRARY DESTINATION jax_mkl_native)
