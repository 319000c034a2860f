// Laying weights out on the device, and turning them back into floats.
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256;

// What one thread moves: two bytes, unless a block has an odd size.
template <class Format>
using Piece = std::conditional_t<Format::kBytes % 2 == 0, uint16_t, uint8_t>;

// A code of a block that has nibbles, as the file has it.
template <class Format>
__device__ inline uint32_t file_code(const uint8_t* codes, int group, int column) {
  if constexpr (kIsOneOf<Format, format::Q6_K>) {
    const int side = group / 4, quarter = group % 4;
    return (codes[side * 64 + quarter % 2 * 32 + column] >> quarter / 2 * 4 & 15) |
           (codes[128 + side * 32 + column] >> quarter * 2 & 3) << 4;
  } else if constexpr (kIsOneOf<Format, format::Q4_K, format::Q5_K>) {
    const uint32_t low = codes[Format::kCodeBytes - 128 + group / 2 * 32 + column] >> group % 2 * 4 & 15;
    return kTopBits<Format> ? low | (codes[column] >> group & 1) << 4 : low;
  } else {
    return nibble_at<Format>(codes + 16 * group, column);
  }
}

// Byte `at` of a block's codes, as `unpack_group` reads it.
template <class Format>
__device__ inline uint32_t device_byte(const uint8_t* codes, int at) {
  if constexpr (kHasPairedNibbles<Format>) {
    const auto nibble = [&](int which) -> uint32_t {
      const uint32_t code = file_code<Format>(codes, at / 16, at % 16 * 2 + which);
      return kHasLevels<Format> ? swap_high_bits(code) : code;
    };
    return nibble(0) | nibble(1) << 4;
  } else if constexpr (constexpr int kBits = kTopBits<Format>; kBits > 0) {
    const auto nibble = [&](int side) { return file_code<Format>(codes, at / 16, side * 16 + at % 16) & 15; };
    if (at < 128) return nibble(0) | nibble(1) << 4;
    const int word = (at - 128) / 4;
    uint32_t bits = 0;
    for (int i = 0; i < 8 / kBits; ++i)
      bits |= file_code<Format>(codes, word / kBits, word % kBits * 16 + 4 * i + at % 4) >> 4 << i * kBits;
    return bits;
  } else {
    return codes[at];
  }
}

template <class Format>
__global__ void split_planes_kernel(const Piece<Format>* in, uint32_t count, int first_row, DeviceTensor to) {
  constexpr int kStep = sizeof(Piece<Format>), kPieces = Format::kBytes / kStep;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  const uint32_t per_row = to.columns / Format::kValues, row = first_row + index / kPieces / per_row;
  size_t block = size_t{row} * per_row + index / kPieces % per_row;
  if constexpr (Format::kQuantised)
    block = to.place_of(row, index / kPieces % per_row * Format::kGroups) / Format::kGroups;
  const int at = index % kPieces * kStep;
  uint8_t* target = to.codes + block * Format::kBytes + at;
  Piece<Format> piece = in[index];
  if constexpr (Format::kHasHeader) {
    const bool is_code = at >= Format::kCodesAt && at < Format::kCodesAt + Format::kCodeBytes;
    target = is_code ? to.codes + block * Format::kCodeBytes + (at - Format::kCodesAt)
                     : to.headers + block * sizeof(typename Format::Header) + (at - Format::kHeaderAt);
    const int place = at - Format::kCodesAt;
    const auto* codes = reinterpret_cast<const uint8_t*>(in + index) - place;
    if (is_code) {
      piece = device_byte<Format>(codes, place);
      if constexpr (kStep == 2) piece |= device_byte<Format>(codes, place + 1) << 8;
    }
  }
  *reinterpret_cast<Piece<Format>*>(target) = piece;
}

// One thread per group. The results pass through shared memory so that a warp writes whole lines.
template <class Format>
__global__ void expand_kernel(DeviceTensor weights, int first_row, uint32_t groups, uint4* out) {
  __shared__ uint4 pieces[kThreads][5];  // four of eight halves each; the fifth spreads the banks
  const uint32_t block_start = blockIdx.x * kThreads;
  if (const uint32_t index = block_start + threadIdx.x, per_row = weights.columns / kGroup; index < groups) {
    float values[4][8];
    dequantize_group<Format>(weights, first_row + index / per_row, index % per_row, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_values(reinterpret_cast<half*>(&pieces[threadIdx.x][i]), values[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t piece = i * kThreads + threadIdx.x;
    if (block_start + piece / 4 < groups) out[size_t{block_start} * 4 + piece] = pieces[piece / 4][piece % 4];
  }
}

template <class Format>
__global__ void embed_kernel(DeviceTensor table, const RowInfo* rows, Rows out) {
  const uint32_t groups = table.columns / kGroup;
  for (uint32_t group = threadIdx.x; group < groups; group += kThreads) {
    float values[4][8];
    dequantize_group<Format>(table, rows[blockIdx.x].token, group, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_values(out.row<float>(blockIdx.x) + group * kGroup + 8 * i, values[i]);
  }
}

}  // namespace

void split_planes(const uint8_t* file_rows, int first_row, int rows, const DeviceTensor& to, Stream stream) {
  with_format(to.type, [&](auto format) {
    using Format = decltype(format);
    const auto count = static_cast<uint32_t>(rows * row_bytes(to.type, to.columns) / sizeof(Piece<Format>));
    launch(split_planes_kernel<Format>, ceil_div<uint32_t>(count, kThreads), kThreads, 0, stream,
           reinterpret_cast<const Piece<Format>*>(file_rows), count, first_row, to);
  });
}

void expand(const DeviceTensor& weights, int first_row, int rows, uint16_t* out, Stream stream) {
  const uint32_t groups = rows * (weights.columns / kGroup);
  with_format(weights.type, [&](auto format) {
    launch(expand_kernel<decltype(format)>, ceil_div<uint32_t>(groups, kThreads), kThreads, 0, stream, weights,
           first_row, groups, reinterpret_cast<uint4*>(out));
  });
}

void embed(const DeviceTensor& table, const RowInfo* rows, Rows out, Stream stream) {
  with_format(table.type, [&](auto format) {
    launch(embed_kernel<decltype(format)>, out.count, kThreads, 0, stream, table, rows, out);
  });
}

}  // namespace pflash::gpu
