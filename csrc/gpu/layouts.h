// How the kernels lay out their operands and their working memory. It needs no GPU toolkit, so that any build can plan.
#pragma once

#include <algorithm>

#include "core/integers.h"
#include "core/layers.h"
#include "core/row_steps.h"

namespace pflash::gpu {

constexpr int kProductStep = 256;  // the columns that the quantised product takes at a time
constexpr int kBandRows = 32;

// Weights on the device. Codes and block headers lie in separate planes, so that codes can be read 16 bytes at a time.
// The plain float types have no headers.
//
// Quantised rows of a whole number of steps lie in bands, as [band][step][row of the band], because a card's memory is
// a tenth slower at pieces as short as one row's step. The last band is padded.
struct DeviceTensor {
  TensorType type;
  int rows, columns;
  uint8_t *codes, *headers;
  float scale = 1;  // multiplies every value

  // In groups from the start of a quantised tensor.
  PFLASH_SHARED uint32_t place_of(uint32_t row, uint32_t group) const {
    constexpr uint32_t kStep = kProductStep / kGroup;
    const uint32_t groups = uint32_t(columns) / kGroup, inner = row % kBandRows;
    if (groups % kStep != 0) return row * groups + group;
    return (row - inner) * groups + (group / kStep * kBandRows + inner) * kStep + group % kStep;
  }
  int stored_rows() const { return is_quantised(type) ? round_up(rows, kBandRows) : rows; }
};

// Either side of a product in FP8.
struct Fp8Rows {
  uint8_t* codes;  // [row][column], E4M3
  float* scales;   // [row]
  int count, width;

  static size_t code_bytes(int count, int width) { return round_up<size_t>(size_t{1} * count * width, 256); }
  static size_t bytes(int count, int width) { return code_bytes(count, width) + round_up(count, 256) * sizeof(float); }
  static Fp8Rows in(uint8_t* memory, int count, int width) {
    return {memory, reinterpret_cast<float*>(memory + code_bytes(count, width)), count, width};
  }
};

// One block of each of 128 rows, as the integer product takes them.
struct IntegerStripe {
  static constexpr int kRows = 128;
  int8_t codes[kRows / 2][2][kIntegerBlock];  // each row of the upper half, beside one of the lower
  float scales[kRows];

  PFLASH_SHARED int8_t* codes_of(uint32_t row) { return codes[row % (kRows / 2)][row / (kRows / 2) % 2]; }
};

// Either side of that product. The last stripes have rows that nobody writes, and whose sums are dropped.
struct IntegerRows {
  IntegerStripe* stripes;
  int width;

  PFLASH_SHARED IntegerStripe& stripe(uint32_t row, uint32_t column) const {
    return stripes[row / IntegerStripe::kRows * (width / kIntegerBlock) + column / kIntegerBlock];
  }
};

// The quantised product takes its tokens in narrow sets or, on Hopper, in wide ones.
constexpr int kNarrowTokens = 32, kWideTokens = 128;
constexpr int kMostTileRows = 256, kMostProductBlocks = 192;

constexpr int kLongPrefillOnHopper = 769;  // its wide sets keep up with the library for longer

// How that product deals out its work, and so where it leaves its sums. A tile is some rows for one set of tokens, and
// a unit of work is one step of it. Each block takes an equal run of units, and leaves a piece of the sums of each tile
// that it meets. In decode a launch has one set, so that the cut depends on the matrix and the card, and never on the
// tokens.
struct Pieces {
  Rows out;
  Write write;
  float* partials;
  float scale;
  int tile_rows, steps, units, share;  // `share` units to a block
  int sets, set_tokens;
  bool writes_whole_tiles;  // a block that has a tile to itself puts it straight into `out`

  PFLASH_SHARED int first_row(int tile) const { return tile / sets * tile_rows; }
  PFLASH_SHARED int first_token(int tile) const { return tile % sets * set_tokens; }
  PFLASH_SHARED int tokens(int tile) const {
    const int left = out.count - first_token(tile);
    return left < set_tokens ? left : set_tokens;
  }
  PFLASH_SHARED int first_block(int tile) const { return tile * steps / share; }
  PFLASH_SHARED int last_block(int tile) const { return ((tile + 1) * steps - 1) / share; }
  PFLASH_SHARED int piece_floats() const { return set_tokens * tile_rows; }
  // [token][row of the tile]. No two pairs of a block and one of its tiles have the same sum.
  PFLASH_SHARED float* partials_of(int block, int tile) const {
    return partials + size_t{1} * (block + tile) * piece_floats();
  }
};

inline size_t product_partial_floats(int rows, int columns, int tokens, Phase phase) {
  const size_t tiles = ceil_div(rows, kMostTileRows) * (phase == Phase::Prefill ? ceil_div(tokens, kWideTokens) : 1);
  const size_t blocks = std::min<size_t>(kMostProductBlocks, tiles * (columns / kProductStep));
  return (tiles + blocks) * kMostTileRows * std::min(tokens, kWideTokens);
}

// Up to kExpertTileRows of one expert's pairs, from `first` on in the sorted list. A tile may be empty.
struct ExpertTile {
  int expert, first, count;
};
constexpr int kExpertTileRows = 128;

// Leaves each expert enough tiles, and needs to know only how many pairs those before it have.
PFLASH_SHARED int first_expert_tile(int expert, int earlier_pairs) { return earlier_pairs / kExpertTileRows + expert; }

struct ExpertMemory {
  Rows staged, ratings;  // per token
  int* experts;          // per pair, as are the rest
  float* weights;
  Rows hidden;
  Rows gate_then_up;  // in decode, only for GELU
  // Only in prefill:
  Rows results;
  int* sorted;
  ExpertTile* tiles;
};

constexpr int kSplits = 64;  // decode cuts a sequence into this many runs at most, which blocks read side by side

inline size_t decode_attention_floats(const AttentionShape& shape, int rows) {
  return size_t{1} * rows * shape.heads * kSplits * (shape.head_size + 2);
}

// Of the pages that the span sees, wherever in one its window starts.
inline int most_widened_tokens(const AttentionShape& shape, const Span& span) {
  return span.rows + (shape.window ? std::min(span.position, shape.window + kPageTokens) : span.position);
}

// A page table, then F16 pages of `shape.kv_heads` heads.
inline size_t widened_bytes(const AttentionShape& shape, int length) {
  const size_t pages = ceil_div(length, kPageTokens);
  return round_up<size_t>(pages * sizeof(uint8_t*), 256) +
         pages * 2 * shape.kv_heads * kPageTokens * shape.head_size * sizeof(uint16_t);
}

// Per chunk and head, the delta scan keeps two square F16 matrices and two decays for each token.
constexpr int kScanChunk = 64;
constexpr size_t kChunkFactorBytes = 2 * kScanChunk * (kScanChunk * sizeof(uint16_t) + sizeof(float));

// Wherever in a chunk the rows start.
inline size_t delta_scan_bytes(const DeltaShape& shape, int rows) {
  return kChunkFactorBytes * ceil_div(kScanChunk - 1 + rows, kScanChunk) * shape.value_heads;
}

constexpr int kMassTile = 64;  // queries at a time, and keys per block

inline size_t attention_mass_floats(const MassTask& task) {
  return kMassTile * (size_t{2} + 2 * ceil_div(task.key_count, kMassTile) + task.key_count);
}

}  // namespace pflash::gpu
