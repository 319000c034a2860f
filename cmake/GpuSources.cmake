# The GPU back end, pflash_gpu. The rest of the engine is compiled alike with and without it.
set(tile_kernels attention delta_scan encoding expert_gemm gemm integer_product mass)  # those that use the matrix units
set(kernels ${tile_kernels} delta_convolution delta_net drafting expert_gemv gemv heads integer_rows patches probe routing row_steps sampling stage weights)
add_library(pflash_gpu STATIC csrc/gpu/device.cpp csrc/gpu/gpu_backend.cpp csrc/gpu/products.cpp csrc/gpu/uploader.cpp)
target_link_libraries(pflash_gpu PUBLIC pflash_engine)
target_compile_definitions(pflash_gpu PUBLIC PFLASH_GPU="${backend}")

if(backend STREQUAL "cuda")
  enable_language(CUDA)
  list(TRANSFORM kernels REPLACE ".+" "csrc/gpu/\\0.cu" OUTPUT_VARIABLE sources)
  target_sources(pflash_gpu PRIVATE ${sources} csrc/gpu/cuda/blas.cpp csrc/gpu/cuda/fp8_product.cpp
    csrc/gpu/cuda/fp8_rows.cu csrc/gpu/cuda/gather.cu csrc/gpu/cuda/hopper_attention.cu
    csrc/gpu/cuda/hopper_both_ways.cu csrc/gpu/cuda/hopper_gemm.cu csrc/gpu/cuda/hopper_scan.cu
    csrc/gpu/cuda/launching.cu csrc/gpu/cuda/quantised_product.cu)
  target_compile_features(pflash_gpu PRIVATE cuda_std_17)
  target_include_directories(pflash_gpu SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUBLASLT_INCLUDE_DIR})
  target_link_libraries(pflash_gpu PUBLIC ${CUBLASLT_LIBRARY})
else()
  # hipcc is called directly, because CMake's HIP language needs files that distributions leave out.
  list(JOIN hip_architectures " " built_for)
  list(TRANSFORM hip_architectures PREPEND --offload-arch= OUTPUT_VARIABLE flags)
  if(PFLASH_WERROR)
    list(APPEND flags -Wall -Wextra -Wno-sign-compare -Wno-unused-command-line-argument -Werror)
  endif()
  foreach(name ${kernels})
    add_custom_command(OUTPUT ${name}.hip.o
      COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd "${HIPCC}" -x hip -std=c++17 -O3 -fPIC -fvisibility=hidden ${flags}
        -DPFLASH_HIP "-I${PROJECT_SOURCE_DIR}/csrc" -MD -MF ${name}.hip.d -o ${name}.hip.o
        -c "${PROJECT_SOURCE_DIR}/csrc/gpu/${name}.cu"
      DEPENDS csrc/gpu/${name}.cu DEPFILE ${name}.hip.d VERBATIM)
    target_sources(pflash_gpu PRIVATE ${name}.hip.o)
  endforeach()
  target_compile_definitions(pflash_gpu PRIVATE PFLASH_HIP="${built_for}" __HIP_PLATFORM_AMD__)
  target_include_directories(pflash_gpu SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
  target_link_libraries(pflash_gpu PUBLIC ${HIP_LIBRARY})
endif()
