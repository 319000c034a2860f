// A long prefill's product in 8-bit integers, for cards that are slow at F16 products with F32 sums. A block of threads
// takes a stripe of each side at a time, and scales their exact sums into F32 totals.
#include "gpu/block_product.cuh"

namespace pflash::gpu {
namespace {

using namespace block_product;

// A stripe's codes are read as one tile of halves, whose left and right have the stripe's upper and lower rows.
static_assert(IntegerStripe::kRows == kSide && sizeof(IntegerStripe::codes) == Tile::kBytes);
constexpr int kRowHalves = kIntegerBlock / sizeof(half), kParts = kRowHalves / kFragment;

constexpr int kIntegerThreads = kThreads * kDown / kIntegerDown;

struct Slot {
  IntegerStripe tokens, outputs;
};

// One thread's share of both stripes, on its way to a slot.
class Carrier {
 public:
  __device__ Carrier(const IntegerStripe& tokens, const IntegerStripe& outputs) : next_{&tokens, &outputs} {}

  __device__ void start(SharedAddress slot) {
    for_each_piece(slot, [](Transfer& it, SharedAddress to, const uint8_t* from) { it.start(to, from); });
    ++next_[0], ++next_[1];
  }
  __device__ void land(SharedAddress slot) {
    for_each_piece(slot, [](Transfer& it, SharedAddress to, const uint8_t*) { it.land(to); });
  }

 private:
  static constexpr int kPiece = 16, kSweeps = Tile::kBytes / kPiece / kIntegerThreads, kRowPieces = kDepth / 8;
  static_assert(sizeof(IntegerStripe::scales) == kWarp * kPiece);

  template <class Visit>
  __device__ void for_each_piece(SharedAddress slot, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kSweeps; ++i) {
      const int side = i / kSweeps, first = i % kSweeps * kIntegerThreads;
      const Tile tile(slot + side * sizeof(IntegerStripe));
      visit(codes_[i], tile.address(first / kRowPieces, threadIdx.x % kRowPieces * 8, threadIdx.x / kRowPieces, 0),
            reinterpret_cast<const uint8_t*>(next_[side]) + first * kPiece + threadIdx.x * kPiece);
    }
    if (warp_index() >= 2) return;
    const int at = offsetof(IntegerStripe, scales) + lane_index() * kPiece;
    visit(scales_, slot + warp_index() * int{sizeof(IntegerStripe)} + at,
          reinterpret_cast<const uint8_t*>(warp_index() ? next_[1] : next_[0]) + at);
  }

  const IntegerStripe* next_[2];
  Transfer codes_[2 * kSweeps], scales_;
};

__device__ inline void add_stripes(Slot& slot, Accumulator (&sums)[kIntegerDown][kAcross]) {
  const Tile tokens(shared_address(&slot.tokens)), outputs(shared_address(&slot.outputs));
  const int token = wave_token(kIntegerDown), output = wave_output();
  OperandA left[kIntegerDown][kParts];
  float token_scales[kIntegerDown][Accumulator::kSides];
#pragma unroll
  for (int i = 0; i < kIntegerDown; ++i) {
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      left[i][part] = tokens.a(token % kTileRows + i * kWaveRows, token / kTileRows * kRowHalves + part * kFragment);
#pragma unroll
    for (int side = 0; side < Accumulator::kSides; ++side)
      token_scales[i][side] = slot.tokens.scales[token + i * kWaveRows + Accumulator::side_row(side)];
  }
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    OperandB right[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      right[part] = outputs.b(j * kFragment, output / kTileRows * kRowHalves + part * kFragment);
    float output_scales[Accumulator::kElements / 2][2];
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; e += 2)
      load_values(slot.outputs.scales + output + j * kFragment + Accumulator::column(e), output_scales[e / 2]);
#pragma unroll
    for (int i = 0; i < kIntegerDown; ++i) {
      int planted[Accumulator::kElements];
#pragma unroll
      for (int& sum : planted) sum = kPlantedBits;
#pragma unroll
      for (int part = 0; part < kParts; ++part) add_byte_product(left[i][part], right[part], planted);
#pragma unroll
      for (int e = 0; e < Accumulator::kElements; ++e) {
        const float scale = token_scales[i][Accumulator::side(e)];
        const float scaled = fmaf(__int_as_float(planted[e]), scale, -kPlanted * scale);
        sums[i][j][e] = fmaf(scaled, output_scales[e / 2][e % 2], sums[i][j][e]);
        settle(sums[i][j][e]);
      }
    }
  }
}

__global__ void __launch_bounds__(kIntegerThreads, 2)
    integer_kernel(IntegerRows weights, IntegerRows in, Rows out, Write write) {
  __shared__ __align__(128) Slot slots[2];
  if (first_token() >= out.count) return;
  Carrier carrier(in.stripe(first_token(), 0), weights.stripe(first_output(), 0));
  Accumulator sums[kIntegerDown][kAcross] = {};
  carrier.start(shared_address(slots));
  carrier.land(shared_address(slots));
#pragma unroll 1
  for (int left = in.width / kIntegerBlock, now = 0; left > 0; --left, now ^= 1) {
    await_copies();
    const SharedAddress other = shared_address(&slots[now ^ 1]);  // which all have just left
    if (left > 1) carrier.start(other);
    add_stripes(slots[now], sums);
    if (left > 1) carrier.land(other);
  }
  put_pairs(sums, out.count - first_token(), PairWriter{out, write});
}

}  // namespace

void integer_product(IntegerRows weights, IntegerRows in, Rows out, Write write, Stream stream) {
  launch(integer_kernel, grid_for(out), kIntegerThreads, 0, stream, weights, in, out, write);
}

}  // namespace pflash::gpu
