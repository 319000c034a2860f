// Turns the pieces of a quantised product into its outputs, alone or together with the step that the next product
// applies to them. The results are those of stage.cu to the last bit.
#include "gpu/cuda/cluster.cuh"
#include "gpu/operand.cuh"
#include "gpu/pieces.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256, kOwn = 4;  // outputs of a thread

template <class T>
__device__ inline void put_sums(Rows out, int token, int row, float (&sums)[kOwn]) {
  T* to = out.row<T>(token) + row;
  if (row + kOwn <= out.width && reinterpret_cast<uintptr_t>(to) % (kOwn * sizeof(T)) == 0) {
    return store_values(to, sums);
  }
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    if (row + r < out.width) to[r] = sums[r];
  }
}

// Grid: tiles, or if whole ones are written, the cuts between blocks, x parts of a tile.
__global__ void __launch_bounds__(kThreads, 1) gather_kernel(const __grid_constant__ Pieces pieces) {
  let_next_start();
  const Rows out = pieces.out;
  const int tile = pieces.writes_whole_tiles ? (blockIdx.x + 1) * pieces.share / pieces.steps : blockIdx.x;
  const int place = (blockIdx.y * blockDim.x + threadIdx.x) * kOwn;
  const int token = pieces.first_token(tile) + place / pieces.tile_rows;
  const int row = pieces.first_row(tile) + place % pieces.tile_rows;
  const bool is_wanted = place < pieces.tokens(tile) * pieces.tile_rows && row < out.width &&
                         (!pieces.writes_whole_tiles || pieces.first_block(tile) == blockIdx.x);
  const PiecePlace own(pieces, tile, place);
  await_inputs();
  if (!is_wanted) return;
  float sums[kOwn] = {};
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    if (pieces.write == Write::Add && row + r < out.width) sums[r] = out.row<float>(token)[row + r];
  }
  own.add_to(sums, pieces);
  out.type == TensorType::F16 ? put_sums<half>(out, token, row, sums) : put_sums<float>(out, token, row, sums);
}

constexpr int kGatedThreads = 128, kGatedColumns = kGatedThreads / 2 * kOwn;

// Grid: column slices x tokens. Half of a warp has gates, and the other half their factors.
__global__ void __launch_bounds__(kGatedThreads, 1)
    gather_gated_kernel(const __grid_constant__ Pieces pieces, Rows out) {
  constexpr int kHalfWarp = kWarp / 2;
  let_next_start();
  const int token = blockIdx.y;
  const int column = blockIdx.x * kGatedColumns + (warp_index() * kHalfWarp + lane_index() % kHalfWarp) * kOwn;
  const bool has_gates = lane_index() < kHalfWarp;
  const int row = column + (has_gates ? 0 : out.width);
  const PiecePlace own = PiecePlace::of(pieces, token, row);
  await_inputs();
  float values[kOwn] = {};
  if (column < out.width) own.store_halves(pieces, pieces.out.row<half>(token) + row, values);
#pragma unroll
  for (float& value : values) value = gate_by_silu(value, from_lane_xor(value, kHalfWarp));
  if (column < out.width && has_gates) store_values(out.row<half>(token) + column, values);
}

constexpr int kNormBlocks = kRowThreads / kWarp, kMostSweeps = kWidestNormedRow / kRowSweep;

// Grid: a cluster x tokens. To add in the order of `norm_factor`, a block stands for one of its warps, and a warp for
// one of its sweeps.
__global__ void __launch_bounds__(kMostSweeps* kWarp, 1)
    gather_normed_kernel(const __grid_constant__ Pieces pieces, Operand in, Rows out) {
#if __CUDA_ARCH__ >= 900
  __shared__ float sweeps[kMostSweeps][kWarp], totals[kNormBlocks];
  __shared__ Barrier arrived;
  let_next_start();
  const int token = blockIdx.y, column = warp_index() * kRowSweep + (blockIdx.x * kWarp + lane_index()) * kPerThread;
  const bool inside = column < out.width;
  const PiecePlace own = PiecePlace::of(pieces, token, column);
  OperandPiece<Operand::Step::RmsNorm> piece{};
  if (inside) piece.load_weights(in, column);
  if (threadIdx.x == 0) arrived.init(1);
  publish_barriers();
  if (threadIdx.x == 0) arrived.arrive_and_expect(sizeof(totals));
  await_inputs();
  if (inside) {
    if (pieces.write == Write::Add) piece.load(in, token, column, out.width);
    own.add_to(piece.inputs, pieces);
    store_values(in.rows.row<float>(token) + column, piece.inputs);
  }
  sweeps[warp_index()][lane_index()] = sum_of_squares(piece.inputs);
  __syncthreads();
  if (warp_index() == 0) {
    float squares = 0;
    for (int sweep = 0; sweep < blockDim.x / kWarp; ++sweep) squares += sweeps[sweep][lane_index()];
    squares = reduce_lanes(squares, Sum{});
    if (lane_index() < kNormBlocks) send_to_block(lane_index(), totals[blockIdx.x], squares, arrived);
  }
  arrived.await(0);
  float squares = 0, values[kPerThread];
#pragma unroll
  for (const float total : totals) squares += total;
  piece.apply_step(inverse_rms(squares, in, out.width), values);
  if (inside) store_values(out.row<half>(token) + column, values);
#endif
}

}  // namespace

void gather(const Pieces& pieces, Stream stream) {
  const int places = pieces.piece_floats() / kOwn, threads = std::min(places, kThreads);
  const int tiles = pieces.units / pieces.steps, cuts = ceil_div(pieces.units, pieces.share) - 1;
  launch<Start::Early>(gather_kernel, dim3(pieces.writes_whole_tiles ? cuts : tiles, ceil_div(places, threads)),
                       threads, 0, stream, pieces);
}

void gather_and_stage(const Pieces& pieces, const Operand& in, Rows out, Stream stream) {
  if (in.step == Operand::Step::SwiGlu) {
    return launch<Start::Early>(gather_gated_kernel, dim3(ceil_div(out.width, kGatedColumns), out.count), kGatedThreads,
                                0, stream, pieces, out);
  }
  launch<Start::Early, kNormBlocks>(gather_normed_kernel, dim3(kNormBlocks, out.count),
                                    ceil_div(out.width, kRowSweep) * kWarp, 0, stream, pieces, in, out);
}

}  // namespace pflash::gpu
