#include "gpu/cuda/blas.h"

#include <algorithm>

namespace pflash::gpu {
namespace {

constexpr size_t kWorkspaceBytes = Memory::kLibraryBytes;
constexpr char kNoAlgorithm[] = "cuBLASLt has no algorithm for this matrix shape";

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error(std::string("cuBLASLt could not ") + action + ": " + cublasLtGetStatusString(status));
  }
}

struct Product : Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> {
  Product() {
    check(cublasLtMatmulDescCreate(out(), CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
    check(set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T), "describe a product");
  }

  template <class T>
  cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return cublasLtMatmulDescSetAttribute(*this, attribute, &value, sizeof(value));
  }
};

bool scale_rows([[maybe_unused]] Product& product, [[maybe_unused]] const float* weights,
                [[maybe_unused]] const float* in) {
#if CUBLAS_VERSION >= 120900
  const int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return product.set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode) == CUBLAS_STATUS_SUCCESS &&
         product.set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode) == CUBLAS_STATUS_SUCCESS &&
         product.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weights) == CUBLAS_STATUS_SUCCESS &&
         product.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, in) == CUBLAS_STATUS_SUCCESS;
#else
  return false;
#endif
}

// The library prefers odd tiles that fill the card's last wave. In a large product, these are a little faster.
constexpr int kOffers = 8, kLargeSide = 4096;

bool has_even_tiles(const cublasLtMatmulHeuristicResult_t& offer) {
  uint32_t tile;
  check(cublasLtMatmulAlgoConfigGetAttribute(&offer.algo, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof(tile), nullptr),
        "describe an algorithm");
  return tile == CUBLASLT_MATMUL_TILE_128x256;
}

Rows codes_of(Fp8Rows rows) { return {rows.codes, TensorType::E4M3, rows.count, rows.width, rows.width}; }

}  // namespace

Blas::Blas(Memory& memory) : memory_(memory) { check(cublasLtCreate(handle_.out()), "start"); }

void Blas::gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream) {
  require(multiply(Product(), weights, in, out, write, stream), kNoAlgorithm);
}

bool Blas::scaled_gemm(Fp8Rows weights, Fp8Rows in, Rows out, Write write, Stream stream) {
  Product product;
  return scale_rows(product, weights.scales, in.scales) &&
         multiply(product, weights.codes, codes_of(in), out, write, stream);
}

void Blas::unscaled_gemm(Fp8Rows weights, Fp8Rows in, Rows out, Stream stream) {
  require(multiply(Product(), weights.codes, codes_of(in), out, Write::Replace, stream), kNoAlgorithm);
}

bool Blas::multiply(cublasLtMatmulDesc_t product, const void* weights, Rows in, Rows out, Write write, Stream stream) {
  void* workspace = memory_.library();
  Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy> left, right, result;
  const cudaDataType factor_type = in.type == TensorType::E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_16F;
  const cudaDataType out_type = out.type == TensorType::F32 ? CUDA_R_32F : CUDA_R_16F;
  check(cublasLtMatrixLayoutCreate(left.out(), factor_type, in.width, out.width, in.width), "describe a matrix");
  check(cublasLtMatrixLayoutCreate(right.out(), factor_type, in.width, in.count, in.stride), "describe a matrix");
  check(cublasLtMatrixLayoutCreate(result.out(), out_type, out.width, out.count, out.stride), "describe a matrix");

  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  check(cublasLtMatmulPreferenceCreate(preference.out()), "set preferences");
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                                             sizeof(kWorkspaceBytes)),
        "set preferences");

  cublasLtMatmulHeuristicResult_t choice;
  const auto choose = [&](uint32_t split_sums) {
    check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &split_sums,
                                               sizeof(split_sums)),
          "set preferences");
    int found = 0;
    cublasLtMatmulHeuristicResult_t offers[kOffers];
    const bool is_large = in.count >= kLargeSide && out.width >= kLargeSide && out.width % 256 == 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle_, product, left, right, result, result,
                                                                 preference, is_large ? kOffers : 1, offers, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose an algorithm");
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return false;
    const auto* even = std::find_if(offers, offers + found, has_even_tiles);
    choice = even != offers + found ? *even : offers[0];
    return true;
  };
  // Unsplit sums have one order of additions. For a few long FP8 rows, only split ones are offered.
  if (!choose(CUBLASLT_REDUCTION_SCHEME_NONE) && !choose(CUBLASLT_REDUCTION_SCHEME_MASK)) return false;
  const float alpha = 1, beta = write == Write::Add ? 1 : 0;
  check(cublasLtMatmul(handle_, product, &alpha, weights, left, in.data, right, &beta, out.data, result, out.data,
                       result, &choice.algo, workspace, kWorkspaceBytes, stream),
        "multiply");
  return true;
}

}  // namespace pflash::gpu
