#pragma once

#include <memory>

#include "core/backend.h"

namespace pflash::gpu {

// Common leaves out the kernels for one generation of cards, so that a new card can test what older ones run.
enum class KernelChoice { Fastest, Common };

std::shared_ptr<Backend> open_backend(int device_index, KernelChoice choice = KernelChoice::Fastest);

}  // namespace pflash::gpu
