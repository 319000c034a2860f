#pragma GCC diagnostic push
#if !defined(__clang__)  // GCC 12 warns of the undefined vectors in its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/prelude.h"

PFLASH_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace pflash::cpu {
namespace {

constexpr const char* kName = "avx512";
constexpr int kLanes = 16;
constexpr int kIntegerVectors = 2, kIntegerTokens = 6;  // the integer tile, sized for 32 registers
constexpr bool kUnsignedWeights = true;                 // packed weight codes carry +128
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

PFLASH_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
PFLASH_INLINE Ints splat(int32_t value) { return Ints(_mm512_set1_epi32(value)); }
PFLASH_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
PFLASH_INLINE Floats load_halves(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
PFLASH_INLINE void store_halves(uint16_t* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PFLASH_INLINE __m256i dot_bytes(__m256i unsigned_bytes, __m256i signed_bytes) {
  return _mm256_dpbusd_epi32(_mm256_setzero_si256(), unsigned_bytes, signed_bytes);
}
PFLASH_INLINE Ints add_byte_products(Ints sums, Ints weights, Ints activations) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

#include "cpu/x86/groups.h"
// Each of these builds on all that is above it.
#include "cpu/x86/folded_gemm.h"

#include "cpu/simd/simd_kernels.h"

#include "cpu/x86/tile_gemm.h"

}  // namespace
}  // namespace pflash::cpu
PFLASH_END_TARGET

const pflash::cpu::Kernels& pflash::cpu::avx512_kernels() {
  static const SimdKernels kernels;
  return kernels;
}

const pflash::cpu::Kernels& pflash::cpu::amx_kernels() {
  static const TileKernels kernels;
  return kernels;
}
