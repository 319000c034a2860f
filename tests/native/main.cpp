// kernel_twins avx2|avx512|gpu|gpu_common. Exits with 77 if this machine cannot run those kernels.
#include "backends.h"
#include "twins.h"

using namespace pflash;

int main(int count, char** arguments) {
  std::shared_ptr<Backend> fast;
  try {
    fast = test::open_backend(count > 1 ? arguments[1] : "gpu");
  } catch (const Error& error) {
    std::printf("skipped: %s\n", error.what());
    return test::kSkipped;
  }
  cpu::CpuBackend reference(*cpu::available_kernels().back(), std::thread::hardware_concurrency());
  test::Twins twins{*fast, reference};
  test::matmul_cases(twins);
  test::mixer_cases(twins);
  test::scoring_cases(twins);
  std::printf("%s\n%d passed, %d failed\n", fast->description().c_str(), twins.passed, twins.failed);
  return twins.failed > 0;
}
