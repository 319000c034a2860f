#include "cpu/cpu_backend.h"
#include "self_test/twins.h"

namespace pflash::test {

Verdict self_test(Backend& backend, bool is_short, bool with_fp8, bool with_experts, const std::string& only,
                  uint32_t seed) {
  cpu::CpuBackend reference(*cpu::available_kernels().back(), std::clamp(std::thread::hardware_concurrency(), 1u, 8u));
  Twins twins{backend, reference, is_short, only, seed};
  matmul_cases(twins);
  if (with_fp8) fp8_cases(twins);
  if (with_experts) expert_cases(twins);
  mixer_cases(twins);
  row_step_cases(twins);
  encoding_cases(twins);
  patch_cases(twins);
  sampling_cases(twins);
  drafting_cases(twins);
  scoring_cases(twins);
  return twins.verdict;
}

}  // namespace pflash::test
