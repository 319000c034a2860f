// kernel_twins avx2|avx512|gpu|gpu_common. Exits with 77 if this machine cannot run those kernels.
#include "cpu/cpu_backend.h"
#include "twins.h"

#ifdef PFLASH_GPU
#include "gpu/gpu_backend.h"
#endif

using namespace pflash;

static std::shared_ptr<Backend> open_fast(const std::string& name) {
  for (const cpu::Kernels* kernels : cpu::available_kernels()) {
    if (name == kernels->name()) return std::make_shared<cpu::CpuBackend>(*kernels, 3);
  }
#ifdef PFLASH_GPU
  if (name == "gpu") return gpu::open_backend(0);
  if (name == "gpu_common") return gpu::open_backend(0, gpu::KernelChoice::Common);
#endif
  throw Error("this build or machine has no " + name + " kernels");
}

int main(int count, char** arguments) {
  std::shared_ptr<Backend> fast;
  try {
    fast = open_fast(count > 1 ? arguments[1] : "gpu");
  } catch (const Error& error) {
    std::printf("skipped: %s\n", error.what());
    return 77;
  }
  cpu::CpuBackend reference(*cpu::available_kernels().back(), std::thread::hardware_concurrency());
  test::Twins twins{*fast, reference};
  test::matmul_cases(twins);
  test::mixer_cases(twins);
  test::scoring_cases(twins);
  std::printf("%s\n%d passed, %d failed\n", fast->description().c_str(), twins.passed, twins.failed);
  return twins.failed > 0;
}
