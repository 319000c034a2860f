add_executable(kernel_twins main.cpp matmul_cases.cpp mixer_cases.cpp scoring_cases.cpp)
target_link_libraries(kernel_twins PRIVATE pflash_engine)

add_executable(head_replay head_replay.cpp)
target_link_libraries(head_replay PRIVATE pflash_engine)

foreach(kernels avx2 avx512 gpu gpu_common)
  add_test(NAME twins_${kernels} COMMAND kernel_twins ${kernels})
  set_tests_properties(twins_${kernels} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
