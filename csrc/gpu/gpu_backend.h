#pragma once

#include <memory>

#include "core/backend.h"

namespace pflash::gpu {

std::shared_ptr<Backend> open_backend(int device_index);

}  // namespace pflash::gpu
