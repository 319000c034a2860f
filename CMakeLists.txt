cmake_minimum_required(VERSION 3.25)
project(pflash LANGUAGES CXX)

option(PFLASH_WERROR "Treat compiler warnings as errors" OFF)
option(PFLASH_BINDINGS "Build the Python extension" ON)
option(PFLASH_TESTS "Build the native tests" OFF)
option(PFLASH_EMULATE_AMD "With them, and CUDA: tests of the AMD matrix layouts" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PFLASH_WERROR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

if(PFLASH_BINDINGS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python COMPONENTS Interpreter)  # its packages may hold cuBLASLt
endif()
include(cmake/ChooseBackend.cmake)
find_package(Threads REQUIRED)

# The back ends, and all else that the native tests run.
add_library(pflash_engine STATIC
  csrc/core/backend.cpp
  csrc/core/file_guard.cpp
  csrc/core/tensor.cpp
  csrc/cpu/cpu_backend.cpp
  csrc/cpu/drafting.cpp
  csrc/cpu/encoding.cpp
  csrc/cpu/experts.cpp
  csrc/cpu/fp8.cpp
  csrc/cpu/integers.cpp
  csrc/cpu/kernels.cpp
  csrc/cpu/memory.cpp
  csrc/cpu/mixers.cpp
  csrc/cpu/row_steps.cpp
  csrc/cpu/patches.cpp
  csrc/cpu/sampling.cpp
  csrc/cpu/scoring.cpp
  csrc/cpu/thread_pool.cpp
  csrc/gpu/memory.cpp
  csrc/model/logits.cpp
  csrc/score/budget_walk.cpp
  csrc/self_test/block_cases.cpp
  csrc/self_test/drafting_cases.cpp
  csrc/self_test/encoding_cases.cpp
  csrc/self_test/expert_cases.cpp
  csrc/self_test/matmul_cases.cpp
  csrc/self_test/mixer_cases.cpp
  csrc/self_test/patch_cases.cpp
  csrc/self_test/product_trial.cpp
  csrc/self_test/random_input.cpp
  csrc/self_test/row_step_cases.cpp
  csrc/self_test/sampling_cases.cpp
  csrc/self_test/scoring_cases.cpp
  csrc/self_test/self_test.cpp
  csrc/self_test/twins.cpp)
get_target_property(test_sources pflash_engine SOURCES)
list(FILTER test_sources INCLUDE REGEX self_test)
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS -O1)  # they only make input
set_source_files_properties(csrc/self_test/random_input.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-sanitize=all")
target_include_directories(pflash_engine PUBLIC csrc)
target_link_libraries(pflash_engine PUBLIC Threads::Threads)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(pflash_engine PRIVATE csrc/cpu/x86/avx2.cpp csrc/cpu/x86/avx512.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(pflash_engine PRIVATE csrc/cpu/arm/neon.cpp)
  # Or GCC loads a tile's operands too early, and spills its sums.
  set_source_files_properties(csrc/cpu/arm/neon.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

add_library(pflash_models STATIC
  csrc/model/batch.cpp
  csrc/model/block_draft.cpp
  csrc/model/block_pool.cpp
  csrc/model/decoder.cpp
  csrc/model/encoder.cpp
  csrc/model/encoder_blocks.cpp
  csrc/model/feed_forward.cpp
  csrc/model/insert.cpp
  csrc/model/layer_inputs.cpp
  csrc/model/pass.cpp
  csrc/model/projection.cpp
  csrc/model/resample.cpp
  csrc/model/sequence.cpp
  csrc/model/shuttle.cpp
  csrc/model/speculation.cpp
  csrc/model/stage.cpp
  csrc/model/tower.cpp
  csrc/model/weights.cpp
  csrc/model/windows.cpp
  csrc/score/head.cpp
  csrc/score/lines.cpp
  csrc/score/reading.cpp
  csrc/score/string_numbers.cpp
  csrc/score/terms.cpp
  csrc/score/word_tokens.cpp)
target_link_libraries(pflash_models PUBLIC pflash_engine)

set(engine pflash_engine)
if(NOT backend STREQUAL "cpu")
  include(cmake/GpuSources.cmake)
  set(engine pflash_gpu)
endif()

if(PFLASH_BINDINGS)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS csrc/bindings/module.cpp csrc/bindings/readers.cpp csrc/bindings/text.cpp)
  target_compile_options(_native PRIVATE -O1)  # it is thin, and slow to compile
  target_link_libraries(_native PRIVATE pflash_models ${engine})
  set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _native DESTINATION pflash)
endif()

if(PFLASH_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
