#include "gpu/device.h"

#include <cublasLt.h>

namespace pflash::gpu {
namespace {

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error(std::string("cuBLASLt could not ") + action + ": " + cublasLtGetStatusString(status));
  }
}

// Owns a CUDA or cuBLASLt handle.
template <class Handle, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_) Destroy(handle_);
  }
  Handle* out() { return &handle_; }
  operator Handle() const { return handle_; }

 private:
  Handle handle_ = nullptr;
};

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice) return 0;
  gpu::check(status, "list the GPUs");
  return count;
}

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties;
  gpu::check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  return properties;
}

}  // namespace

struct Device::Handles {
  Owned<cudaStream_t, cudaStreamDestroy> stream;
  Owned<cublasLtHandle_t, cublasLtDestroy> blas;
};

Device::Device(int index) : index_(index), handles_(std::make_unique<Handles>()) {
  const int count = device_count();
  if (index < 0 || index >= count) {
    throw Error("there is no cuda:" + std::to_string(index) + "; CUDA sees " + std::to_string(count) + " GPU(s)");
  }
  if (properties_of(index).major < 8)
    throw Error(description() + " is older than sm_80 (Ampere), the oldest supported");
  check(cudaSetDevice(index), "select the GPU");
  check(cudaStreamCreateWithFlags(handles_->stream.out(), cudaStreamNonBlocking), "create a stream");
  check(cublasLtCreate(handles_->blas.out()), "start");
}

Device::~Device() = default;

std::string Device::description() const {
  return "cuda:" + std::to_string(index_) + " (" + properties_of(index_).name + ")";
}

bool Device::is_hopper() const { return properties_of(index_).major == 9; }

Stream Device::stream() const {
  check(cudaSetDevice(index_), "select the GPU");
  return handles_->stream;
}

size_t Device::free_bytes() const {
  stream();
  size_t free, total;
  check(cudaMemGetInfo(&free, &total), "read the free memory");
  return free;
}

uint8_t* Device::acquire(size_t bytes) {
  stream();
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), ("allocate " + std::to_string(bytes >> 20) + " MiB").c_str());
  return static_cast<uint8_t*>(data);
}

void Device::release(uint8_t* data) noexcept {
  // This fails only after a fatal error, which the next checked call reports, or while the process exits.
  if (cudaFree(data) != cudaSuccess) cudaGetLastError();
}

uint8_t* Device::acquire_pinned(size_t bytes) {
  stream();
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), ("pin " + std::to_string(bytes >> 20) + " MiB of host memory").c_str());
  return static_cast<uint8_t*>(data);
}

void Device::release_pinned(uint8_t* data) noexcept {
  if (cudaFreeHost(data) != cudaSuccess) cudaGetLastError();
}

void Device::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy memory");
}

void Device::zero(void* data, size_t bytes) { check(cudaMemsetAsync(data, 0, bytes, stream()), "clear memory"); }

void Device::synchronize() { check(cudaStreamSynchronize(stream()), "finish its work"); }

// cuBLASLt is column-major, so it computes out^T = weights x in^T.
void Device::gemm(const uint16_t* weights, Rows in, Rows out, Write write, void* workspace) {
  const Stream queue = stream();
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
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kGemmWorkspaceBytes,
                                             sizeof(kGemmWorkspaceBytes)),
        "set preferences");
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &no_split_sums,
                                             sizeof(no_split_sums)),
        "set preferences");

  cublasLtMatmulHeuristicResult_t choice;
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handles_->blas, product, left, right, result, result, preference, 1, &choice,
                                       &found),
        "choose an algorithm");
  require(found > 0, "cuBLASLt has no algorithm for this matrix shape");
  const float alpha = 1, beta = write == Write::Add ? 1 : 0;
  check(cublasLtMatmul(handles_->blas, product, &alpha, weights, left, in.data, right, &beta, out.data, result,
                       out.data, result, &choice.algo, workspace, kGemmWorkspaceBytes, queue),
        "multiply");
}

std::function<void()> Device::record(const std::function<void()>& work) {
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "start recording");
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(handles_->stream, graph.out()) != cudaSuccess) cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream(), graph.out()), "finish recording");
  auto executable = std::make_shared<Owned<cudaGraphExec_t, cudaGraphExecDestroy>>();
  check(cudaGraphInstantiateWithFlags(executable->out(), graph, 0), "build a graph");
  return [this, executable] { check(cudaGraphLaunch(*executable, stream()), "launch a graph"); };
}

}  // namespace pflash::gpu
