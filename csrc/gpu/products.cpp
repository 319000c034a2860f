#include "gpu/products.h"

#include <algorithm>

#include "gpu/slabs.h"

#ifndef PFLASH_HIP
#include "gpu/cuda/fp8_product.h"
#endif

namespace pflash::gpu {

void Products::multiply(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) {
  const Memory::Product memory = memory_.product(weights, in, phase);
  if (weights.is_in_fp8(phase)) return fp8_product_(weights, in, memory, out, write, device_.stream());
#ifndef PFLASH_HIP
  if (memory.partials && (!memory.slab || (card_.has_warpgroups && !prefers_integers_)))
    return multiply_quantised(weights, in, memory, out, write, phase);
#endif
  if (memory.integers && prefers_integers_) return multiply_integers(weights, in, memory, out, write);
  const QuantRows quantised{memory.codes, reinterpret_cast<float2*>(memory.group_scales)};
  if (memory.staged.data || quantised.codes) stage(in, memory.staged, {}, quantised, phase, device_.stream());
  const Rows halves = memory.staged.data ? memory.staged : in.rows;

  if (phase == Phase::Prefill) return multiply_expanded(weights, halves, memory, out, write);
  for_rows_of(runs_of(weights), 0, out.width, [&](const DeviceTensor& run, int, int rows, int at) {
    gemv(run, halves, quantised, columns_of(out, at, rows), write, device_.stream());
  });
}

void Products::multiply_integers(const Matrix& weights, const Operand& in, const Memory::Product& memory, Rows out,
                                 Write write) {
  const IntegerRows inputs{memory.integers, weights.columns()};
  const IntegerRows slab{reinterpret_cast<IntegerStripe*>(memory.slab), weights.columns()};
  recode_operand(in, inputs, device_.stream());
  for (int begin = 0; begin < weights.rows(); begin += memory.slab_rows) {
    const int end = std::min(begin + memory.slab_rows, weights.rows());
    for_rows_of(runs_of(weights), begin, end, [&](const DeviceTensor& run, int first_row, int rows, int at) {
      recode_weights(run, first_row, rows, slab, at, device_.stream());
    });
    integer_product(slab, inputs, columns_of(out, begin, end - begin), write, device_.stream());
  }
}

void Products::expand_rows(const Matrix& weights, int begin, int count, uint16_t* out) {
  for_rows_of(runs_of(weights), begin, begin + count, [&](const DeviceTensor& run, int first_row, int rows, size_t at) {
    expand(run, first_row, rows, out + at * weights.columns(), device_.stream());
  });
}

// A long prefill expands one matrix at a time to F16, so the weights themselves stay quantised.
void Products::multiply_expanded(const Matrix& weights, Rows in, const Memory::Product& memory, Rows out, Write write) {
  uint16_t* expanded = reinterpret_cast<uint16_t*>(memory.slab);
  for (int begin = 0; begin < weights.rows(); begin += memory.slab_rows) {
    const int count = std::min(memory.slab_rows, weights.rows() - begin);
    expand_rows(weights, begin, count, expanded);
    gemm_(expanded, in, columns_of(out, begin, count), write, device_.stream());
  }
}

Pieces Products::take_pieces(Rows rows, TensorType type) {
  const Rows out = waiting_.out;
  const bool are_same = out.data == rows.data && out.count == rows.count && out.width == rows.width &&
                        out.stride == rows.stride && out.type == type;
  return are_same && device_.call_off() ? waiting_ : Pieces{};
}

#ifdef PFLASH_HIP

Products::Products(Backend&, Device& device, Memory& memory, KernelChoice) : device_(device), memory_(memory) {}

bool Products::multiply_and_gate(const Matrix&, const Operand&, Rows, Phase) { return false; }

void Products::stage_halves(const Operand& in, Rows halves, Phase phase) {
  stage(in, halves, {}, {}, phase, device_.stream());
}

#else

constexpr size_t kGeForceSharedBytes = 99 << 10;  // the least of any NVIDIA card that we run on

// Our own product for Hopper has large tiles. It beats the library by a few per cent, so it must not waste more.
static bool fills_hopper_tiles(Rows in, Rows out, int multiprocessors) {
  const int tiles = ceil_div(in.count, kHopperTileTokens) * ceil_div(out.width, kHopperTileRows);
  const double room = 1.0 * round_up(tiles, multiprocessors / 2) * kHopperTileTokens * kHopperTileRows;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(out.data) | row_bytes(out.type, out.stride)) % 16 == 0;
  return is_aligned && in.width >= 1024 && 1.0 * in.count * out.width >= 0.94 * room;
}

// With SwiGLU it gains more.
static bool fills_gated_tiles(int tokens) {
  return tokens >= 2048 && tokens >= 0.92 * round_up(tokens, kHopperTileTokens);
}

Products::Products(Backend& backend, Device& device, Memory& memory, KernelChoice choice)
    : device_(device), memory_(memory) {
  if (choice == KernelChoice::Portable) return;
  const bool is_fastest = choice == KernelChoice::Fastest;
  const size_t room = is_fastest ? device.shared_bytes() : kGeForceSharedBytes;
  card_ = {device.multiprocessors(), static_cast<int>(room), is_fastest && device.is_hopper()};
  const auto blas = std::make_shared<Blas>(memory);
  gemm_ = [blas, card = card_](const uint16_t* weights, Rows in, Rows out, Write write, Stream stream) {
    if (!card.has_warpgroups || !fills_hopper_tiles(in, out, card.multiprocessors))
      return blas->gemm(weights, in, out, write, stream);
    const Rows rows{const_cast<uint16_t*>(weights), TensorType::F16, out.width, in.width, in.width};
    gemm_on_hopper(rows, in, out, write, card.multiprocessors, stream);
  };
  if (device.has_fp8()) fp8_product_ = Fp8Product(backend, blas, card_.has_warpgroups);
}

bool Products::multiply_and_gate(const Matrix& weights, const Operand& in, Rows out, Phase phase) {
  const bool is_long = phase == Phase::Prefill && fills_gated_tiles(out.count);
  if (!card_.has_warpgroups || !is_long || prefers_integers_ || weights.is_in_fp8(phase)) return false;
  const Memory::Product memory = memory_.product(weights, in, phase);
  if (memory.staged.data) stage_halves(in, memory.staged, phase);
  const int width = weights.columns();
  for (int begin = 0; begin < out.width; begin += memory.slab_rows / 2) {
    const int count = std::min(memory.slab_rows / 2, out.width - begin);
    const Rows slab{memory.slab, TensorType::F16, 2 * count, width, width};
    expand_rows(weights, begin, count, slab.row<uint16_t>(0));
    expand_rows(weights, out.width + begin, count, slab.row<uint16_t>(count));
    gemm_on_hopper(slab, memory.staged.data ? memory.staged : in.rows, columns_of(out, begin, count), Write::Replace,
                   card_.multiprocessors, device_.stream());
  }
  return true;
}

void Products::stage_halves(const Operand& in, Rows halves, Phase phase) {
  Pieces pieces{};
  if (in.step == Operand::Step::SwiGlu) pieces = take_pieces(in.rows, TensorType::F16);
  if (in.step == Operand::Step::RmsNorm && card_.has_warpgroups && halves.width <= kWidestNormedRow)
    pieces = take_pieces(in.rows, TensorType::F32);
  if (pieces.partials) return gather_and_stage(pieces, in, halves, device_.stream());
  stage(in, halves, {}, {}, phase, device_.stream());
}

void Products::multiply_quantised(const Matrix& weights, const Operand& in, const Memory::Product& memory, Rows out,
                                  Write write, Phase phase) {
  const std::vector<DeviceTensor>& runs = runs_of(weights);
  const Rows interleaved = card_.wants_interleaved(out.count) ? memory.interleaved : Rows{};
  const bool has_floats = std::any_of(runs.begin(), runs.end(), [](auto& run) { return !is_quantised(run.type); });
  Rows staged = memory.staged;
  if (interleaved.data) {
    if (!has_floats) staged.data = nullptr;
    stage(in, staged, interleaved, {}, phase, device_.stream());
  } else if (staged.data) {
    stage_halves(in, staged, phase);
  }
  const Rows halves = staged.data ? staged : in.rows;
  for_rows_of(runs, 0, out.width, [&](const DeviceTensor& run, int, int rows, int at) {
    const Rows part = columns_of(out, at, rows);
    if (!is_quantised(run.type)) return gemv(run, halves, {}, part, write, device_.stream());
    const Pieces pieces = quantised_product(run, interleaved.data ? interleaved : halves, part, write, phase,
                                            memory.partials, card_, device_.stream());
    if (!device_.is_recording() || pieces.sets > 1 || rows % 4 != 0) return gather(pieces, device_.stream());
    waiting_ = pieces;
    device_.put_off([pieces](Stream stream) { gather(pieces, stream); });
  });
}

#endif

}  // namespace pflash::gpu
