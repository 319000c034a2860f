#include "gpu/memory.h"

#include <algorithm>
#include <utility>

#include "core/file_guard.h"

namespace pflash::gpu {
namespace {

constexpr size_t kStagingBytes = 16 << 20, kSlabBytes = 384 << 20;
constexpr size_t kWidenedBytes = 320 << 20;  // KV heads that need more as F16 are attended to in turns
constexpr size_t kGranule = 2 << 20;         // drivers round large allocations up to this
constexpr size_t kSlabStep = 256;            // rows

size_t code_bytes(TensorType type, size_t values) {
  return with_format(type, [values](auto format) -> size_t {
    using Format = decltype(format);
    if constexpr (Format::kHasHeader) return values / Format::kValues * Format::kCodeBytes;
    return values * Format::kBytes;
  });
}

}  // namespace

// Neighbouring parts of one type and scale are joined, so that decode multiplies them in one launch.
struct Memory::DeviceMatrix final : Matrix {
  DeviceMatrix(Memory& memory, const std::vector<Tensor>& parts, const Fp8Use& fp8, Fill fill)
      : Matrix(parts, fp8), memory(memory), parts(parts), fill(std::move(fill)) {}

  void park() override {
    runs.clear();
    storage.clear();
  }

  void unpark() override {
    if (!runs.empty()) return;
    try {
      for (auto first = parts.begin(), end = first; first != parts.end(); first = end) {
        end = std::find_if(first, parts.end(), [&](auto& other) {
          return stored_type(other) != stored_type(*first) || other.scale != first->scale;
        });
        add_run({first, end});
      }
    } catch (...) {
      park();
      throw;
    }
  }

  void add_run(const std::vector<Tensor>& members) {
    DeviceTensor run{stored_type(members[0]), 0, columns(), nullptr, nullptr};
    if (members[0].type == run.type) run.scale = members[0].scale;  // rounding to E4M3 takes it in
    for (const Tensor& member : members) run.rows += member.rows;
    const size_t row = row_bytes(run.type, run.columns), staged = std::clamp(kStagingBytes, row, run.rows * row);
    run.codes = storage.emplace_back(memory.backend_.allocate(run.stored_rows() * row, Use::Weights)).get();
    run.headers = run.codes + code_bytes(run.type, size_t{1} * run.stored_rows() * run.columns);
    const Staging staging{memory.staging_.reserve<uint8_t>(memory.backend_, staged), staged};
    if (fill) fill(*this, members, run, staging);
    for (const Tensor& member : members) FileGuard::require_unchanged(member.data);
    runs.push_back(run);
  }

  Memory& memory;
  std::vector<Tensor> parts;
  Fill fill;
  std::vector<DeviceTensor> runs;
  std::vector<Buffer> storage;
};

const std::vector<DeviceTensor>& runs_of(const Matrix& matrix) {
  return static_cast<const Memory::DeviceMatrix&>(matrix).runs;
}

size_t Memory::footprint(size_t bytes) { return bytes > kGranule / 2 ? round_up(bytes, kGranule) : bytes; }

std::unique_ptr<Matrix> Memory::matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8, Fill fill) {
  auto matrix = std::make_unique<DeviceMatrix>(*this, parts, fp8, std::move(fill));
  matrix->unpark();
  return matrix;
}

Memory::Product Memory::product(const Matrix& weights, const Operand& in, Phase phase) {
  const int count = in.rows.count, width = weights.columns();
  const bool in_fp8 = weights.is_in_fp8(phase);
  const std::vector<DeviceTensor>& runs = runs_of(weights);
  Product memory{};
  memory.staged = {nullptr, kActivationType, count, width, 0};
  if (in_fp8) {
    memory.rounded = Fp8Rows::in(staged_.reserve<uint8_t>(backend_, Fp8Rows::bytes(count, width)), count, width);
  } else if (in.step != Operand::Step::None) {
    memory.staged = staged_.activations(backend_, count, width);
  }

  // In FP8, a row of a slab has its codes, its scale and its unscaled sums.
  const size_t row = in_fp8 ? width + sizeof(float) * (1 + count) : width * sizeof(uint16_t);
  const size_t bytes = std::clamp(kSlabBytes, kSlabStep * row, round_up<size_t>(weights.rows(), kSlabStep) * row);
  if (uses_library_ && !in_fp8 && is_quantised_in_steps(runs, kProductStep)) {
    const bool is_short = phase == Phase::Decode || count < kLongPrefill;
    const int tokens = is_short ? count : std::min(count, kLongPrefillOnHopper - 1);
    const size_t floats = product_partial_floats(weights.rows(), width, tokens, phase);
    const size_t needed = floats + (tokens > kNarrowTokens) * size_t{1} * tokens * width / 2;
    // A long prefill gets its slab's room at once, so that asking for that below does not move the partials.
    float* partials = workspace_.reserve<float>(backend_, is_short ? needed : std::max(needed, bytes / sizeof(float)));
    if (tokens == count) {
      memory.partials = partials;
      memory.interleaved = {partials + floats, kActivationType, count, width, width};
    }
    if (is_short) return memory;
  }
  if (phase == Phase::Prefill) {
    memory.slab = workspace_.reserve<uint8_t>(backend_, bytes);
    memory.slab_rows = static_cast<int>(bytes / row / kSlabStep * kSlabStep);
    if (uses_library_) library();
    if (!in_fp8 && count >= kLongPrefill && is_quantised_in_steps(runs, kIntegerBlock)) {
      void* room = staged_.activations(backend_, count, width).data;
      if (room != in.rows.data) memory.integers = static_cast<IntegerStripe*>(room);
    }
  } else if (std::any_of(runs.begin(), runs.end(), [](auto& run) { return is_quantised(run.type); })) {
    const size_t values = size_t{1} * count * width;
    memory.codes = codes_.reserve<int8_t>(backend_, values);
    memory.group_scales = group_scales_.reserve<float>(backend_, 2 * values / kGroup);
  }
  return memory;
}

// The router's product has a plain operand, and so leaves `staged_` alone.
ExpertMemory Memory::experts(const ExpertLayer& layer, const Operand& in, Phase phase) {
  const ExpertShape& shape = layer.shape;
  const int tokens = in.rows.count, width = layer.router->columns(), pairs = tokens * shape.slots();
  ExpertMemory memory{};
  memory.staged = staged_.activations(backend_, tokens, width);
  product(*layer.router, Operand::plain(memory.staged), phase);

  const auto lay_out = [&](uintptr_t next) {
    const auto take = [&](size_t bytes) {
      return reinterpret_cast<void*>(std::exchange(next, next + round_up<size_t>(bytes, 256)));
    };
    const auto rows = [&](TensorType type, int count, int columns) {
      const int stride = round_up(columns, 64);
      return Rows{take(count * row_bytes(type, stride)), type, count, columns, stride};
    };
    memory.ratings = rows(TensorType::F32, tokens, shape.ratings());
    memory.experts = static_cast<int*>(take(pairs * sizeof(int)));
    memory.weights = static_cast<float*>(take(pairs * sizeof(float)));
    memory.hidden = rows(kActivationType, pairs, shape.widest());
    if (phase == Phase::Prefill) {
      memory.sorted = static_cast<int*>(take(pairs * sizeof(int)));
      memory.tiles = static_cast<ExpertTile*>(take(first_expert_tile(shape.ratings(), pairs) * sizeof(ExpertTile)));
      // The one is dead before the other is written.
      memory.gate_then_up = memory.results = rows(kActivationType, pairs, std::max(width, 2 * shape.widest()));
      memory.gate_then_up.width = 2 * shape.widest(), memory.results.width = width;
    } else if (shape.gelu) {
      memory.gate_then_up = rows(kActivationType, pairs, 2 * shape.widest());
    }
    return next;
  };
  lay_out(reinterpret_cast<uintptr_t>(experts_.reserve<uint8_t>(backend_, lay_out(0))));
  return memory;
}

AttentionShape Memory::widened_part(const AttentionShape& whole, int length) {
  AttentionShape part = whole;
  while (part.kv_heads > 1 && (whole.kv_heads % part.kv_heads || widened_bytes(part, length) > kWidenedBytes))
    --part.kv_heads;
  part.heads = part.kv_heads * whole.group();
  return part;
}

uint8_t* Memory::attention(const AttentionLayer& layer, const Batch& batch, Rows out) {
  size_t bytes = 0;
  if (batch.phase == Phase::Decode) {
    bytes = sizeof(float) * decode_attention_floats(layer.shape, out.count);
  } else if (out.count > 0 && !layer.has_halves()) {
    for (const Span& span : batch.spans) {
      const int length = most_widened_tokens(layer.shape, span);
      bytes = std::max({bytes, widened_bytes(widened_part(layer.shape, length), length),
                        std::min(kWidenedBytes, widened_bytes(layer.shape, length))});
    }
  }
  return workspace_.reserve<uint8_t>(backend_, bytes);
}

Memory::DeltaNet Memory::delta_net(const DeltaLayer& layer, const Batch& batch, Rows out) {
  const size_t bytes = batch.phase == Phase::Prefill ? delta_scan_bytes(layer.shape, batch.longest_span()) : 0;
  return {staged_.activations(backend_, out.count, layer.shape.channels()),
          workspace_.reserve<uint8_t>(backend_, bytes)};
}

Rows Memory::advanced_states(const DeltaStack& stack, const Batch& /*batch*/, Rows projected) {
  const int channels = stack.layers[0].shape.channels();
  Rows convolved = workspace_.activations(backend_, projected.count, static_cast<int>(stack.layers.size()) * channels);
  convolved.width = channels;
  return convolved;
}

float* Memory::attention_mass(const MassTask& task) {
  return workspace_.reserve<float>(backend_, attention_mass_floats(task));
}

void Memory::release_scratch() {
  for (Scratch* scratch : {&staging_, &staged_, &codes_, &group_scales_, &workspace_, &experts_, &library_})
    *scratch = {};
}

}  // namespace pflash::gpu
