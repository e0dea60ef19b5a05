# Builds the kernels, and installs them beside a private copy of OpenBLAS.
cmake_minimum_required(VERSION 3.24)
project(thunks LANGUAGES CXX)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

function(find_python_package name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util; print(*importlib.util.find_spec('${name}').submodule_search_locations, end='')"
    OUTPUT_VARIABLE folder COMMAND_ERROR_IS_FATAL ANY)
  set(${name} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(jaxlib)
find_python_package(scipy_openblas32)

set(lib "${CMAKE_BINARY_DIR}/lib")
file(REMOVE_RECURSE "${lib}")
file(COPY "${scipy_openblas32}/lib/" DESTINATION "${lib}"
  FILES_MATCHING REGEX "[.](so|dylib)[.0-9]*$" REGEX "/(cmake|pkgconfig)$" EXCLUDE)
file(GLOB licence "${scipy_openblas32}-*.dist-info/licenses/LICENSE.txt")
file(COPY_FILE "${licence}" "${lib}/LICENSE-OpenBLAS.txt")
file(GLOB openblas "${lib}/libscipy_openblas*")

# ELF has one namespace for a process. Under new names, the copy can be neither confused with
# SciPy's nor found by threadpoolctl, so no thread setting passes from one to the other.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  find_program(PATCHELF patchelf REQUIRED)
  execute_process(COMMAND "${CMAKE_NM}" -D --defined-only "${openblas}"
    OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " scipy_[A-Za-z0-9_]+\n" symbols "${symbols}")
  list(TRANSFORM symbols REPLACE " scipy_(.+)\n" "scipy_\\1 thunks_\\1\n")
  file(WRITE "${CMAKE_BINARY_DIR}/names" ${symbols})
  file(RENAME "${openblas}" "${lib}/libthunks_openblas.so")
  set(openblas "${lib}/libthunks_openblas.so")
  foreach(change "--rename-dynamic-symbols;${CMAKE_BINARY_DIR}/names" "--set-soname;libthunks_openblas.so")
    execute_process(COMMAND "${PATCHELF}" ${change} "${openblas}" COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endif()

# The binary is named after its sources, so that loader.py never takes a stale one.
file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(READ "${source}" bytes HEX)
  string(APPEND all "${bytes}")
endforeach()
string(SHA1 digest "${all}")

add_library(kernels MODULE ${sources})
set_target_properties(kernels PROPERTIES
  PREFIX "" OUTPUT_NAME "kernels-${digest}" SUFFIX .so LIBRARY_OUTPUT_DIRECTORY "${lib}"
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
target_include_directories(kernels SYSTEM PRIVATE "${jaxlib}/include")
# The last three only let loops vectorize.
target_compile_options(kernels PRIVATE -Wall -Wextra -fopenmp-simd -fno-math-errno -fno-trapping-math)
# These are unrolled and vectorized by hand, so -O3 would only take longer.
set_source_files_properties(lanes_128.cc lanes_256.cc lanes_512.cc PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(kernels PRIVATE "${openblas}" Threads::Threads ${CMAKE_DL_LIBS})
install(DIRECTORY "${lib}" DESTINATION thunks/_kernels/native)
