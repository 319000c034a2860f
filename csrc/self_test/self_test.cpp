#include "cpu/cpu_backend.h"
#include "self_test/twins.h"

namespace pflash::test {

Verdict self_test(Backend& backend, bool is_short, Extras extras, const std::string& only, uint32_t seed) {
  cpu::CpuBackend reference(*cpu::available_kernels().back(), std::clamp(std::thread::hardware_concurrency(), 1u, 8u));
  Twins twins{backend, reference, is_short, only, seed};
  backend.prefer_integers(false);
  matmul_cases(twins);
  if (extras.integers) integer_cases(twins);
  if (extras.fp8) fp8_cases(twins);
  if (extras.experts) expert_cases(twins);
  mixer_cases(twins);
  block_cases(twins);
  row_step_cases(twins);
  encoding_cases(twins);
  patch_cases(twins);
  sampling_cases(twins);
  drafting_cases(twins);
  scoring_cases(twins);
  return twins.verdict;
}

}  // namespace pflash::test
