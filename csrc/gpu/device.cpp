#include "gpu/device.h"

#include <memory>
#include <mutex>

#include "gpu/gpu_backend.h"

namespace pflash::gpu {

static std::recursive_mutex recording;  // freeing memory waits for the card, which would break a recording

int device_count() {
  int count = 0;
  const Status status = PFLASH_API(GetDeviceCount)(&count);
  if (status == PFLASH_API(ErrorNoDevice) && failed(status)) return 0;
  check(status, "be found");
  return count;
}

Device::Device(int index) : index_(index), description_(PFLASH_GPU ":" + std::to_string(index)) {
  const int count = device_count();
  if (index < 0 || index >= count) {
    throw Error("there is no " + description_ + "; the driver sees " + std::to_string(count) + " GPU(s)");
  }
#ifdef PFLASH_HIP
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, index), "be queried");
  const std::string features = properties.gcnArchName, architecture = features.substr(0, features.find(':'));
  description_ += std::string(" (") + properties.name + ", " + architecture + ")";
  shared_bytes_ = properties.sharedMemPerBlock;
  if (std::string(" " PFLASH_HIP " ").find(" " + architecture + " ") == std::string::npos) {
    throw Error("this build is for " PFLASH_HIP ", not " + description_ +
                "; build it again with HIPARCHS=" + architecture);
  }
#else
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, index), "be queried");
  description_ += std::string(" (") + properties.name + ")";
  shared_bytes_ = properties.sharedMemPerBlockOptin;
  is_hopper_ = properties.major == 9;
  has_fp8_ = properties.major * 10 + properties.minor >= 89;
  if (properties.major < 8) throw Error(description_ + " is older than sm_80 (Ampere), the oldest supported");
#endif
  is_integrated_ = properties.integrated;
  multiprocessors_ = properties.multiProcessorCount;
  select();
  check(PFLASH_API(StreamCreateWithFlags)(stream_.out(), PFLASH_API(StreamNonBlocking)), "create a stream");
  check(PFLASH_API(EventCreateWithFlags)(mark_.out(), PFLASH_API(EventDisableTiming)), "create an event");
}

void Device::select() const { check(PFLASH_API(SetDevice)(index_), "be selected"); }

Stream Device::stream() {
  select();
  if (put_off_) std::exchange(put_off_, nullptr)(stream_);
  return stream_;
}

CardMemory Device::memory() const {
  select();
  size_t free, total;
  check(PFLASH_API(MemGetInfo)(&free, &total), "report its free memory");
  return {free, total, is_integrated_};
}

uint8_t* Device::acquire(size_t bytes, bool pinned_on_host) {
  select();
  void* data = nullptr;
#ifdef PFLASH_HIP
  const Status status = pinned_on_host ? hipHostMalloc(&data, bytes) : hipMalloc(&data, bytes);
#else
  const Status status = pinned_on_host ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
#endif
  if (status == PFLASH_API(ErrorMemoryAllocation) && failed(status)) return nullptr;
  check(status, "allocate memory");
  return static_cast<uint8_t*>(data);
}

// This fails only after a fatal error, which the next checked call reports, or while the process exits.
void Device::release(uint8_t* data, bool pinned_on_host) noexcept {
  const std::lock_guard guard(recording);
#ifdef PFLASH_HIP
  failed(pinned_on_host ? hipHostFree(data) : hipFree(data));
#else
  failed(pinned_on_host ? cudaFreeHost(data) : cudaFree(data));
#endif
}

bool Device::pin(uint8_t* data, size_t bytes) {
  select();
  return !failed(PFLASH_API(HostRegister)(data, bytes, PFLASH_API(HostRegisterDefault)));
}

void Device::unpin(uint8_t* data) noexcept {
  const std::lock_guard guard(recording);
  failed(PFLASH_API(HostUnregister)(data));
}

void Device::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) check(PFLASH_API(MemcpyAsync)(to, from, bytes, PFLASH_API(MemcpyDefault), stream()), "copy memory");
}

void Device::zero(void* data, size_t bytes) {
  check(PFLASH_API(MemsetAsync)(data, 0, bytes, stream()), "clear memory");
}

void Device::synchronize() { check(PFLASH_API(StreamSynchronize)(stream()), "finish its work"); }

void Device::set_mark() { check(PFLASH_API(EventRecord)(mark_, stream()), "mark its work"); }

void Device::await_mark() { check(PFLASH_API(EventSynchronize)(mark_), "finish its work"); }

std::function<void()> Device::record([[maybe_unused]] const std::function<void()>& work) {
#ifdef PFLASH_HIP
  return nullptr;
#else
  const std::lock_guard guard(recording);
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "start recording");
  try {
    is_recording_ = true;
    work();
    stream();
    is_recording_ = false;
  } catch (...) {
    is_recording_ = false, call_off();
    failed(cudaStreamEndCapture(stream_, graph.out()));
    throw;
  }
  check(cudaStreamEndCapture(stream(), graph.out()), "finish recording");
  auto executable = std::make_shared<Owned<cudaGraphExec_t, cudaGraphExecDestroy> >();
  check(cudaGraphInstantiateWithFlags(executable->out(), graph, 0), "build a graph");
  return [this, executable] { check(cudaGraphLaunch(*executable, stream()), "launch a graph"); };
#endif
}

}  // namespace pflash::gpu
