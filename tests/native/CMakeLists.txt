add_executable(kernel_twins main.cpp)
target_link_libraries(kernel_twins PRIVATE ${engine})

add_executable(head_replay head_replay.cpp)
target_link_libraries(head_replay PRIVATE ${engine})

foreach(kernels avx2 avx512 amx neon gpu gpu_common gpu_portable)
  add_test(NAME twins_${kernels} COMMAND kernel_twins ${kernels})
  set_tests_properties(twins_${kernels} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

# The tile kernels again, with each AMD family's layouts. Being linked first, they take the place of the library's.
if(PFLASH_EMULATE_AMD AND backend STREQUAL "cuda")
  list(TRANSFORM tile_kernels REPLACE ".+" "${PROJECT_SOURCE_DIR}/csrc/gpu/\\0.cu" OUTPUT_VARIABLE sources)
  foreach(family Rdna2 Rdna3 Rdna4 Cdna)
    add_executable(kernel_twins_${family} main.cpp ${sources})
    target_compile_definitions(kernel_twins_${family} PRIVATE PFLASH_EMULATED_FAMILY=${family})
    target_include_directories(kernel_twins_${family} PRIVATE .)
    target_link_libraries(kernel_twins_${family} PRIVATE ${engine})
    add_test(NAME twins_${family} COMMAND kernel_twins_${family} gpu_portable)
    set_tests_properties(twins_${family} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endif()
