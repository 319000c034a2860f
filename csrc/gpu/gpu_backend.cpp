#include "gpu/gpu_backend.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "cpu/fp8.h"
#include "gpu/device.h"
#include "gpu/experts.h"
#include "gpu/memory.h"
#include "gpu/products.h"
#include "gpu/uploader.h"

namespace pflash::gpu {
namespace {

constexpr size_t kMaxRecordings = 128, kCallsBeforeRecording = 3, kLandingBytes = 64 << 10;

DeviceBank on_device(const ExpertBank& bank) {
  const auto rows = [](const ExpertRows& it) { return DeviceExpertRows{runs_of(*it.matrix)[0], it.first, it.stride}; };
  return bank.hidden ? DeviceBank{rows(bank.gate), rows(bank.up), rows(bank.down), bank.hidden} : DeviceBank{};
}

struct Recording {
  size_t calls = 0, last_used = 0;
  std::function<void()> run;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(int index, KernelChoice choice)
      : device_(index),
        shared_bytes_(choice == KernelChoice::Portable ? kLeastSharedBytes : device_.shared_bytes()),
        memory_(*this, uses_library(PFLASH_GPU, choice == KernelChoice::Portable)),
        products_(*this, device_, memory_, choice) {
    attend_prefill_ = [this](const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows in, Rows out,
                             Stream stream) { attend_prefill(layer, set, pages, in, out, shared_bytes_, stream); };
    walk_chunks_ = [this](const DeltaLayer& layer, const Span& span, Rows in, void* factors, Rows out, Stream stream) {
      walk_chunks(layer, span, in, factors, out, shared_bytes_, stream);
    };
#ifndef PFLASH_HIP
    if (choice != KernelChoice::Fastest || !device_.is_hopper()) return;
    attend_prefill_ = attend_prefill_on_hopper;
    attend_both_ways_ = attend_both_ways_on_hopper;
    walk_chunks_ = walk_chunks_on_hopper;
    gated_step_ = gated_delta_step;
#endif
  }

  std::string description() const override { return device_.description(); }
  TensorType activation_type() const override { return Memory::kActivationType; }
  bool multiplies_fp8() const override { return products_.multiplies_fp8(); }
  void prefer_integers(bool prefers) override { products_.prefer_integers(prefers); }
  std::optional<CardMemory> card_memory() const override { return device_.memory(); }

  Buffer allocate_on_host(size_t bytes, bool pinned) override {
    if (!pinned) return Backend::allocate_on_host(bytes, false);
    uint8_t* data = device_.acquire(bytes, true);
    require(data != nullptr, "no more host memory can be pinned");
    pinned_bytes_ += bytes;
    return Buffer(data, [this, bytes](uint8_t* released) {
      device_.release(released, true);
      pinned_bytes_ -= bytes;
    });
  }

  Buffer pin(const uint8_t* data, size_t bytes) override { return uploader().pin(data, bytes); }
  void upload(void* to, const void* from, size_t bytes) override { device_.copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override {
    device_.copy(to, from, bytes);
    device_.synchronize();
  }
  std::function<void(void*)> start_download(const void* from, size_t bytes) override {
    require(bytes <= kLandingBytes, "too many tokens were drawn at once");
    if (!landing_) landing_ = allocate_on_host(kLandingBytes, true);
    device_.copy(landing_.get(), from, bytes);
    device_.set_mark();
    return [this, bytes](void* to) {
      device_.await_mark();
      std::memcpy(to, landing_.get(), bytes);
    };
  }
  void copy(void* to, const void* from, size_t bytes) override { device_.copy(to, from, bytes); }
  void zero(void* data, size_t bytes) override { device_.zero(data, bytes); }
  void synchronize() override { device_.synchronize(); }
  void release_scratch() override { memory_.release_scratch(); }

  std::unique_ptr<Matrix> load(const std::vector<Tensor>& parts, const Fp8Use& fp8) override {
    require(!fp8.in_prefill || multiplies_fp8(),
            "--fp8-prefill needs an NVIDIA card of sm_89 or later, and kernels other than the portable ones");
    const int columns = Matrix(parts, fp8).columns();
    require(columns % kGroup == 0, "on a GPU, the width of every matrix must be a multiple of 32");
    require(!fp8.in_prefill || columns <= kWidestFp8Row,
            "on a GPU, --fp8-prefill needs matrices of at most 32,768 columns");
    return memory_.matrix(parts, fp8, [this](const auto&... arguments) { upload_run(arguments...); });
  }

  void check(const AttentionShape& shape) const override {
    require(shape.head_size == 64 || shape.head_size == 128 || shape.head_size == 256 || shape.head_size == 512,
            "on a GPU, the attention head size must be 64, 128, 256 or 512");
    require(shape.group() <= kMaxGroup, "on a GPU, at most 64 query heads can share a KV head");
  }

  void check(const DeltaShape& shape) const override {
    require(shape.key_size == kDeltaHead && shape.value_size == kDeltaHead && shape.taps == kDeltaTaps,
            "on a GPU, the delta net needs heads of size 128 and a convolution of width 4");
  }

  void check(const ExpertShape& shape) const override {
    require(shape.count <= kMostExperts && shape.slots() <= kMostExpertSlots,
            "on a GPU, a token can pass at most 16 of at most 1,024 experts");
  }

  void check_normed_rows(int width, int gated_width) const override {
    require(width <= kWidestNormedRow && gated_width <= kWidestGatedRow,
            "on a GPU, a block that norms its results can be 8,192 wide, with a network of 32,768");
  }

  void check_both_ways(const AttentionShape& shape) const override {
    require(shape.head_size == 32 || shape.head_size == 64 || shape.head_size == kTowerHead,
            "on a GPU, an encoder's head size must be 32, 64 or 72");
  }

  void embed(const Matrix& table, const Batch& batch, Rows out) override {
    require(runs_of(table).size() == 1, "an embedding is a single tensor");
    gpu::embed(runs_of(table)[0], batch.tables.rows, out, device_.stream());
  }

  void matmul(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) override {
    products_.multiply(weights, in, out, write, phase);
  }

  void add_network(const Matrix& gate_then_up, const Matrix& down, const Operand& in, Rows scratch, Rows residual,
                   Phase phase) override {
    const Rows gated = columns_of(scratch, 0, down.columns());
    if (!products_.multiply_and_gate(gate_then_up, in, gated, phase))
      return Backend::add_network(gate_then_up, down, in, scratch, residual, phase);
    matmul(down, Operand::plain(gated), residual, Write::Add, phase);
  }

  void add_experts(const ExpertLayer& layer, const Operand& in, Rows residual, Phase phase) override {
    const ExpertTask task{layer.shape,
                          {on_device(layer.routed), on_device(layer.shared)},
                          memory_.experts(layer, in, phase),
                          residual,
                          layer.scales};
    const auto stage_with = [&](const float* norm) {
      products_.stage_halves(Operand::normed(in.rows, norm, in.epsilon), task.memory.staged, phase);
    };
    stage_with(layer.router_norm ? layer.router_norm : in.weight);
    matmul(*layer.router, Operand::plain(task.memory.staged), task.memory.ratings, Write::Replace, phase);
    if (layer.router_norm) stage_with(in.weight);
    choose_experts(task, device_.stream());
    (phase == Phase::Decode ? decode_experts : prefill_experts)(task, device_.stream());
  }

  void attention(const AttentionLayer& layer, const Batch& batch, Rows projected, Rows out) override {
    uint8_t* workspace = memory_.attention(layer, batch, out);
    prepare_attention(layer, batch.tables, projected, device_.stream());
    if (out.count == 0) return;
    if (batch.phase == Phase::Decode) {
      float* partials = reinterpret_cast<float*>(workspace);
      return attend_decode(layer, batch.tables, projected, partials, out, shared_bytes_, device_.stream());
    }
    if (!layer.has_halves()) {
      for (const Span& span : batch.spans) attend_widened(layer, span, batch.tables, projected, workspace, out);
      return;
    }
    SpanSet set{};
    for (const Span& span : batch.spans) {
      set.add(span, layer.shape.sight(span, batch.tables.rows));
      if (set.count < SpanSet::kMost && &span != &batch.spans.back()) continue;
      attend_prefill_(layer, std::exchange(set, {}), batch.tables.pages, projected, out, device_.stream());
    }
  }

  void delta_net(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows out) override {
    const auto [convolved, factors] = memory_.delta_net(layer, batch, out);
    if (batch.longest_span() == 1) {
      const Pieces pieces = products_.take_pieces(projected, TensorType::F16);
      convolve_tokens(layer, batch, projected, pieces, convolved, device_.stream());
      if (gated_step_ && batch.phase == Phase::Decode)
        return gated_step_(layer, batch, projected, convolved, out, device_.stream());
    } else {
      convolve(layer, batch, projected, convolved, device_.stream());
    }
    if (batch.phase == Phase::Decode) {
      delta_steps(layer, batch, projected, convolved, out, device_.stream());
    } else {
      for (const Span& span : batch.spans) {
        factor_chunks(layer, span, projected, convolved, factors, device_.stream());
        walk_chunks_(layer, span, convolved, factors, out, device_.stream());
      }
    }
    gate_delta_output(layer, projected, out, device_.stream());
  }

  void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected) override {
    const Rows convolved = memory_.advanced_states(stack, batch, projected);
    convolve_stack(stack, batch, projected, convolved, device_.stream());
    gpu::advance_states(stack, batch, projected, convolved, device_.stream());
  }

  void shift_rows(const RowShift& shift, const Batch& batch, Rows in, Rows out) override {
    gpu::shift_rows(shift, batch.tables, in, out, device_.stream());
  }

  void store_heads(const HeadStore& store, Rows projected) override {
    gpu::store_heads(store, projected, device_.stream());
  }

  void add_attention_mass(const MassTask& task) override {
    require(task.head_size % 64 == 0, "on a GPU, the scoring head size must be a multiple of 64");
    gpu::add_attention_mass(task, memory_.attention_mass(task), device_.stream());
  }

  void run_probe(const ProbeTask& task, Rows features) override { gpu::run_probe(task, features, device_.stream()); }

  void draw_tokens(const DrawTask& task) override { gpu::draw_tokens(task, device_.stream()); }

  void feed_tokens(const int* drawn, RowInfo* rows, int count) override {
    gpu::feed_tokens(drawn, rows, count, device_.stream());
  }

  void add_normed(const NormedSum& sum, Rows in, Rows out) override { gpu::add_normed(sum, in, out, device_.stream()); }

  void gate_by_gelu(Rows gates, Rows factors, Rows out) override {
    gpu::gate_by_gelu(gates, factors, out, nullptr, device_.stream());
  }

  void undo_norm(Rows source, float epsilon, Rows product) override {
    gpu::undo_norm(source, epsilon, product, device_.stream());
  }

  void cap_softly(float cap, Rows rows) override { gpu::cap_softly(cap, rows, device_.stream()); }

  void mix_rows(const RowMix& mix, Rows in, Rows out, Write write) override {
    gpu::mix_rows(mix, in, out, write, device_.stream());
  }

  void shortlist(const ShortlistTask& task) override { gpu::shortlist(task, device_.stream()); }

  void layer_norm(const LayerNorm& norm, Rows residual, Rows normed) override {
    gpu::layer_norm(norm, residual, normed, device_.stream());
  }

  void activate(Activation activation, const float* bias, Rows rows) override {
    gpu::activate(activation, bias, rows, device_.stream());
  }

  void attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out) override {
    attend_both_ways_(shape, batch, projected, out, device_.stream());
  }

  void pool_spans(Pooling pooling, const Batch& batch, Rows in, Rows out) override {
    gpu::pool_spans(pooling, batch.tables.spans, in, out, device_.stream());
  }

  void cut_patches(const Pixels& pixels, Rows out) override { gpu::cut_patches(pixels, out, device_.stream()); }

  void add_blend(const RowBlend& blend, Rows out) override { gpu::add_blend(blend, out, device_.stream()); }

  void adjust(const Adjustment& how, Rows in, Rows out) override { gpu::adjust(how, in, out, device_.stream()); }

  void turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected) override {
    gpu::turn_heads(heads, shape, projected, device_.stream());
  }

  // The first calls with a key run as usual. That sizes all scratch memory, and spares a passing shape its recording.
  void replay(const std::vector<uintptr_t>& key, const std::function<void()>& work) override {
    if (memory_moved_.exchange(false)) recordings_.clear();
    if (recordings_.size() == kMaxRecordings && !recordings_.count(key)) {
      const auto is_older = [](const auto& a, const auto& b) { return a.second.last_used < b.second.last_used; };
      recordings_.erase(std::min_element(recordings_.begin(), recordings_.end(), is_older));
    }
    Recording& recording = recordings_[key];
    recording.last_used = ++replays_;
    if (recording.calls++ == kCallsBeforeRecording) recording.run = device_.record(work);
    recording.run ? recording.run() : work();
  }

 private:
  size_t footprint(size_t bytes) const override { return Memory::footprint(bytes); }
  uint8_t* acquire(size_t bytes) override { return device_.acquire(bytes, false); }
  void release(uint8_t* data) noexcept override {
    memory_moved_ = true;  // a recording may hold this address
    device_.release(data, false);
  }

  void upload_run(const Matrix& matrix, const std::vector<Tensor>& parts, const DeviceTensor& run,
                  Memory::Staging staging) {
    int first_row = 0;
    for (const Tensor& part : parts) {
      if (part.type == run.type) {
        upload_rows(part, first_row, run, staging);
      } else {
        const Buffer encoded = allocate_on_host(part.rows * row_bytes(run.type, run.columns), false);
        upload_rows(cpu::encode_e4m3(part, matrix.fp8(), uploader().pool(), encoded.get()), first_row, run, staging);
      }
      first_row += part.rows;
    }
    uploader().device().synchronize();
  }

  // Prefill reads each key many times, so it pays to turn them into F16 first.
  void attend_widened(const AttentionLayer& layer, Span span, BatchTables tables, Rows projected, uint8_t* memory,
                      Rows out) {
    const AttentionShape& whole = layer.shape;
    const int unseen_pages = whole.sight(span, tables.rows).first_key(0) / kPageTokens;
    const int length = span.position + span.rows - unseen_pages * kPageTokens;
    uint8_t* const* pages = tables.pages + std::exchange(span.first_page, -unseen_pages) + unseen_pages;
    const AttentionShape part = Memory::widened_part(whole, most_widened_tokens(whole, span));
    SpanSet set{};
    set.add(span, whole.sight(span, tables.rows));
    for (int head = 0; head < whole.heads; head += part.heads) {
      const AttentionLayer wide =
          widen_pages(layer, pages, length, head / whole.group(), part, memory, device_.stream());
      attend_prefill_(wide, set, reinterpret_cast<uint8_t**>(memory),
                      columns_of(projected, whole.query_at(head), part.query_at(part.heads)),
                      columns_of(out, head * whole.head_size, part.heads * whole.head_size), device_.stream());
    }
  }

  Uploader& uploader() { return uploader_ ? *uploader_ : uploader_.emplace(device_.index()); }

  void upload_rows(const Tensor& part, int first_row, const DeviceTensor& run, Memory::Staging staging) {
    const size_t bytes = row_bytes(part.type, part.columns);
    const int step = static_cast<int>(staging.bytes / bytes);
    for (int row = 0; row < part.rows; row += step) {
      const int rows = std::min(step, part.rows - row);
      uploader().upload(staging.data, part.row(row), rows * bytes);
      split_planes(staging.data, first_row + row, rows, run, uploader().device().stream());
    }
  }

  Device device_;
  Buffer landing_;                    // of a download that nobody waits for yet
  std::optional<Uploader> uploader_;  // from the first weights on
  std::atomic<bool> memory_moved_{false};
  size_t shared_bytes_;
  std::function<decltype(attend_prefill_on_hopper)> attend_prefill_;
  std::function<decltype(gpu::attend_both_ways)> attend_both_ways_ = gpu::attend_both_ways;
  std::function<decltype(walk_chunks_on_hopper)> walk_chunks_;
  std::function<decltype(gated_delta_step)> gated_step_;
  std::map<std::vector<uintptr_t>, Recording> recordings_;
  size_t replays_ = 0;
  Memory memory_;
  Products products_;
};

}  // namespace

std::shared_ptr<Backend> open_backend(int device_index, KernelChoice choice) {
  return std::make_shared<GpuBackend>(device_index, choice);
}

}  // namespace pflash::gpu
