#include <arm_neon.h>

#include "cpu/simd/prelude.h"

#if defined(__clang__)
PFLASH_BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
PFLASH_PRAGMA(GCC push_options)  // naming an architecture would take away what the build has asked for
#else
PFLASH_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace pflash::cpu {
namespace {

constexpr const char* kName = "neon";
constexpr int kLanes = 4;
constexpr int kIntegerVectors = 4, kIntegerTokens = 3;  // the integer tile, sized for 32 registers
constexpr bool kUnsignedWeights = false;
using Floats = float32x4_t;
using Ints = int32x4_t;

PFLASH_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
PFLASH_INLINE Ints splat(int32_t value) { return vdupq_n_s32(value); }
PFLASH_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PFLASH_INLINE Floats load_halves(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
PFLASH_INLINE void store_halves(uint16_t* to, Floats values) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}
PFLASH_INLINE float total(Floats values) { return vaddvq_f32(values); }

PFLASH_INLINE Ints add_byte_products(Ints sums, Ints weights, Ints activations) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(activations));
}

#include "cpu/arm/groups.h"
// Each of these builds on all that is above it.
#include "cpu/simd/table_dots.h"

#include "cpu/simd/simd_kernels.h"

}  // namespace
}  // namespace pflash::cpu
PFLASH_END_TARGET

const pflash::cpu::Kernels& pflash::cpu::neon_kernels() {
  static const SimdKernels kernels;
  return kernels;
}
