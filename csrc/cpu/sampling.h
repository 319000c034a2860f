#pragma once

#include "core/sampling.h"

namespace pflash::cpu {

int draw_token(const Draw& draw, int vocabulary);

}  // namespace pflash::cpu
