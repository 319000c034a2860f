#include <immintrin.h>

#include "cpu/simd/prelude.h"

PFLASH_BEGIN_TARGET("avx2,fma,f16c")
namespace pflash::cpu {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
constexpr int kIntegerVectors = 1, kIntegerTokens = 4;  // the integer tile, sized for 16 registers
constexpr bool kUnsignedWeights = false;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

PFLASH_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
PFLASH_INLINE Ints splat(int32_t value) { return Ints(_mm256_set1_epi32(value)); }
PFLASH_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PFLASH_INLINE Floats load_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
PFLASH_INLINE void store_halves(uint16_t* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Each lane sums four byte products.
PFLASH_INLINE __m256i dot_bytes(__m256i unsigned_bytes, __m256i signed_bytes) {
  return _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes), _mm256_set1_epi16(1));
}
PFLASH_INLINE Ints add_byte_products(Ints sums, Ints weights, Ints activations) {
  sums += Ints(dot_bytes(_mm256_abs_epi8(__m256i(weights)), _mm256_sign_epi8(__m256i(activations), __m256i(weights))));
  asm("" : "+x"(sums));  // or the compiler regroups a tile's sums and spills them
  return sums;
}

#include "cpu/x86/groups.h"
// Each of these builds on all that is above it.
#include "cpu/simd/table_dots.h"

#include "cpu/simd/simd_kernels.h"

}  // namespace
}  // namespace pflash::cpu
PFLASH_END_TARGET

const pflash::cpu::Kernels& pflash::cpu::avx2_kernels() {
  static const SimdKernels kernels;
  return kernels;
}
