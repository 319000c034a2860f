#pragma once

#include <memory>

#include "core/backend.h"

namespace pflash::gpu {

// A new card can run what others do. Common leaves out the kernels for one generation of cards. Portable also leaves
// out the vendor's library and keeps to 64 KB of shared memory, as a HIP build always does.
enum class KernelChoice { Fastest, Common, Portable };

int device_count();
std::shared_ptr<Backend> open_backend(int device_index, KernelChoice choice = KernelChoice::Fastest);

}  // namespace pflash::gpu
