// The operations that the models and the scorer are written against. One thread at a time may use a back end.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/drafting.h"
#include "core/encoding.h"
#include "core/experts.h"
#include "core/fp8.h"
#include "core/layers.h"
#include "core/patches.h"
#include "core/row_steps.h"
#include "core/sampling.h"

namespace pflash {

// Device memory. It must not outlive its back end.
using Buffer = std::unique_ptr<uint8_t[], std::function<void(uint8_t*)>>;

// What memory is for. Readings are what a scoring head keeps of prompts.
enum class Use { Weights, Kv, State, Workspace, Readings };
constexpr size_t kUses = static_cast<size_t>(Use::Readings) + 1;

// As a GPU's driver reports it. An integrated GPU may take its memory from the host's.
struct CardMemory {
  size_t free, total;
  bool is_integrated;
};

// Tensors of equal width, and of any types, stacked into one weight matrix.
class Matrix {
 public:
  Matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8);
  virtual ~Matrix() = default;
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  const Fp8Use& fp8() const { return fp8_; }
  bool is_in_fp8(Phase phase) const { return fp8_.in_prefill && phase == Phase::Prefill; }
  TensorType stored_type(const Tensor& part) const;
  virtual std::vector<Tensor> in_host_memory() const { return {}; }
  // Gives its device memory back, and loads it again. A matrix in host memory has nothing to do.
  virtual void park() {}
  virtual void unpark() {}

 private:
  int rows_ = 0, columns_ = 0;
  Fp8Use fp8_;
};

// The input of a matrix product. Back ends convert it before they multiply, and apply the step in the same sweep.
struct Operand {
  enum class Step { None, RmsNorm, SwiGlu };
  Rows rows;
  Step step;
  const float* weight;
  float epsilon;

  static Operand plain(Rows rows) { return {rows, Step::None, nullptr, 0}; }
  static Operand normed(Rows f32, const float* weight, float epsilon) { return {f32, Step::RmsNorm, weight, epsilon}; }
  static Operand swiglu(Rows gate_then_up) { return {gate_then_up, Step::SwiGlu, nullptr, 0}; }
};

// Holds device memory that it does not need, and can be asked for it.
class Reclaimable {
 public:
  virtual ~Reclaimable() = default;
  virtual void trim() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string description() const = 0;
  virtual TensorType activation_type() const = 0;
  virtual bool multiplies_fp8() const { return true; }
  // Asks for a long prefill to multiply quantised weights as 8-bit integers.
  virtual void prefer_integers(bool) {}
  // In a dry run, which needs no data.
  virtual bool only_counts() const { return false; }
  virtual std::optional<CardMemory> card_memory() const { return std::nullopt; }
  size_t used_bytes() const { return all_.used; }
  size_t pinned_bytes() const { return pinned_bytes_; }
  size_t peak_bytes() const { return all_.peak; }
  size_t peak_bytes_for(Use use) const { return by_use_[static_cast<size_t>(use)].peak; }
  void reset_peak();

  // On `used_bytes`. An allocation past it fails as if the device were full.
  void set_limit(size_t bytes) { limit_ = bytes; }
  // Before an allocation fails, these are trimmed.
  void watch(std::weak_ptr<Reclaimable> holder);

  Buffer allocate(size_t bytes, Use use = Use::Workspace);
  // A GPU copies to and from pinned memory faster, but the system cannot swap it. A CPU has nothing to pin for.
  virtual Buffer allocate_on_host(size_t bytes, bool pinned);
  // Pins memory that the caller has, if that pays and the system allows it, for as long as the result lives.
  virtual Buffer pin(const uint8_t* /*data*/, size_t /*bytes*/) { return nullptr; }
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;  // waits for the device
  // The same without the wait, which the result does. It gives the bytes, and only the latest one may be called.
  virtual std::function<void(void* to)> start_download(const void* from, size_t bytes);
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void zero(void* data, size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual void release_scratch() {}

  // The memory of `parts` must outlive the matrix.
  virtual std::unique_ptr<Matrix> load(const std::vector<Tensor>& parts, const Fp8Use& fp8) = 0;
  // Throw if this back end has no kernel for the shape.
  virtual void check(const AttentionShape&) const {}
  virtual void check(const DeltaShape&) const {}
  virtual void check(const ExpertShape&) const {}
  virtual void check_normed_rows(int /*width*/, int /*gated_width*/) const {}
  virtual void check_both_ways(const AttentionShape&) const {}

  virtual void embed(const Matrix& table, const Batch& batch, Rows out) = 0;
  virtual void matmul(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) = 0;
  // Adds down x SwiGLU(gate_then_up x in). `scratch` has room for the first product.
  virtual void add_network(const Matrix& gate_then_up, const Matrix& down, const Operand& in, Rows scratch,
                           Rows residual, Phase phase);
  // Adds what the experts make of `in`, which is a residual with its norm.
  virtual void add_experts(const ExpertLayer& layer, const Operand& in, Rows residual, Phase phase) = 0;
  // Attention may overwrite `projected`. With no rows in `out`, it only stores the keys and values.
  virtual void attention(const AttentionLayer& layer, const Batch& batch, Rows projected, Rows out) = 0;
  virtual void delta_net(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows out) = 0;
  // Takes the states of all those nets through the batch's rows, exactly as decode does, but without their outputs.
  virtual void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected) = 0;
  virtual void shift_rows(const RowShift& shift, const Batch& batch, Rows in, Rows out) = 0;
  virtual void store_heads(const HeadStore& store, Rows projected) = 0;
  virtual void add_attention_mass(const MassTask& task) = 0;
  virtual void run_probe(const ProbeTask& task, Rows features) = 0;
  virtual void draw_tokens(const DrawTask& task) = 0;
  // Gives each row a drawn token, or token 0 where none could be drawn.
  virtual void feed_tokens(const int* drawn, RowInfo* rows, int count) = 0;

  virtual void add_normed(const NormedSum& sum, Rows in, Rows out) = 0;
  // out = tanh-GELU(gates) x factors, up to a factor for each row: see `kLargestGated`. The inputs are both F32 or both
  // activations. It may overwrite `gates`, which may be `out`.
  virtual void gate_by_gelu(Rows gates, Rows factors, Rows out) = 0;
  // Turns a product of the normed rows of `source` into that of the rows themselves. Both are F32.
  virtual void undo_norm(Rows source, float epsilon, Rows product) = 0;
  // value = cap x tanh(value / cap), in F32.
  virtual void cap_softly(float cap, Rows rows) = 0;

  // A block draft's. Mixed rows replace activations, or are added to F32.
  virtual void mix_rows(const RowMix& mix, Rows in, Rows out, Write write) = 0;
  virtual void shortlist(const ShortlistTask& task) = 0;

  // An encoder's. `activate` adds the bias, if any, and works in place. In attention, each row sees all of its span.
  virtual void layer_norm(const LayerNorm& norm, Rows residual, Rows normed) = 0;
  virtual void activate(Activation activation, const float* bias, Rows rows) = 0;
  virtual void attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out) = 0;
  virtual void pool_spans(Pooling pooling, const Batch& batch, Rows in, Rows out) = 0;

  // A vision tower's. Patches are F32 or activations. `adjust` can work in place.
  virtual void cut_patches(const Pixels& pixels, Rows out) = 0;
  virtual void add_blend(const RowBlend& blend, Rows out) = 0;
  virtual void adjust(const Adjustment& how, Rows in, Rows out) = 0;
  virtual void turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected) = 0;

  // Runs `work`, or a recording of it. Calls with equal keys must issue the same operations on the same addresses.
  virtual void replay(const std::vector<uintptr_t>& /*key*/, const std::function<void()>& work) { work(); }

 protected:
  virtual size_t footprint(size_t bytes) const { return bytes; }
  virtual uint8_t* acquire(size_t bytes) = 0;  // null if there is not enough
  virtual void release(uint8_t* data) noexcept = 0;

  std::atomic<size_t> pinned_bytes_{0};

 private:
  struct Tally {
    std::atomic<size_t> used{0}, peak{0};
  };

  Tally all_;
  std::array<Tally, kUses> by_use_;
  size_t limit_ = SIZE_MAX;
  std::vector<std::weak_ptr<Reclaimable>> reclaimable_;
};

// A buffer that grows on demand, and loses its contents when it does.
class Scratch {
 public:
  template <class T>
  T* reserve(Backend& backend, size_t count) {
    if (count * sizeof(T) > bytes_) {
      buffer_.reset();
      bytes_ = 0;
      const size_t bytes = round_up<size_t>(count * sizeof(T), 1 << 16);
      buffer_ = backend.allocate(bytes);
      bytes_ = bytes;
    }
    return reinterpret_cast<T*>(buffer_.get());
  }

  // Rows in the back end's activation type, each starting on a 128-byte boundary.
  Rows activations(Backend& backend, int count, int width);
  Rows floats(Backend& backend, int count, int width);

 private:
  Buffer buffer_;
  size_t bytes_ = 0;
};

}  // namespace pflash
