#include "gpu/cuda/blas.h"

namespace pflash::gpu {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error(std::string("cuBLASLt could not ") + action + ": " + cublasLtGetStatusString(status));
  }
}

}  // namespace

Blas::Blas(Backend& backend) : backend_(backend) { check(cublasLtCreate(handle_.out()), "start"); }

// cuBLASLt is column-major, so it computes out^T = weights x in^T.
void Blas::gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream) {
  void* workspace = workspace_.reserve<uint8_t>(backend_, kWorkspaceBytes);
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> product;
  const cublasOperation_t transpose = CUBLAS_OP_T;
  check(cublasLtMatmulDescCreate(product.out(), CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  check(cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof(transpose)),
        "describe a product");

  Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy> left, right, result;
  const cudaDataType out_type = out.type == TensorType::F32 ? CUDA_R_32F : CUDA_R_16F;
  check(cublasLtMatrixLayoutCreate(left.out(), CUDA_R_16F, in.width, out.width, in.width), "describe a matrix");
  check(cublasLtMatrixLayoutCreate(right.out(), CUDA_R_16F, in.width, in.count, in.stride), "describe a matrix");
  check(cublasLtMatrixLayoutCreate(result.out(), out_type, out.width, out.count, out.stride), "describe a matrix");

  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  const uint32_t no_split_sums = CUBLASLT_REDUCTION_SCHEME_NONE;  // keeps the order of additions fixed
  check(cublasLtMatmulPreferenceCreate(preference.out()), "set preferences");
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                                             sizeof(kWorkspaceBytes)),
        "set preferences");
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &no_split_sums,
                                             sizeof(no_split_sums)),
        "set preferences");

  cublasLtMatmulHeuristicResult_t choice;
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle_, product, left, right, result, result, preference, 1, &choice, &found),
        "choose an algorithm");
  require(found > 0, "cuBLASLt has no algorithm for this matrix shape");
  const float alpha = 1, beta = write == Write::Add ? 1 : 0;
  check(cublasLtMatmul(handle_, product, &alpha, weights, left, in.data, right, &beta, out.data, result, out.data,
                       result, &choice.algo, workspace, kWorkspaceBytes, stream),
        "multiply");
}

}  // namespace pflash::gpu
