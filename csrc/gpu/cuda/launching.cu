// Asking the driver about a kernel takes as long as launching it, so the answers are kept.
#include <map>
#include <mutex>

#include "gpu/cuda/primitives.cuh"

namespace pflash::gpu {

bool prepare_kernel(const void* kernel, size_t shared_bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, cudaFuncAttributes> known;
  int device;
  check(cudaGetDevice(&device), "be queried");
  const std::lock_guard lock(mutex);
  cudaFuncAttributes& attributes = known[{device, kernel}];
  if (!attributes.ptxVersion) check(cudaFuncGetAttributes(&attributes, kernel), "describe a kernel");
  if (const int bytes = static_cast<int>(shared_bytes); bytes > attributes.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserve shared memory");
    attributes.maxDynamicSharedSizeBytes = bytes;
  }
  return attributes.ptxVersion >= 90;
}

}  // namespace pflash::gpu
