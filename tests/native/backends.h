#pragma once

#include "cpu/cpu_backend.h"

#ifdef PFLASH_GPU
#include "gpu/gpu_backend.h"
#endif

namespace pflash::test {

constexpr int kSkipped = 77;  // the exit status if this machine cannot run the kernels that were asked for

inline std::shared_ptr<Backend> open_backend(const std::string& name) {
  for (const cpu::Kernels* kernels : cpu::available_kernels()) {
    if (name == kernels->name()) return std::make_shared<cpu::CpuBackend>(*kernels, 3);
  }
#ifdef PFLASH_GPU
  if (name == "gpu") return gpu::open_backend(0);
  if (name == "gpu_common") return gpu::open_backend(0, gpu::KernelChoice::Common);
  if (name == "gpu_portable") return gpu::open_backend(0, gpu::KernelChoice::Portable);
#endif
  throw Error("this build or machine has no " + name + " kernels");
}

}  // namespace pflash::test
